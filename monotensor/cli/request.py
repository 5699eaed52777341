"""What `monotensor specialize` is asked to build, from its options or from one entry of pyproject.toml."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monotensor.cli.locate import split_reference
from monotensor.cli.report import UsageError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


@dataclass(frozen=True)
class Request:
    """The fields are also the keys of an entry in pyproject.toml."""

    model: str
    name: str | None = None
    inputs: Sequence[str] = ()
    sizes: Sequence[str] = ()
    const: Sequence[str] = ()
    weights: Path | None = None
    random_weights: bool = False
    training: Sequence[str] = ()  # the entry points to trace in training mode
    no_training: bool = False
    precision: str | None = None
    backends: Sequence[str] = ()
    tune: bool = False
    targets: Sequence[str] = ()
    cpu: str | None = None
    features: str | None = None
    max_ram: str | None = None
    max_flash: str | None = None
    output: Path = Path("build")

    @property
    def is_onnx(self) -> bool:
        return self.model.lower().endswith(".onnx")

    @property
    def package_name(self) -> str:
        if self.is_onnx and self.name is None:
            return "_".join(re.findall("[a-z0-9]+", Path(self.model).stem.lower()))
        return split_reference(self.model)[1].rpartition(".")[2].lower() if self.name is None else self.name


def parse_bytes(text: str | None, option: str) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmg])i?)?b?", text.lower())):
        raise UsageError(f"{option} takes a number of bytes, as in 65536, 64K or 1.5M, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2] or ""])
