"""`monotensor inspect` and `monotensor targets`: what an artifact holds, and what one can be built for."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monotensor.artifacts.deployment import default_target
from monotensor.artifacts.emulation import emulator_for
from monotensor.artifacts.ledger import ledger_lines
from monotensor.artifacts.linker import library_file
from monotensor.cli.manifests import checked_manifest
from monotensor.cli.report import UsageError
from monotensor.codegen.target import NAMED, Target, runs_here, variants
from monotensor.runtime.artifact import LEDGER, MANIFEST
from monotensor.runtime.signature import ArrayInfo, Signature
from monotensor.tensors.symbolic import LARGEST_SIZE


def find_artifacts(path: Path) -> dict[Path, Any]:
    """The manifest of each artifact: the path itself, those in an output folder, or those in its targets' folders."""
    folder = path.parent if path.is_file() else path
    if not path.exists():
        raise UsageError(f"there is no folder {path}; build one with monotensor specialize")
    inside = [file for depth in (1, 2) for file in folder.glob("[!.]*/" * depth + MANIFEST)]
    files = [folder / MANIFEST] if (folder / MANIFEST).exists() else sorted(inside)
    # Other programs have files of that name too, but neither a header nor a runtime beside them.
    ours = [x for x in files if any(x.parent.glob("*.h")) or (x.parent / "_runtime").is_dir()]
    found = {x.parent: checked_manifest(x) for x in ours}
    if not found:
        raise UsageError(f"{path} holds no artifact; build one with monotensor specialize")
    return found


def _array(info: ArrayInfo) -> str:
    return f"{info['name']}: {info['dtype']}[{', '.join(map(str, info['shape']))}]"


def signature_line(entry: Signature) -> str:
    inputs, outputs = (", ".join(map(_array, infos)) for infos in (entry["inputs"], entry["outputs"]))
    return f"{entry['name']}({inputs}) -> {outputs or 'nothing'}"


def _is_news(guard: str) -> bool:
    """Every size is at least 0 and at most the largest."""
    return not (guard.endswith("(for its bounds)") and (guard.startswith("0 <= ") or f"<= {LARGEST_SIZE} " in guard))


def describe(package: Path, manifest: dict[str, Any]) -> Iterator[str]:
    chip = [manifest[key] for key in ("target", "cpu", "features") if manifest.get(key)]
    yield f"{package}: {manifest['name']}, for {', '.join([manifest.get('backend', 'ndarray'), *chip])}"
    for entry in manifest["entries"]:
        yield f"  {signature_line(entry)}"
        yield from (f"    needs {guard}" for guard in entry["guards"] if _is_news(guard))
    yield from (f"  state {_array(info)}" for info in manifest["state"])
    if manifest.get("precision"):
        yield f"  weights in {manifest['precision']}"
    for name, needs in manifest.get("variants", {}).items():
        yield f"  code for {name}" + f", which needs {' '.join(needs)}" * bool(needs)
    if LEDGER in manifest:
        yield from (f"  {line}" for line in ledger_lines(manifest[LEDGER]))
    else:
        yield f"  {manifest['weight_bytes']:,} bytes of weights, and {manifest['state_bytes']:,} of state"
    files = sorted(file.name for file in package.iterdir() if file.is_file() and not file.name.startswith("."))
    yield f"  files: {', '.join(files)}"


def _how_it_runs(targets: tuple[Target, ...]) -> str:
    if any(map(runs_here, targets)):
        return "on this CPU"
    if (emulator := emulator_for(targets[0])) is None:
        return "not here"
    return f"under {emulator}" + " (not installed)" * (shutil.which(emulator) is None)


def target_table() -> Iterator[str]:
    rows = [("Target", "Library", "Instruction sets", "A build is checked")]
    for name in ("native", *NAMED):
        targets = variants(name)
        sets = ", ".join(target.cpu if name == "native" else target.name for target in targets)
        title = name + " (default)" * (name == default_target())
        rows.append((title, library_file("NAME", targets[0]), sets, _how_it_runs(targets)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
