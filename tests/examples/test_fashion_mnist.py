"""The Fashion-MNIST example reads its files as people keep them, and reaches 90%."""

import gzip
import re
import sys

import numpy as np
import pytest

import monotensor as mt
from examples import fashion_mnist

IMAGES = np.array([0x803, 2, 28, 28], ">u4").tobytes() + bytes(range(196)) * 8


@pytest.mark.parametrize(
    ("name", "data"), [("a", IMAGES), ("a.gz", gzip.compress(IMAGES)), ("a.gz", IMAGES)], ids=range(3)
)
def test_files_may_be_unpacked(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert fashion_mnist.read_idx(tmp_path, "a", (28, 28))[1, 1, 2] == 30


@pytest.mark.parametrize("data", [b"", IMAGES[:-1], gzip.compress(IMAGES)[:-20], b"<html>" * 9], ids=range(4))
def test_damaged_files_are_named(tmp_path, data):
    (tmp_path / "a.gz").write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.gz is truncated"):
        fashion_mnist.read_idx(tmp_path, "a", (28, 28))


@pytest.mark.full
@pytest.mark.skipif(not fashion_mnist.DEBIAN.is_dir(), reason="needs the package dataset-fashion-mnist")
def test_it_reaches_ninety_percent(tmp_path, monkeypatch, capsys):
    mt.random.seed(0)
    monkeypatch.setattr(sys, "argv", ["fashion_mnist.py", "-o", str(tmp_path)])
    fashion_mnist.main()
    assert float(re.search(r"Specialised: (\S+)%", capsys.readouterr().out)[1]) >= 90
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    model, (images, labels) = fashion_mnist.Network(), fashion_mnist.read_split(fashion_mnist.DEBIAN, "t10k")
    mt.load(tmp_path / "epochs-4.safetensors", model)
    calibrated = mt.quantize(model, "int8", fashion_mnist.read_split(fashion_mnist.DEBIAN, "train")[0][:200])
    ways = [(model, None), (model, "int8"), (calibrated, None)]
    exact, *narrow = [(mt.specialize(x, images, precision=p)(images).argmax(1) == labels).mean() for x, p in ways]
    assert min(narrow) > exact - 0.005
