"""Times the GPU backend beside ONNX Runtime's WebGPU provider and, where there is CUDA, PyTorch.

python -m benchmarks.gpu
"""

import argparse
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

import monotensor as mt
from benchmarks import models, tables
from benchmarks.peers import exported
from benchmarks.timing import Contender, Timing, interleaved, race
from benchmarks.training_steps import TUNED
from benchmarks.workloads import WORKLOADS, Inputs, Workload
from monotensor import nn

OURS, ORT, EAGER, GRAPH = "monotensor", "ORT WebGPU", "PyTorch", "CUDA graph"
REPEATS = 10  # of work on the device before waiting for it, so that the wait does not count

MODELS = {
    "resnet-1": Workload("ResNet-18, batch 1", models.resnet, (1, 3, 224, 224), 3),
    "resnet-32": Workload("ResNet-18, batch 32", models.resnet, (32, 3, 224, 224), 3),
    "minilm-1": Workload("MiniLM-L6, 1×128", models.minilm, (1, 128), 3),
    "minilm-32": Workload("MiniLM-L6, 32×128", models.minilm, (32, 128), 3),
    # The target of these is never to be slower.
    **{name: replace(WORKLOADS[name], target=1) for name in ("cnn-odd", "mobile", "unet", "minilm-padded", "lstm")},
}


@cache
def _webgpu_provider() -> Any:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next((x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.get_ep_name()), None)


def _onnx_runtime(model: nn.Module, inputs: Inputs) -> dict[str, Contender]:
    import onnxruntime

    if (device := _webgpu_provider()) is None:
        return {}
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([device], {})
    session = onnxruntime.InferenceSession(exported(model, inputs), options)
    feed = {argument.name: array for argument, array in zip(session.get_inputs(), inputs, strict=True)}
    return {ORT: Contender(lambda: session.run(None, feed)[0], ())}


