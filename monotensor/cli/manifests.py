"""Checks the layout of a manifest. Only its library can vouch for the values, and `inspect` does not load that."""

from pathlib import Path
from types import NoneType
from typing import Any

from monotensor.runtime.artifact import LEDGER, read_manifest
from monotensor.runtime.errors import FormatError

# A layout is a type, a tuple of types, a list of its items' layout, or a dict of its fields' layouts.
# In a dict `str` stands for any key, and a key that ends with a question mark may be missing.
_TEXT, _ARRAYS = (str, NoneType), [{"name": str, "dtype": str, "shape": [(int, str)]}]
_LAYOUT = {
    "name": str,
    "entries": [
        {"name": str, "parameters": dict, "sizes": [str], "guards": [str], "inputs": _ARRAYS, "outputs": _ARRAYS}
    ],
    "state": _ARRAYS,
    "state_bytes": int,
    "weight_bytes": int,
    **dict.fromkeys(("backend?", "target?", "platform?"), str),
    **dict.fromkeys(("cpu?", "features?", "precision?"), _TEXT),
    "variants?": {str: [str]},
    "samples?": [{"sizes": {str: int}}],
    f"{LEDGER}?": {"flash": {str: (int, NoneType)}, "ram": {str: (int, NoneType)}},
}


def _misfit(value: Any, layout: Any, where: str) -> str | None:
    """The first way in which a value departs from its layout, in words."""
    if not isinstance(value, type(layout) if isinstance(layout, list | dict) else layout):
        return f"{where} cannot be {value!a:.40}"
    parts = []
    if isinstance(layout, list):
        parts = [(item, layout[0], f"{where}[{at}]") for at, item in enumerate(value)]
    elif isinstance(layout, dict):
        fields = dict.fromkeys(value, layout[str]) if str in layout else layout
        if missing := [key for key in fields if key not in value and not key.endswith("?")]:
            return f"{where} has no {missing[0]}"
        known = {key.removesuffix("?") if str not in layout else key: part for key, part in fields.items()}
        parts = [(value[key], part, f"{where}.{key}") for key, part in known.items() if key in value]
    return next(filter(None, (_misfit(*part) for part in parts)), None)


def checked_manifest(path: Path) -> Any:
    manifest = read_manifest(path)
    problem = _misfit(manifest, _LAYOUT, "manifest")
    if problem is None and len(manifest.get(LEDGER, ())) > 2:
        problem = f"manifest.{LEDGER} has more than flash and ram"
    if problem is None and len(manifest.get("samples", manifest["entries"])) != len(manifest["entries"]):
        problem = "it has not one sample for each entry point"
    if problem is not None:
        raise FormatError(f"{path} is damaged, as {problem}; build the artifact again")
    return manifest
