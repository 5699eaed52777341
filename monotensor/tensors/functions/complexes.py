"""Makes complex tensors, and takes them apart. The functions that take one apart also take real tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import Complex, Float, kind_of
from monotensor.tensors.functions.creation import zeros_like
from monotensor.tensors.functions.elementwise import atan2
from monotensor.tensors.functions.operands import Operand, as_float, as_tensor, promoted
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.functions.widening import in_float32, widened
from monotensor.tensors.ops import broadcast_shapes
from monotensor.tensors.plans import planned

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor


def view_as_real(z: Tensor[B, Any, Complex]) -> Tensor[B, Any, Float]:
    """The real and the imaginary part of each element, along a new last axis."""
    return run(Backend.view_as_real, as_tensor(z))


def view_as_complex(pairs: Tensor[B, Any, Float]) -> Tensor[B, Any, Complex]:
    """The inverse of `view_as_real`."""
    return run(Backend.view_as_complex, widened(as_tensor(pairs)))


@planned
@in_float32
def complex(real: Operand, imag: Operand) -> AnyTensor:
    """`real + 1j * imag`, in which an infinite part leaves the other alone."""
    parts = promoted((real, imag), floats=True)
    shape = broadcast_shapes("complex", *[part.shape for part in parts])
    return view_as_complex(stack([part.broadcast_to(shape) for part in parts], -1))


@planned
@in_float32
def polar(size: Operand, angle: Operand) -> AnyTensor:
    """`size * exp(1j * angle)`."""
    r, turn = promoted((size, angle), floats=True)
    return complex(r * turn.cos(), r * turn.sin())


@planned
def real(z: Tensor[B, D, Any]) -> Tensor[B, D, Any]:
    """The real part."""
    x = as_tensor(z)
    return view_as_real(x)[..., 0] if kind_of(x.dtype) is Complex else x


@planned
def imag(z: Tensor[B, D, Any]) -> Tensor[B, D, Any]:
    """The imaginary part, which for a real tensor is zeros."""
    x = as_tensor(z)
    return view_as_real(x)[..., 1] if kind_of(x.dtype) is Complex else zeros_like(x)


@planned
def conj(z: Tensor[B, D, K]) -> Tensor[B, D, K]:
    """The complex conjugate."""
    x = as_tensor(z)
    return complex(real(x), -imag(x)) if kind_of(x.dtype) is Complex else x


@planned
def angle(z: Tensor[B, D, Any]) -> Tensor[B, D, Float]:
    """The angle from the positive real axis, from -π to π."""
    x = as_tensor(z)
    return atan2(imag(x), real(x)) if kind_of(x.dtype) is Complex else atan2(0, as_float(x))


def squared_size(x: AnyTensor) -> AnyTensor:
    """|x|², without a root."""
    return real(x) * real(x) + imag(x) * imag(x) if kind_of(x.dtype) is Complex else x * x
