"""A specialised function on a cluster."""

import pickle
from importlib.util import find_spec

import numpy as np
from numpy.testing import assert_array_equal

import monotensor as mt
from monotensor import nn
from tests.needs import need


def test_a_cluster_gives_the_local_result_and_compiles_once_in_each_worker():
    need(find_spec("distributed"), "needs the extra `dask`")
    import dask.array
    from distributed import Client, LocalCluster

    def count_compiles():
        from monotensor.backends.ndarray import native

        load, native.loads = native.load, []
        native.load = lambda *args: native.loads.append(1) or load(*args)

    def compiles():
        from monotensor.backends.ndarray import native

        return len(native.loads)

    model, bend = nn.Linear(8, 3), mt.kernel(lambda x: x / (1 + abs(x)))
    fast = mt.specialize(lambda x: bend(model(x)), mt.Spec(("n", 8)))
    x = np.random.default_rng(0).standard_normal((1003, 8), np.float32)
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=2, **local) as cluster, Client(cluster) as client:
        client.run(count_compiles)
        blocks = dask.array.from_array(x, (50, 8))
        assert_array_equal(blocks.map_blocks(fast, chunks=(blocks.chunks[0], 3), meta=x[:0, :3]).compute(), fast(x))
        for worker in client.scheduler_info()["workers"]:
            parts = client.gather(client.map(fast, np.array_split(x, 9), workers=worker, pure=False))
            assert_array_equal(np.concatenate(parts), fast(x))
        assert list(client.run(compiles).values()) == [1, 1]


def test_copies_share_a_compile_but_neither_state_nor_closing():
    count = mt.State(0)

    def tick():
        count.value += 1
        return count.value

    fast = mt.specialize(tick)
    early, name = pickle.dumps(fast), fast.__dask_tokenize__()
    fast()
    first, second, late = map(pickle.loads, (early, early, pickle.dumps(fast)))
    assert first._build is second._build is late._build
    assert first.__dask_tokenize__() == name != late.__dask_tokenize__()
    assert first() == 1
    first.close()
    assert [second(), late(), pickle.loads(early)()] == [1, 2, 1]
