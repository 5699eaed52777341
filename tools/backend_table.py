"""Writes the table in docs/backends.md of what each array library cannot do, from what its backend declares."""

import re
from pathlib import Path

from monotensor.tensors.registry import LIBRARIES, class_named

PAGE = Path(__file__).parents[1] / "docs" / "backends.md"


def _rows(name: str) -> list[str]:
    kind = class_named(name)
    by_types: dict[str, list[str]] = {}
    for operation, dtypes in kind.lacks.items():
        by_types.setdefault(", ".join(map(str, dtypes)), []).append(f"`{operation}`")
    missing = [*[f"{', '.join(operations)} of {dtypes}" for dtypes, operations in by_types.items()], *kind.limits]
    missing += [] if kind.has_bfloat16 else ["bfloat16"]
    return [f"| `{name}` | {each} |" for each in missing or ["Nothing"]]


def updated(page: str) -> str:
    rows = ["| Backend | Lacks |", "|---|---|", *[row for name in LIBRARIES for row in _rows(name)]]
    return re.sub(r"(?<=<!-- table -->\n).*?(?=<!-- end -->)", "\n".join(["", *rows, "", ""]), page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
