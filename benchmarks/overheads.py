"""The rows that time monotensor's own costs: calls, interfaces, symbolic sizes, eager mode and start-up."""

import copy
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import monotensor as mt
from benchmarks import training_steps
from benchmarks.interfaces import artifact
from benchmarks.peers import pytorch
from benchmarks.tables import microseconds, verdict
from benchmarks.timing import Contender, Settings, Timing, race, wait_until_quiet
from benchmarks.workloads import TUNED
from monotensor.tensors.plans import PATIENCE

Row = tuple[str, str, str, str, str]  # title, measured, baseline, comparison, target


def _within_time(title: str, timing: Timing, seconds: float) -> Row:
    target = f"{seconds:g} s" if seconds > 1e-3 else f"{1e6 * seconds:g} µs"
    return title, microseconds(timing), "", "", verdict(target, timing.median <= seconds)


def _within_factor(title: str, timing: Timing, baseline: Timing, most: float | None = None) -> Row:
    factor = timing.median / baseline.median
    target = "" if most is None else verdict(f"{most:g}×", factor <= most)
    return title, microseconds(timing), microseconds(baseline), f"{factor:.2f}×", target


def call(settings: Settings) -> Iterator[Row]:
    x = np.ones((1, 4), np.float32)
    for title, spec in {"static": mt.Spec((1, 4)), "symbolic": mt.Spec(("batch", 4))}.items():
        fast = mt.specialize(lambda x: x + 1, spec, backend=mt.NdArray(threads=settings.threads))
        timings = race({title: Contender(fast, (x,))}, x + 1, settings.rounds)
        yield _within_time(f"x + 1 on four values, {title}", timings[title], 1.5e-6)


def interfaces(settings: Settings) -> Iterator[Row]:
    import numba

    workload, repeats = TUNED["policy"], 1000
    fast, (x,) = workload.specialized(settings.threads, symbolic=False), workload.inputs()
    kernel = fast.njit

    @numba.njit
    def loop(x: np.ndarray) -> np.ndarray:
        out = kernel(x)
        for _ in range(repeats - 1):
            kernel(x, out=out)
        return out

    contenders = {
        "NumPy in and out": Contender(fast, (x,)),
        "Tensor in and out": Contender(fast, (mt.tensor(x),)),
        "saved artifact": Contender(artifact(workload, settings.threads), (x,)),
        "inside @njit, with out=": Contender(loop, (x,), repeats=repeats),
    }
    timings = race(contenders, workload.expected(), settings.rounds)
    for title, timing in timings.items():
        yield _within_factor(f"Policy MLP, {title}", timing, timings["NumPy in and out"])


def symbolic(settings: Settings) -> Iterator[Row]:
    for name in ("mlp-1", "mlp-256", "cnn", "kws", "lstm", "transformer", "minilm-16", "minilm-128", "resnet"):
        workload = TUNED[name]
        contenders = {
            kind: Contender(workload.specialized(settings.threads, kind == "symbolic"), workload.inputs())
            for kind in ("symbolic", "static")
        }
        timings = race(contenders, workload.expected(), settings.rounds)
        yield _within_factor(f"{name}, against static", timings["symbolic"], timings["static"], 1.1)


def _numpy_softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


_MASKS = {np: np.tri(8, dtype=bool), mt: mt.tensor(np.tri(8, dtype=bool))}
_LINEAR = mt.nn.Linear(8, 8)
_WEIGHT, _BIAS = (parameter.value.numpy() for parameter in _LINEAR.parameters().values())

EAGER_OPERATIONS = {
    "x + x": lambda xp, x: x + x,
    "x * 2.0": lambda xp, x: x * 2.0,
    "tanh(x)": lambda xp, x: xp.tanh(x),
    "x @ x": lambda xp, x: x @ x,
    "x.sum(axis=1)": lambda xp, x: x.sum(axis=1),
    "x.mean(axis=1)": lambda xp, x: x.mean(axis=1),
    "x[1:]": lambda xp, x: x[1:],
    "x[3]": lambda xp, x: x[3],
    "x.reshape(4, -1)": lambda xp, x: x.reshape(4, -1),
    "x.T": lambda xp, x: x.T,
    "x > 0.5": lambda xp, x: x > 0.5,
    "where(mask, x, 0.0)": lambda xp, x: xp.where(_MASKS[xp], x, 0.0),
    "x.astype('float64')": lambda xp, x: x.astype("float64"),
    "concat([x, x])": lambda xp, x: xp.concat([x, x]),
    "softmax(x)": lambda xp, x: mt.softmax(x) if xp is mt else _numpy_softmax(x),
    "Linear(x)": lambda xp, x: _LINEAR(x) if xp is mt else x @ _WEIGHT.T + _BIAS,
    "State.value": lambda xp, x: _LINEAR.weight.value if xp is mt else _WEIGHT,
}


