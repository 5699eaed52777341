"""The backend contract: every operation, declared once in the mixin of the kinds that it takes.

Operands arrive checked, promoted to one dtype and on the backend that is called; axes are not negative.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monotensor.tensors import fourier, recurrence, rules, windows
from monotensor.tensors.dtypes import ANY, BITS, BOOL, FLOAT, INT, NUMBER, bool_, int64, limits
from monotensor.tensors.ops import AnyOp, Elementwise, Op, Reduction, Search, View, composed, elementwise
from monotensor.tensors.symbolic import product, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

Axes = tuple[int, ...]


class TensorOps(ABC):
    """Operations that more than one kind shares."""

    @abstractmethod
    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        """Carry out one operation. Every method of the contract that is not overridden comes here."""

    full = Op(rules.full)
    astype = Elementwise(rules.astype, ANY)
    bitcast = Elementwise(rules.bitcast, NUMBER)
    where = Elementwise(rules.where, ANY)

    reshape = View(rules.reshape, rules.reshape_source)
    permute = View(rules.permute, rules.permute_source)
    broadcast_to = View(rules.broadcast_to, rules.broadcast_source)
    strided_slice = View(rules.strided_slice, rules.slice_source)
    concat = Op(rules.concat)
    gather = Op(rules.gather)  # x[i, j, ...]: broadcast index tensors, one for each of the leading axes
    # The reverse of `gather`, in the order of the indices. `combine` is "set", or names an elementwise operation.
    scatter = Op(rules.scatter)
    unfold = View(windows.unfold, windows.unfold_source)  # `axis` counts windows, and a new last axis runs along each
    pad = Op(rules.pad)
    # These two take an offset of rank 0 for each of `axes`. It is checked: never clamped, nor counted from the end.
    dynamic_slice = Op(rules.dynamic_slice)
    dynamic_update_slice = Op(rules.dynamic_update_slice)

    add = elementwise(ANY)
    subtract = elementwise(NUMBER)
    multiply = elementwise(ANY)
    floor_divide = elementwise(NUMBER)
    remainder = elementwise(NUMBER)
    pow = elementwise(NUMBER)
    negative = elementwise(NUMBER)
    abs = elementwise(NUMBER)
    sign = elementwise(NUMBER)
    maximum = elementwise(ANY)
    minimum = elementwise(ANY)
    equal = elementwise(ANY, bool_)
    not_equal = elementwise(ANY, bool_)
    less = elementwise(ANY, bool_)
    less_equal = elementwise(ANY, bool_)
    bitwise_and = elementwise(BITS)
    bitwise_or = elementwise(BITS)
    bitwise_xor = elementwise(BITS)
    bitwise_invert = elementwise(BITS)

    sum = Reduction(rules.reduction(NUMBER), "add", lambda dtype: 0)
    prod = Reduction(rules.reduction(NUMBER), "multiply", lambda dtype: 1)
    max = Reduction(rules.reduction(needs_elements=True), "maximum", lambda dtype: limits(dtype)[0])
    min = Reduction(rules.reduction(needs_elements=True), "minimum", lambda dtype: limits(dtype)[1])
    argmax = Search(rules.reduction(needs_elements=True, result=int64), max)
    argmin = Search(rules.reduction(needs_elements=True, result=int64), min)
    matmul = Op(rules.matmul)
    cumulative = Op(rules.like_first)  # along `axis`; `combine` is "add", "multiply", "maximum" or "minimum"

    # Along the last axis. NaN is greater than everything, -0 equals 0, and equal elements keep their order.
    sort = Op(rules.like_first)  # ascending; it may put -0 and 0 in any order
    argsort = Op(rules.argsort)
    top_k = Op(rules.top_k)  # the first `k` of `argsort(descending=largest)`

    @composed(rules.like_first)
    def stop_gradient(self, x: AnyTensor) -> AnyTensor:
        return x


class FloatTensorOps(TensorOps):
    """Operations on `Float` tensors."""

    divide = elementwise(FLOAT)
    sqrt = elementwise(FLOAT)
    exp = elementwise(FLOAT)
    exp2 = elementwise(FLOAT)
    expm1 = elementwise(FLOAT)
    log = elementwise(FLOAT)
    log1p = elementwise(FLOAT)
    log2 = elementwise(FLOAT)
    log10 = elementwise(FLOAT)
    sin = elementwise(FLOAT)
    cos = elementwise(FLOAT)
    tan = elementwise(FLOAT)
    asin = elementwise(FLOAT)
    acos = elementwise(FLOAT)
    atan = elementwise(FLOAT)
    atan2 = elementwise(FLOAT)
    sinh = elementwise(FLOAT)
    cosh = elementwise(FLOAT)
    tanh = elementwise(FLOAT)
    asinh = elementwise(FLOAT)
    acosh = elementwise(FLOAT)
    atanh = elementwise(FLOAT)
    hypot = elementwise(FLOAT)
    erf = elementwise(FLOAT)
    sigmoid = elementwise(FLOAT)
    gelu = elementwise(FLOAT)
    floor = elementwise(FLOAT)
    ceil = elementwise(FLOAT)
    trunc = elementwise(FLOAT)
    round = elementwise(FLOAT)

    fourier = Op(fourier.fourier, fourier.plain_fourier)

    @composed(rules.reduction(FLOAT))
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

    @composed(rules.like_first)
    def softmax(self, x: AnyTensor, *, axis: int) -> AnyTensor:
        weights = (x - self.peak(x, axes=(axis,))).exp()
        return weights * (1 / weights.sum(axis, keepdims=True))

    @composed(rules.like_first)
    def log_softmax(self, x: AnyTensor, *, axis: int) -> AnyTensor:
        shifted = x - self.peak(x, axes=(axis,))
        return shifted - shifted.exp().sum(axis, keepdims=True).log()

    # The shift that keeps `exp` in range: `max`, except that an empty axis gives -inf and a NaN may be passed over.
    peak = Reduction(rules.reduction(FLOAT), "greater_of", lambda dtype: -math.inf)

    @composed(rules.like_first)
    def layer_norm(self, x: AnyTensor, *, axes: Axes, eps: float) -> AnyTensor:
        centred = x - x.mean(axes, keepdims=True)
        return centred * (1 / ((centred * centred).mean(axes, keepdims=True) + eps).sqrt())

    # As in PyTorch, without the bias, and with a padding for each side.
    conv = Op(windows.conv, windows.plain_conv)
    conv_transpose = Op(windows.conv_transpose, windows.plain_conv_transpose)
    pool = Op(windows.pool, windows.plain_pool)
    lstm = Op(recurrence.lstm, recurrence.plain_lstm)

    @composed(rules.attention)
    def attention(
        self: Any, q: AnyTensor, k: AnyTensor, v: AnyTensor, bias: AnyTensor, length: AnyTensor, *, causal: bool
    ) -> AnyTensor:
        """softmax(q kᵀ + bias) v over the first `length` keys. A bias of -inf hides its key whatever the score."""
        return plain_attention(self, q, k, v, bias, length, causal, lambda weights: weights)


def plain_attention(
    backend: Any,
    q: AnyTensor,
    k: AnyTensor,
    v: AnyTensor,
    bias: AnyTensor,
    length: AnyTensor,
    causal: bool,
    drop: Callable[[AnyTensor], AnyTensor],
) -> AnyTensor:
    """The definition of `attention`. `drop` may scale each weight once their total is known, as dropout does."""
    queries, keys = q.shape[-2], k.shape[-2]
    # Indexing checks 0 <= length <= keys: a negative length is sent past the end, not counted from it.
    length = backend.iota(size=keys + 1)[length.masked_fill(length < 0, keys + 1)][..., None, None]
    key = backend.iota(size=keys)
    hidden = (bias == -math.inf) | (key >= length)
    if causal and not same(queries, 1):
        hidden = hidden | (key > backend.iota(size=queries)[:, None] + (length - queries))
    scores = (q @ k.mT + bias).masked_fill(hidden, -math.inf)
    peak = backend.peak(scores, axes=(scores.ndim - 1,))
    weights = (scores - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(-1, keepdims=True)
    mixed: AnyTensor = drop(weights) @ v.masked_fill(key[:, None] >= length, 0) / total
    return mixed.masked_fill(total == 0, 0)
