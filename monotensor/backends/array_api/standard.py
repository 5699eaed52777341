"""Operations spelt in the functions of the array API standard, and in nothing else."""

from functools import partial
from typing import Any, TypeAlias

from monotensor.backends.ndarray.movement import check_index
from monotensor.tensors.backend import Spelling, Tailored, Typed
from monotensor.tensors.dtypes import DType

Table: TypeAlias = dict[str, Spelling | Tailored]
Ints: TypeAlias = tuple[int, ...]

_SAME_NAME = """
    add subtract multiply divide floor_divide remainder pow negative abs sign maximum minimum equal not_equal less
    less_equal bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift sqrt exp expm1
    log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh hypot floor ceil trunc round
    where matmul
"""


def check_indices(shape: Ints, *indices: Any) -> None:
    """The standard does not say what an index out of range does, and some libraries clamp or wrap it."""
    if all(0 not in index.shape for index in indices):
        for index, size in zip(indices, shape, strict=False):
            check_index(int(index.min()), size)
            check_index(int(index.max()), size)


def _gather(x: Any, *indices: Any) -> Any:
    check_indices(x.shape, *indices)
    return x[indices]


def _slicer(xp: Any, x: Typed, starts: Ints, steps: Ints, shape: Ints) -> Spelling:
    """Backwards is forwards and then flipped, since PyTorch takes no negative step."""
    ends = [(start, start + step * (count - 1)) for start, step, count in zip(starts, steps, shape, strict=True)]
    spans = [slice(min(pair), max(pair) + 1, abs(step)) for pair, step in zip(ends, steps, strict=True)]
    key = tuple(span if count else slice(0, 0) for span, count in zip(spans, shape, strict=True))
    flipped = tuple(axis for axis, step in enumerate(steps) if step < 0)
    return (lambda x: xp.flip(x[key], axis=flipped)) if flipped else lambda x: x[key]


def _fourier(xp: Any, *parts: Typed, n: int, sign: int, keep: int, mirrored: bool) -> Spelling | None:
    def transform(real: Any, imag: Any = None) -> Any:
        x = real if imag is None else real + 1j * imag
        if mirrored:
            return xp.fft.irfft(x, n=n, norm="forward")[..., :keep]
        x = xp.fft.ifft(x, n=n, norm="forward") if sign > 0 else xp.fft.fft(x, n=n)
        return xp.concat([xp.real(x)[..., :keep], xp.imag(x)[..., :keep]], axis=-1)

    return None if 0 in parts[0].shape else transform


def standard_table(xp: Any, device: Any) -> Table:
    def typed(dtype: DType) -> Any:
        return getattr(xp, dtype.name, dtype)  # the standard names no 16-bit float

    def reduction(name: str) -> Spelling:
        return lambda x, axes: getattr(xp, name)(x, axis=axes, keepdims=True)

    def total(name: str) -> Spelling:
        return lambda x, axes: getattr(xp, name)(x, axis=axes, dtype=x.dtype, keepdims=True)

    def search(name: str) -> Spelling:
        return lambda x, axes: getattr(xp, name)(x, axis=axes[0], keepdims=True)

    def cumulative(x: Typed, axis: int, combine: str) -> Spelling | None:
        name = {"add": "cumulative_sum", "multiply": "cumulative_prod"}.get(combine)
        return None if name is None else partial(getattr(xp, name), axis=axis, dtype=typed(x.dtype))

    return {name: getattr(xp, name) for name in _SAME_NAME.split()} | {
        "full": lambda shape, value, dtype: xp.full(shape, value, dtype=typed(dtype), device=device),
        "iota": lambda size: xp.arange(size, dtype=xp.int64, device=device),
        "astype": lambda x, dtype: xp.astype(x, typed(dtype)),
        "reshape": lambda x, shape: xp.reshape(x, shape),
        "permute": lambda x, axes: xp.permute_dims(x, axes),
        "broadcast_to": lambda x, shape: xp.broadcast_to(x, shape),
        "strided_slice": Tailored(partial(_slicer, xp)),
        "concat": lambda *parts, axis: xp.concat(parts, axis=axis),
        "view_as_real": lambda z: xp.stack([xp.real(z), xp.imag(z)], axis=-1),
        "gather": _gather,
        "cumulative": Tailored(cumulative),
        "fourier": Tailored(partial(_fourier, xp)),
        "sort": lambda x: xp.sort(x, axis=-1),
        "argsort": lambda x, descending: xp.argsort(x, axis=-1, descending=descending, stable=True),
        **{name: total(name) for name in ("sum", "prod")},
        **{name: reduction(name) for name in ("max", "min", "any", "all")},
        **{name: search(name) for name in ("argmax", "argmin")},
    }
