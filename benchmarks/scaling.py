"""Times Numba kernels, or under `mpiexec -n 2`, a data-parallel training step: `python -m benchmarks.scaling [mpi]`."""

import math
import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from tempfile import mkdtemp

import numba
import numpy as np

import monotensor as mt
from benchmarks.tables import microseconds
from benchmarks.timing import Contender, race
from monotensor import distributed, nn, optim

WIDTHS, BATCH = (784, 256, 128, 10), 128  # the batch of each process


def softsign(x: float) -> float:
    return x / (np.float32(1) + abs(x))


def wave(x: float) -> float:
    return math.sin(x)


def decayed(x: np.ndarray, out: np.ndarray) -> None:
    level = np.float32(0)
    for i in range(len(x)):
        out[i] = level = x[i] + np.float32(0.5) * level


def kernels() -> None:
    pairs = [(mt.kernel(f), numba.vectorize(["f4(f4)"])(f)) for f in (softsign, wave)]
    pairs.append((mt.kernel("(n)->(n)")(decayed), numba.guvectorize(["void(f4[::1], f4[::1])"], "(n)->(n)")(decayed)))
    for ours, theirs in pairs:
        fast = mt.specialize(ours, mt.Spec(("rows", "n")), backend=mt.NdArray(threads=1))
        for shape in ((1, 16), (1000, 1000)):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            ways = {"program": Contender(fast, (x,)), "eager": Contender(ours, (mt.tensor(x),))}
            timings = race(ways | {"Numba": Contender(theirs, (x,))}, theirs(x), 5)
            print(ours, shape, *[f" {name} {microseconds(timing)}" for name, timing in timings.items()])


def our_step(x: np.ndarray, y: np.ndarray, together: bool) -> Callable[[], object]:
    layers = [layer for pair in pairwise(WIDTHS) for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers[:-1]).to(mt.NdArray(threads=1))
    adam = optim.Adam(model.parameters())

    @mt.jit
    def step(x: mt.Tensor, y: mt.Tensor) -> None:
        grads = mt.grad(lambda: nn.cross_entropy(model(x), y), model.parameters())()
        adam.step(distributed.average(grads) if together else grads)

    return lambda: step(x, y)


def pytorch_step(x: np.ndarray, y: np.ndarray) -> Callable[[], object]:
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    folder = distributed.job.communicator().bcast(mkdtemp())
    place = {"rank": distributed.rank(), "world_size": distributed.size()}
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", **place)
    layers = [layer for pair in pairwise(WIDTHS) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers[:-1]), gradient_as_bucket_view=True)
    adam, inputs, targets = torch.optim.Adam(model.parameters(), fused=True), torch.from_numpy(x), torch.from_numpy(y)

    def step() -> None:
        adam.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        adam.step()

    return step


def training() -> None:
    """All processes must make the same number of calls, so the rounds have a fixed length."""
    generator, comm = np.random.default_rng(distributed.rank()), distributed.job.communicator()
    x, y = generator.standard_normal((BATCH, WIDTHS[0]), np.float32), generator.integers(0, 10, BATCH)
    message = np.zeros((2, sum((a + 1) * b for a, b in pairwise(WIDTHS))), np.float32)
    steps = {
        "a step without averaging": our_step(x, y, False),
        "with distributed.average": our_step(x, y, True),
        "MPI_Allreduce alone": lambda: comm.Allreduce(*message),
        "PyTorch's DistributedDataParallel on Gloo": pytorch_step(x, y),
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(5):
        for name, step in steps.items():
            comm.Barrier()
            for _ in range(40):
                began = time.perf_counter()
                step()
                samples[name].append(time.perf_counter() - began)
    if distributed.rank() == 0:
        print(*[f"{name}: {1e6 * np.median(times):.0f} µs" for name, times in samples.items()], sep="\n")


if __name__ == "__main__":
    training() if sys.argv[1:] == ["mpi"] else kernels()
