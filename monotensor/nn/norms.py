"""Batch, instance, group and RMS normalisation."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from monotensor.nn.layers import value_of
from monotensor.nn.spatial import batched, by_channel
from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import working
from monotensor.tensors.functions.creation import ones, zeros
from monotensor.tensors.functions.operands import ShapeLike, as_float, as_shape, as_tensor
from monotensor.tensors.functions.widening import in_float32, widened
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.plans import planned
from monotensor.tensors.state import Param, State
from monotensor.tensors.symbolic import Size, product
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor

Running: TypeAlias = State | AnyTensor | None


def _with_channels(name: str, value: AnyTensor, least_rank: int = 2) -> AnyTensor:
    x = as_float(value)
    if x.ndim < least_rank:
        raise ShapeError(f"{name} needs at least {least_rank} axes, the batch and the channels first; got {x.shape}")
    return x


def _affine(name: str, x: AnyTensor, weight: AnyTensor | None, bias: AnyTensor | None) -> AnyTensor:
    x = x if weight is None else x * by_channel(f"{name}'s weight", as_tensor(weight), x)
    return x if bias is None else x + by_channel(f"{name}'s bias", as_tensor(bias), x)


def _by_running(
    name: str, x: AnyTensor, mean: Running, var: Running, weight: AnyTensor | None, bias: AnyTensor | None, eps: float
) -> AnyTensor:
    """One multiplication and one addition by channel, which the compiler folds into a convolution before it."""
    if mean is None or var is None:
        raise DTypeError(f"{name} needs running_mean and running_var, unless it is told to use the input's statistics")
    var, mean = (running.value if isinstance(running, State) else running for running in (var, mean))
    return _rescaled(name, x, mean, var, weight, bias, eps)


@planned
@in_float32
def _rescaled(
    name: str,
    x: AnyTensor,
    mean: AnyTensor,
    var: AnyTensor,
    weight: AnyTensor | None,
    bias: AnyTensor | None,
    eps: float,
) -> AnyTensor:
    def read(which: str, values: AnyTensor) -> AnyTensor:
        return by_channel(f"{name}'s {which}", as_tensor(values), x)

    scale = (1 if weight is None else read("weight", weight)) / (read("running_var", var) + eps).sqrt()
    shift = (0 if bias is None else read("bias", bias)) - read("running_mean", mean) * scale
    return x * scale + shift


def _by_own(
    name: str, x: AnyTensor, axes: Sequence[int], mean: Running, var: Running, momentum: float | AnyTensor, eps: float
) -> AnyTensor:
    """Normalise over `axes`, and move the running statistics toward the mean and the unbiased variance."""
    count: Size = product(x.shape[axis] for axis in axes)
    if not require(count >= 2, name):
        raise ShapeError(
            f"{name} needs more than one value to take a variance of, but got shape {x.shape}; "
            "use a larger input, or running statistics in evaluation mode"
        )
    centre = x.mean(axes, keepdims=True)
    centred = x - centre
    variance = (centred * centred).mean(axes, keepdims=True)
    if not all(isinstance(running, State | None) for running in (mean, var)):
        raise DTypeError(f"{name} updates its running statistics, so each must be an mt.State or None")
    for running, seen in ((mean, centre), (var, variance * count / (count - 1))):
        if isinstance(running, State):
            old = by_channel(f"{name}'s running statistic", running.value, x)
            running.value = (widened(old) * (1 - momentum) + seen.mean(0) * momentum).flatten().astype(old.dtype)
    return centred * (variance + eps).rsqrt()


@in_float32
def batch_norm(
    x: Tensor[B, D],
    running_mean: Running,
    running_var: Running,
    weight: Tensor[B, Any] | None = None,
    bias: Tensor[B, Any] | None = None,
    training: bool = False,
    momentum: float | AnyTensor = 0.1,
    eps: float = 1e-5,
) -> Tensor[B, D]:
    """Normalise each channel: in training by the batch's statistics, which update the running `State`; else by that."""
    name = "batch_norm"
    x = _with_channels(name, x)
    if not training:
        return _by_running(name, x, running_mean, running_var, weight, bias, eps)
    normal = _by_own(name, x, (0, *range(2, x.ndim)), running_mean, running_var, momentum, eps)
    return _affine(name, normal, weight, bias)


@in_float32
def instance_norm(
    x: Tensor[B, D],
    running_mean: Running = None,
    running_var: Running = None,
    weight: Tensor[B, Any] | None = None,
    bias: Tensor[B, Any] | None = None,
    use_input_stats: bool = True,
    momentum: float | AnyTensor = 0.1,
    eps: float = 1e-5,
) -> Tensor[B, D]:
    """Normalise each channel of each example by its own statistics, or else by the running ones."""
    name = "instance_norm"
    x = _with_channels(name, x, 3)
    if not use_input_stats:
        return _by_running(name, x, running_mean, running_var, weight, bias, eps)
    return _affine(name, _by_own(name, x, range(2, x.ndim), running_mean, running_var, momentum, eps), weight, bias)


