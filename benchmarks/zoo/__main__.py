"""The command line: checks each model against ONNX Runtime, and times it beside ONNX Runtime and OpenVINO."""

import argparse
import statistics
from pathlib import Path

import numpy as np

import monotensor as mt
from benchmarks import tables
from benchmarks.__main__ import positive
from benchmarks.peers import onnx_runtime_session, openvino_request
from benchmarks.timing import Contender, race
from benchmarks.workloads import TUNED, WORKLOADS
from benchmarks.zoo import rows
from benchmarks.zoo.models import SPEECH, ZOO, Entry, Feed

TOLERANCE = 1e-3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.zoo",
        description="Specialise published ONNX models once, with dynamic sizes; check them and time them.",
        epilog=f"Models: {', '.join(ZOO)}.",
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these models, or with --native these rows")
    parser.add_argument("--threads", type=positive, default=1, metavar="N", help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="default: %(default)s")
    parser.add_argument("--speech", type=Path, default=SPEECH, help="a 16 kHz WAV file; default: %(default)s")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--check", action="store_true", help="only compare the results")
    only.add_argument("--time", action="store_true", help="compare only the results of the input that is timed")
    only.add_argument("--native", action="store_true", help="time the benchmarks' rows as ONNX against their own code")
    options = parser.parse_args()
    if unknown := [name for name in options.only or () if name not in (WORKLOADS if options.native else ZOO)]:
        parser.error(f"there is no {', '.join(unknown)}")
    if not options.native and not options.speech.is_file():
        parser.error(f"there is no {options.speech}; install Debian's pocketsphinx-testdata, or pass --speech FILE")
    return options


def largest_difference(fast: mt.Specialized, entry: Entry, feeds: list[Feed], threads: int) -> float:
    """From ONNX Runtime's results, in absolute terms."""
    session, worst = onnx_runtime_session(entry.file(), threads), 0.0
    for feed in feeds:
        ours = fast(**{name: x for name, x in feed.items() if name not in entry.const})
        for got, expected in zip(ours if isinstance(ours, tuple) else [ours], session.run(None, feed), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), entry.title
            worst = float(np.abs(got - expected).max(initial=worst))
    return worst


def contenders(fast: mt.Specialized, entry: Entry, feed: Feed, threads: int) -> dict[str, Contender]:
    """The peers are told the sizes, and we are not."""
    path, specs = entry.file(), fast.metadata()["entries"][0]["inputs"]
    sizes = {n: size for x in specs for n, size in zip(x["shape"], feed[x["name"]].shape, strict=True)}
    session = onnx_runtime_session(path, threads, {n: size for n, size in sizes.items() if isinstance(n, str)})
    request = openvino_request(path, threads, {name: x.shape for name, x in feed.items()})
    inputs = tuple(feed[x["name"]] for x in specs)
    return {
        "monotensor": Contender(fast if len(session.get_outputs()) == 1 else lambda *xs: fast(*xs)[0], inputs),
        "onnxruntime": Contender(lambda: session.run(None, feed)[0], ()),
        "openvino": Contender(lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0], ()),
    }


def row(name: str, options: argparse.Namespace) -> float | None:
    """Print one row, and return its ratio if it was timed."""
    entry = ZOO[name]
    samples, model = entry.samples(options.speech), mt.load_onnx(entry.file(), dims=entry.dims, const=entry.const)
    fast = mt.specialize(model, backend=mt.NdArray(threads=options.threads))
    cells, ratio = [], None
    if not options.time:
        difference = largest_difference(fast, entry, [samples.timed, *samples.others], options.threads)
        cells.append(f"{difference:.1e}, {tables.verdict(f'{TOLERANCE:g}', difference <= TOLERANCE)}")
    if not options.check:
        all_three = contenders(fast, entry, samples.timed, options.threads)
        ours, *peers = race(all_three, all_three["onnxruntime"].result(), options.rounds).values()
        ratio = min(peer.median for peer in peers) / ours.median
        verdict = tables.verdict(f"{entry.target:g}×", ratio >= entry.target)
        cells += [*map(tables.microseconds, (ours, *peers)), f"{ratio:.2f}×", verdict]
    tables.row(f"`{name}` {entry.title}", *cells)
    return ratio


def main() -> None:
    options = parse()
    if options.native:
        rows.compare(options.only or list(TUNED), options.threads, options.rounds)
        return
    timed = ("monotensor", "ONNX Runtime", "OpenVINO", "Ratio", "Target") * (not options.check)
    tables.heading("Model, µs", *["Difference"] * (not options.time), *timed)
    ratios = [ratio for name in options.only or ZOO if (ratio := row(name, options)) is not None]
    if ratios:
        print(f"\nRatios: geometric mean {statistics.geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×.")


if __name__ == "__main__":
    main()
