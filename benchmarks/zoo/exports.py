"""Exports published PyTorch models with either of PyTorch's exporters. Each is made once, and kept in a cache."""

import logging
import warnings
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from platformdirs import user_cache_path

EXPORTERS = ("dynamo", "torchscript")
LONGEST = 512  # tokens, which is what DistilBERT has positions for


def exported(name: str, exporter: str, published: str, head: str, inputs: dict[str, np.ndarray]) -> Path:
    """`head` is the class of `transformers` that loads the model. The batch and a text's length are dynamic."""
    cache = user_cache_path("monotensor-benchmarks", ensure_exists=True)
    folder = cache / f"{name}-{exporter}-torch{version('torch')}-transformers{version('transformers')}"
    if not folder.exists():
        with TemporaryDirectory(dir=cache) as scratch, warnings.catch_warnings(action="ignore"):
            (made := Path(scratch, "export")).mkdir()
            _export(_module(published, head, list(inputs)), inputs, exporter, made / "model.onnx")
            made.rename(folder)
    return folder / "model.onnx"


def _module(published: str, head: str, names: list[str]) -> Any:
    import torch
    import transformers

    from benchmarks.zoo import mobilenet

    if published == mobilenet.PUBLISHED:
        return mobilenet.MobileNetV3().eval()

    class FirstResult(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            model = getattr(transformers, head).from_pretrained(published)
            model.config.use_cache = False
            self.model = model.encoder if model.config.is_encoder_decoder else model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    return FirstResult().eval()


def _export(module: Any, inputs: dict[str, np.ndarray], exporter: str, path: Path) -> None:
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    examples = tuple(torch.tensor(np.concatenate([x, x])) for x in inputs.values())  # a size of 1 would be fixed
    axes = {name: {0: "batch", 1: "seq"} if x.dtype.kind == "i" else {0: "batch"} for name, x in inputs.items()}
    names = {"input_names": list(inputs), "output_names": ["output"]}
    if exporter == "torchscript":
        torch.onnx.export(module, examples, path, dynamo=False, dynamic_axes=axes, **names)
        return
    dims = {"batch": torch.export.Dim("batch"), "seq": torch.export.Dim("seq", max=LONGEST)}
    shapes = torch.export.ShapesCollection()
    for example, varying in zip(examples, axes.values(), strict=True):
        shapes[example] = {axis: dims[size] for axis, size in varying.items()}
    torch.onnx.export(module, examples, path, dynamic_shapes=shapes.dynamic_shapes(module, examples), **names)
