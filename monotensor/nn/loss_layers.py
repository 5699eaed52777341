"""The loss functions as layers. A layer's attributes are its function's options; a weight is a `State`."""

from typing import Any, Literal

from monotensor.nn import losses
from monotensor.nn.ctc import Lengths, ctc_loss
from monotensor.nn.losses import Reduction
from monotensor.tensors.dtypes import Int
from monotensor.tensors.module import Module
from monotensor.tensors.state import State
from monotensor.tensors.tensor import B, D, Tensor


class _Loss(Module):
    def __init__(self, **options: Any) -> None:
        self._names = tuple(options)
        for name, value in options.items():
            setattr(self, name, State(value) if name.endswith("weight") and value is not None else value)

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._names}
        return {name: value.value if isinstance(value, State) else value for name, value in options.items()}


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a layer."""

    def __init__(
        self,
        weight: Tensor[B, Any] | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)

    def forward(self, input: Tensor[B, Any], target: Tensor[B, Any, Any]) -> Tensor[B, Any]:
        return losses.cross_entropy(input, target, **self._options())


class NLLLoss(_Loss):
    """`nll_loss` as a layer."""

    def __init__(
        self, weight: Tensor[B, Any] | None = None, *, ignore_index: int = -100, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction)

    def forward(self, input: Tensor[B, Any], target: Tensor[B, Any, Int]) -> Tensor[B, Any]:
        return losses.nll_loss(input, target, **self._options())


class MSELoss(_Loss):
    """`mse_loss` as a layer."""

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D]) -> Tensor[B, Any]:
        return losses.mse_loss(input, target, **self._options())


class L1Loss(_Loss):
    """`l1_loss` as a layer."""

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D]) -> Tensor[B, Any]:
        return losses.l1_loss(input, target, **self._options())


class SmoothL1Loss(_Loss):
    """`smooth_l1_loss` as a layer."""

    def __init__(self, *, reduction: Reduction = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D]) -> Tensor[B, Any]:
        return losses.smooth_l1_loss(input, target, **self._options())


class HuberLoss(_Loss):
    """`huber_loss` as a layer."""

    def __init__(self, reduction: Reduction = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D]) -> Tensor[B, Any]:
        return losses.huber_loss(input, target, **self._options())


class BCELoss(_Loss):
    """`binary_cross_entropy` as a layer."""

    def __init__(self, weight: Tensor[B, Any] | None = None, *, reduction: Reduction = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D, Any]) -> Tensor[B, Any]:
        return losses.binary_cross_entropy(input, target, **self._options())


class BCEWithLogitsLoss(_Loss):
    """`binary_cross_entropy_with_logits` as a layer."""

    def __init__(
        self,
        weight: Tensor[B, Any] | None = None,
        *,
        reduction: Reduction = "mean",
        pos_weight: Tensor[B, Any] | None = None,
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D, Any]) -> Tensor[B, Any]:
        return losses.binary_cross_entropy_with_logits(input, target, **self._options())


class KLDivLoss(_Loss):
    """`kl_div` as a layer."""

    def __init__(self, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D]) -> Tensor[B, Any]:
        return losses.kl_div(input, target, **self._options())


class PoissonNLLLoss(_Loss):
    """`poisson_nll_loss` as a layer."""

    def __init__(
        self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(log_input=log_input, full=full, eps=eps, reduction=reduction)

    def forward(self, input: Tensor[B, D], target: Tensor[B, D, Any]) -> Tensor[B, Any]:
        return losses.poisson_nll_loss(input, target, **self._options())


class CosineEmbeddingLoss(_Loss):
    """`cosine_embedding_loss` as a layer."""

    def __init__(self, margin: float = 0.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)

    def forward(self, input1: Tensor[B, D], input2: Tensor[B, D], target: Tensor[B, Any, Any]) -> Tensor[B, Any]:
        return losses.cosine_embedding_loss(input1, input2, target, **self._options())


class MarginRankingLoss(_Loss):
    """`margin_ranking_loss` as a layer."""

    def __init__(self, margin: float = 0.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)

    def forward(self, input1: Tensor[B, D], input2: Tensor[B, D], target: Tensor[B, Any, Any]) -> Tensor[B, Any]:
        return losses.margin_ranking_loss(input1, input2, target, **self._options())


class TripletMarginLoss(_Loss):
    """`triplet_margin_loss` as a layer."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(margin=margin, p=p, eps=eps, swap=swap, reduction=reduction)

    def forward(self, anchor: Tensor[B, D], positive: Tensor[B, D], negative: Tensor[B, D]) -> Tensor[B, Any]:
        return losses.triplet_margin_loss(anchor, positive, negative, **self._options())


class CTCLoss(_Loss):
    """`ctc_loss` as a layer."""

    def __init__(self, blank: int = 0, reduction: Reduction = "mean", zero_infinity: bool = False) -> None:
        super().__init__(blank=blank, reduction=reduction, zero_infinity=zero_infinity)

    def forward(
        self,
        log_probs: Tensor[B, Any],
        targets: Tensor[B, Any, Int],
        input_lengths: Lengths[B],
        target_lengths: Lengths[B],
    ) -> Tensor[B, Any]:
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, **self._options())
