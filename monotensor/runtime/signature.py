"""The manifest of a program, and the checks that turn whatever a caller passes into the arrays that it takes."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from .abi import DTYPES
from .errors import DTypeError, ShapeError
from .trees import Tree, leaves_like

Array: TypeAlias = NDArray[Any]


class ArrayInfo(TypedDict):
    name: str
    dtype: str
    shape: list[int | str]  # an input's string names a size; an output's is a formula, for people to read


class StateInfo(ArrayInfo):
    offset: int


class Signature(TypedDict):
    name: str
    parameters: dict[str, Tree]
    returns: Tree
    sizes: list[str]
    guards: list[str]
    inputs: list[ArrayInfo]
    outputs: list[ArrayInfo]
    stateful: bool


class Manifest(TypedDict):
    """A new session's state is `initial_bytes` of the weights from `initial_offset`, and zeros after that."""

    format: int
    precision: str | None  # the lower one that was asked for
    entries: list[Signature]
    state: list[StateInfo]
    state_bytes: int
    weight_bytes: int
    initial_offset: int
    initial_bytes: int


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (it gives NumPy that name)
    return np.dtype(name)


def state_views(manifest: Manifest, state: NDArray[np.uint8]) -> dict[str, Array]:
    return {
        info["name"]: np.ndarray(
            [int(size) for size in info["shape"]], dtype_named(info["dtype"]), state, info["offset"]
        )
        for info in manifest["state"]
    }


def bind_arguments(signature: Signature, args: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    """The leaves of the arguments, in the order of the inputs."""
    parameters = signature["parameters"]
    given = dict(zip(parameters, args, strict=False))
    problems = [f"got {len(args)} arguments"] * (len(args) > len(parameters))
    problems += [
        f"got {name!r} twice" if name in given else f"has no {name!r}"
        for name in named
        if name in given or name not in parameters
    ]
    given |= named
    problems += [f"is missing {name!r}" for name, tree in parameters.items() if name not in given and tree is not None]
    if problems:
        raise DTypeError(f"{signature['name']}({', '.join(parameters)}) {', and '.join(problems)}")
    return [leaf for name, tree in parameters.items() for leaf in leaves_like(tree, given.get(name), name)]


def _shown(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def _is_literal(value: object) -> bool:
    if isinstance(value, list | tuple | range):
        return not any(getattr(item, "ndim", 0) for item in value)
    return isinstance(value, int | float | complex) and not hasattr(value, "dtype")


def as_array(value: Any, info: ArrayInfo) -> Array:
    """A contiguous, aligned array of exactly the wanted dtype, without changing any value."""
    name, wanted = info["name"], dtype_named(info["dtype"])
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):  # `np.ma` takes 8 ms to import
        raise DTypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(...)")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{name} must be an array, but its rows differ in length") from error
    if array.dtype != wanted and array.dtype.name != wanted.name:
        # Python's numbers have no width of their own.
        literal = _is_literal(value) and (
            not array.size or array.dtype.kind + wanted.kind in ("ff", "if", "fV", "iV", "cc", "fc", "ic")
        )
        if not literal and not (array.dtype.kind in "iu" and wanted.kind in "iu"):
            got = array.dtype if array.dtype.name in DTYPES else f"a {type(value).__name__} of {array.dtype}"
            raise DTypeError(f"{name} must be {wanted}, not {got}; convert it with np.asarray({name}, '{wanted}')")
        for extreme in (int(array.min()), int(array.max())) if wanted.kind in "iu" and array.size else ():
            if not np.iinfo(wanted).min <= extreme <= np.iinfo(wanted).max:
                raise DTypeError(f"{name} must be {wanted}, which cannot hold its value {extreme}")
    array = np.asarray(array, wanted, "C")
    return (array if array.flags.aligned else array.copy()).view(wanted)


def bind_sizes(signature: Signature, arrays: Sequence[Any]) -> dict[str, int]:
    """The run-time sizes that the inputs' shapes give."""
    sizes: dict[str, int] = {}
    origin: dict[str, str] = {}
    for array, info in zip(arrays, signature["inputs"], strict=True):
        name, shape = info["name"], info["shape"]
        pairs = list(zip(shape, array.shape, strict=False))
        if array.ndim != len(shape) or any(isinstance(wanted, int) and wanted != got for wanted, got in pairs):
            raise ShapeError(f"{name} must have shape {_shown(shape)}, not {array.shape}")
        for size, got in pairs:
            if isinstance(size, str) and sizes.setdefault(size, got) != got:
                because = f"{size} is {sizes[size]} in {origin[size]}"
                raise ShapeError(f"{name} must have shape {_shown(shape)}, not {array.shape}: {because}")
            origin.setdefault(str(size), name)
    return sizes


def check_output(given: Any, info: ArrayInfo, shape: tuple[int, ...]) -> None:
    if not isinstance(given, np.ndarray) or given.dtype.name != info["dtype"]:
        got = getattr(given, "dtype", "") if isinstance(given, np.ndarray) else type(given).__name__
        raise DTypeError(f"out= for {info['name']} must be a NumPy array of {info['dtype']}, not {got}")
    if given.shape != shape:
        raise ShapeError(f"out= for {info['name']} must have shape {shape}, not {given.shape}")
    if not given.flags.writeable:
        raise DTypeError(f"out= for {info['name']} is read-only; pass an array that can be written")
