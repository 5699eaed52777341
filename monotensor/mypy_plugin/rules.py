"""The backend, rank and kind that each function gives, where its signature cannot say so."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from mypy.types import Instance, ProperType, TupleType, TypeVarType

from monotensor.mypy_plugin.facts import Argument, Call, Facts, Kind, Mismatch, Rank, agreed, is_a

Rule: TypeAlias = Callable[[Call], Facts]

NUMBER, BITS, ALL = ("Float", "Int", "Complex"), ("Int", "Bool"), ("Float", "Int", "Bool", "Complex")


def _backend(operands: Sequence[Facts]) -> ProperType | None:
    known = list(dict.fromkeys(x.backend for x in operands if x.backend is not None))
    if len(known) > 1:
        names = [x.type.name if isinstance(x, Instance) else x.name if isinstance(x, TypeVarType) else x for x in known]
        raise Mismatch(f"The operands are on {names[0]} and {names[1]}; move one with .to(backend)")
    return known[0] if known else None


def _broadcast(ranks: Sequence[Rank]) -> Rank:
    """The greatest rank. `D` may be 0, so it is known to be the greatest only beside itself and rank 0."""
    numbers = [rank for rank in ranks if isinstance(rank, int)]
    return max(numbers, default=0) if len(numbers) == len(ranks) else agreed(rank for rank in ranks if rank != 0)


def _promoted(kinds: Sequence[Kind]) -> Kind:
    """The greatest of Bool < Int < Float < Complex. A kind that is not known is taken to be real."""
    if inexact := next((kind for kind in ("Complex", "Float") if kind in kinds), None):
        return inexact
    return "Bool" if set(kinds) == {"Bool"} else agreed(kind for kind in kinds if kind != "Bool")


def _given(gives: Kind, kind: Kind) -> Kind:
    """A result's kind. "Inexact" is Float unless the operand is complex, and "Real" is the operand's unless it is."""
    if gives in ("Inexact", "Real"):
        real, other = ("Float", "Complex") if gives == "Inexact" else (kind, "Float")
        return other if kind == "Complex" else real
    return gives or kind


def _plus(rank: Rank, change: int) -> Rank:
    return rank + change if isinstance(rank, int) else rank if change == 0 else None


def _allowed(kind: Kind, kinds: Sequence[str], subject: str = "The operands") -> Kind:
    if isinstance(kind, str) and kind not in kinds:
        raise Mismatch(f"{subject} must be {' or '.join(kinds)}, not {kind}; convert with .astype()")
    return kind


def _check_axes(axes: Sequence[Argument], rank: Rank) -> None:
    if not isinstance(rank, int):
        return
    if len(axes) > rank:
        raise Mismatch(f"Too many axes for a tensor of rank {rank}")
    for axis in (argument.literal() for argument in axes):
        if isinstance(axis, int) and not -rank <= axis < rank:
            raise Mismatch(f"Axis {axis} is out of range for rank {rank}")


def _combined(operands: Sequence[Facts]) -> Facts:
    return Facts(_backend(operands), _broadcast([x.rank for x in operands]), _promoted([x.kind for x in operands]))


def elementwise(call: Call, *, takes: Sequence[str] = ALL, gives: Kind = None) -> Facts:
    result = _combined([call[at].facts for at in range(3) if not call[at].is_none])
    _allowed(result.kind, takes)
    return replace(result, kind=_given(gives, result.kind))


def select(call: Call, *, condition: int) -> Facts:
    """The condition has a say in the backend and the rank, but not in the kind."""
    return _combined([replace(call[at].facts, kind="Bool") if at == condition else call[at].facts for at in range(3)])


def matmul(call: Call) -> Facts:
    operands = [call[0].facts, call[1].facts]
    match [x.rank for x in operands]:
        case [0, _] | [_, 0]:
            raise Mismatch("matmul needs operands with axes, not one of rank 0; multiply with *")
        case [1, other] | [other, 1]:
            rank = _plus(other, -1)
        case [2, other] | [other, 2]:
            rank = other
        case [int(left), int(right)]:
            rank = max(left, right)
        case _:
            rank = None  # even for D @ D, which has rank 0 where D is 1
    result = _combined(operands)
    return Facts(result.backend, rank, _allowed(result.kind, NUMBER))


def _without_axes(call: Call) -> Rank:
    rank, axes = call[0].facts.rank, call.sizes("axis")
    if axes is None:
        return None
    _check_axes(axes, rank)
    return _plus(rank, -len(axes))


def reduction(call: Call, *, gives: Kind = None) -> Facts:
    x, keeps = call[0].facts, call["keepdims"].literal(False)
    reduced = 0 if call["axis"].is_none else _without_axes(call)
    return Facts(x.backend, None if keeps is None else x.rank if keeps else reduced, _given(gives, x.kind))


def total(call: Call) -> Facts:
    """A reduction that counts bools as integers."""
    result = reduction(call)
    return replace(result, kind=_promoted([result.kind, "Int"]))


def along_axis(call: Call, *, gives: Kind = None) -> Facts:
    x = call[0].facts
    _check_axes([call["axis"]], x.rank)
    return replace(x, kind=_given(gives, x.kind))


def _shape_rank(call: Call) -> Rank:
    """The length of `shape=`. That of `x.shape` is the rank of `x`, even a generic one."""
    sizes = call.sizes("shape")
    return call.owner_of("shape").rank if sizes is None else len(sizes)


def reshape(call: Call) -> Facts:
    return replace(call[0].facts, rank=_shape_rank(call))


def permute(call: Call) -> Facts:
    x, axes = call[0].facts, call.sizes("axes")
    if axes and isinstance(x.rank, int) and len(axes) != x.rank:
        raise Mismatch(f"A permutation of rank {x.rank} needs {x.rank} axes, not {len(axes)}; swapaxes exchanges two")
    return x


def squeeze(call: Call) -> Facts:
    return replace(call[0].facts, rank=None if call["axis"].is_none else _without_axes(call))


def _with_axis(x: Facts, axis: Argument) -> Facts:
    _check_axes([axis], rank := _plus(x.rank, 1))
    return replace(x, rank=rank)


def expand_dims(call: Call) -> Facts:
    return _with_axis(call[0].facts, call["axis"])


def flatten(call: Call) -> Facts:
    x, start, end = call[0].facts, call["start"].literal(0), call["end"].literal(-1)
    if not isinstance(start, int) or not isinstance(end, int):
        return replace(x, rank=None)
    if not isinstance(x.rank, int):
        return replace(x, rank=start - end if start >= 0 > end else None)  # `start` axes, one, and `-end - 1` more
    rank = max(x.rank, 1)
    if not (-rank <= start < rank and -rank <= end < rank and start % rank <= end % rank):
        raise Mismatch(f"Cannot flatten axes {start} to {end} of a tensor of rank {x.rank}")
    return replace(x, rank=rank - (end % rank - start % rank))


def _joined(call: Call) -> Facts:
    """All parts have one rank, so a single known part settles it."""
    parts = call.tensors(0) or [Facts()]
    numbers = sorted({x.rank for x in parts if isinstance(x.rank, int)})
    if len(numbers) > 1:
        raise Mismatch(f"Cannot join tensors of ranks {numbers[0]} and {numbers[1]}")
    generic = agreed(x.rank for x in parts if x.rank is not None)
    return replace(_combined(parts), rank=numbers[0] if numbers else generic)


def concat(call: Call) -> Facts:
    result = _joined(call)
    _check_axes([call["axis"]], result.rank)
    return result


def stack(call: Call) -> Facts:
    return _with_axis(_joined(call), call["axis"])


def _gathered(x: Facts, change: int, indices: Sequence[Facts]) -> Facts:
    """`x` after `change` axes are added, and then the broadcast axes of the indices."""
    for index in indices:
        _allowed(index.kind, ("Int",), "Indices")
    kept, new = _plus(x.rank, change), _broadcast([index.rank for index in indices])
    rank = _plus(x.rank, change + new) if isinstance(new, int) else new if kept == 0 else None
    return Facts(_backend([x, *indices]), rank, x.kind)


def getitem(call: Call) -> Facts:
    x, key = call[0].facts, call[1]
    several = isinstance(key.type, TupleType) or is_a(key.type, "builtins.tuple")
    items = call.items(key) if several else [key]
    if items is None:
        return replace(x, rank=None)
    used = [item for item in items if not item.is_none and not is_a(item.type, "types.EllipsisType")]
    indices = [item.facts for item in used if not is_a(item.type, "builtins.slice")]
    # An item of unknown kind may be a slice or `None`, and a mask may span several axes.
    if any(index.kind in (None, "Bool") for index in indices):
        return replace(x, rank=None)
    if isinstance(x.rank, int) and len(used) > x.rank:
        raise Mismatch(f"Too many indices for a tensor of rank {x.rank}")
    return _gathered(x, sum(item.is_none for item in items) - len(indices), indices)


def rows(call: Call) -> Facts:
    if call[0].facts.rank == 0:
        raise Mismatch("A tensor of rank 0 has no rows to iterate over")
    return _gathered(call[0].facts, -1, [])


def take(call: Call) -> Facts:
    x, axis = call[0].facts, call["axis"]
    _check_axes([] if axis.is_none else [axis], x.rank)
    rank = 1 if axis.is_none else x.rank if axis.facts.rank == 0 else None
    return _gathered(replace(x, rank=rank), -1, [call[1].facts])


def running(call: Call, *, least: Kind = "Bool") -> Facts:
    """Along an axis, or along the flattened tensor."""
    x = replace(call[0].facts, rank=1) if call["axis"].is_none else along_axis(call)
    return replace(x, kind=_promoted([x.kind, least]))


def ranked(call: Call, *, change: int = 0, rank: Rank = None, gives: Kind = None) -> Facts:
    """The first operand with `change` more axes, or with a fixed rank."""
    x = call[0].facts
    if isinstance(x.rank, int) and x.rank + change < 0:
        raise Mismatch(f"Too many axes for a tensor of rank {x.rank}")
    return Facts(x.backend, _plus(x.rank, change) if rank is None else rank, _given(gives, x.kind))


def pair(call: Call, *, rank: Rank = None, gives: Kind = None) -> Facts:
    """Two operands that broadcast, followed by options."""
    result = _combined([call[0].facts, call[1].facts])
    return Facts(result.backend, result.rank if rank is None else rank, gives or result.kind)


def one_hot(call: Call) -> Facts:
    _allowed(call[0].facts.kind, ("Int",), "Indices")
    return replace(ranked(call, change=1), kind=call.dtype("Float"))


def tile(call: Call) -> Facts:
    x, counts = call[0].facts, call.sizes("repetitions")
    return replace(x, rank=None if counts is None else _broadcast([x.rank, len(counts)]))


def unflatten(call: Call) -> Facts:
    x, sizes = along_axis(call), call.sizes("sizes")
    return replace(x, rank=None if sizes is None else _plus(x.rank, len(sizes) - 1))


def convert(call: Call) -> Facts:
    x = call[0].facts
    return replace(x, kind=call.dtype(x.kind))


def tensor(call: Call) -> Facts:
    return replace(convert(call), backend=None)


def filled(call: Call) -> Facts:
    value = call["fill_value"]
    return Facts(None, _shape_rank(call), call.dtype("Float" if value.is_none else value.facts.kind))


def arange(call: Call) -> Facts:
    return Facts(None, 1, call.dtype(_promoted(["Int", elementwise(call).kind])))


def embedding(call: Call) -> Facts:
    indices = call[0].facts
    return Facts(indices.backend, _plus(indices.rank, 1), "Float")


def sequential(call: Call) -> Facts:
    """The layers' types are not kept, so all that is known is that a tensor stays on its backend."""
    return Facts(call[0].facts.backend)


