"""Training runs, which as a script are one process of an MPI job: `job.py TASK FOLDER`."""

import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import monotensor as mt
from monotensor import distributed, nn, optim
from tests.training import runs


def arrays(model):
    return {name: state.value.numpy() for name, state in model.states().items()}


def plain_network(seed=0):
    mt.random.seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def by_hand(together):
    """Parts of 5 and 11 examples."""
    rank = distributed.rank() if together else 0
    model, (x, y) = plain_network(rank), runs.blobs(16)
    adam, rows = optim.Adam(model, 0.01), [slice(5), slice(5, None)][rank] if together else slice(None)
    if together:
        distributed.broadcast(model, adam)

    @mt.jit
    def step(x, y):
        grads = mt.grad(lambda: nn.cross_entropy(model(x), y), model.parameters())()
        adam.step(distributed.average(grads, weight=x.shape[0]) if together else grads)

    for _ in range(20):
        step(x[rows].astype(np.float32), y[rows])
    return arrays(model) | {"compiles": step.cache_info().compiles}


def fitted(together, backend="ndarray", **options):
    """The short batch has one example, so one process has none."""
    model = plain_network(distributed.rank() if together else 0).to(backend)
    adam, (x, y) = optim.Adam(model, 0.01, clip_norm=1), runs.blobs(31)
    options |= {"validation": [(x[:7], y[:7])], "metrics": {"accuracy": mt.accuracy}, "progress": False}
    history = mt.fit(model, adam, nn.cross_entropy, (x, y), epochs=3, batch_size=15, distributed=together, **options)
    return arrays(model) | dict(history)


def refusal(action, *args, **options):
    try:
        action(*args, **options)
    except mt.Error as error:
        return error.message


def two_sums(x, rank):
    """Each process uses only one, and yet must make both."""
    means = distributed.average(x), distributed.average(10 * x)
    return means[int(rank)]


def compare(folder):
    rank, model = distributed.rank(), plain_network()
    mean = mt.specialize(lambda x: distributed.average(x), mt.Spec(("n",)))
    own = {"a": mt.full(3, rank, "float64"), "b": [mt.tensor(2.0 * rank)]}
    (folder / f"junk{rank}").write_text("no checkpoint")
    return {
        "by hand": by_hand(True),
        "fit": fitted(True),
        "eager fit": fitted(True, compile=False),
        "stopped": len(fitted(True, compile=False, on_epoch=lambda _: rank == 1)["loss"]),
        "eager": distributed.average(own),
        "halves": [distributed.average(mt.full(1, 40960 + 8192 * rank, x)) for x in ("float16", "bfloat16")],
        "in order": mt.jit(two_sums)(mt.tensor(1.0 + rank), rank).item(),
        "pickled": pickle.loads(pickle.dumps(mean))(np.float32([rank, 1])),
        "slope": mt.grad(lambda x: distributed.average(x * x))(mt.tensor(rank + 1.0)).item(),
        "saving": refusal(mean.save, folder / f"saved{rank}"),
        "data": refusal(mt.fit, model, optim.SGD(model, 1), nn.cross_entropy, runs.blobs(8, rank), distributed=True),
        "model": refusal(distributed.broadcast, nn.Linear(1, rank + 1)),
        "no run": refusal(fitted, True, checkpoint=folder / "junk0"),
        "integers": refusal(distributed.average, mt.tensor(1)),
        "group": refusal(distributed.rank, "world"),
    }


def on_gpu(folder):
    return fitted(True, "wgpu")


def resumable(name, number=None):
    """With dropout and batch norm. Process 1 may get a signal at its tenth batch."""

    def task(folder):
        if number and distributed.rank() == 1:
            runs.signal_at(10, number)
        history = runs.train(folder / name, checkpoint_every=2, distributed=True)
        return dict(history) | {"interrupted": history.interrupted}

    return task


def resume(folder):
    stopped = resumable("interrupted", signal.SIGINT)(folder)
    return {name: resumable(name)(folder) for name in ("killed", "interrupted", "whole")} | {"stopped": stopped}


def failing(folder):
    if distributed.rank() == 1:
        raise ValueError("a mistake in one process")
    distributed.average(mt.ones(1))


TASKS = {task.__name__: task for task in (compare, on_gpu, resume, failing)}
TASKS["kill"] = resumable("killed", signal.SIGKILL)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    task, folder = sys.argv[1], Path(sys.argv[2])
    (folder / f"{task}{distributed.rank()}.pickle").write_bytes(pickle.dumps(TASKS[task](folder)))
