"""Every convolution, pooling, norm and resampling layer against PyTorch's, from the same state dict."""

import itertools

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.draws import normal
from tests.gpus import WHOLE
from tests.paths import EAGER, TARGETS, Path, assert_matches
from tests.pytorch import assert_agree, torch_module

pytestmark = pytest.mark.full

LINE, IMAGE, VOLUME = (2, 6, 19), (2, 6, 13, 11), (2, 6, 7, 5, 9)
DEEP = (2, 18, 7, 5)  # enough channels to be moved as vectors
SHAPES = {1: LINE, 2: IMAGE, 3: VOLUME}


class ImagePath(Path):
    def spec(self, array):
        """The channels are fixed, as they are in a model."""
        sizes = enumerate(super().spec(array).shape)
        return mt.Spec([array.shape[1] if axis == 1 else size for axis, size in sizes], array.dtype)


PATHS = [EAGER, ImagePath(TARGETS[0]), ImagePath(TARGETS[-1], symbolic=True), ImagePath("native", gpu=WHOLE)]


@pytest.fixture(params=PATHS, ids=str)
def path(request):
    return request.param


def layer(name, shape, *args, **options):
    label = "-".join(map(str, [name, shape, *args, *[f"{key}={value}" for key, value in options.items()]]))
    return pytest.param(name, shape, args, options, id=label.replace(" ", ""))


def by_rank():
    for rank, shape in SHAPES.items():
        kernel, stride, padding = (3, 2, 4)[:rank], (2, 1, 3)[:rank], (1, 0, 2)[:rank]
        for name, *args in (
            ("Conv", 6, 5, 3),
            ("Conv", 6, 4, kernel, stride, padding, 2, 2, False),
            ("Conv", 6, 12, 4, 1, "same", 1, 6),
            ("Conv", 6, 5, 2, 2, "valid"),
            *[("Conv", 6, 5, kernel, 1, 2, 1, 1, True, mode) for mode in ("reflect", "replicate", "circular")],
            ("Conv", 6, 5, 2, 1, "same", 3, 1, True, "reflect"),
            ("ConvTranspose", 6, 5, 2, 2),
            ("ConvTranspose", 6, 4, kernel, stride, padding, (1, 0, 2)[:rank], 2),
            ("ConvTranspose", 6, 6, 3, 2, 0, 2, 6, False, 3),
            ("ConvTranspose", 6, 3, 1, 3, 1),
            ("MaxPool", 2),
            ("MaxPool", kernel, stride, padding, 1, True),
            ("MaxPool", 2, 3, 1, 2, True, True),
            ("MaxPool", 2, 2, 1, 1, False, True),
            ("AvgPool", 2),
            *[("AvgPool", kernel, stride, padding, *flags) for flags in itertools.product((False, True), repeat=2)],
            ("AvgPool", 2, 2, 0, True),
            *[("AdaptiveAvgPool", size) for size in (1, 4, 23, shape[2:])],
            *[("AdaptiveMaxPool", size, True) for size in (1, 4)],
            ("BatchNorm", 6),
            ("BatchNorm", 6, 1e-3, 0.1, False),
            ("BatchNorm", 6, 1e-5, 0.1, True, False),
            ("InstanceNorm", 6),
            ("InstanceNorm", 6, 1e-5, 0.1, True, True),
            ("ConstantPad", (1, -2, 0, 3, -1, 2)[: 2 * rank], 1.5),
            ("ZeroPad", 2),
            *[(name, (1, 3, 0, 2, 4, 1)[: 2 * rank]) for name in ("ReflectionPad", "ReplicationPad", "CircularPad")],
        ):
            yield layer(f"{name}{rank}d", shape, *args)
        for mode in ("nearest", "nearest-exact", "area", ("linear", "bilinear", "trilinear")[rank - 1]):
            yield layer("Upsample", shape, scale_factor=2, mode=mode)
            yield layer("Upsample", shape, size=(8, 17, 4)[:rank], mode=mode)
            yield layer("Upsample", shape, scale_factor=(1.7, 0.6, 1.0)[:rank], mode=mode)
        yield layer("Upsample", shape, size=(23, 1, 9)[:rank], mode=mode, align_corners=True)
        yield layer("GroupNorm", shape, 3, 6)


