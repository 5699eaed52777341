"""Programs among threads and processes: the pool, fork, the floating-point mode, and memory that is given back."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.runtime.threads import default_threads

PRELUDE = """
import os, threading, time
from pathlib import Path
import numpy as np
import monotensor as mt

def threads():
    return set(os.listdir("/proc/self/task"))

fast = mt.specialize(mt.nn.Linear(256, 512), mt.Spec(("n", 256)), backend=mt.NdArray(threads=3))
x = np.ones((300, 256), np.float32)
"""


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_many_threads_may_call_one_program():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 64))
    fast = mt.specialize(model, mt.Spec(("n", 64)), backend=mt.NdArray(threads=3))
    inputs = [np.random.default_rng(n).standard_normal((n, 64), np.float32) for n in range(1, 400, 13)]
    expected = [fast(x) for x in inputs]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(fast, inputs * 10))
    np.testing.assert_equal(results, expected * 10)


def test_an_index_error_on_a_worker_reaches_the_caller():
    table = mt.ones((4, 512))
    fast = mt.specialize(lambda i: table[i].exp(), mt.Spec(("n",), "int64"), backend=mt.NdArray(threads=3))
    indices = np.zeros(4000, np.int64)
    indices[-1] = 4
    with pytest.raises(IndexError):
        fast(indices)
    assert fast(indices[:-1]).shape == (3999, 512)


def test_workers_start_for_large_work_alone_and_then_sleep():
    run("""
        before = threads()
        fast(x[:0])
        assert threads() == before
        fast(x)
        workers = threads() - before
        assert len(workers) == 2
        def asleep():
            return all(Path(f"/proc/self/task/{w}/stat").read_text().split()[2] == "S" for w in workers)
        while not asleep():
            time.sleep(0.01)
        switches = lambda: [Path(f"/proc/self/task/{w}/status").read_text().split("voluntary")[1] for w in workers]
        time.sleep(0.1)
        resting = switches()
        time.sleep(0.2)
        assert asleep() and switches() == resting
    """)


def test_a_child_forked_during_a_call_gets_its_own_workers():
    run("""
        expected, busy = fast(x), True
        def keep_calling():
            while busy:
                fast(x)
        caller = threading.Thread(target=keep_calling)
        caller.start()
        codes = []
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(0 if (fast(x) == expected).all() and len(threads()) == 3 else 1)
            codes.append(os.waitpid(child, 0)[1])
        busy = False
        assert codes == [0] * 10, codes
    """)


def test_sessions_on_threads_and_in_a_child_keep_their_own_state():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        layer, hidden = mt.nn.Linear(256, 256), mt.State(x)
        def step(value):
            hidden.value = (layer(hidden.value) + value).tanh()
            return hidden.value
        fast = mt.specialize(step, 1.0, backend=mt.NdArray(threads=3))
        def stream(value):
            session = fast.session()
            return [session(value) for _ in range(10)]
        values = [0.1, 0.2, 0.3, 0.4]
        separate = list(map(stream, values))
        with ThreadPoolExecutor(4) as pool:
            np.testing.assert_equal(list(pool.map(stream, values)), separate)
        fast(0.1)
        if (child := os.fork()) == 0:
            os._exit(0 if all((fast(0.1) == expected).all() for expected in separate[0][1:]) else 1)
        assert os.waitpid(child, 0)[1] == 0
        np.testing.assert_equal(fast(0.1), separate[0][1])
    """)


def test_subnormals_are_flushed_inside_a_program_and_nowhere_else():
    tiny = np.full(100_000, 1e-40, np.float32)
    fast = mt.specialize(lambda x: (x * 2).tanh(), tiny, backend=mt.NdArray(threads=2))
    assert not fast(tiny).any()
    assert (tiny * 2 > 0).all()


@pytest.mark.full
def test_dropped_programs_give_their_memory_back(programs=1000):
    grown = run(f"""
        def resident():
            return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        weights, y = mt.ones(100_000), np.ones(100_000, np.float32)
        sizes = []
        for step in range({programs}):
            assert mt.specialize(lambda y: y * weights + step, y)(y)[0] == step + 1
            sizes.append(resident())
        # The least of each third, since the heap grows and shrinks by whole buffers.
        third = {programs // 3}
        print((min(sizes[2 * third :]) - min(sizes[third : 2 * third])) // third)
    """)
    assert int(grown) < 10_000  # bytes for each program, whose weights alone are 400,000


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/pod/app\n", "sys/fs/cgroup/pod/cpu.max": "50000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/box\n4:cpu,cpuacct:/box\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
    ],
)
def test_the_pool_respects_the_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.delenv("MONOTENSOR_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    write(tmp_path, files)
    assert default_threads(tmp_path) == expected


def test_the_environment_sets_the_threads(monkeypatch):
    monkeypatch.setenv("MONOTENSOR_THREADS", "5")
    assert mt.NdArray().metadata()["threads"] == 5
    monkeypatch.setenv("MONOTENSOR_THREADS", "many")
    with pytest.raises(mt.BackendError, match="MONOTENSOR_THREADS must be a whole number"):
        mt.specialize(lambda x: x, 1.0)


def test_importing_loads_neither_numba_nor_the_compiler():
    script = "import sys, monotensor; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numba", "llvmlite", "safetensors", "typer", "monotensor.codegen"} & set(loaded)