_TABLE: dict[str, Rule] = {
    "add multiply maximum minimum clip": elementwise,
    "subtract floor_divide remainder pow negative sign": partial(elementwise, takes=NUMBER),
    "abs": partial(elementwise, takes=NUMBER, gives="Real"),
    "divide reciprocal sqrt rsqrt exp expm1 log log1p log2 log10": partial(elementwise, gives="Inexact"),
    "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh": partial(elementwise, gives="Inexact"),
    "atan2 hypot": partial(elementwise, gives="Float"),
    "bitwise_and bitwise_or bitwise_xor bitwise_invert": partial(elementwise, takes=BITS),
    "bitwise_left_shift bitwise_right_shift": partial(elementwise, takes=("Int",)),
    "equal not_equal less less_equal greater greater_equal": partial(elementwise, gives="Bool"),
    "logical_and logical_or logical_xor": partial(elementwise, gives="Bool"),
    "where": partial(select, condition=0),
    "masked_fill": partial(select, condition=1),
    "matmul": matmul,
    "sum prod": total,
    "max min": reduction,
    "mean": partial(reduction, gives="Inexact"),
    "var std": partial(reduction, gives="Float"),
    "any all": partial(reduction, gives="Bool"),
    "argmax argmin": partial(reduction, gives="Int"),
    "softmax log_softmax": partial(along_axis, gives="Float"),
    "reshape broadcast_to": reshape,
    "permute_dims": permute,
    "squeeze": squeeze,
    "expand_dims": expand_dims,
    "flatten": flatten,
    "concat": concat,
    "stack": stack,
    "take": take,
    "astype bitcast full_like zeros_like ones_like": convert,
    "tensor": tensor,
    "full zeros ones": filled,
    "arange": arange,
    "eye": lambda call: Facts(None, 2, call.dtype("Float")),
    "logaddexp copysign lerp": partial(elementwise, gives="Float"),
    "fmod": partial(elementwise, takes=NUMBER),
    "isclose": partial(pair, gives="Bool"),
    "allclose": partial(pair, rank=0, gives="Bool"),
    "cross kron": pair,
    "outer": partial(pair, rank=2),
    "logsumexp norm median": partial(reduction, gives="Float"),
    "count_nonzero": partial(reduction, gives="Int"),
    "cumsum cumprod": partial(running, least="Int"),
    "cummax cummin repeat": running,
    "diagonal": partial(ranked, change=-1),
    "unfold diag_embed": partial(ranked, change=1),
    "masked_select": partial(ranked, rank=1),
    "argwhere": partial(ranked, rank=2, gives="Int"),
    "one_hot": one_hot,
    "tile": tile,
    "unflatten": unflatten,
}
FUNCTIONS = {name: rule for names, rule in _TABLE.items() for name in names.split()}

# No rule of an operator depends on the order of its operands, so the reflected method shares it.
_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip
_ALIASES = {
    "__eq__": "equal", "__ne__": "not_equal", "__lt__": "less", "__le__": "less_equal", "__gt__": "greater",
    "__ge__": "greater_equal", "__neg__": "negative", "__abs__": "abs", "__invert__": "bitwise_invert",
    "unsqueeze": "expand_dims", "permute": "permute_dims", "transpose": "permute_dims",
    "amax": "max", "amin": "min", "clamp": "clip", "expand": "reshape", "repeat_interleave": "repeat",
}  # fmt: skip
METHODS: dict[str, Rule] = {
    **FUNCTIONS,
    **{method: FUNCTIONS[name] for method, name in _ALIASES.items()},
    **{f"__{side}{method}__": FUNCTIONS[name] for method, name in _OPERATORS.items() for side in ("", "r")},
    "__getitem__": getitem,
    "__iter__": rows,
}

LAYERS: dict[str, Rule] = {"Embedding": embedding, "Sequential": sequential}
