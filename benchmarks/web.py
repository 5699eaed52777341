"""Times WebAssembly artifacts beside onnxruntime-web, on one thread, in Node and in headless Chromium."""

import argparse
import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from platformdirs import user_cache_path

from benchmarks import tables
from benchmarks.peers import exported
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS

PEER = "onnxruntime-web@1.31.1"
SMALL = ("policy", "mlp-1", "cnn", "kws", "lstm", "transformer")
TARGET = 1.5

Rows = list[tuple[str, tuple[int, ...]]]
_RACES = """async ([rows, rounds]) => {
  const { race } = await import("./web.mjs"), results = [];
  for (const [row, shape] of rows) results.push(await race(row, shape, rounds));
  return results;
}"""


def peer_package() -> Path:
    """The folder of onnxruntime-web, which npm installs at first use."""
    root = user_cache_path("monotensor-benchmarks", ensure_exists=True) / PEER
    if not (package := root / "node_modules/onnxruntime-web").exists():
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", root, PEER], check=True)
    return package


def prepare(names: Sequence[str], folder: Path) -> Rows:
    shutil.copy(Path(__file__).with_suffix(".mjs"), folder)
    (folder / "peer").symlink_to(peer_package())
    for name in names:
        workload = WORKLOADS[name]
        (x,) = workload.inputs()
        workload.specialized(1, workload.symbolic).save(folder / name, "model", "wasm32")
        x.tofile(folder / name / "input")
        workload.expected().tofile(folder / name / "expected")
        shutil.copy(exported(workload.model(), (x,)), folder / name / "model.onnx")
    return [(name, WORKLOADS[name].shape) for name in names]


def in_node(folder: Path, rows: Rows, rounds: int) -> tuple[str, Any]:
    script = f"console.log(JSON.stringify([process.version, await ({_RACES})(JSON.parse(process.argv[1]))]))"
    command = ["node", "--input-type=module", "-e", script, json.dumps([rows, rounds])]
    version, results = json.loads(subprocess.check_output(command, cwd=folder))
    return f"Node {version}", results


def in_chromium(folder: Path, rows: Rows, rounds: int) -> tuple[str, Any]:
    from playwright.sync_api import sync_playwright

    (folder / "index.html").write_text("<!doctype html>")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        page = browser.new_page()
        page.route("**/*", lambda route: route.fulfill(path=folder / urlsplit(route.request.url).path[1:]))
        page.goto("http://localhost/index.html")  # no server: the line above answers every request
        return f"Chromium {browser.version}", page.evaluate(_RACES, [rows, rounds])


ENGINES = {"node": in_node, "chromium": in_chromium}


def report(engine: str, rows: Rows, results: Any) -> None:
    tables.heading(engine, "Ours, µs", "Peer, µs", "Ratio", "Target")
    ratios = []
    for (name, _), result in zip(rows, results, strict=True):
        ours, peer = (Timing.of(result[who]) for who in ("ours", "peer"))
        ratios.append(ratio := peer.median / ours.median)
        verdict = tables.verdict(f"{TARGET}×", ratio >= TARGET)
        tables.row(WORKLOADS[name].title, *map(tables.microseconds, (ours, peer)), f"{ratio:.2f}×", verdict)
    print(f"\nGeometric mean: {geometric_mean(ratios):.2f}×")


def main() -> None:
    names = [name for name, workload in WORKLOADS.items() if not workload.takes_tokens]
    parser = argparse.ArgumentParser("python -m benchmarks.web", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=SMALL, metavar="NAME", help=", ".join(names))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="default: both")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(f"The peer is {PEER}.")
    with TemporaryDirectory() as folder:
        rows = prepare(options.only, Path(folder))
        for name in options.engines:
            engine, results = ENGINES[name](Path(folder), rows, options.rounds)
            report(engine, rows, results)


if __name__ == "__main__":
    main()
