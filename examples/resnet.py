"""Classifies images with ResNet-18, specialised once for any batch size.

pip install ".[examples]"
python examples/resnet.py cat.jpg
monotensor specialize examples/resnet.py:resnet --input images:float32:batch,3,224,224 -o build
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import monotensor as mt
from monotensor import B, Tensor, nn

PUBLISHED = "timm/resnet18.a1_in1k"
NAMED = "microsoft/resnet-18"  # its configuration names ImageNet's classes, which that of the model does not


class Block(nn.Module):
    """Two 3×3 convolutions beside a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor[B, 4]) -> Tensor[B, 4]:
        hidden = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(hidden)) + self.downsample(x))


class ResNet18(nn.Module):
    """Maps normalised RGB images, of any size, to a logit for each class."""

    def __init__(self, classes: int = 1000) -> None:
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, images: Tensor[B, 4]) -> Tensor[B, 2]:
        x = nn.max_pool2d(nn.relu(self.bn1(self.conv1(images))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))


def fetch(source: str, name: str) -> Path:
    """A file of a model, from a folder or from the Hugging Face Hub."""
    if Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def configuration(source: str) -> Any:
    return json.loads(fetch(source, "config.json").read_text())


def load(source: str) -> ResNet18:
    model = ResNet18(configuration(source)["num_classes"])
    mt.load(fetch(source, "model.safetensors"), model)
    return model.eval()


def resnet() -> ResNet18:
    """The published model: the builder for `monotensor specialize` to name."""
    return load(PUBLISHED)


def preprocess(source: str, path: Path) -> NDArray[np.float32]:
    """An image file as the model's configuration asks: resized, cropped in the centre and normalised."""
    from PIL import Image, ImageOps

    settings = configuration(source)["pretrained_cfg"]
    size = settings["input_size"][-1]
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    shorter = int(size / settings["crop_pct"])
    width, height = (side * shorter // min(image.size) for side in image.size)
    image = image.resize((width, height), Image.Resampling[settings["interpolation"].upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    pixels = np.asarray(image.crop((left, top, left + size, top + size))) / 255
    return np.asarray(((pixels - settings["mean"]) / settings["std"]).transpose(2, 0, 1), np.float32, order="C")


def class_names(source: str) -> list[str]:
    """The model's own names, or ImageNet's for the published model, or else numbers."""
    settings = configuration(source)
    if "label_names" in settings:
        return list(settings["label_names"])
    try:
        names = configuration(NAMED)["id2label"] if source == PUBLISHED else {}
    except OSError:
        names = {}
    return [names.get(str(number), f"class {number}") for number in range(settings["num_classes"])]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the five likeliest classes of each image.")
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--model", default=PUBLISHED, help="a Hugging Face name or a folder (default: %(default)s)")
    parser.add_argument("--backend", help="ndarray or wgpu")
    options = parser.parse_args()
    mt.set_backend(options.backend)

    try:
        images = np.stack([preprocess(options.model, path) for path in options.images])
    except OSError as error:
        parser.error(str(error))
    model, names = load(options.model), class_names(options.model)

    start = time.perf_counter()
    classify = mt.specialize(lambda x: model(x).softmax(), mt.Spec(("batch", *images.shape[1:])))
    print(f"Specialised in {time.perf_counter() - start:.2f} s")

    start = time.perf_counter()
    probabilities = classify(images)
    print(f"Classified a batch of {len(images)} in {1e3 * (time.perf_counter() - start):.1f} ms")

    for path, row in zip(options.images, probabilities, strict=True):
        print(f"\n{path}")
        for number in np.argsort(-row)[:5]:
            print(f"{row[number]:7.1%}  {names[number]}")


if __name__ == "__main__":
    main()
