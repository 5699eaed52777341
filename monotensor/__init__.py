"""Write a model once, generic over its backend, and specialise it into one native program."""

import importlib
from typing import TYPE_CHECKING

from monotensor import nn, optim
from monotensor.backends.ndarray import NdArray
from monotensor.io import load, load_onnx, save
from monotensor.nn.quantized import quantize
from monotensor.runtime.errors import (
    BackendError,
    BoundsError,
    DTypeError,
    Error,
    FormatError,
    NaNError,
    OptionError,
    ShapeError,
    TraceError,
)
from monotensor.tensors import dtypes as _dtypes
from monotensor.tensors import fft, random
from monotensor.tensors.backend import Backend, TableBackend
from monotensor.tensors.contract import BoolTensorOps, FloatTensorOps, IntTensorOps, ModuleOps
from monotensor.tensors.dtypes import (
    Bool,
    Complex,
    Float,
    Int,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from monotensor.tensors.functions.complexes import (
    angle,
    complex,
    conj,
    imag,
    polar,
    real,
    view_as_complex,
    view_as_real,
)
from monotensor.tensors.functions.creation import arange, full, full_like, ones, ones_like, tensor, zeros, zeros_like
from monotensor.tensors.functions.creation import zeros as empty
from monotensor.tensors.functions.creation import zeros_like as empty_like
from monotensor.tensors.functions.einsum import einsum
from monotensor.tensors.functions.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    astype,
    atan,
    atan2,
    atanh,
    bitcast,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    masked_fill,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from monotensor.tensors.functions.elementwise import bitwise_invert as bitwise_not
from monotensor.tensors.functions.elementwise import clip as clamp
from monotensor.tensors.functions.elementwise import negative as neg
from monotensor.tensors.functions.grids import eye, linspace, meshgrid
from monotensor.tensors.functions.indexing import take, take_along_axis
from monotensor.tensors.functions.matrices import (
    cross,
    diag,
    diag_embed,
    diagonal,
    dot,
    kron,
    outer,
    tensordot,
    trace,
    tril,
    triu,
    vecdot,
)
from monotensor.tensors.functions.neural import attention, layer_norm, log_softmax, matmul, softmax
from monotensor.tensors.functions.numerics import (
    allclose,
    copysign,
    exp2,
    fmod,
    isclose,
    lerp,
    logaddexp,
    nan_to_num,
    signbit,
    stop_gradient,
)
from monotensor.tensors.functions.padding import pad, roll, tile
from monotensor.tensors.functions.pieces import (
    chunk,
    dynamic_slice,
    dynamic_update_slice,
    narrow,
    unflatten,
    unfold,
    unstack,
)
from monotensor.tensors.functions.pieces import unstack as unbind
from monotensor.tensors.functions.reductions import all, any, argmax, argmin, max, mean, min, prod, std, sum, var
from monotensor.tensors.functions.reductions import max as amax
from monotensor.tensors.functions.reductions import min as amin
from monotensor.tensors.functions.running import cummax, cummin, cumprod, cumsum, cumulative_prod, cumulative_sum, diff
from monotensor.tensors.functions.scattering import (
    gather,
    gather_nd,
    index_add,
    index_copy,
    index_select,
    one_hot,
    put_along_axis,
    scatter,
    scatter_add,
    scatter_nd,
    scatter_reduce,
)
from monotensor.tensors.functions.scattering import index_copy as index_fill
from monotensor.tensors.functions.searching import bucketize, isin, searchsorted
from monotensor.tensors.functions.selecting import (
    argwhere,
    bincount,
    masked_scatter,
    masked_select,
    nonzero,
    repeat,
    unique,
)
from monotensor.tensors.functions.selecting import repeat as repeat_interleave
from monotensor.tensors.functions.shapes import (
    broadcast_to,
    concat,
    expand_dims,
    flatten,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
)
from monotensor.tensors.functions.shapes import concat as cat
from monotensor.tensors.functions.shapes import concat as concatenate
from monotensor.tensors.functions.shapes import expand_dims as unsqueeze
from monotensor.tensors.functions.shapes import permute_dims as permute
from monotensor.tensors.functions.sorting import argsort, median, quantile, sort, topk
from monotensor.tensors.functions.statistics import count_nonzero, logsumexp, norm
from monotensor.tensors.functions.statistics import norm as vector_norm
from monotensor.tensors.interchange import asarray, from_dlpack
from monotensor.tensors.nans import debug_nans
from monotensor.tensors.registry import available_backends
from monotensor.tensors.selection import get_backend, set_backend, use_backend
from monotensor.tensors.state import Param, State
from monotensor.tensors.symbolic import Dim
from monotensor.tensors.tensor import B, D, K, Tensor
from monotensor.transforms.checkpoint import checkpoint
from monotensor.transforms.control_flow import cond, scan, while_loop
from monotensor.transforms.custom import custom_vjp
from monotensor.transforms.grad import grad, value_and_grad
from monotensor.transforms.jacobians import hessian, jacobian, jvp, vjp
from monotensor.transforms.spec import Spec
from monotensor.transforms.vmap import vmap

if TYPE_CHECKING:
    from monotensor import distributed
    from monotensor.backends.wgpu import Wgpu
    from monotensor.io.onnx.export import export_onnx
    from monotensor.runtime.session import Session
    from monotensor.training import History, accuracy, evaluate, fit
    from monotensor.transforms.jit import Jitted, jit
    from monotensor.transforms.kernel import Kernel, kernel
    from monotensor.transforms.specialize import specialize
    from monotensor.transforms.specialized import Specialized

    bfloat16: _dtypes.DType
else:
    # The compiler is imported when it is first asked for, which keeps `import monotensor` quick.
    _LATE = {
        **dict.fromkeys(["History", "accuracy", "evaluate", "fit"], "training"),
        **dict.fromkeys(["Kernel", "kernel"], "transforms.kernel"),
        "Wgpu": "backends.wgpu",
        "Jitted": "transforms.jit",
        "export_onnx": "io.onnx.export",
        "jit": "transforms.jit",
        "Session": "runtime.session",
        "Specialized": "transforms.specialized",
        "specialize": "transforms.specialize",
    }

    def __getattr__(name):
        if name == "bfloat16":
            return _dtypes.bfloat16()
        if name == "distributed":
            return importlib.import_module("monotensor.distributed")
        if name not in _LATE:
            raise AttributeError(f"module 'monotensor' has no attribute {name!r}")
        return getattr(importlib.import_module(f"monotensor.{_LATE[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "B", "Backend", "BackendError", "Bool", "BoolTensorOps", "BoundsError", "Complex", "D", "DTypeError", "Dim",
    "Error", "Float", "FloatTensorOps", "FormatError", "History", "Int", "IntTensorOps", "Jitted", "K", "Kernel",
    "ModuleOps", "NaNError", "NdArray", "OptionError", "Param", "Session", "ShapeError", "Spec", "Specialized", "State",
    "TableBackend", "Tensor", "TraceError", "Wgpu", "abs", "accuracy", "acos", "acosh", "add", "all", "allclose",
    "amax", "amin", "angle", "any", "arange", "argmax", "argmin", "argsort", "argwhere", "asarray", "asin", "asinh",
    "astype", "atan", "atan2", "atanh", "attention", "available_backends", "bfloat16", "bincount", "bitcast",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "broadcast_to", "bucketize", "cat", "ceil", "checkpoint", "chunk", "clamp", "clip", "complex",
    "complex64", "complex128", "concat", "concatenate", "cond", "conj", "copysign", "cos", "cosh", "count_nonzero",
    "cross", "cummax", "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "custom_vjp", "debug_nans",
    "diag", "diag_embed", "diagonal", "diff", "distributed", "divide", "dot", "dynamic_slice", "dynamic_update_slice",
    "einsum", "empty", "empty_like", "equal", "erf", "evaluate", "exp", "exp2", "expand_dims", "expm1", "export_onnx",
    "eye", "fft", "fit", "flatten", "flip", "float16", "float32", "float64", "floor", "floor_divide", "fmod",
    "from_dlpack", "full", "full_like", "gather", "gather_nd", "get_backend", "grad", "greater", "greater_equal",
    "hessian", "hypot", "imag", "index_add", "index_copy", "index_fill", "index_select", "int8", "int16", "int32",
    "int64", "isclose", "isfinite", "isin", "isinf", "isnan", "jacobian", "jit", "jvp", "kernel", "kron", "layer_norm",
    "lerp", "less", "less_equal", "linspace", "load", "load_onnx", "log", "log1p", "log2", "log10", "log_softmax",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "masked_fill",
    "masked_scatter", "masked_select", "matmul", "matrix_transpose", "max", "maximum", "mean", "median", "meshgrid",
    "min", "minimum", "moveaxis", "multiply", "nan_to_num", "narrow", "neg", "negative", "nn", "nonzero", "norm",
    "not_equal", "one_hot", "ones", "ones_like", "optim", "outer", "pad", "permute", "permute_dims", "polar", "pow",
    "prod", "put_along_axis", "quantile", "quantize", "random", "real", "reciprocal", "remainder", "repeat",
    "repeat_interleave", "reshape", "roll", "round", "rsqrt", "save", "scan", "scatter", "scatter_add", "scatter_nd",
    "scatter_reduce", "searchsorted", "set_backend", "sigmoid", "sign", "signbit", "sin", "sinh", "softmax", "sort",
    "specialize", "split", "sqrt", "square", "squeeze", "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes",
    "take", "take_along_axis", "tan", "tanh", "tensor", "tensordot", "tile", "topk", "trace", "tril", "triu", "trunc",
    "uint8", "uint16", "uint32", "uint64", "unbind", "unflatten", "unfold", "unique", "unsqueeze", "unstack",
    "use_backend", "value_and_grad", "var", "vecdot", "vector_norm", "view_as_complex", "view_as_real", "vjp", "vmap",
    "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip
