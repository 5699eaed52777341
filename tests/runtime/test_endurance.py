"""Calls leave memory flat, however many there are."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.artifacts.programs import Memory, imported
from tests.gpus import gpu

ROWS = [np.ones((count, 3), np.float32) for count in (1, 2, 5, 9)]
SPEC = mt.Spec(("rows", 3))


def specialised(folder):
    return mt.specialize(nn.Linear(3, 4), SPEC)


def with_out(folder):
    fast, results = specialised(folder), {len(x): np.empty((len(x), 4), np.float32) for x in ROWS}
    return lambda x: fast(x, out=results[len(x)])


def large_results(folder):
    return mt.specialize(lambda x: (x.sum().broadcast_to((4096,)), x.argmax()), SPEC)


def failing(folder):
    fast = mt.specialize(lambda x: (x, x[x.sum().astype("int64")]), SPEC)

    def call(x):
        with suppress(IndexError):
            fast(x)

    return call


def session(folder):
    return mt.specialize(Memory().add, SPEC).session()


def artifact(folder):
    return imported(mt.specialize(Memory().add, SPEC).save(folder, target="x86_64-sse")).run


def jitted(folder):
    return mt.jit(Memory().add)


def eager(folder):
    return nn.Linear(3, 4)


def gradient(folder):
    layer = nn.Linear(3, 4)
    return mt.grad(lambda x: layer(x).sum(), layer.parameters())


def specialised_on_a_gpu(folder):
    return mt.specialize(Memory().add, SPEC, backend=gpu())


def eager_on_a_gpu(folder):
    backend = gpu()
    return lambda x: (mt.tensor(x, backend=backend) + 1).numpy()


CALLS = dict.fromkeys([specialised, with_out, large_results, session, artifact, jitted], 1_000_000)
CALLS |= {failing: 100_000, eager: 100_000, gradient: 20_000, specialised_on_a_gpu: 10_000, eager_on_a_gpu: 10_000}


def _held_after(call, count):
    """The resident bytes, Python's blocks, and the references to a dtype, which native code counts by hand."""
    for number in range(count):
        call(ROWS[number % len(ROWS)])
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks(), sys.getrefcount(ROWS[0].dtype)])


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        *[(make, 4000) for make in (large_results, failing, jitted)],
        *[pytest.param(*case, marks=pytest.mark.full) for case in CALLS.items()],
    ],
)
def test_memory_stays_flat(tmp_path, make, calls):
    call = make(tmp_path)
    before = _held_after(call, max(calls // 20, 1000))
    resident, blocks, references = _held_after(call, calls) - before
    print(f"{calls:,} calls added {resident:,} bytes and {blocks} blocks")
    assert resident < 1 << 20 and blocks < 500 and abs(references) < 100
