"""Wrong annotations and uses. A line that ends in `# error: code` must be reported, and no other."""

from typing import Any, Literal, TypeAlias, TypeVar, assert_type, cast

import monotensor as mt
from monotensor import B, Bool, D, Int, K, Tensor, nn

Other = TypeVar("Other", bound=mt.Backend)
Matrix: TypeAlias = "Tensor[B, 2]"

negative: "Tensor[Any, -1]"  # error: tensor


def spellings(x: Tensor[B, 2], quoted: "Tensor[B, 2]", alias: "Matrix[B]", bare: Tensor) -> None:
    assert_type(x, Tensor[B, Literal[2], mt.Float])
    assert_type(quoted, Tensor[B, 2])
    assert_type(alias, Tensor[B, 2])
    assert_type(cast(Tensor[B, 3], bare), Tensor[B, 3])


def wrong_rank(x: Tensor[B, 2]) -> Tensor[B, 2]:
    return x.sum(0)  # error: return-value


def wrong_kind(x: Tensor[B, 2]) -> Tensor[B, 2]:
    return x > 0  # error: return-value


def wrong_backend(x: Tensor[mt.NdArray, 2], y: Tensor[B, 2]) -> Tensor[B, 2]:
    return x * 2  # error: return-value


def wrong_rank_through_a_layer(x: Tensor[B, 3], y: Tensor[B, 1], layer: nn.Linear) -> Tensor[B, 2]:
    return y + nn.relu(layer(x))  # error: return-value


def mixed_backends(x: Tensor[B, 2], y: Tensor[Other, 2]) -> None:
    x + y  # error: tensor
    x @ y  # error: tensor
    mt.concat([x, y])  # error: tensor
    mt.where(x > 0, 0, y)  # error: tensor
    assert_type(x + y.to(x.backend), Tensor[B, 2])


def shapes(x: Tensor[B, 2], unknown: Tensor[B, Any]) -> None:
    _, _ = x.shape
    _, _, _ = unknown.shape
    _, _, _ = x.shape  # error: misc
    for row in x:
        assert_type(row, Tensor[B, 1])


def generic_kind(x: Tensor[B, D, K]) -> None:
    assert_type(x * x, Tensor[B, D, K])
    assert_type(x.max(), Tensor[B, 0, K])
    assert_type(x / 2, Tensor[B, D])
    assert_type(x + 1, Tensor[B, D, Any])


def not_known(x: Tensor[B, 3], flag: bool, axis: int | None, sizes: list[int], key: Any, dtype: str) -> None:
    assert_type(x.sum(0, keepdims=flag), Tensor[B, Any])
    assert_type(x.sum(axis), Tensor[B, Any])
    assert_type(x.sum(**key), Tensor[B, Any])
    assert_type(x.sum(*key), Tensor[B, Any])
    assert_type(x.reshape(sizes), Tensor[B, Any])
    assert_type(x.reshape(2, *sizes), Tensor[B, Any])
    assert_type(x.reshape(key), Tensor[B, Any])
    assert_type(x[key], Tensor[B, Any])
    assert_type(x[0, key], Tensor[B, Any])
    assert_type(x[(0, *sizes)], Tensor[B, Any])
    assert_type(x[tuple(sizes)], Tensor[B, Any])
    assert_type(x[0 if flag else None], Tensor[B, Any])
    assert_type(x.take(0, axis), Tensor[B, Any])
    assert_type(x.astype(dtype), Tensor[B, 3, Any])
    assert_type(mt.add(x, key), Tensor[B, Any])


def promoted_result(x: Tensor[B, 1, Int], mask: Tensor[B, 2, Bool]) -> Tensor[B, 2]:
    return mt.masked_fill(x, mask, 0.5)


class Words(nn.Embedding):
    pass


class Bag(nn.Embedding):
    def forward(self, indices: Tensor[B, Any, Int]) -> Tensor[B, 1]:
        return self.weight.value[indices.flatten()].sum(0)


def subclasses(ids: Tensor[B, 2, Int], x: Tensor[B, 2]) -> None:
    assert_type(Words(3, 4)(ids), Tensor[B, 3])
    assert_type(Bag(3, 4)(ids), Tensor[B, 1])
    Words(3, 4)(x)  # error: arg-type
