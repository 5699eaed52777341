"""What each operation means for complex tensors, in operations on their real and imaginary parts.

This happens above every backend and transform. They see a complex tensor only as it enters `view_as_real` or leaves
`view_as_complex`, so kernels, gradients and batching rules are all for real numbers. A backend may name operations that
it does itself, in `complex_operations`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from monotensor.runtime.errors import DTypeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import DType, bool_, part_dtype
from monotensor.tensors.functions.elementwise import asinh, atan2, cosh, hypot, sinh, where
from monotensor.tensors.functions.numerics import signbit
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.tensor import AnyTensor

_FLAT_TANH = 20  # from here on tanh is 1, even in float64


class Parts(NamedTuple):
    re: AnyTensor
    im: AnyTensor

    @staticmethod
    def of(z: AnyTensor) -> Parts:
        pairs = run(Backend.view_as_real, z)
        return Parts(pairs[..., 0], pairs[..., 1])

    def joined(self) -> AnyTensor:
        return run(
            Backend.view_as_complex, run(Backend.concat, self.re[..., None], self.im[..., None], axis=self.re.ndim)
        )

    @property
    def swapped(self) -> Parts:
        """i conj(z). It turns each hyperbolic function into its circular twin: sin(z) = swapped(sinh(swapped(z)))."""
        return Parts(self.im, self.re)


def _bilinear(product: Callable[[AnyTensor, AnyTensor], AnyTensor], a: Parts, b: Parts) -> Parts:
    return Parts(product(a.re, b.re) - product(a.im, b.im), product(a.re, b.im) + product(a.im, b.re))


def _divide(a: Parts, b: Parts) -> Parts:
    """Smith's method, which squares nothing that could overflow. By zero, each part is divided as a real number is."""
    steep = b.im.abs() > b.re.abs()
    large, small = where(steep, b.im, b.re), where(steep, b.re, b.im)
    first, second = where(steep, a.im, a.re), where(steep, a.re, a.im)
    ratio = small / large.masked_fill(large == 0, 1)
    scale = large + small * ratio
    return Parts((first + second * ratio) / scale, (second - first * ratio) / where(steep, -scale, scale))


def _polar(size: AnyTensor, angle: AnyTensor) -> Parts:
    return Parts(size * angle.cos(), size.masked_fill((angle == 0) & size.isinf(), 1) * angle.sin())


def _exp(z: Parts) -> Parts:
    return _polar(z.re.exp(), z.im)


def _expm1(z: Parts) -> Parts:
    return Parts(z.re.expm1() * z.im.cos() - 2 * (z.im * 0.5).sin() ** 2, _exp(z).im)


def _log(z: Parts, base: float = math.e) -> Parts:
    return Parts(*[x if base == math.e else x / math.log(base) for x in (hypot(*z).log(), atan2(z.im, z.re))])


def _log1p(z: Parts) -> Parts:
    far, whole = hypot(*z) > 0.5, _log(Parts(z.re + 1, z.im))
    x, y = (part.masked_fill(far, 0) for part in z)
    return Parts(where(far, whole.re, 0.5 * (x * (2 + x) + y * y).log1p()), whole.im)


