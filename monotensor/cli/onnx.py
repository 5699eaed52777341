"""Loads an ONNX file as `--input`, `--dim` and `--const` ask."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from monotensor.cli.inputs import parse_inputs, parse_sizes
from monotensor.cli.report import UsageError
from monotensor.cli.request import Request
from monotensor.io.onnx import require_onnx
from monotensor.tensors.module import Module


def load_model(request: Request) -> Module:
    require_onnx()
    from monotensor.io.onnx.model import OnnxModel
    from monotensor.io.onnx.reading import read_model

    sizes, const, file = parse_sizes(request.sizes), parse_const(request.const), read_model(request.model)

    def with_dtype(option: str) -> str:
        name, _, shape = option.rpartition(":")
        if name and ":" not in name and name not in file.inputs:
            raise UsageError(f"the model has no input called {name}; it takes ({', '.join(file.inputs)})")
        declared = file.inputs.get(name)
        return option if declared is None or declared.dtype is None else f"{name}:{declared.dtype}:{shape}"

    model = OnnxModel(file, sizes, parse_inputs(list(map(with_dtype, request.inputs))), const)
    for name, spec in model.input_specs.items():
        if spec is None and file.inputs[name].dtype is None:
            raise UsageError(
                f"the file does not give {name} as a tensor of a known type. If it is one, describe it, as in "
                f"--input {name}:float32:batch,784; if it is a sequence, call the model from a Python function"
            )
        if spec is None:
            raise UsageError(f"the file does not give the shape of {name}; describe it, as in --input {name}:batch,784")
    return model


def parse_const(options: Sequence[str]) -> dict[str, Any]:
    values = {}
    for option in options:
        name, _, text = option.rpartition("=")
        if name in values:
            raise UsageError(f"--const {name} is given twice")
        try:
            values[name] = np.load(text) if text.endswith(".npy") else json.loads(text.lower())
        except (ValueError, EOFError, RecursionError):
            name = ""
        if not name:
            raise UsageError(
                f"--const takes NAME=VALUE, where the value is a number, true, false, a list such as [1,2], "
                f"or a .npy file of numbers, not {option!r}"
            )
    return values
