"""The ResNet example agrees with PyTorch on the published weights, eager and specialised."""

import sys

import numpy as np
import pytest

import monotensor as mt
from examples import resnet
from tests.gpus import gpu
from tests.pytorch import torch_module

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    """A chequered flag under a blue sky."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (401, 299), "skyblue")
    for row, column in np.ndindex(6, 9):
        left, top = 60 + 30 * column, 50 + 30 * row
        ImageDraw.Draw(image).rectangle((left, top, left + 30, top + 30), "black" if (row + column) % 2 else "white")
    image.save(path := tmp_path_factory.mktemp("images") / "flag.png")
    return path


@pytest.fixture(scope="module")
def model():
    return resnet.resnet()


@pytest.fixture(scope="module")
def images(picture):
    return resnet.preprocess(resnet.PUBLISHED, picture)[None]


def reference(images):
    """PyTorch's logits, straight from the checkpoint."""
    torch = torch_module()
    from safetensors.torch import load_file

    f, weights = torch.nn.functional, load_file(resnet.fetch(resnet.PUBLISHED, "model.safetensors"))

    def normed(x, conv, norm, stride=1):
        weight = weights[f"{conv}.weight"]
        statistics = [weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return f.batch_norm(f.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics)

    x = f.max_pool2d(normed(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, number in np.ndindex(4, 2):
        at, stride = f"layer{stage + 1}.{number}", 2 if stage and not number else 1
        y = normed(normed(x, f"{at}.conv1", f"{at}.bn1", stride).relu(), f"{at}.conv2", f"{at}.bn2")
        x = (y + (normed(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x)).relu()
    return f.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def assert_agrees(function, images):
    np.testing.assert_allclose(function(mt.tensor(images)), reference(images), rtol=0, atol=1e-3)


def test_eager_agrees_with_pytorch(model, images):
    assert_agrees(model, images)


def test_specialised_agrees_with_pytorch(model, images):
    assert_agrees(mt.specialize(model, images), images)


def test_the_gpu_agrees_with_pytorch(images):
    with mt.use_backend(gpu()):
        model = resnet.resnet()
        assert_agrees(mt.specialize(model, images), images)
        assert_agrees(model, images[:, :, 80:144, 80:144])


def test_one_program_serves_every_batch_and_image_size(model, images):
    fast = mt.specialize(model, mt.Spec(("batch", 3, "height", "width")))
    for batch in (images, np.concatenate([images, -images])[:, :, 30:127, :131], images[:, :, :1, :2]):
        assert_agrees(fast, batch)


def test_preprocessing_crops_the_centre_and_normalises(images):
    assert (images.shape, images.dtype) == ((1, 3, 224, 224), np.float32)
    sky = (np.array([135, 206, 235]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(images[0, :, 0, 0], sky, atol=1e-5)


@pytest.mark.parametrize("from_folder", [False, True])
def test_the_script_prints_the_likeliest_class_first(model, picture, images, from_folder, monkeypatch, capsys):
    source = str(resnet.fetch(resnet.PUBLISHED, "config.json").parent) if from_folder else resnet.PUBLISHED
    monkeypatch.setattr(sys, "argv", ["resnet.py", str(picture), "--model", source])
    resnet.main()
    assert capsys.readouterr().out.splitlines()[-5].endswith(resnet.class_names(source)[reference(images).argmax()])
