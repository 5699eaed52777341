"""Writes docs/onnx-operators.md from the registry and the standard's schemas: `python tools/onnx_operators.py`."""

import inspect
from pathlib import Path
from textwrap import fill
from typing import Literal, get_args, get_origin, get_type_hints

import onnx

from monotensor.io.onnx.operators import DEFINED
from monotensor.io.onnx.reading import OLDEST_OPSET
from monotensor.io.onnx.registry import MICROSOFT, NEWEST_OPSET, OPERATORS, find

PAGE = Path(__file__).parents[1] / "docs" / "onnx-operators.md"
HEAD = """\
# ONNX operators

`tools/onnx_operators.py` writes this page. Each operator has the meaning of the file's own opset. The last column lists
the inputs that must be [known while tracing](onnx.md#sizes-and-constants); run eagerly, any input may be data.
"""
# What the signatures do not show.
NOTES = {
    "AveragePool": "Refused with `dilations`, `ceil_mode` and `count_include_pad` together",
    "If": "`cond`, if the branches differ in shape",
    "Loop": "`M` and `cond`, if it stacks results or its shapes change",
    "Range": "`start`, `limit`, `delta`",
    "RoiAlign": "`rois`, without a `sampling_ratio`",
    "Scan": "Refused with opset 8's `sequence_lens`",
    "SplitToSequence": "`split`",
}


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def standard_rows() -> tuple[list[str], list[str]]:
    """The table's rows, and the operators that have none."""
    first: dict[str, int] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and schema.since_version <= NEWEST_OPSET:
            first[schema.name] = min(schema.since_version, first.get(schema.name, NEWEST_OPSET))
    rows, missing = [], []
    for name, since in sorted(first.items()):
        operator, inputs = find("", name, NEWEST_OPSET), onnx.defs.get_schema(name, NEWEST_OPSET).inputs
        if operator is None and name not in DEFINED:
            missing.append(name)
            continue
        known = [x.name for at, x in enumerate(inputs) if operator and operator.needs_known(at)]
        note = NOTES.get(name) or (_code(known) if operator else "Runs as the function that defines it")
        rows.append(f"| {name} | {max(since, OLDEST_OPSET)} | {note} |")
    return rows, missing


def microsoft_rows() -> list[str]:
    rows = []
    for (domain, name), (operator, *_) in sorted(OPERATORS.items()):
        if domain == MICROSOFT:
            parameters = inspect.signature(operator.function).parameters.values()
            inputs = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
            hints = get_type_hints(operator.function).items()
            only = [f"`{key}` {' or '.join(map(str, get_args(x)))}" for key, x in hints if get_origin(x) is Literal]
            rows.append(f"| {name} | {inputs} | {', '.join(only)} |")
    return rows


def page() -> str:
    rows, missing = standard_rows()
    parts = [
        HEAD,
        "## The default domain\n",
        fill(f"Not supported: {', '.join(missing)}.", 120) + "\n",
        "| Operator | From opset | Known while tracing, and notes |\n|---|--:|---|",
        *rows,
        f"\n## {MICROSOFT}\n",
        "`SimplifiedLayerNormalization`, which ONNX Runtime writes into the default domain, is supported too.\n",
        "| Operator | Inputs, from the first | Only with |\n|---|--:|---|",
        *microsoft_rows(),
    ]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