def eager_operations(settings: Settings) -> Iterator[Row]:
    x = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    for title, operation in EAGER_OPERATIONS.items():
        contenders = {"ours": Contender(operation, (mt, mt.tensor(x))), "numpy": Contender(operation, (np, x))}
        ours, numpy = race(contenders, operation(np, x), settings.rounds).values()
        excess = 1e6 * (ours.median - numpy.median)
        cells = microseconds(ours), microseconds(numpy), f"{excess:+.2f}", verdict("+3", excess <= 3)
        yield f"{title} on 8×8, against NumPy", *cells


def eager_models(settings: Settings) -> Iterator[Row]:
    if "torch" not in settings.peers:
        return
    for name, workload in TUNED.items():
        model, inputs = workload.model(), workload.inputs()
        contenders = {
            "ours": Contender(model, tuple(map(mt.tensor, inputs))),
            "torch": pytorch(model, inputs, settings.threads),
        }
        timings = race(contenders, workload.expected(), settings.rounds)
        yield _within_factor(f"{name}, against PyTorch", timings["ours"], timings["torch"], 2)


def eager_gradients(settings: Settings) -> Iterator[Row]:
    if "torch" not in settings.peers:
        return
    import torch

    from benchmarks.torch_models import twin

    torch.set_num_threads(settings.threads)
    for name in (*training_steps.TUNED, "mlp-odd", "kws", "gru"):
        problem = training_steps.PROBLEMS[name]
        model, x = copy.deepcopy(problem.model()).train(), problem.batch()[0]
        theirs = twin(model).train().requires_grad_()
        gradient = mt.grad(lambda x, model=model: model(x).square().mean(), list(model.parameters().values()))

        def by_torch(x: torch.Tensor, theirs: torch.nn.Module = theirs) -> torch.Tensor:
            return torch.autograd.grad(theirs(x).square().mean(), list(theirs.parameters()))[-1]

        contenders = {
            "ours": Contender(lambda x, gradient=gradient: gradient(x)[-1], (mt.tensor(x),)),
            "torch": Contender(lambda x, by_torch=by_torch: by_torch(x).numpy(), (torch.from_numpy(x),)),
        }
        for _ in range(PATIENCE):
            contenders["ours"].result()
        timings = race(contenders, contenders["torch"].result(), settings.rounds)
        yield _within_factor(f"Gradients of {problem.title}, against PyTorch", timings["ours"], timings["torch"], 2)


def _in_fresh_process(setup: str, statement: str, **environment: str) -> float:
    """The seconds that a statement takes the first time."""
    code = f"import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    wait_until_quiet()
    root = Path(__file__).parent.parent
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=root, env=os.environ | environment))


def specializing(settings: Settings) -> Iterator[Row]:
    """From a loaded model to its first result, so that whatever is imported or compiled lazily counts."""
    statement = f"workload.specialized({settings.threads}, symbolic=True)(*workload.inputs())"
    for title, name in {"MiniLM": "minilm-16", "ResNet-18": "resnet"}.items():
        setup = f"from benchmarks.workloads import TUNED; workload = TUNED[{name!r}]; workload.model()"
        cold, cached = [], []
        for _ in range(min(settings.rounds, 3)):
            with TemporaryDirectory() as folder:
                cold.append(_in_fresh_process(setup, statement, MONOTENSOR_CACHE=folder))
                cached.append(_in_fresh_process(setup, statement, MONOTENSOR_CACHE=folder))
        yield _within_time(f"{title}, cold, in {len(cold)} processes", Timing.of(cold), 3)
        yield _within_time(f"{title}, cached, in {len(cached)} processes", Timing.of(cached), 0.5)


def importing(settings: Settings) -> Iterator[Row]:
    times = [_in_fresh_process("import numpy", "import monotensor") for _ in range(settings.rounds)]
    yield _within_time("monotensor, after NumPy", Timing.of(times), 0.1)


OVERHEADS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "call": call,
    "symbolic": symbolic,
    "specialize": specializing,
    "import": importing,
    "eager-ops": eager_operations,
    "eager-models": eager_models,
    "eager-gradients": eager_gradients,
    "interfaces": interfaces,
}

# The others run at the first thread count only, unless they are asked for by name.
THREADED = {"call", "symbolic"}