LAYERS = [
    *by_rank(),
    layer("Conv1d", (6, 6), 6, 5, 3),
    layer("Conv2d", (6, 6, 5), 6, 5, 3, padding=1, padding_mode="circular"),
    layer("ConvTranspose2d", (6, 6, 5), 6, 5, 3, 2),
    layer("MaxPool2d", (6, 6, 5), 2, return_indices=True),
    layer("AvgPool2d", IMAGE, 3, 2, 1, divisor_override=5),
    layer("AvgPool2d", IMAGE, 7, 3, 2, ceil_mode=True),
    layer("AdaptiveAvgPool2d", (2, 3, 12, 8), (3, 4)),
    layer("AdaptiveAvgPool2d", IMAGE, (None, 3)),
    layer("AdaptiveMaxPool2d", (2, 3, 12, 8), (1, 4), True),
    layer("BatchNorm1d", (5, 6), 6),
    layer("InstanceNorm2d", (6, 6, 5), 6, affine=True),
    layer("GroupNorm", (5, 6), 2, 6, affine=False),
    layer("RMSNorm", IMAGE, 11),
    layer("RMSNorm", IMAGE, (13, 11), 1e-3, False),
    *[
        layer("Upsample", DEEP, scale_factor=factor, mode=mode)
        for factor in (2, 3, 0.75)
        for mode in ("nearest", "bilinear", "bicubic")
    ],
    layer("Upsample", IMAGE, size=(5, 29), mode="bicubic", align_corners=True),
    layer("Upsample", IMAGE, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
    layer("UpsamplingNearest2d", IMAGE, scale_factor=3),
    layer("UpsamplingBilinear2d", DEEP, scale_factor=2),
    layer("Unfold", IMAGE, (3, 2), (1, 2), (2, 1), (2, 3)),
    layer("Unfold", (6, 6, 5), 2),
    layer("Fold", (2, 12, 32), (13, 11), (3, 2), (1, 2), (2, 1), (2, 3)),
    layer("Fold", (2, 8, 12), (7, 8), 2, stride=2),
    layer("Fold", (2, 8, 6), (7, 8), 2, stride=3),
    layer("Fold", (2, 18, 20), (5, 4), 3, padding=1),
    layer("PixelShuffle", DEEP, 3),
    layer("PixelUnshuffle", (2, 3, 6, 10), 2),
    layer("Flatten", VOLUME),
    layer("Flatten", VOLUME, 2, 3),
    layer("Unflatten", IMAGE, 1, (-1, 2)),
    layer("Identity", IMAGE, 54, unused=True),
]


def twins(name, *args, **options):
    """PyTorch's layer with random state, and ours loaded from it."""
    torch = torch_module()
    theirs, ours = getattr(torch.nn, name)(*args, **options), getattr(nn, name)(*args, **options)
    assert list(ours.states()) == list(theirs.state_dict())
    for key, value in theirs.state_dict().items():
        ours.states()[key].value = (value.add_(0.1 * torch.randn_like(value)) if value.ndim else value).numpy()
    return theirs, ours


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "shape", "args", "options"), LAYERS)
def test_layer(path, name, shape, args, options):
    theirs, ours = twins(name, *args, **options)
    assert_agree(path, theirs.eval(), ours.eval(), normal(*shape))


@pytest.mark.parametrize("specialised", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "args", "options"),
    [
        layer("BatchNorm1d", (5, 6), 6),
        layer("BatchNorm2d", IMAGE, 6, momentum=None),
        layer("BatchNorm3d", VOLUME, 6, momentum=0.3, affine=False),
        layer("InstanceNorm2d", IMAGE, 6, affine=True, track_running_stats=True),
    ],
)
def test_training_updates_the_running_statistics(specialised, name, shape, args, options):
    torch, (theirs, ours) = torch_module(), twins(name, *args, **options)
    step = mt.specialize(ours, mt.Spec(("batch", *shape[1:])), training=True) if specialised else ours
    for seed in range(3):
        x = 3 * normal(shape[0] + seed, *shape[1:], seed=seed) + seed
        assert_matches(np.asarray(step(mt.tensor(x))), theirs(torch.tensor(x)).detach().numpy(), 64, 1)
    states = {key: state.value.numpy() for key, state in ours.states().items()} | (
        step.get_state() if specialised else {}
    )
    for key, value in theirs.state_dict().items():
        assert_matches(states[key], value.numpy(), 64, 1, key)