def _sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum, and the other from it, so nothing cancels."""
    left, below = z.re < 0, signbit(z.im)
    large = (0.5 * where(left, -z.re, z.re) + 0.5 * hypot(*z)).sqrt()
    small = 0.5 * z.im / large.masked_fill(large == 0, 1)
    return Parts(where(left, where(below, -small, small), large), where(left, where(below, -large, large), small))


def _pow(z: Parts, w: Parts) -> Parts:
    zero = (z.re == 0) & (z.im == 0)
    re, im = _exp(_bilinear(partial(run, Backend.multiply), w, _log(Parts(z.re.masked_fill(zero, 1), z.im))))
    undefined = zero & ~((w.re > 0) | ((w.re == 0) & (w.im == 0)))
    re, im = (x.masked_fill(zero & (w.re > 0), 0).masked_fill(undefined, math.nan) for x in (re, im))
    itself = zero & (w.re == 1) & (w.im == 0)  # the one power that has a slope at 0
    return Parts(where(itself, z.re, re), where(itself, z.im, im))


def _product(z: Parts, multiplied: Callable[[AnyTensor], AnyTensor], added: Callable[[AnyTensor], AnyTensor]) -> Parts:
    """Sizes multiply, and angles add. A zero has no angle, so a lone one stays a factor, which keeps its gradient."""
    size = hypot(*z)
    zero = size == 0
    angle, rest = added(atan2(z.im, z.re).masked_fill(zero, 0)), multiplied(size.masked_fill(zero, 1))
    lone = (added(zero.astype(size.dtype)) == 1) & rest.isfinite()
    whole = _polar(where(lone, rest, multiplied(size)), angle)
    factor = Parts(*[added(part.masked_fill(~zero, 0)) for part in z])
    apart = _bilinear(partial(run, Backend.multiply), Parts(*[part.masked_fill(~lone, 0) for part in whole]), factor)
    return Parts(where(lone, apart.re, whole.re), where(lone, apart.im, whole.im))


def _sign(z: Parts) -> Parts:
    size = hypot(*z)
    return Parts(*[(part / size.masked_fill(size == 0, 1)).masked_fill(size == 0, 0) for part in z])


def _sinh(z: Parts) -> Parts:
    return Parts(sinh(z.re) * z.im.cos(), cosh(z.re) * z.im.sin())


def _cosh(z: Parts) -> Parts:
    return Parts(cosh(z.re) * z.im.cos(), sinh(z.re) * z.im.sin())


# The next five are Kahan's formulas, which keep the sign of a zero on each branch cut.


def _tanh(z: Parts) -> Parts:
    x, t = z.re.clip(-_FLAT_TANH, _FLAT_TANH), z.im.tan()
    s, secant = sinh(x), 1 + t * t
    return Parts(secant * cosh(x) * s / (1 + secant * s * s), t / (1 + secant * s * s))


def _roots(z: Parts) -> tuple[Parts, Parts]:
    return _sqrt(Parts(1 - z.re, -z.im)), _sqrt(Parts(1 + z.re, z.im))


def _asin(z: Parts) -> Parts:
    a, b = _roots(z)
    return Parts(atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re))


def _acos(z: Parts) -> Parts:
    a, b = _roots(z)
    return Parts(2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re))


def _acosh(z: Parts) -> Parts:
    a, b = _sqrt(Parts(z.re - 1, z.im)), _sqrt(Parts(z.re + 1, z.im))
    return Parts(asinh(a.re * b.re + a.im * b.im), 2 * atan2(a.im, b.re))


def _atanh(z: Parts) -> Parts:
    left = z.re < 0  # it is odd, and on the right the logarithm's argument is positive
    x, y = where(left, -z.re, z.re), z.im
    re = 0.25 * (4 * x / ((1 - x) ** 2 + y * y)).log1p()
    return Parts(where(left, -re, re), 0.5 * atan2(2 * y, (1 - x) * (1 + x) - y * y))


_FUNCTIONS: dict[str, Callable[..., Parts | AnyTensor]] = {
    "divide": _divide,
    "pow": _pow,
    "abs": lambda z: hypot(*z),
    "sign": _sign,
    "equal": lambda a, b: (a.re == b.re) & (a.im == b.im),
    "not_equal": lambda a, b: (a.re != b.re) | (a.im != b.im),
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": partial(_log, base=2),
    "log10": partial(_log, base=10),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _sinh(z.swapped).swapped,
    "cos": lambda z: _cosh(Parts(-z.im, z.re)),
    "tan": lambda z: _tanh(z.swapped).swapped,
    "asin": _asin,
    "acos": _acos,
    "atan": lambda z: _atanh(z.swapped).swapped,
    "asinh": lambda z: _asin(z.swapped).swapped,
    "acosh": _acosh,
    "atanh": _atanh,
}
_BILINEAR = ("multiply", "matmul", "conv", "conv_transpose")
_PART_BY_PART = """
    add subtract negative round where permute broadcast_to strided_slice concat gather unfold dynamic_slice
    dynamic_update_slice sum mean stop_gradient recall
"""
Operand: TypeAlias = "Parts | AnyTensor"


def _converted(backend: Backend, x: Operand, dtype: DType) -> Operand:
    if not isinstance(x, Parts):
        return Parts(x.astype(part_dtype(dtype)), backend.full(shape=x.shape, value=0.0, dtype=part_dtype(dtype)))
    if dtype.kind == "c":
        return Parts(*[part.astype(part_dtype(dtype)) for part in x])
    if dtype == bool_:
        return (x.re != 0) | (x.im != 0)
    raise DTypeError(f"a complex tensor cannot stand for {dtype}, which has no imaginary part; take .real or .abs()")


def _lowered(backend: Backend, op: AnyOp, operands: list[Any], attributes: dict[str, Any]) -> Operand:
    name, combine = op.name, attributes.get("combine")
    if op is Backend.astype:
        return _converted(backend, operands[0], attributes["dtype"])
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*operands)
    if name in _BILINEAR:
        return _bilinear(partial(run, op, **attributes), *operands)
    if op is Backend.prod or (op is Backend.cumulative and combine == "multiply"):
        adding = partial(run, op if combine else Backend.sum, **attributes | ({"combine": "add"} if combine else {}))
        return _product(operands[0], partial(run, op, **attributes), adding)
    if (
        name in _PART_BY_PART.split()
        or op in (Backend.full, Backend.pad)
        or (combine in ("add", "set") and name != "pool")
    ):

        def side(number: int) -> AnyTensor:
            own = dict(attributes)
            if "value" in own:
                own["value"] = (own["value"].real, own["value"].imag)[number]
            if "dtype" in own:
                own["dtype"] = part_dtype(own["dtype"])
            result: AnyTensor = getattr(backend, name)(
                *[x[number] if isinstance(x, Parts) else x for x in operands], **own
            )
            return result

        return Parts(side(0), side(1))
    raise DTypeError(f"{name}{f' ({combine})' * bool(combine)} takes no complex tensors; take .real, .imag or .abs()")


def lower(backend: Backend, op: AnyOp, operands: tuple[AnyTensor, ...], attributes: dict[str, Any]) -> AnyTensor:
    """Carry out an operation that takes or makes complex tensors."""
    if op is Backend.reshape:
        pairs = backend.reshape(backend.view_as_real(*operands), shape=(*attributes["shape"], 2))
        return backend.view_as_complex(pairs)
    result = _lowered(backend, op, [Parts.of(x) if x.dtype.kind == "c" else x for x in operands], attributes)
    return result.joined() if isinstance(result, Parts) else result