@cache
def _cuda() -> Any:
    """PyTorch in true float32, if it has a GPU."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch if torch.cuda.is_available() else None


def _repeated(work: Callable[[], object], wait: Callable[[], object]) -> Contender:
    def run() -> None:
        for _ in range(REPEATS):
            work()
        wait()

    return Contender(run, (), repeats=REPEATS)


def _pytorch(make: Callable[[], Any], inputs: Inputs, expected: np.ndarray) -> dict[str, Contender]:
    """With its data already on the device, and left there."""
    if (torch := _cuda()) is None:
        return {}
    run = torch.no_grad()(partial(make(), *[torch.tensor(x).cuda() for x in inputs]))
    _check(EAGER, run().cpu().numpy(), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return {EAGER: _repeated(run, torch.cuda.synchronize), GRAPH: _repeated(graph.replay, torch.cuda.synchronize)}


def _check(name: str, got: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=name)


def _cells(timings: dict[str, Timing], *names: str) -> list[str]:
    return [tables.microseconds(timings[name]) if name in timings else "" for name in names]


def _judged(timings: dict[str, Timing], peer: str, target: float) -> list[str]:
    if peer not in timings:
        return ["", ""]
    ratio = timings[peer].median / timings[OURS].median
    return [f"{ratio:.2f}×", tables.verdict(f"{target:g}×", ratio >= target)]


def _model(name: str, backend: mt.Wgpu, rounds: int) -> None:
    workload = MODELS[name]
    model, inputs, expected = workload.model(), workload.inputs(), workload.expected()

    def twin() -> Any:
        from benchmarks.torch_models import twin

        return twin(model).cuda()

    contenders = {OURS: Contender(mt.specialize(model, *inputs, backend=backend), inputs)}
    contenders |= _onnx_runtime(model, inputs)
    timings = race(contenders, expected, rounds) | interleaved(_pytorch(twin, inputs, expected), rounds)
    tables.row(
        f"`{name}` {workload.title}", *_cells(timings, OURS, ORT, EAGER, GRAPH), *_judged(timings, ORT, workload.target)
    )


def _kernel(title: str, function: Any, shape: tuple[int, ...], target: float, backend: mt.Wgpu, rounds: int) -> float:
    """Prints a row, and gives our seconds. `function` takes two tensors of either library."""
    inputs = tuple(np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in (0, 1))
    expected, fast = function(*inputs), mt.specialize(function, *inputs, backend=backend)
    run = partial(fast, *[mt.tensor(x, backend=backend) for x in inputs])
    _check(OURS, run().numpy(), expected)
    contenders = {OURS: _repeated(run, backend.synchronize)} | _pytorch(lambda: function, inputs, expected)
    timings = interleaved(contenders, rounds)
    tables.row(title, *_cells(timings, OURS, EAGER), *_judged(timings, EAGER, target))
    return timings[OURS].median


def _kernels(backend: mt.Wgpu, rounds: int, small: bool) -> None:
    side, length = (256, 1 << 18) if small else (4096, min(1 << 27, backend.available_memory() // 4))
    tables.heading("Data on the device, µs", OURS, EAGER, "Ratio", "Target")
    product = _kernel(f"Product of {side}³", lambda a, b: a @ b, (side, side), 0.75, backend, rounds)
    stream = _kernel(f"Sum of two arrays of {length:,}", lambda a, b: a + b, (length,), 0.85, backend, rounds)
    print(f"\nThat is {2 * side**3 / product / 1e12:.3g} TFLOP/s, and {12 * length / stream / 1e9:.3g} GB/s.")


def _training(backend: mt.Wgpu, rounds: int) -> None:
    tables.heading("One Adam step under jit, µs", OURS)
    for name, problem in TUNED.items():
        batch, expected = problem.batch(), problem.eager()(*map(mt.tensor, problem.batch())).numpy()
        with mt.use_backend(backend):
            step = mt.jit(replace(problem, model=lambda problem=problem: _moved(problem.model(), backend)).eager())
            _check(OURS, np.asarray(step(*batch)), expected)
            timings = interleaved(
                {OURS: Contender(lambda step=step, batch=batch: np.asarray(step(*batch)), ())}, rounds
            )
        tables.row(f"`{name}` {problem.title}", *_cells(timings, OURS))


def _moved(model: nn.Module, backend: mt.Wgpu) -> nn.Module:
    return deepcopy(model).to(backend)


def _overheads(backend: mt.Wgpu, rounds: int) -> None:
    array = np.ones(4, np.float32)
    x, fast = mt.tensor(array, backend=backend), mt.specialize(lambda x: x + x, array, backend=backend)
    contenders = {
        "A specialised call, from an array to an array": Contender(fast, (array,)),
        "The same on tensors, queued": _repeated(lambda: fast(x), backend.synchronize),
        "An eager operation, queued": _repeated(lambda: x + x, backend.synchronize),
    }
    tables.heading("Overhead, µs", OURS)
    for title, timing in interleaved(contenders, rounds).items():
        tables.row(title, tables.microseconds(timing))


def main() -> None:
    parts = [*MODELS, "kernels", "training", "overheads"]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, metavar="NAME", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="try several tiles for each product")
    parser.add_argument("--software", action="store_true", help="run on a software adapter, to try the command out")
    options = parser.parse_args()
    backend = mt.Wgpu(tune=options.tune)
    facts = backend.metadata()
    if facts["software"] and not options.software:
        sys.exit(f"{backend.device} is no GPU, so its times would say nothing; --software runs them all the same")

    print(f"{backend.device}, {facts['driver']}. Medians of {options.rounds} rounds, ± half the interquartile range.")
    if names := [name for name in options.only if name in MODELS]:
        print("We and ONNX Runtime go from host array to host array. PyTorch has its data on the device, and no TF32.")
        for peer, there in ((ORT, _webgpu_provider()), (EAGER, _cuda())):
            if there is None:
                print(f"{peer} finds no GPU here, and is left out.")
        tables.heading("Workload, µs", OURS, ORT, EAGER, GRAPH, "Over ORT", "Target")
        for name in names:
            _model(name, backend, options.rounds)
    if "kernels" in options.only:
        _kernels(backend, options.rounds, facts["software"])
    if "training" in options.only:
        _training(backend, options.rounds)
    if "overheads" in options.only:
        _overheads(backend, options.rounds)


if __name__ == "__main__":
    main()
