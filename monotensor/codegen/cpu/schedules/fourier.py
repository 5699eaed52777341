"""The schedule of Fourier transforms: each row is read into working memory, transformed there, and written out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monotensor.codegen.cpu.schedules.butterflies import Complex
from monotensor.codegen.cpu.schedules.stockham import LARGEST_TABLE, Planes, covering, transform, transform_rows
from monotensor.codegen.kernels.kinds import Fourier
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import Strip
from monotensor.tensors.fourier import roots
from monotensor.tensors.layout import unflatten
from monotensor.tensors.symbolic import Size, ceil_div, minimum, product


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
    plan, dtype, rows = kernel.transform, kernel.value.dtype, product(extents(kernel.axes))
    together, tasks = plan.together(rows, dtype), plan.tasks(rows, dtype)
    with k.tasks(tasks) as task:
        if plan.fits_stack(dtype):
            x = Planes(k, k.scratch(dtype, plan.room), 0, plan.plane)
        else:  # a run of tasks keeps to one slot, which stays in cache
            x = Planes(k, reader.buffers[-1], k.bind(k.first_task, tasks) * plan.room, plan.plane)
        spare, count = x.after(2 * plan.plane), minimum(together, rows - task * together)
        with k.loop(ceil_div(count, plan.stacked)) as step:
            first = task * together + step * plan.stacked
            live = minimum(plan.stacked, rows - first) if plan.stacked > 1 else 1
            for row, start in _rows(k, reader, kernel, first, live):
                if plan.mirrored:
                    _read_half_spectrum(k, row, x.after(start), spare.after(start))
                elif plan.halved:
                    _read_pairs(k, row, x.after(start))
                else:
                    _read(k, row, x.after(start), plan.n)
            if plan.stacked > 1:
                result = transform_rows(k, x, spare, plan.points, plan.sign, plan.stacked, plan.pitch)
            else:
                result = transform(k, x, spare, plan.points, plan.sign)
            if plan.halved and not plan.mirrored:  # ahead of its use, since a vector load would wait for the store
                with k.loop(live) as at:
                    result.store(at * plan.pitch + plan.points, result.load(at * plan.pitch))
            write = _write_pairs if plan.mirrored else _write_half_spectrum if plan.halved else _write
            for row, start in _rows(k, reader, kernel, first, live):
                write(k, row, result.after(start))
    return rows * (plan.points * plan.points.bit_length() * 5 // k.target.lanes(dtype))


def _rows(k: Builder, reader: Reader, kernel: Fourier, first: Size, count: Size) -> Iterator[tuple[_Row, Size]]:
    """A loop over some rows, with the start of each in working memory."""
    shape = extents(kernel.axes)
    with k.loop(count) as step:
        index = unflatten(k.bind(k.size(first + step), product(shape)), shape)
        place = [k.bind(k.size(at), size) for at, size in zip(index, shape, strict=True)]
        yield _Row(reader, kernel, dict(zip(kernel.axes, place, strict=True))), step * kernel.transform.pitch


def _read(k: Builder, row: _Row, x: Planes, length: int) -> None:
    given = int(row.kernel.inner.extent)
    _clear(k, x, given, length)
    with covering(k, given, k.target.lanes(x.buffer.dtype)) as strip:
        x.store(strip.start, row.read(strip))


def _write(k: Builder, row: _Row, x: Planes) -> None:
    with covering(k, row.kernel.transform.keep, k.target.lanes(x.buffer.dtype)) as strip:
        terms = x.load(strip.start, strip.lanes)
        row.write(strip.start, terms.real, terms.imag)


def _read_pairs(k: Builder, row: _Row, x: Planes) -> None:
    """A real row r as r[2j] + i r[2j + 1], whose transform holds two spectra, tangled."""
    given = int(row.kernel.inner.extent)
    _clear(k, x, given // 2, row.kernel.transform.points)
    if given > 1:
        with covering(k, given // 2, k.target.lanes(x.buffer.dtype)) as strip:
            pairs = row.read(Strip(2 * strip.start, 2 * strip.lanes)).real
            x.store(strip.start, Complex(*(k.shuffle(pairs, pairs, range(odd, pairs.lanes, 2)) for odd in (0, 1))))
    if given % 2:
        x.store(given // 2, row.read(Strip(given - 1, 1)))


def _write_pairs(k: Builder, row: _Row, x: Planes) -> None:
    with covering(k, row.kernel.transform.points, k.target.lanes(x.buffer.dtype)) as strip:
        pairs, zipped = x.load(strip.start, strip.lanes), range(2 * strip.lanes)
        row.write(2 * strip.start, k.shuffle(pairs.real, pairs.imag, [at // 2 + at % 2 * strip.lanes for at in zipped]))


def _read_half_spectrum(k: Builder, row: _Row, x: Planes, spare: Planes) -> None:
    plan = row.kernel.transform
    _read(k, row, spare, plan.points + 1)
    for own_conjugate in (0, plan.points):
        k.store(spare.buffer, spare.start + spare.plane + own_conjugate, k.constant(0, x.buffer.dtype))
    for at, terms in _untangled(k, spare, plan.points, plan.sign, 1):
        x.store(at, terms)


def _write_half_spectrum(k: Builder, row: _Row, x: Planes) -> None:
    plan = row.kernel.transform
    for at, terms in _untangled(k, x, plan.points, plan.sign, 0.5):
        row.write(at, terms.real, terms.imag)


def _untangled(k: Builder, x: Planes, n: int, sign: int, scale: float) -> Iterator[tuple[Size, Complex]]:
    """With a = x[j] and b = conj x[n - j], term j is (a + b) + t (a - b), and term n - j is conj((a + b) - t (a - b)).

    Here t = sign i exp(sign πi j / n).
    """
    dtype, count = x.buffer.dtype, (n + 1) // 2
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
    if n % 2 == 0:  # in the middle, t = -1
        yield n // 2, x.load(n // 2).conjugate().scaled(2 * scale)


def _clear(k: Builder, x: Planes, start: int, stop: int) -> None:
    if start < stop:
        with covering(k, stop - start, k.target.lanes(x.buffer.dtype)) as strip:
            zero = k.constant(0, x.buffer.dtype, strip.lanes)
            x.store(start + strip.start, Complex(zero, zero))
