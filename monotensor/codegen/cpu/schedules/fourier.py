"""The schedule of Fourier transforms: each row is read into working memory, transformed there, and written out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monotensor.codegen.cpu.schedules.butterflies import Complex
from monotensor.codegen.cpu.schedules.reading import Reader
from monotensor.codegen.cpu.schedules.stockham import LARGEST_TABLE, Planes, covering, transform
from monotensor.codegen.cpu.schedules.strips import Strip
from monotensor.codegen.kernels.kinds import Fourier
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.tensors.fourier import roots
from monotensor.tensors.layout import unflatten
from monotensor.tensors.symbolic import Size, minimum, product


@dataclass(frozen=True, eq=False)
class _Row:
    """One row of a kernel's operands and of its result."""

    reader: Reader
    kernel: Fourier
    place: dict[Axis, Size]

    def read(self, strip: Strip) -> Complex:
        point = self.reader.at(self.place, self.kernel.inner, strip)
        real, *imag = map(point.vector, self.kernel.source.parts)
        return Complex(real, imag[0] if imag else real.k.constant(0, real.dtype, strip.lanes))

    def write(self, at: Size, *parts: Value) -> None:
        for number, part in enumerate(parts):
            strip = Strip(number * self.kernel.transform.keep + at, part.lanes)
            self.reader.at(self.place, self.kernel.place, strip).store(part)


def schedule_fourier(k: Builder, reader: Reader, kernel: Fourier) -> Size:
    plan, dtype, shape = kernel.transform, kernel.value.dtype, extents(kernel.axes)
    rows = product(shape)
    together, tasks = plan.together(rows, dtype), plan.tasks(rows, dtype)
    with k.tasks(tasks) as task:
        if plan.fits_stack(dtype):
            x = Planes(k, k.scratch(dtype, plan.room), 0, plan.plane)
        else:  # a run of tasks keeps to one slot, which stays in cache
            x = Planes(k, reader.buffers[-1], k.bind(k.first_task, tasks) * plan.room, plan.plane)
        with k.loop(minimum(together, rows - task * together)) as step:
            index = unflatten(k.bind(k.size(task * together + step), rows), shape)
            place: dict[Axis, Size] = {
                axis: k.bind(k.size(at), axis.extent) for axis, at in zip(kernel.axes, index, strict=True)
            }
            run = _to_real if plan.mirrored else _from_real if plan.halved else _complex
            run(k, _Row(reader, kernel, place), x, x.after(2 * plan.plane))
    return rows * (plan.points * plan.points.bit_length() * 5 // k.target.lanes(dtype))


def _complex(k: Builder, row: _Row, x: Planes, spare: Planes) -> None:
    plan = row.kernel.transform
    _read(k, row, x, plan.n)
    x, _ = transform(k, x, spare, plan.n, plan.sign)
    with covering(k, plan.keep, k.target.lanes(x.buffer.dtype)) as strip:
        terms = x.load(strip.start, strip.lanes)
        row.write(strip.start, terms.real, terms.imag)


def _from_real(k: Builder, row: _Row, x: Planes, spare: Planes) -> None:
    """Transform x[2j] + i x[2j + 1], and untangle the two spectra."""
    plan, given = row.kernel.transform, int(row.kernel.inner.extent)
    _clear(k, x, given // 2, plan.points)
    if given > 1:
        with covering(k, given // 2, k.target.lanes(x.buffer.dtype)) as strip:
            pairs = row.read(Strip(2 * strip.start, 2 * strip.lanes)).real
            x.store(strip.start, Complex(*(k.shuffle(pairs, pairs, range(odd, pairs.lanes, 2)) for odd in (0, 1))))
    if given % 2:
        x.store(given // 2, row.read(Strip(given - 1, 1)))
    x, _ = transform(k, x, spare, plan.points, plan.sign)
    x.store(plan.points, x.load(0))
    for at, terms in _untangled(k, x, plan.points, plan.sign, 0.5):
        row.write(at, terms.real, terms.imag)


def _to_real(k: Builder, row: _Row, x: Planes, spare: Planes) -> None:
    """The steps of `_from_real`, backwards."""
    plan, dtype = row.kernel.transform, x.buffer.dtype
    _read(k, row, spare, plan.points + 1)
    for own_conjugate in (0, plan.points):
        k.store(spare.buffer, spare.start + spare.plane + own_conjugate, k.constant(0, dtype))
    for at, terms in _untangled(k, spare, plan.points, plan.sign, 1):
        x.store(at, terms)
    x, _ = transform(k, x, spare, plan.points, plan.sign)
    with covering(k, plan.points, k.target.lanes(dtype)) as strip:
        pairs, zipped = x.load(strip.start, strip.lanes), range(2 * strip.lanes)
        row.write(2 * strip.start, k.shuffle(pairs.real, pairs.imag, [at // 2 + at % 2 * strip.lanes for at in zipped]))


def _untangled(k: Builder, x: Planes, n: int, sign: int, scale: float) -> Iterator[tuple[Size, Complex]]:
    """With a = x[j] and b = conj x[n - j], term j is (a + b) + t (a - b), and term n - j is conj((a + b) - t (a - b)).

    Here t = sign i exp(sign πi j / n).
    """
    dtype, count = x.buffer.dtype, n // 2 + 1
    period = count if count <= LARGEST_TABLE else math.isqrt(count)
    reach = min(period + k.target.lanes(dtype), count)
    fine = Planes.table(k, dtype, scale * sign * 1j * roots(sign * np.arange(reach), 2 * n))
    coarse = Planes.table(k, dtype, roots(sign * np.arange(0, count, period), 2 * n))
    with covering(k, count, k.target.lanes(dtype)) as strip:
        opposite = n - strip.start - (strip.lanes - 1)
        a, b = x.load(strip.start, strip.lanes), x.load(opposite, strip.lanes).reversed().conjugate()
        even, odd = (a + b).scaled(scale), (a - b) * fine.load(strip.start % period, strip.lanes)
        odd = odd * coarse.load(strip.start // period) if period < count else odd
        yield strip.start, even + odd
        yield opposite, Complex(even.real - odd.real, odd.imag - even.imag).reversed()


def _read(k: Builder, row: _Row, x: Planes, length: int) -> None:
    given = int(row.kernel.inner.extent)
    _clear(k, x, given, length)
    with covering(k, given, k.target.lanes(x.buffer.dtype)) as strip:
        x.store(strip.start, row.read(strip))


def _clear(k: Builder, x: Planes, start: int, stop: int) -> None:
    if start < stop:
        with covering(k, stop - start, k.target.lanes(x.buffer.dtype)) as strip:
            zero = k.constant(0, x.buffer.dtype, strip.lanes)
            x.store(start + strip.start, Complex(zero, zero))
