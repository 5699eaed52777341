"""The rules of update, with PyTorch's arguments, names of state and numbers."""

import math
from collections.abc import Sequence
from typing import Unpack, final

from monotensor.optim.checks import check_range
from monotensor.optim.optimizer import Optimizer, Params, Shared, Update
from monotensor.runtime.errors import OptionError
from monotensor.tensors.functions.creation import ones_like
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.state import State
from monotensor.tensors.tensor import AnyTensor


def _averaged(average: State, value: AnyTensor, decay: float) -> AnyTensor:
    """Move a running average toward a value."""
    average.value = moved = decay * average.value + (1 - decay) * value
    return moved


def _weight_so_far(decay: float, counts: AnyTensor) -> AnyTensor:
    """1 - decay ** counts, without the cancellation."""
    return -(counts * math.log(decay)).expm1() if decay else ones_like(counts)


@final
class SGD(Optimizer):
    """Gradient descent, with momentum if that is not 0."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self.momentum, self.dampening, self.weight_decay, self.nesterov = momentum, dampening, weight_decay, nesterov
        super().__init__(params, lr, **shared)

    def check(self) -> None:
        check_range(momentum=self.momentum, dampening=self.dampening, weight_decay=self.weight_decay)
        if self.nesterov and (self.dampening or not self.momentum):
            raise OptionError("nesterov needs a momentum above 0, and no dampening")

    def moments(self) -> dict[str, float]:
        return {"momentum_buffer": 0} if self.momentum else {}

    def factors(self, rate: AnyTensor, counts: AnyTensor) -> Sequence[AnyTensor]:
        """The share of the gradient that joins the velocity. The first is never dampened."""
        return [where(counts > 1, 1 - self.dampening, ones_like(counts))] if self.dampening else []

    def updated(self, update: Update) -> AnyTensor:
        grad = self.decayed(update)
        if self.momentum:
            velocity = self.moment("momentum_buffer", update)
            push = update.factors[0] * grad if self.dampening else grad
            velocity.value = self.momentum * velocity.value + push
            grad = grad + self.momentum * velocity.value if self.nesterov else velocity.value
        return update.value - update.rate * grad


class Adam(Optimizer):
    """Steps by the running mean of the gradient over the root of its running mean square."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self.betas, self.eps, self.weight_decay, self.amsgrad = betas, eps, weight_decay, amsgrad
        self.decoupled_weight_decay = decoupled_weight_decay
        super().__init__(params, lr, **shared)

    def check(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise OptionError(f"betas must be two numbers, such as (0.9, 0.999), not {self.betas!r}")
        check_range(1, beta1=self.betas[0], beta2=self.betas[1])
        check_range(eps=self.eps, weight_decay=self.weight_decay)

    def moments(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0} | ({"max_exp_avg_sq": 0.0} if self.amsgrad else {})

    def factors(self, rate: AnyTensor, counts: AnyTensor) -> Sequence[AnyTensor]:
        """Both averages start at 0, so: rate (m / a) / (√(v / b) + eps) = (rate √b / a) m / (√v + eps √b)."""
        first, second = (_weight_so_far(beta, counts) for beta in self.betas)
        return rate / first * second.sqrt(), self.eps * second.sqrt()

    def updated(self, update: Update) -> AnyTensor:
        value, grad, (size, eps) = update.value, update.grad, update.factors
        if not self.decoupled_weight_decay:
            grad = self.decayed(update)
        elif self.weight_decay:
            value = value * (1 - update.rate * self.weight_decay)
        mean = _averaged(self.moment("exp_avg", update), grad, self.betas[0])
        square = _averaged(self.moment("exp_avg_sq", update), grad * grad, self.betas[1])
        if self.amsgrad:
            highest = self.moment("max_exp_avg_sq", update)
            highest.value = square = highest.value.maximum(square)
        return value - size * mean / (square.sqrt() + eps)


@final
class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly, and stays out of the averages."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **shared)


@final
class RMSprop(Optimizer):
    """Steps by the gradient over the root of its running mean square, or if `centered`, of its running variance."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self.alpha, self.eps, self.weight_decay = alpha, eps, weight_decay
        self.momentum, self.centered = momentum, centered
        super().__init__(params, lr, **shared)

    def check(self) -> None:
        check_range(1, alpha=self.alpha)
        check_range(eps=self.eps, weight_decay=self.weight_decay, momentum=self.momentum)

    def moments(self) -> dict[str, float]:
        needed = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return {name: 0 for name, wanted in needed.items() if wanted}

    def updated(self, update: Update) -> AnyTensor:
        grad = self.decayed(update)
        square = _averaged(self.moment("square_avg", update), grad * grad, self.alpha)
        if self.centered:  # rounding may leave the variance of a steady gradient below 0
            square = (square - _averaged(self.moment("grad_avg", update), grad, self.alpha).square()).maximum(0)
        change = grad / (square.sqrt() + self.eps)
        if self.momentum:
            velocity = self.moment("momentum_buffer", update)
            velocity.value = change = self.momentum * velocity.value + change
        return update.value - update.rate * change


@final
class Adagrad(Optimizer):
    """Steps by the gradient over the root of the sum of its squares so far."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **shared: Unpack[Shared],
    ) -> None:
        self.lr_decay, self.weight_decay, self.eps = lr_decay, weight_decay, eps
        self.initial_accumulator_value = initial_accumulator_value
        super().__init__(params, lr, **shared)

    def check(self) -> None:
        check_range(lr_decay=self.lr_decay, weight_decay=self.weight_decay, eps=self.eps)
        check_range(initial_accumulator_value=self.initial_accumulator_value)

    def moments(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def factors(self, rate: AnyTensor, counts: AnyTensor) -> Sequence[AnyTensor]:
        return [rate / (1 + (counts - 1) * self.lr_decay)]

    def updated(self, update: Update) -> AnyTensor:
        grad, total = self.decayed(update), self.moment("sum", update)
        total.value = squares = total.value + grad * grad
        return update.value - update.factors[0] * grad / (squares.sqrt() + self.eps)
