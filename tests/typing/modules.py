"""What signatures alone give. A line that ends in `# error: code` must be reported, and no other."""

from collections.abc import Callable
from typing import Any, Literal, assert_type, overload

import monotensor as mt
from monotensor import B, Int, Tensor, nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        self.hidden = nn.Linear(4, 4)
        self.offset = mt.State(mt.zeros((1, 4)))

    def forward(self, x: Tensor[B, Literal[2]], *, shift: bool = False) -> Tensor[B, Literal[2]]:
        return nn.relu(self.hidden(x)) if shift else self.offset.value


def in_context(x: Tensor[B, Literal[3]], layer: nn.Linear) -> Tensor[B, Literal[3]]:
    return layer(x)


def wrong_in_context(x: Tensor[B, Literal[2]]) -> Tensor[B, Literal[3]]:
    return Classifier()(x)  # error: return-value


class Overloaded(nn.Module):
    @overload
    def forward(self, x: int) -> int: ...
    @overload
    def forward(self, x: str) -> str: ...
    def forward(self, x: int | str) -> int | str:
        return x


class Logged(Classifier):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


def calls(x: Tensor[B, Literal[2]], y: Tensor[B, Literal[3]], ids: Tensor[B, Literal[2], Int], any_: nn.Module) -> None:
    assert_type(Classifier()(x, shift=True), Tensor[B, Literal[2]])
    assert_type(nn.Linear(4, 4).eval()(y), Tensor[B, Literal[3]])
    assert_type(Overloaded()("a"), str)
    assert_type(any_(x, y), Any)
    layers: list[Callable[[Tensor[B, Literal[2]]], Tensor[B, Literal[2]]]] = [Classifier(), nn.ReLU(), any_]
    layers[0](mt.ones((2, 4)))
    Classifier()(y)  # error: arg-type
    Classifier()(ids)  # error: arg-type
    Classifier()(x, scale=2)  # error: call-arg
    Classifier()()  # error: call-arg
