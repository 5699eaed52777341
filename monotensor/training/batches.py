"""Cuts arrays into batches, or takes batches from an iterable, the same way whenever an epoch is repeated."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, TypeAlias, final

import numpy as np

from monotensor.optim.checks import check_count
from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dtypes import is_float
from monotensor.tensors.functions.creation import tensor
from monotensor.tensors.functions.operands import is_tensor
from monotensor.tensors.module import Module
from monotensor.tensors.state import Param
from monotensor.tensors.tensor import AnyTensor

Batch: TypeAlias = list[AnyTensor]
Data: TypeAlias = Iterable[Any] | Callable[[int], Iterable[Any]]


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_whole(data: object) -> bool:
    """Whether it is the arrays of all the examples, and not a collection of batches."""
    if isinstance(data, tuple | list) and data:
        return _is_array(data[0]) or (isinstance(data, tuple) and not isinstance(data[0], tuple))
    return _is_array(data)


def _columns(what: str, given: Any) -> list[Any]:
    """An array, or a sequence of them, as a list of arrays."""
    if not _is_array(given) and not isinstance(given, tuple | list):
        raise DTypeError(f"{what} must be a tuple of arrays, such as (inputs, targets), not a {type(given).__name__}")
    columns = [x if is_tensor(x) else np.asarray(x) for x in ([given] if _is_array(given) else given)]
    if unfit := [x.dtype for x in columns if x.dtype.kind not in "biu" and not is_float(x.dtype)]:
        raise DTypeError(f"{what} must hold numbers, but one array is {unfit[0]}; turn labels into class numbers")
    if not columns or not all(x.ndim for x in columns) or not columns[0].shape[0]:
        shapes = [x.shape for x in columns]
        raise ShapeError(f"{what} must have at least one example along the first axis of each array, not {shapes}")
    return columns


def _picked(arrays: list[Any], rows: Any) -> list[Any]:
    return [x[rows.start : rows.stop] if isinstance(rows, range) else x[rows] for x in arrays]


@final
class Shard(list[AnyTensor]):
    """One process's part of a batch of `examples`, of which `own` are its to count."""

    def __init__(self, tensors: Batch, examples: int, own: int) -> None:
        super().__init__(tensors)
        self.examples, self.own = examples, own


@final
class Batches:
    """A data set as it is fed to a model: on the backend of its parameters, and floats with their dtype.

    `part` is the number of this process, and how many share each batch.
    """

    def __init__(
        self,
        data: Data,
        model: Module,
        size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        check_count(batch_size=size)
        if not isinstance(model, Module):
            raise DTypeError(f"the model must be an instance of nn.Module, not {model!r}")
        self._data, self._size, self._shuffle, self._part = data, size, shuffle, part
        self._like = next(iter(model.states(Param).values()), None)
        self._arrays: list[Any] = []
        self.once = isinstance(data, Iterator)
        self.count = len(data) if isinstance(data, Sized) else None  # of batches in an epoch
        self.layout: dict[str, Any] = {}  # what decides which examples each batch has
        if _is_whole(data):
            self._arrays = [np.asarray(x) for x in _columns("the data", data)]
            examples = len(self._arrays[0])
            if any(len(x) != examples for x in self._arrays):
                raise ShapeError(f"the arrays must have one length, not the shapes {[x.shape for x in self._arrays]}")
            self.count = examples // size if drop_last else -(-examples // size)
            self.layout = {
                "examples": examples,
                "batch_size": int(size),
                "batches": self.count,
                "shuffle": bool(shuffle),
            }
        elif isinstance(data, str | Mapping) or not (isinstance(data, Iterable) or callable(data)):
            raise DTypeError(
                "the data must be a tuple of arrays, an iterable of such tuples, or a function from the epoch's "
                f"number to one, not a {type(data).__name__}"
            )

    def fingerprint(self) -> object:
        """Equal for equal data. Of arrays it takes a sample."""
        sample = [x[:: len(x) // 64 + 1] for x in self._arrays]
        return self.count, self.layout, [zlib.crc32(x.tobytes()) for x in sample]

    def epoch(self, number: int, seed: int = 0, skip: int = 0) -> Iterator[Batch]:
        """The batches after the first `skip`. An iterable has given those by the time that this returns."""
        if self._arrays:
            return (self._taken(self._arrays, rows) for rows in self._rows(np.random.default_rng([seed, number]), skip))
        source = iter(self._data if isinstance(self._data, Iterable) else self._data(number))
        next(islice(source, skip, skip), None)
        return (self._taken(_columns("a batch", batch), None) for batch in source)

    def _rows(self, generator: np.random.Generator, skip: int) -> Iterator[Any]:
        examples, count = len(self._arrays[0]), self.count or 0
        order = generator.permutation(examples) if self._shuffle else None
        # Shuffled, the short batch comes first: a model that cannot take it, as batch norm cannot one example, says so
        # before an epoch is spent, and no epoch ends on a noisy update.
        start = examples - count * self._size if self._shuffle else 0
        for at in range(skip, count):
            rows = slice(max(start + at * self._size, 0), start + (at + 1) * self._size)
            yield range(examples)[rows] if order is None else order[rows]

    def _taken(self, arrays: list[Any], rows: Any) -> Batch:
        """This process's part of some rows, or of them all."""
        rank, parts = self._part
        if parts == 1:
            return self._converted(arrays if rows is None else _picked(arrays, rows))
        if any(len(x) != len(arrays[0]) for x in arrays if rows is None):
            raise ShapeError(
                f"to be shared out, a batch's arrays must have one length, not {[x.shape for x in arrays]}"
            )
        rows = range(len(arrays[0])) if rows is None else rows
        own = rows[len(rows) * rank // parts : len(rows) * (rank + 1) // parts]
        # A process without examples still takes the step, on one that counts for nothing.
        return Shard(self._converted(_picked(arrays, own if len(own) else rows[:1])), len(rows), len(own))

    def _converted(self, arrays: list[Any]) -> Batch:
        dtype, backend = (self._like.stored.dtype, self._like.stored.backend) if self._like else (None, None)
        return [tensor(x, dtype if is_float(x.dtype) else None, backend) for x in arrays]