def _check_groups(name: str, groups: int, channels: Size) -> None:
    if groups < 1 or not require(channels % groups == 0, name):
        raise ShapeError(f"{name} needs a number of groups that divides the {channels} channels, not {groups}")


@planned
@in_float32
def group_norm(
    x: Tensor[B, D],
    num_groups: int,
    weight: Tensor[B, Any] | None = None,
    bias: Tensor[B, Any] | None = None,
    eps: float = 1e-5,
) -> Tensor[B, D]:
    """Normalise each group of neighbouring channels of each example, then scale and shift each channel."""
    x = _with_channels("group_norm", x)
    _check_groups("group_norm", num_groups, x.shape[1])
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    normal = run(Backend.layer_norm, groups, axes=tuple(range(2, groups.ndim)), eps=float(eps))
    return _affine("group_norm", normal.reshape(x.shape), weight, bias)


@planned
@in_float32
def rms_norm(
    x: Tensor[B, D], normalized_shape: ShapeLike, weight: Tensor[B, Any] | None = None, eps: float | None = None
) -> Tensor[B, D]:
    """`x` over the root of the mean square of its trailing axes, times `weight`. `eps` defaults to the dtype's."""
    x, shape = as_float(x), as_shape("rms_norm", normalized_shape)
    fits = (require(a == b, "rms_norm") for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
    if not 0 < len(shape) <= x.ndim or not all(fits):
        raise ShapeError(f"rms_norm needs a tensor whose shape ends with {shape or 'an axis'}, not {x.shape}")
    eps = 2.0 ** (-52 if x.dtype.itemsize == 8 else -23) if eps is None else eps
    normal = x * (x.square().mean(range(x.ndim - len(shape), x.ndim), keepdims=True) + eps).rsqrt()
    return normal if weight is None else normal * weight


class _ChannelNorm(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = Param(ones(num_features)) if affine else None
        self.bias = Param(zeros(num_features)) if affine and bias else None
        self.running_mean = State(zeros(num_features)) if track_running_stats else None
        self.running_var = State(ones(num_features)) if track_running_stats else None
        self.num_batches_tracked = State(0) if track_running_stats else None

    def _operands(self) -> tuple[Running, Running, AnyTensor | None, AnyTensor | None, bool]:
        measures = self.running_mean is None or self.training
        return self.running_mean, self.running_var, value_of(self.weight), value_of(self.bias), measures


class _BatchNorm(_ChannelNorm):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        x, ranks = as_tensor(x), (2, 3) if self.rank == 1 else (self.rank + 2,)
        if x.ndim not in ranks:
            raise ShapeError(
                f"{type(self).__name__} needs {' or '.join(map(str, ranks))} axes, "
                f"the batch and the channels first; got {x.shape}"
            )
        counter = self.num_batches_tracked if self.num_batches_tracked and self.training else None
        if counter is None:
            return batch_norm(x, *self._operands(), eps=self.eps)
        count = counter.value + 1
        momentum = 1 / count.astype(working(as_float(x).dtype)) if self.momentum is None else self.momentum
        result = batch_norm(x, *self._operands(), momentum, self.eps)
        counter.value = count
        return result


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias)

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        def normalize(batch: AnyTensor) -> AnyTensor:
            return instance_norm(batch, *self._operands(), self.momentum or 0.0, self.eps)

        return batched(type(self).__name__, as_tensor(x), self.rank, normalize)


class GroupNorm(Module):
    """Normalises groups of channels, each example by itself."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, bias: bool = True
    ) -> None:
        _check_groups("GroupNorm", num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight = Param(ones(num_channels)) if affine else None
        self.bias = Param(zeros(num_channels)) if affine and bias else None

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return group_norm(x, self.num_groups, value_of(self.weight), value_of(self.bias), self.eps)


class RMSNorm(Module):
    """Divides the trailing axes by their root mean square, then scales them."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self.weight = Param(ones(normalized_shape)) if elementwise_affine else None

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return rms_norm(x, self.normalized_shape, value_of(self.weight), self.eps)


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of `(batch, channels, length)`, with or without the length."""

    rank = 1


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of `(batch, channels, height, width)`."""

    rank = 2


class BatchNorm3d(_BatchNorm):
    """`batch_norm` of `(batch, channels, depth, height, width)`."""

    rank = 3


class InstanceNorm1d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, length)`."""

    rank = 1


class InstanceNorm2d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, height, width)`."""

    rank = 2


class InstanceNorm3d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, depth, height, width)`."""

    rank = 3
