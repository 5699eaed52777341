"""Turns `--input` and `--size` into the specs of a function."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from monotensor.cli.report import UsageError
from monotensor.tensors.backend import Backend
from monotensor.tensors.module import Module
from monotensor.tensors.symbolic import LARGEST_SIZE, Dim
from monotensor.transforms.arguments import annotated_spec
from monotensor.transforms.spec import Spec


def parse_inputs(options: Sequence[str]) -> dict[str, Spec]:
    specs = {}
    for option in options:
        match = re.fullmatch(r"(.+):([^:]+):([^:]*)", option)
        axes = [axis.strip() for axis in match[3].split(",")] if match and match[3] else []
        if not match or not all(re.fullmatch(r"[0-9]{1,19}|[^\W\d][^=]*", axis) for axis in axes):
            raise UsageError(
                f"--input takes NAME:DTYPE:SHAPE, where each size is a whole number or a name, "
                f"as in x:float32:batch,784, not {option!r}"
            )
        if match[1] in specs:
            raise UsageError(f"--input {match[1]} is given twice")
        specs[match[1]] = Spec([int(axis) if axis.isdecimal() else axis for axis in axes], match[2])
    return specs


def parse_sizes(options: Sequence[str]) -> dict[str, int | Dim]:
    sizes: dict[str, int | Dim] = {}
    for option in options:
        match = re.fullmatch(r"(.+)=(?:([0-9]{1,19})|([0-9]{0,19})\.\.([0-9]{0,19}))", option)
        if not match:
            raise UsageError(f"--size takes NAME=MIN..MAX or NAME=SIZE, as in seq=1..512, not {option!r}")
        name, fixed, low, high = match.groups()
        if name in sizes:
            raise UsageError(f"--size {name} is given twice")
        sizes[name] = int(fixed) if fixed else Dim(name, int(low or 0), int(high or LARGEST_SIZE))
    return sizes


def specs_for(
    model: Callable[..., Any], inputs: dict[str, Spec], sizes: dict[str, int | Dim], backend: Backend
) -> list[Spec | None]:
    """A spec for each leading parameter: from its `--input`, or else from its annotation."""
    function = getattr(model, "forward", model) if isinstance(model, Module) else model
    positional = [p for p in inspect.signature(function).parameters.values() if "POSITIONAL_O" in p.kind.name]
    names = [p.name for p in positional]
    if unknown := [name for name in inputs if name not in names]:
        raise UsageError(f"the model has no input called {', '.join(unknown)}; it takes ({', '.join(names)})")
    while positional and positional[-1].name not in inputs and positional[-1].default is not inspect.Parameter.empty:
        positional.pop()

    specs: list[Spec | None] = []
    for parameter in positional:
        if parameter.name in inputs or parameter.default is None:
            specs.append(inputs.get(parameter.name))
            continue
        try:
            specs.append(annotated_spec(function, parameter.name, backend))
        except TypeError:
            raise UsageError(
                f"the shape of {parameter.name} is unknown; describe it, "
                f"as in --input {parameter.name}:float32:batch,784, or annotate it, as in Tensor[B, 2]"
            ) from None

    named = dict.fromkeys(size.name for spec in specs if spec for size in spec.shape if isinstance(size, Dim))
    if unknown := [name for name in sizes if name not in named]:
        raise UsageError(f"no input has a size called {', '.join(unknown)}; the sizes are ({', '.join(named)})")
    return [spec and Spec([sizes.get(str(size), size) for size in spec.shape], spec.dtype) for spec in specs]
