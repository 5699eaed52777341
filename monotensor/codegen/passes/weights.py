"""Lays a narrow weight out for the kernels: in as few bits as its values need, with its scales in groups."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monotensor.codegen.kernels.narrow import FIELDS, PER_WORD, WIDEN
from monotensor.codegen.kernels.views import PACK, UNPACK
from monotensor.codegen.passes.quantized import Quantized, narrowest
from monotensor.codegen.passes.rewrite import Rewriter
from monotensor.tensors.dtypes import DType, bfloat16, is_half
from monotensor.tensors.graph import Node
from monotensor.tensors.tensor import AnyTensor

Array: TypeAlias = NDArray[Any]

_STREAMS = (3, 2)  # far apart, which one core reads from memory faster than it does one; the first that fits the depth
_WORTH_STREAMS = 256 << 10  # bytes
_LEAST_GROUP = 8  # steps of depth: a scale for fewer would take as much room as it saves


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix `(values - zero) * scales`, whose rows are the depth. Each row of scales serves `group` of them."""

    values: Array
    scales: Array
    group: int
    zero: Array | None  # in the same groups, where taking it off the values would cost them bits

    @staticmethod
    def of(t: Rewriter, parts: Quantized) -> Weight | None:
        """None if the kernels have no form for it."""
        values, rank = t.values(parts.values.native), parts.values.ndim
        scales, zero = (np.array(t.values(narrowest(x).native), ndmin=rank, copy=None) for x in parts[1:])
        depth = values.shape[-2]
        group = math.gcd(*_changes(scales), *_changes(zero)) or depth
        if group < min(_LEAST_GROUP, depth) or (values.itemsize > 1 and not is_half(values.dtype)):
            return None
        if values.dtype != np.uint8 and not zero.any():
            return Weight(values, scales[..., ::group, :], group, None)
        half = 8 if group < depth and int(values.max()) - int(values.min()) < 16 else 128  # of the range to stay in
        centred, rest = values.astype(np.int16) - zero, None
        if centred.min() < -half or centred.max() >= half:
            middle = int(values.min()) + half
            centred, rest = values.astype(np.int16) - middle, zero[..., ::group, :].astype(np.int32) - middle
        return Weight(centred.astype(np.int8), scales[..., ::group, :], group, rest)

    @property
    def is_grouped(self) -> bool:
        return bool(self.group < self.values.shape[-2])

    def element(self) -> str:
        small = self.values.dtype == np.int8 and self.values.min() >= -8 and self.values.max() <= 7
        return "int4" if small else self.values.dtype.name


def _changes(array: Array) -> list[int]:
    """The steps of the depth at which any column differs from the step before."""
    differs = (array[..., 1:, :] != array[..., :-1, :]).any((*range(array.ndim - 2), -1))
    return [int(step) + 1 for step in np.flatnonzero(differs)]


def _in_words(values: Array, element: str, streamed: bool) -> Array:
    *batch, depth, columns = values.shape
    count = PER_WORD[element]
    whole = np.pad(values.swapaxes(-1, -2), [*[(0, 0)] * (len(batch) + 1), (0, -depth % count)])
    if element == "int4":
        whole = whole[..., ::2] & 15 | whole[..., 1::2] << 4
    words = np.ascontiguousarray(whole).view(np.int32).swapaxes(-1, -2)
    wanted = _STREAMS if streamed and words.nbytes >= _WORTH_STREAMS else ()
    streams = next((n for n in wanted if depth % (n * count) == 0), 1)
    return words.reshape(*batch, -1, streams, columns).swapaxes(-2, -3)


@dataclass(frozen=True, eq=False)
class Matrix:
    """An array in a program's weights: in "panels", or else by "rows" or by "columns"."""

    stored: Array
    shape: tuple[int, ...]
    layout: str

    @staticmethod
    def of(t: Rewriter, array: Array, layout: str) -> Matrix:
        if layout == "panels":
            return Matrix(t.values(Node(PACK, (t.from_numpy(array).native,), {}, (), array.dtype)), array.shape, layout)
        return Matrix(np.ascontiguousarray(array if layout == "rows" else array.mT), array.shape, layout)

    def view(self, t: Rewriter) -> AnyTensor:
        x = t.from_numpy(self.stored)
        return t.apply(UNPACK, x, shape=self.shape) if self.layout == "panels" else x if self.layout == "rows" else x.mT


@dataclass(frozen=True, eq=False)
class Stored:
    """A weight as a program holds it. Its `cells` are words of `element`s, or without one, the values themselves."""

    cells: Matrix
    element: str | None
    depth: int
    scales: Matrix
    group: int
    offsets: Matrix | None  # the zeros times the scales

    @staticmethod
    def of(t: Rewriter, weight: Weight, element: str | None, layout: str, half_scales: bool, streamed: bool) -> Stored:
        scales, values, offsets = weight.scales, weight.values, None
        *batch, depth, columns = values.shape
        by_group, beside = (*batch, -(-depth // weight.group), columns), layout if weight.is_grouped else "rows"
        if weight.zero is not None:
            offsets = Matrix.of(t, np.broadcast_to(weight.zero.astype(scales.dtype) * scales, by_group), beside)
        if weight.is_grouped:
            scales = np.broadcast_to(scales, by_group)
            if half_scales and np.array_equal(scales.astype(bfloat16()), scales):
                scales = scales.astype(bfloat16())
        cells = Matrix.of(t, values if element is None else _in_words(values, element, streamed), layout)
        return Stored(cells, element, depth, Matrix.of(t, scales, beside), weight.group, offsets)

    def values(self, t: Rewriter, dtype: DType) -> AnyTensor:
        cells = self.cells.view(t)
        return widened(
            t, t.apply(FIELDS, cells, element=self.element, depth=self.depth) if self.element else cells, dtype
        )

    def factors(self, t: Rewriter, dtype: DType) -> AnyTensor | None:
        """The scale of each value, or of each column if they are not in groups. None if all are 1."""
        plain = self.group >= self.depth and (self.scales.stored == 1).all()
        return None if plain else self.spread(t, self.scales, dtype)

    def spread(self, t: Rewriter, by_group: Matrix, dtype: DType) -> AnyTensor:
        if self.group >= self.depth:
            return by_group.view(t)
        *batch, groups, columns = by_group.shape
        spread = by_group.view(t)[..., None, :].broadcast_to((*batch, groups, self.group, columns))
        return widened(t, spread.reshape(*batch, groups * self.group, columns)[..., : self.depth, :], dtype)


def widened(t: Rewriter, x: AnyTensor, dtype: DType) -> AnyTensor:
    return x if x.dtype == dtype else t.apply(WIDEN, x, dtype=dtype)
