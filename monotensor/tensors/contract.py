"""The backend contract: every operation, declared once in the mixin of the kinds that it takes.

Operands arrive checked, promoted to one dtype and on the backend that is called; axes are not negative. In a gradient
rule, `g` is the gradient of the result `y`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from monotensor.tensors import (
    batching,
    fourier,
    gradients,
    neural_gradients,
    recurrence,
    routines,
    rules,
    window_gradients,
    windows,
)
from monotensor.tensors.attention import plain_attention
from monotensor.tensors.dtypes import ANY, BITS, BOOL, FLOAT, INT, NUMBER, bool_, int64, limits
from monotensor.tensors.ops import AnyOp, Elementwise, Op, Reduction, Search, View, composed, constant, elementwise
from monotensor.tensors.symbolic import product

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

Axes = tuple[int, ...]


class TensorOps(ABC):
    """Operations that more than one kind shares."""

    # Any other operation on complex tensors reaches a backend as operations on their parts.
    complex_operations = frozenset(("view_as_real", "view_as_complex"))

    @abstractmethod
    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        """Carry out one operation. Every method of the contract that is not overridden comes here."""

    full = Op(rules.full)
    astype = Elementwise(rules.astype, ANY, gradient=gradients.astype)
    bitcast = Elementwise(rules.bitcast, NUMBER)
    where = Elementwise(rules.where, ANY, gradient=gradients.where)

    reshape = View(rules.reshape, rules.reshape_source, gradient=gradients.reshape, batching=batching.reshape)
    permute = View(rules.permute, rules.permute_source, gradient=gradients.permute, batching=batching.permute)
    broadcast_to = View(
        rules.broadcast_to, rules.broadcast_source, gradient=gradients.unchanged, batching=batching.broadcast_to
    )
    strided_slice = View(
        rules.strided_slice, rules.slice_source, gradient=gradients.strided_slice, batching=batching.strided_slice
    )
    concat = Op(rules.concat, gradient=gradients.concat, batching=batching.along_axes)
    # x[i, j, ...]: broadcast index tensors, one for each of the leading axes
    gather = Op(rules.gather, gradient=neural_gradients.gather, batching=batching.gather)
    # The reverse of `gather`, in the order of the indices. `combine` is "set", or names an elementwise operation.
    scatter = Op(rules.scatter, gradient=gradients.scatter, batching=batching.scatter)
    # `axis` counts windows, and a new last axis runs along each
    unfold = View(windows.unfold, windows.unfold_source, gradient=gradients.unfold, batching=batching.along_axes)
    pad = Op(rules.pad, gradient=gradients.pad, batching=batching.pad)
    # These two take an offset of rank 0 for each of `axes`. It is checked: never clamped, nor counted from the end.
    dynamic_slice = Op(rules.dynamic_slice, gradient=gradients.dynamic_slice, batching=batching.dynamic_slice)
    dynamic_update_slice = Op(
        rules.dynamic_update_slice, gradient=gradients.dynamic_update_slice, batching=batching.dynamic_update_slice
    )

    add = elementwise(ANY, lambda g, y, a, b: g, lambda g, y, a, b: g)
    subtract = elementwise(NUMBER, lambda g, y, a, b: g, lambda g, y, a, b: -g)
    multiply = elementwise(ANY, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
    floor_divide = elementwise(NUMBER)
    remainder = elementwise(NUMBER, lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b))
    pow = elementwise(NUMBER, gradients.power_by_base, gradients.power_by_exponent)
    negative = elementwise(NUMBER, lambda g, y, x: -g)
    abs = elementwise(NUMBER, lambda g, y, x: g * x.sign())
    sign = elementwise(NUMBER)
    maximum = elementwise(
        ANY,
        lambda g, y, a, b: gradients.shared(g, a < b, a == b),
        lambda g, y, a, b: gradients.shared(g, b < a, a == b),
    )
    minimum = elementwise(
        ANY,
        lambda g, y, a, b: gradients.shared(g, b < a, a == b),
        lambda g, y, a, b: gradients.shared(g, a < b, a == b),
    )
    equal = elementwise(ANY, result=bool_)
    not_equal = elementwise(ANY, result=bool_)
    less = elementwise(ANY, result=bool_)
    less_equal = elementwise(ANY, result=bool_)
    bitwise_and = elementwise(BITS)
    bitwise_or = elementwise(BITS)
    bitwise_xor = elementwise(BITS)
    bitwise_invert = elementwise(BITS)

    sum = Reduction(rules.reduction(NUMBER), "add", lambda dtype: 0, gradient=gradients.sum)
    prod = Reduction(rules.reduction(NUMBER), "multiply", lambda dtype: 1, gradient=gradients.prod)
    max = Reduction(
        rules.reduction(needs_elements=True), "maximum", lambda dtype: limits(dtype)[0], gradient=gradients.extreme
    )
    min = Reduction(
        rules.reduction(needs_elements=True), "minimum", lambda dtype: limits(dtype)[1], gradient=gradients.extreme
    )
    argmax = Search(rules.reduction(needs_elements=True, result=int64), max)
    argmin = Search(rules.reduction(needs_elements=True, result=int64), min)
    matmul = Op(rules.matmul, gradient=gradients.matmul, batching=batching.matmul)
    # along `axis`; `combine` is "add", "multiply", "maximum" or "minimum"
    cumulative = Op(rules.like_first, gradient=gradients.cumulative, batching=batching.along_axes)

    # Along the last axis. NaN is greater than everything, -0 equals 0, and equal elements keep their order.
    # `sort` is ascending, and may put -0 and 0 in any order.
    sort = Op(rules.like_first, gradient=gradients.sort, batching=batching.along_axes)
    argsort = Op(rules.argsort, batching=batching.along_axes)
    top_k = Op(rules.top_k, batching=batching.along_axes)  # the first `k` of `argsort(descending=largest)`

    @composed(rules.like_first, gradient=constant, batching=batching.along_axes)
    def stop_gradient(self, x: AnyTensor) -> AnyTensor:
        return x

    @composed(rules.like_first, gradient=lambda backend, g, *_: (None, g), batching=batching.along_axes)
    def recall(self, kept: AnyTensor, x: AnyTensor) -> AnyTensor:
        """`x`, whose value was `kept`, so that a program need not compute it again."""
        return kept

    @composed(rules.one_of, gradient=gradients.one_of, batching=batching.broadcasting)
    def one_of(self, a: AnyTensor, b: AnyTensor, *, greater: bool, strict: bool) -> AnyTensor:
        """`maximum` or `minimum`, but where the two are equal `a` has all the gradient, or if `strict`, `b`."""
        return a.maximum(b) if greater else a.minimum(b)

    @composed(rules.reduction(needs_elements=True), gradient=gradients.first_max, batching=batching.along_axes)
    def first_max(self, x: AnyTensor, *, axes: Axes) -> AnyTensor:
        """`max` along one axis, but of equal elements the first has all the gradient."""
        return x.max(axes, keepdims=True)


class FloatTensorOps(TensorOps):
    """Operations on `Float` tensors."""

    divide = elementwise(FLOAT, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b))
    sqrt = elementwise(FLOAT, lambda g, y, x: g * 0.5 / y)
    exp = elementwise(FLOAT, lambda g, y, x: g * y)
    exp2 = elementwise(FLOAT, lambda g, y, x: g * y * math.log(2))
    expm1 = elementwise(FLOAT, lambda g, y, x: g * x.exp())
    log = elementwise(FLOAT, lambda g, y, x: g / x)
    log1p = elementwise(FLOAT, lambda g, y, x: g / (1 + x))
    log2 = elementwise(FLOAT, lambda g, y, x: g / (x * math.log(2)))
    log10 = elementwise(FLOAT, lambda g, y, x: g / (x * math.log(10)))
    sin = elementwise(FLOAT, lambda g, y, x: g * x.cos())
    cos = elementwise(FLOAT, lambda g, y, x: -g * x.sin())
    tan = elementwise(FLOAT, lambda g, y, x: g * (1 + y * y))
    asin = elementwise(FLOAT, lambda g, y, x: g / ((1 - x) * (1 + x)).sqrt())
    acos = elementwise(FLOAT, lambda g, y, x: -g / ((1 - x) * (1 + x)).sqrt())
    atan = elementwise(FLOAT, lambda g, y, x: g / (1 + x * x))
    atan2 = elementwise(
        FLOAT, lambda g, y, a, b: gradients.angle(g, b, a), lambda g, y, a, b: gradients.angle(-g, a, b)
    )
    sinh = elementwise(FLOAT, lambda g, y, x: g * x.cosh())
    cosh = elementwise(FLOAT, lambda g, y, x: g * x.sinh())
    tanh = elementwise(FLOAT, lambda g, y, x: g * (1 - y * y))
    asinh = elementwise(FLOAT, lambda g, y, x: g / x.hypot(1))
    acosh = elementwise(FLOAT, lambda g, y, x: g / ((x - 1).sqrt() * (x + 1).sqrt()))
    atanh = elementwise(FLOAT, lambda g, y, x: g / ((1 - x) * (1 + x)))
    hypot = elementwise(
        FLOAT,
        lambda g, y, a, b: g * (a / y.masked_fill(y == 0, 1)),
        lambda g, y, a, b: g * (b / y.masked_fill(y == 0, 1)),
    )
    erf = elementwise(FLOAT, lambda g, y, x: g * (-x * x).exp() * (2 / math.sqrt(math.pi)))
    sigmoid = elementwise(FLOAT, lambda g, y, x: g * (y * (1 - y)))
    gelu = elementwise(FLOAT, gradients.gelu)
    floor = elementwise(FLOAT)
    ceil = elementwise(FLOAT)
    trunc = elementwise(FLOAT)
    round = elementwise(FLOAT)

    # (values - zero) * scale, for integers and their zero. A program multiplies the integers themselves where it can.
    dequantize = Elementwise(rules.dequantize, NUMBER, gradients.dequantize, rules.plain_dequantize)

    # The same numbers as pairs along a last axis, and back. So a complex gradient is d/d(real) + i d/d(imag).
    view_as_real = Op(
        rules.view_as_real, gradient=lambda b, g, *_: [b.view_as_complex(g)], batching=batching.along_axes
    )
    view_as_complex = Op(
        rules.view_as_complex, gradient=lambda b, g, *_: [b.view_as_real(g)], batching=batching.along_axes
    )

    fourier = Op(fourier.fourier, fourier.plain_fourier, gradient=gradients.fourier, batching=batching.along_axes)

    @composed(rules.reduction(FLOAT), gradient=gradients.mean, batching=batching.along_axes)
    def mean(self, x: AnyTensor, *, axes: Axes) -> AnyTensor:
        return x.sum(axes, keepdims=True) / product(x.shape[axis] for axis in axes)


class IntTensorOps(TensorOps):
    """Operations on `Int` tensors."""

    iota = Op(rules.iota)  # 0, 1, ..., size - 1
    bitwise_left_shift = elementwise(INT)
    bitwise_right_shift = elementwise(INT)
    threefry = elementwise(INT)  # of uint32: two words of key and two of counter give the block's two words, xored


class BoolTensorOps(TensorOps):
    """Operations on `Bool` tensors."""

    any = Reduction(rules.reduction(BOOL), "bitwise_or", lambda dtype: False)
    all = Reduction(rules.reduction(BOOL), "bitwise_and", lambda dtype: True)


class ModuleOps(TensorOps):
    """The operations of neural networks, which a backend may run as one kernel."""

    @composed(rules.like_first, gradient=neural_gradients.softmax, batching=batching.along_axes)
    def softmax(self, x: AnyTensor, *, axis: int) -> AnyTensor:
        weights = (x - self.peak(x, axes=(axis,))).exp()
        return weights * (1 / weights.sum(axis, keepdims=True))

    @composed(rules.like_first, gradient=neural_gradients.log_softmax, batching=batching.along_axes)
    def log_softmax(self, x: AnyTensor, *, axis: int) -> AnyTensor:
        shifted = x - self.peak(x, axes=(axis,))
        return shifted - shifted.exp().sum(axis, keepdims=True).log()

    @composed(rules.like_first, gradient=gradients.relu, batching=batching.along_axes)
    def relu(self, x: AnyTensor) -> AnyTensor:
        return x.maximum(0)

    # The shift that keeps `exp` in range: `max`, except that an empty axis gives -inf and a NaN may be passed over.
    peak = Reduction(rules.reduction(FLOAT), "greater_of", lambda dtype: -math.inf)

    @composed(rules.like_first, gradient=neural_gradients.layer_norm, batching=batching.along_axes)
    def layer_norm(self, x: AnyTensor, *, axes: Axes, eps: float) -> AnyTensor:
        centred = x - x.mean(axes, keepdims=True)
        return centred * (1 / ((centred * centred).mean(axes, keepdims=True) + eps).sqrt())

    # As in PyTorch, without the bias, and with a padding for each side.
    conv = Op(windows.conv, windows.plain_conv, gradient=neural_gradients.conv, batching=batching.convolution)
    conv_transpose = Op(
        windows.conv_transpose,
        windows.plain_conv_transpose,
        gradient=neural_gradients.conv_transpose,
        batching=batching.convolution,
    )
    pool = Op(windows.pool, windows.plain_pool, gradient=neural_gradients.pool, batching=batching.along_axes)
    correlate = Op(window_gradients.correlate, window_gradients.plain_correlate)  # the gradient of `conv`'s weight
    unpool = Op(window_gradients.unpool, window_gradients.plain_unpool)  # that of `pool`
    lstm = Op(recurrence.lstm, recurrence.plain_lstm, gradient=neural_gradients.lstm, batching=batching.lstm)

    invoke = routines.INVOKE  # a user's kernel

    attention: Op[...] = Op(
        rules.attention, plain_attention, gradient=neural_gradients.attention, batching=batching.attention
    )