def agree(path, function, *arrays, tolerance=64):
    """`function` takes either library's namespace of functions first."""
    functional = torch_module().nn.functional
    assert_agree(path, lambda *x: function(functional, *x), lambda *x: function(nn, *x), *arrays, tolerance=tolerance)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "target", [{"size": (4, 17)}, {"scale_factor": 0.35}, {"size": (5, 3), "align_corners": True}], ids=str
)
def test_antialias(path, mode, target):
    agree(path, lambda f, x: f.interpolate(x, mode=mode, antialias=True, **target), normal(*IMAGE))


def test_interpolate_to_the_size_of_another_input(path):
    agree(path, lambda f, x, y: f.interpolate(x, y.shape[2:], mode="bilinear") + y, normal(*DEEP), normal(2, 18, 15, 9))


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "shape"),
    [("bilinear", DEEP), ("nearest", IMAGE), ("bicubic", IMAGE), ("bilinear", VOLUME), ("bilinear", (2, 3, 1, 4))],
)
def test_grid_sample(path, mode, shape, padding, corners):
    rank = len(shape) - 2
    grid = 1.5 * normal(2, *(8, 17, 4)[:rank], rank)
    agree(path, lambda f, x, grid: f.grid_sample(x, grid, mode, padding, corners), normal(*shape), grid, tolerance=128)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("shape", [IMAGE, VOLUME])
def test_affine_grid(path, shape, corners):
    agree(path, lambda f, theta: f.affine_grid(theta, shape, corners), normal(2, len(shape) - 2, len(shape) - 1))


@pytest.mark.parametrize("rank", SHAPES)
def test_max_unpool(path, rank):
    def there_and_back(f, x):
        values, indices = getattr(f, f"max_pool{rank}d")(x, 2, return_indices=True)
        unpool = getattr(f, f"max_unpool{rank}d")
        return unpool(values, indices, 2, output_size=x.shape[2:])

    agree(path, there_and_back, normal(*SHAPES[rank]))


def test_ties_and_infinities_go_to_the_first_place_inside(path):
    x = np.where(normal(*IMAGE) > 1, np.float32(0), -np.inf)
    agree(path, lambda f, x: f.max_pool2d(x, 3, 2, 1, return_indices=True), x)


def test_output_size_of_a_transposed_convolution(path):
    theirs, ours = twins("ConvTranspose2d", 6, 5, 3, stride=3, padding=1)
    assert_agree(path, *[lambda x, f=f: f(x, output_size=(38, 33)) for f in (theirs, ours)], normal(*IMAGE))


@pytest.mark.parametrize(("groups", "fields", "masked"), [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(path, groups, fields, masked):
    """Against its definition: each tap is a `grid_sample` of its group of channels."""
    torch = torch_module()
    ours = nn.DeformConv2d(6, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=groups)
    weight, bias = (torch.tensor(state.value.numpy()) for state in (ours.weight, ours.bias))

    def theirs(x, offset, mask):
        offset, mask, taps = offset.view(2, fields, 6, 2, 7, 13), mask.view(2, fields, 6, 1, 7, 13), []
        for tap, (i, j) in enumerate(itertools.product(range(3), range(2))):
            rows = offset[:, :, tap, 0] + torch.arange(7)[:, None] * 2 - 1 + i
            columns = offset[:, :, tap, 1] + torch.arange(13) - 2 + 2 * j
            grid = torch.stack([columns / 5 - 1, rows / 6 - 1], -1).flatten(0, 1)
            read = torch.nn.functional.grid_sample(x.view(2 * fields, -1, 13, 11), grid, align_corners=True)
            taps.append((read * (mask[:, :, tap].flatten(0, 1) if masked else 1)).view(2, 6, 7, 13))
        columns = torch.stack(taps, 2).flatten(1, 2)
        return torch.nn.functional.conv2d(columns, weight.reshape(4, -1, 1, 1), bias, groups=groups)

    arrays = normal(*IMAGE), 2 * normal(2, 12 * fields, 7, 13), normal(2, 6 * fields, 7, 13)
    assert_agree(path, theirs, lambda x, offset, mask: ours(x, offset, mask if masked else None), *arrays)
