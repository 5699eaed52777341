"""Bad input to a vision layer gets one of our errors, which names the cause."""

import pytest

import monotensor as mt
from monotensor import nn

X, W = mt.ones((2, 4, 6, 6)), mt.ones((4, 4, 3, 3))
MISTAKES = {
    "groups divide": lambda: nn.Conv2d(4, 6, 3, groups=4),
    "kernel_size must be an integer of at least 1, or 2": lambda: nn.Conv2d(4, 4, (3, 3, 3)),
    "needs integers": lambda: nn.Conv2d(4, 4, 2.5),
    "needs a stride of 1": lambda: nn.Conv2d(4, 4, 3, 2, "same"),
    "'same', 'valid'": lambda: nn.conv2d(X, W, padding="full"),
    "padding_mode must be one of": lambda: nn.Conv2d(4, 4, 3, padding_mode="mirror"),
    r"\(batch, 3": lambda: nn.Conv2d(3, 4, 3)(X),
    "with or without the batch": lambda: nn.Conv1d(4, 4, 3)(X),
    "does not fit an axis of 6": lambda: nn.conv2d(X, W, dilation=3),
    "weight with 4 axes": lambda: nn.conv2d(X, W[0]),
    "one value for each of the 4 channels": lambda: nn.conv2d(X, W, mt.ones(1)),
    "less than its stride": lambda: nn.conv_transpose2d(X, W, output_padding=1),
    "output_size must be from": lambda: nn.ConvTranspose2d(4, 4, 3, 2)(X, output_size=(15, 13)),
    "at most half": lambda: nn.max_pool2d(X, 2, padding=2),
    "nothing to pool": lambda: nn.adaptive_avg_pool2d(X[:, :, :0], 1),
    "cannot be 0": lambda: nn.avg_pool2d(X, 2, divisor_override=0),
    "needs 2 or 3 axes": lambda: nn.BatchNorm1d(4)(X),
    "channels come second": lambda: nn.BatchNorm2d(6).eval()(X),
    "more than one value": lambda: nn.BatchNorm1d(4)(X[:1, :, 0, 0]),
    "must be an mt.State": lambda: nn.batch_norm(X, mt.ones(4), mt.ones(4), training=True),
    "groups that divides": lambda: nn.GroupNorm(3, 4),
    "ends with": lambda: nn.RMSNorm(5)(X),
    "either a size or a scale_factor": lambda: nn.interpolate(X),
    "1 more axes": lambda: nn.interpolate(X, 3, mode="linear"),
    "scaled size": lambda: nn.interpolate(X, scale_factor=0.1),
    "grid must have the shape": lambda: nn.grid_sample(X, mt.ones((2, 3, 3, 3))),
    "18 channels of offsets": lambda: nn.deform_conv2d(X, mt.ones((2, 4, 4, 4)), W),
    "fold to": lambda: nn.fold(mt.ones((1, 8, 5)), 4, 2),
    "multiple of 9 channels": lambda: nn.pixel_shuffle(X, 3),
    "that 4 divides": lambda: nn.pixel_unshuffle(X, 4),
    "two widths for each axis": lambda: nn.pad(X, (1, 2, 3)),
    "cuts more than there is": lambda: nn.pad(X, (-4, -3)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_error_names_the_cause(message):
    with pytest.raises(mt.Error, match=message):
        MISTAKES[message]()


def test_a_program_refuses_an_image_that_is_smaller_than_its_window():
    fast = mt.specialize(lambda x: nn.conv2d(x, W), mt.Spec((2, 4, "height", "width")))
    assert fast(X).shape == (2, 4, 4, 4)
    with pytest.raises(mt.ShapeError, match="height"):
        fast(X[:, :, :2])


def test_a_refused_batch_leaves_the_running_statistics_alone():
    norm = nn.BatchNorm2d(5)
    with pytest.raises(mt.ShapeError):
        norm(X)
    assert norm.num_batches_tracked.value.item() == 0
    assert not norm.running_mean.value.any()
