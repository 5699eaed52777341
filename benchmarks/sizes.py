"""Prints the size of each target's code without its weights, beside that of ONNX Runtime's library."""

import json
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from benchmarks import tables
from benchmarks.web import PEER, peer_package
from benchmarks.workloads import WORKLOADS

MODELS = {"policy": "Policy MLP", "kws": "Keyword spotter", "lstm": "LSTM", "transformer": "Encoder"}
# Each target, with the platform of ONNX Runtime's wheel for it, if there is one.
TARGETS = {
    "x86_64-linux": "manylinux_2_28_x86_64",
    "aarch64-linux": "manylinux_2_28_aarch64",
    "armv7-linux": None,
    "riscv64-linux": None,
    "x86_64-windows": "win_amd64",
    "aarch64-macos": "macosx_14_0_arm64",
    "wasm32": None,
    "cortex-m4": None,
}


def peer_bytes(target: str) -> int | None:
    """The C library in the published wheel, or the smallest WebAssembly build of onnxruntime-web."""
    if target == "wasm32":
        return min(file.stat().st_size for file in peer_package().glob("dist/*.wasm"))
    if TARGETS[target] is None:
        return None
    wanted = f"onnxruntime=={version('onnxruntime')}"
    folder = user_cache_path("monotensor-benchmarks", ensure_exists=True) / f"{wanted}-{target}"
    if not any(folder.glob("*.whl")):
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform", TARGETS[target], "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, wanted], check=True)
    files = zipfile.ZipFile(next(folder.glob("*.whl"))).infolist()
    return max(x.file_size for x in files if Path(x.filename).name.removeprefix("lib").startswith("onnxruntime."))


def _kilobytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1000:,.{0 if size > 1e6 else 1}f}"


def main() -> None:
    programs = [WORKLOADS[name].specialized(1, False) for name in MODELS]
    print(f"Code without weights, in KB of 1000 bytes. ONNX Runtime {version('onnxruntime')}, and {PEER}.")
    tables.heading("Target", *MODELS.values(), "ONNX Runtime")
    with TemporaryDirectory() as folder:
        for target in TARGETS:
            manifests = [(program.save(folder, target=target) / "manifest.json").read_text() for program in programs]
            ledgers = [json.loads(manifest)["ledger"] for manifest in manifests]
            tables.row(
                f"`{target}`", *[_kilobytes(x["flash"]["code"]) for x in ledgers], _kilobytes(peer_bytes(target))
            )
    print("\nThe whole of each on cortex-m4, in KB:")
    tables.heading("Memory", *MODELS.values())
    for kind, title in (("flash", "Flash"), ("ram", "RAM")):
        tables.row(title, *[_kilobytes(sum(ledger[kind].values())) for ledger in ledgers])


if __name__ == "__main__":
    main()
