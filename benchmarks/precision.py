"""Times MiniLM and ResNet-18 in bfloat16 and int8, beside the peers in float32 and at the same precision."""

import argparse
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import monotensor as mt
from benchmarks import peers, tables
from benchmarks.timing import Contender, interleaved
from benchmarks.workloads import WORKLOADS, Inputs
from monotensor import nn
from monotensor.codegen.target import host_target

OURS = "monotensor"
TARGETS = {"bfloat16": 1.7, "int8": 2.8}  # over float32, on a CPU with instructions for them
SAME_PRECISION_TARGET = 1.15
LARGEST_ERROR = 0.5  # of the result's norm. Random pixels through a trained network are far worse than photographs


def quantized_file(model: nn.Module, inputs: Inputs, calibrated: bool) -> Path:
    """ONNX Runtime's own quantisation of the exported model, cached beside it."""
    import onnx
    from onnxruntime import quantization

    source = peers.exported(model, inputs)
    path = source.with_suffix(".static.onnx" if calibrated else ".dynamic.onnx")
    if path.exists():
        return path
    graph = onnx.load(source)
    del graph.graph.value_info[:]  # its shape inference disagrees with the exporter's
    feeds = iter([{x.name: array for x, array in zip(graph.graph.input, inputs, strict=True)}])

    class Batches(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    logging.disable(logging.WARNING)
    if calibrated:
        kinds = ["MatMul", "Gemm"] if inputs[0].ndim == 2 else None  # a mask of -inf has no range
        options = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": kinds}
        quantization.quantize_static(graph, path, Batches(), per_channel=True, **options)
    else:
        quantization.quantize_dynamic(graph, path, ["MatMul", "Gemm"], per_channel=True)
    return path


def contenders(name: str, threads: int) -> Iterator[tuple[str, str, Contender | None]]:
    """Each with its precision and its title."""
    model, inputs, backend = WORKLOADS[name].model(), WORKLOADS[name].inputs(), mt.NdArray(threads=threads)
    for precision in ("float32", "float16", "int8-weights", "bfloat16", "int8"):
        yield precision, OURS, Contender(mt.specialize(model, *inputs, backend=backend, precision=precision), inputs)
    calibrated = mt.quantize(model, "int8", [inputs])
    yield "int8", f"{OURS}, calibrated", Contender(mt.specialize(calibrated, *inputs, backend=backend), inputs)
    for peer in peers.PEERS.values():
        yield "float32", peer.title, peer.prepare(model, inputs, threads)
    if host_target().bfloat16_dot:  # without the instruction, the peers compute in float32 or crawl
        yield "bfloat16", "OpenVINO", peers.openvino(model, inputs, threads, precision="bf16")
        yield "bfloat16", "PyTorch", peers.pytorch(model, inputs, threads, "bfloat16")
    for is_static in (True, False) if inputs[0].ndim == 2 else (True,):
        path, way = quantized_file(model, inputs, is_static), ", calibrated" * is_static
        yield "int8", f"ONNX Runtime{way}", peers.onnx_runtime(model, inputs, threads, path)
        yield "int8", f"OpenVINO{way}", peers.openvino(model, inputs, threads, path)


def compare(name: str, threads: int, rounds: int) -> None:
    expected = WORKLOADS[name].expected()
    entered = {(precision, title): x for precision, title, x in contenders(name, threads) if x is not None}
    errors = {key: np.linalg.norm(x.result() - expected) / np.linalg.norm(expected) for key, x in entered.items()}
    if wrong := [key for key, error in errors.items() if OURS in key[1] and not error < LARGEST_ERROR]:
        raise AssertionError(f"{wrong[0]} gave a wrong result")
    timings = interleaved(entered, rounds)

    def ratio(seconds: float, precision: str, target: float | None) -> str:
        times = [x.median for (own, title), x in timings.items() if own == precision and OURS not in title]
        if not times:
            return ""
        verdict = "" if target is None else ", " + tables.verdict(f"{target:g}×", min(times) / seconds >= target)
        return f"{min(times) / seconds:.2f}×{verdict}"

    tables.heading(
        f"{WORKLOADS[name].title}, {threads} thread{'s' * (threads > 1)}",
        "µs",
        "Error",
        "Over float32",
        "Over the same",
    )
    for (precision, title), timing in timings.items():
        target, over = TARGETS.get(precision), partial(ratio, timing.median)
        ratios = (
            [over("float32", target), over(precision, target and SAME_PRECISION_TARGET)] if OURS in title else [""] * 2
        )
        tables.row(f"{precision}: {title}", tables.microseconds(timing), f"{errors[precision, title]:.1e}", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=["minilm-128", "resnet"], metavar="NAME")
    options, host = parser.parse_args(), host_target()
    print(f"{host.cpu}. Dot products of bytes: {bool(host.byte_dot)}; of bfloat16: {host.bfloat16_dot}.")
    print("The targets are for a CPU that has both. A ratio is the best peer's time over ours.")
    for threads in options.threads:
        for name in options.only:
            compare(name, threads, options.rounds)


if __name__ == "__main__":
    main()
