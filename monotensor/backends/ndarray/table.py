"""Each operation spelt in NumPy. Nothing here is shared with the compiler, so it can be the compiler's oracle."""

from operator import methodcaller

import numpy as np

from monotensor.backends.ndarray import maths, movement, neural, recurrence, reductions, windows
from monotensor.backends.ndarray.fourier import fourier
from monotensor.backends.ndarray.random import threefry
from monotensor.tensors.backend import Spelling, Tailored
from monotensor.tensors.dtypes import complex_like
from monotensor.tensors.routines import on_host

_SAME_NAME = """
    add subtract multiply divide floor_divide remainder negative abs sign maximum minimum equal not_equal less
    less_equal bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift sqrt exp
    exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh hypot floor ceil
    trunc
"""

COMPLEX = """
    view_as_real view_as_complex full reshape permute broadcast_to strided_slice concat gather where add subtract
    multiply divide negative equal not_equal sqrt exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
    prod matmul
"""  # the operations whose spellings also take complex arrays

TABLE: dict[str, Spelling | Tailored] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "full": lambda shape, value, dtype: np.full(shape, value, dtype) if shape else np.array(value, dtype),
    "iota": lambda size: np.arange(size, dtype=np.int64),
    "astype": maths.astype,
    "view_as_real": lambda z: z[..., None].view(z.real.dtype),
    "view_as_complex": lambda pairs: np.ascontiguousarray(pairs).view(complex_like(pairs.dtype))[..., 0],
    "bitcast": lambda x, dtype: x.view(dtype),
    "reshape": Tailored(lambda x, shape: methodcaller("reshape", shape)),
    "permute": Tailored(lambda x, axes: methodcaller("transpose", axes)),
    "broadcast_to": np.broadcast_to,
    "strided_slice": movement.strided_slice,
    "where": movement.where,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "gather": movement.gather,
    "scatter": movement.scatter,
    "unfold": movement.unfold,
    "invoke": Tailored(on_host),
    "pad": Tailored(movement.padder),
    "dynamic_slice": movement.dynamic_slice,
    "dynamic_update_slice": movement.dynamic_update_slice,
    "scan": movement.scan,
    "cumulative": movement.cumulative,
    "sort": np.sort,
    "argsort": reductions.argsort,
    "top_k": reductions.top_k,
    "threefry": threefry,
    "pow": maths.power,
    "round": np.rint,
    "erf": maths.erf,
    "gelu": maths.gelu,
    "sigmoid": maths.sigmoid,
    "sum": reductions.total,
    "prod": reductions.reduction(np.multiply),
    "max": reductions.reduction(np.maximum),
    "min": reductions.reduction(np.minimum),
    "peak": reductions.reduction(np.maximum, initial=-np.inf),
    "any": reductions.reduction(np.logical_or),
    "all": reductions.reduction(np.logical_and),
    "argmax": lambda x, axes: x.argmax(*axes, keepdims=True),
    "argmin": lambda x, axes: x.argmin(*axes, keepdims=True),
    "matmul": reductions.matmul,
    "fourier": fourier,
    "softmax": neural.softmax,
    "layer_norm": neural.layer_norm,
    "attention": neural.attention,
    "conv": windows.conv,
    "pool": windows.pool,
    "correlate": windows.correlate,
    "unpool": windows.unpool,
    "lstm": recurrence.lstm,
}
