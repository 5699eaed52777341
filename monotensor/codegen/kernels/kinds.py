"""The kinds of kernel. Each writes `value` to buffer 0 at offset `store`, for every point of its axes."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from monotensor.codegen.kernels.formula import Expr, Write, describe, walk
from monotensor.codegen.kernels.spectra import Transform
from monotensor.codegen.kernels.stencils import Matrix
from monotensor.codegen.kernels.views import Axis
from monotensor.tensors.attention import Masking
from monotensor.tensors.dtypes import DType
from monotensor.tensors.symbolic import Dim, Size, key


@dataclass(frozen=True, eq=False)
class Kernel:
    buffers: tuple[DType, ...]
    value: Expr
    store: Size
    axes: tuple[Axis, ...]

    @property
    def exprs(self) -> dict[str, Expr]:
        return {field.name: x for field in fields(self) if isinstance(x := getattr(self, field.name), Expr)}

    @cached_property
    def writes(self) -> tuple[Write, ...]:
        """Its further results, which are part of `value`."""
        return tuple(expr for expr in walk(self.value) if isinstance(expr, Write))

    @property
    def written(self) -> set[int]:
        """The buffers that it writes. It reads one of them only where it is about to write."""
        return {0, *[write.buffer for write in self.writes]}

    def describe(self, show: Callable[[Size], str] = str) -> str:
        others = [(field.name, getattr(self, field.name)) for field in fields(self)[4:]]
        axes = [*self.axes, *[value for _, value in others if isinstance(value, Axis)]]
        flags = [name for name, value in others if value is True]
        flags += [f"{name}={value}" for name, value in others if isinstance(value, str | Dim | tuple | Masking)]
        head = ", ".join([*[f"{axis} < {show(axis.extent)}" for axis in axes], *flags])
        body = [*describe(self.exprs, show), f"b0[{show(self.store)}] = value"]
        return "\n  ".join([f"{type(self).__name__}({head}):", *body])

    @cached_property
    def key(self) -> str:
        """Equal for kernels that compile to the same code."""
        return self.describe(key)


@dataclass(frozen=True, eq=False)
class Map(Kernel):
    """Independent elements."""


@dataclass(frozen=True, eq=False)
class Reduce(Kernel):
    """`value` holds folds along `inner`. If `store` depends on `inner` too, a whole row is written, as in softmax."""

    inner: Axis


class Tiling(NamedTuple):
    """What tuning chose for a product, on a CPU with these registers."""

    registers: str
    tile_rows: int
    task_tiles: int


@dataclass(frozen=True, eq=False)
class Product(Kernel):
    """The sum of `left * right` along `depth`, with `value` as its epilogue. `axes` are the batch."""

    row: Axis
    column: Axis
    depth: Axis
    left: Expr
    right: Expr
    packed: bool
    turn: Dim | None = None  # the counter of the loop that launches it
    tiling: Tiling | None = None


@dataclass(frozen=True, eq=False)
class Attention(Kernel):
    """Attention, with `value` as its epilogue over `query` and `channel`. `axes` are the batch and the heads."""

    query: Axis
    channel: Axis
    key_axis: Axis
    width: Axis
    q: Expr
    k: Expr
    v: Expr
    bias: Expr
    length: Expr
    causal: bool
    masking: Masking


@dataclass(frozen=True, eq=False)
class Scatter(Kernel):
    """A map in which data decides where each element goes, so that several may meet. They are written in order."""


@dataclass(frozen=True, eq=False)
class RowWise(Kernel):
    """An operation that turns a whole row of `source`, along `inner`, into one of results, along `place`.

    `name` is the operation, and `option` its `combine`, or "ascending" or "descending". The last buffers are scratch.
    """

    inner: Axis
    place: Axis
    source: Expr
    name: str
    option: str
    stage: str = "pieces"  # which of its launches this is: see `scratch.stages`
    turn: Dim | None = None  # the counter of the loop that repeats the stage


@dataclass(frozen=True, eq=False)
class Fourier(Kernel):
    """The transform of each row along `inner`, written along `place`. The parts of `source` are the operands."""

    inner: Axis
    place: Axis
    source: Expr
    transform: Transform


@dataclass(frozen=True, eq=False)
class Depthwise(Kernel):
    """The sum of `x * weight` over the taps. `axes` are the batch, the places, the channel and the taps."""

    x: Expr
    weight: Expr


@dataclass(frozen=True, eq=False)
class Tiles(Kernel):
    """`matrix` applied to both sides of each tile of `source`, whose elements run along `down` and `across`.

    `axes` are the batch, the tile's row and column, and the channel. The result's element goes to `row` and `column`,
    which count within the tile or, if `assembled`, within an image of tiles.
    """

    down: Axis
    across: Axis
    row: Axis
    column: Axis
    source: Expr
    matrix: Matrix
    assembled: bool
