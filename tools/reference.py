"""Writes docs/reference.md from the signatures and docstrings of the public names: `python -m tools.reference`."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import monotensor as mt
from monotensor import testing

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
HEAD = """\
# API reference

Every public name, with its parameters and the first sentence of its docstring; `help()` gives the rest and the types.
Names in one row take the same parameters, and a row for 1d, 2d and 3d describes 2d. `monotensor.array_api` follows
[its standard](backends.md#standards). `python -m tools.reference` writes this page.
"""
# Each heading, with the namespace that it lists and the modules that define its names. A name goes under the first
# heading that fits.
TOPICS: list[tuple[str, ModuleType, str]] = [
    ("Tensors and types", mt, "tensors.tensor tensors.dtypes"),
    ("Making tensors", mt, "creation grids interchange"),
    ("Arithmetic", mt, "elementwise numerics complexes"),
    ("Reductions and sorting", mt, "reductions statistics running sorting searching"),
    ("Shapes", mt, "shapes pieces padding"),
    ("Indexing", mt, "indexing scattering selecting"),
    ("Products", mt, "matrices einsum neural"),
    ("Compiling", mt, "specialize specialized spec symbolic session jit kernel"),
    ("Gradients and control flow", mt, "transforms nans"),
    ("State and training", mt, "state training"),
    ("Files and precision", mt, "io quantized"),
    ("Backends", mt, "backend contract registry selection"),
    ("Errors", mt, "errors"),
    ("Modules", mt.nn, "module sequential layers dropout reshaping"),
    ("Activations", mt.nn, "activations activation_layers elementwise"),
    ("Convolutions and images", mt.nn, "convolution padding patches resizing sampling"),
    ("Pooling", mt.nn, "pooling adaptive"),
    ("Norms", mt.nn, "norms neural"),
    ("Sequences", mt.nn, "recurrent attention positions transformer"),
    ("Losses and distances", mt.nn, "losses loss_layers ctc distances"),
    ("Initialisers", mt.nn.init, "init"),
    ("Optimisers", mt.optim, "optim"),
    ("Random numbers", mt.random, "random"),
    ("Fourier transforms", mt.fft, "fft"),
    ("Several processes", mt.distributed, "distributed"),
    ("Testing a backend", testing, "testing"),
]
# The module that a name is listed with, where that is not its own.
HOMES = {"Schedule": "optim", "softmax": "neural.activations", "log_softmax": "neural.activations"}
# What cannot carry a docstring.
NOTES = {
    "B": "The type variable for a tensor's backend.",
    "D": "The type variable for a tensor's rank.",
    "K": "The type variable for a tensor's kind.",
    "Schedule": "A function from the number of updates so far to a factor on the learning rate.",
    "state": "The `State` of the random stream.",
}
# Classes whose members are listed, with the attributes that their instances have.
MEMBERS: dict[type, dict[str, str]] = {
    mt.Tensor: {
        "shape": "The sizes, which in a trace may be symbolic.",
        "dtype": "The type of the elements.",
        "backend": "The backend that holds the values.",
        "native": "The backend's own array.",
    },
    **{kind: {} for kind in (mt.Specialized, mt.Session, mt.Jitted, mt.Kernel, mt.State, mt.Backend)},
    **{kind: {} for kind in (mt.nn.Module, mt.nn.Sequential, mt.optim.Optimizer)},
}
# Classes that a function of ours makes or that only stand in annotations, so that their constructors are not shown.
NOT_CALLED = (mt.Tensor, mt.Session, mt.Jitted, mt.Kernel, mt.History, mt.Error, testing.Report, mt.optim.Update)


class Entry(NamedTuple):
    name: str
    parameters: str
    summary: str


def public(namespace: ModuleType) -> dict[str, Any]:
    named = {name: getattr(namespace, name) for name in namespace.__all__}
    return {name: value for name, value in named.items() if not inspect.ismodule(value)}


def _topic(namespace: ModuleType, name: str, value: Any) -> str:
    own = "tensors.dtypes" if isinstance(value, np.dtype) else getattr(value, "func", value).__module__
    for heading, listed, modules in TOPICS:
        if listed is namespace and any(f".{module}." in f".{HOMES.get(name, own)}." for module in modules.split()):
            return heading
    raise LookupError(f"{name} is from {own}, which has no heading in TOPICS")


def _summary(name: str, value: Any) -> str:
    text = "A dtype." if isinstance(value, np.dtype) else NOTES.get(name) or value.__doc__
    if not text:
        raise LookupError(f"{name} is public, and needs a docstring")
    paragraph = " ".join(text.split("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z`])(?=(?:[^`]*`[^`]*`)*[^`]*$)", paragraph)[0]  # at a full stop outside of code


def _parameters(value: Any, skip: int = 0) -> str:
    if inspect.isclass(value):
        if issubclass(value, NOT_CALLED):
            return ""
        if value.__init__ is object.__init__:
            return "()" * (issubclass(value, mt.nn.Module) and value is not mt.nn.Module)
        return _parameters(value.__init__, skip=1)
    if not inspect.isfunction(value) and not isinstance(value, partial):
        return ""
    parameters = list(inspect.signature(value).parameters.values())[skip:]
    plain = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(plain))


def _rows(entries: list[Entry]) -> Iterator[str]:
    """Aliases, and the forms for 1 to 3 axes, share a row. So do names that differ in nothing else."""
    by_name = {entry.name: entry for entry in entries}
    rows: dict[tuple[str, str], list[str]] = {}
    for name, parameters, summary in entries:
        planar = by_name.get(re.sub(r"[13]d$", "2d", name))
        summary = planar.summary if planar and planar.parameters == parameters else summary
        summary = re.sub(r"^Elementwise `\w+`", "Elementwise", summary)
        rows.setdefault((parameters, summary), []).append(name)
    for (parameters, summary), (*others, last) in rows.items():
        cells = ", ".join(f"`{name}`" for name in (*others, last + parameters)), summary
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _members(kind: type) -> Iterator[Entry]:
    """What a class adds to the public classes that it derives from."""
    yield from (Entry(f"{kind.__name__}.{name}", "", note) for name, note in MEMBERS[kind].items())
    inherited = {name for base in kind.__mro__[1:] if base in MEMBERS for name in dir(base)}
    for name in sorted(set(dir(kind)) - inherited, key=str.lower):
        member = inspect.getattr_static(kind, name)
        member = member.__func__ if isinstance(member, classmethod) else member
        is_method = inspect.isfunction(member) or isinstance(member, property | cached_property)
        if name[0] == "_" or name == "forward" or not is_method:
            continue
        if member is getattr(mt, name, None):
            yield Entry(f"x.{name}", "", "The function of that name in `mt`, as a method.")
        else:
            yield Entry(f"{kind.__name__}.{name}", _parameters(member, skip=1), _summary(f".{name}", member))


def page() -> str:
    entries: dict[str, list[Entry]] = {heading: [] for heading, _, _ in TOPICS}
    for namespace in dict.fromkeys(namespace for _, namespace, _ in TOPICS):
        for name, value in sorted(public(namespace).items(), key=lambda item: item[0].lower()):
            listed = entries[_topic(namespace, name, value)]
            listed.append(Entry(name, _parameters(value), _summary(name, value)))
            listed += _members(value) if inspect.isclass(value) and value in MEMBERS else ()
    links = [f"[{heading}](#{heading.lower().replace(' ', '-')})" for heading in entries]
    parts = [HEAD, " ·\n".join(links)]
    for heading, namespace, _ in TOPICS:
        prefix = re.sub(r"^monotensor(\.tensors)?", "mt", namespace.__name__).replace("mt.testing", testing.__name__)
        parts += [f"\n## {heading}\n", f"| In `{prefix}` | Meaning |\n|---|---|", *_rows(entries[heading])]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
