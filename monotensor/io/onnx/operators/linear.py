"""Matrix products and the determinant."""

import monotensor as mt
from monotensor.io.onnx.registry import operator
from monotensor.tensors.tensor import AnyTensor


@operator("MatMul")
def matmul(a: AnyTensor, b: AnyTensor) -> AnyTensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: AnyTensor,
    b: AnyTensor,
    c: AnyTensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> AnyTensor:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    return (y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)).astype(a.dtype)


@operator("Einsum")
def einsum(*operands: AnyTensor, equation: str) -> AnyTensor:
    return mt.einsum(equation.replace(" ", ""), *operands).astype(operands[0].dtype)


@operator("Det")
def determinant(x: AnyTensor) -> AnyTensor:
    """Gaussian elimination. Each step takes the row with the largest first element, and leaves a smaller matrix."""
    result = mt.ones(x.shape[:-2], x.dtype)
    for size in range(int(x.shape[-1]), 0, -1):
        best = x[..., :1].abs().argmax(-2, keepdims=True)
        pivot = mt.take_along_axis(x, best, -2)
        others = mt.where(mt.arange(size)[:, None] == best, x[..., :1, :], x)[..., 1:, :]
        lead = pivot[..., :1]
        result = result * mt.where(best == 0, lead, -lead)[..., 0, 0]
        x = others[..., 1:] - others[..., :1] / mt.where(lead == 0, 1, lead) * pivot[..., 1:]
    return result
