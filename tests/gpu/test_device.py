"""Choosing, using up, losing and closing a device."""

import json
import os
import pickle
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import monotensor as mt
from monotensor.runtime.gpu import adapters, pool
from tests.gpus import gpu


@pytest.fixture
def own():
    gpu()
    backend = mt.Wgpu()
    yield backend
    backend.close()


@pytest.fixture
def offered(monkeypatch):
    """Stands in for the adapters of a machine."""
    found = []
    monkeypatch.setattr(
        adapters, "native", lambda: SimpleNamespace(gpu=SimpleNamespace(enumerate_adapters_sync=found.copy))
    )
    monkeypatch.delenv("MONOTENSOR_ADAPTER", raising=False)

    def offer(name, kind, api="Vulkan"):
        info = {"device": name, "adapter_type": kind, "backend_type": api}
        found.append(SimpleNamespace(info=info, limits={"max-compute-invocations-per-workgroup": 256}))

    return offer


def test_a_real_gpu_comes_first_and_software_is_named(offered, monkeypatch):
    for each in [
        ("Pipe", "CPU"),
        ("Card", "DiscreteGPU", "OpenGL"),
        ("Chip", "IntegratedGPU"),
        ("Card", "DiscreteGPU"),
    ]:
        offered(*each)
    chosen = [adapters.describe(adapters.choose(wanted)) for wanted in (None, "chip", 3, "3", "opengl")]
    assert chosen[:3] == ["Card (discrete GPU, Vulkan)", "Chip (integrated GPU, Vulkan)", "Pipe (software, Vulkan)"]
    assert chosen[3:] == ["Pipe (software, Vulkan)", "Card (discrete GPU, OpenGL)"]
    monkeypatch.setenv("MONOTENSOR_ADAPTER", "software")
    assert adapters.choose(None).info["device"] == "Pipe"
    with pytest.raises(mt.BackendError, match=r"no adapter matches 'other'.*0: Card.*3: Pipe"):
        adapters.choose("other")


def test_no_adapter_is_an_error_that_says_what_to_install(offered):
    with pytest.raises(mt.BackendError, match="mesa-vulkan-drivers"):
        mt.Wgpu()
    assert "wgpu" not in mt.available_backends()


def test_without_wgpu_the_error_has_the_install_command():
    code = """
import sys
sys.modules["wgpu"] = None
import monotensor as mt
assert "wgpu" not in mt.available_backends()
try:
    mt.ones(1, backend="GPU")
except mt.BackendError as error:
    print(error)
"""
    assert 'pip install "monotensor[wgpu]"' in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_metadata_has_the_real_limits_and_features(own):
    facts, adapter = json.loads(json.dumps(own.metadata())), adapters.choose(None)
    assert facts["software"] == ("software" in facts["device"]) == (adapter.info["adapter_type"] == "CPU")
    assert all(limit == adapter.limits[name] for name, limit in facts["limits"].items())
    assert set(facts["features"]) == {"shader-int64", "shader-f64", "subgroup"} & adapter.features
    assert "wgpu" in mt.available_backends()


def test_the_pool_reuses_buffers_and_stays_bounded(own, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_BYTES", 4 << 20)
    for length in range(1000, 600_000, 9973):
        assert (mt.ones(length, backend=own) * 2)[-1].item() == 2
        assert own.metadata()["idle_bytes"] <= max(4 << 20, own.metadata()["used_bytes"])
    assert own.metadata()["used_bytes"] < 1 << 20
    x, made = mt.ones(5000, backend=own), []
    for _ in range(50):
        x = x * 2 - x
        made.append(own.gpu.counts["buffers"])
    assert made[3] == made[-1] and x.sum().item() == 5000


def test_running_out_of_memory_is_an_error_that_loses_nothing(own, monkeypatch):
    import wgpu

    def refuse(**_):
        raise wgpu.GPUValidationError("In wgpuDeviceCreateBuffer\n  Not enough memory left.")

    x = mt.arange(3, backend=own)
    with (
        monkeypatch.context() as patch,
        pytest.raises(MemoryError, match=r"cannot allocate 4,000,000 bytes.*out of memory"),
    ):
        patch.setattr(own.gpu._device, "create_buffer", refuse)
        mt.tensor(np.ones(10**6, "float32"), backend=own)
    assert (x + 1).tolist() == [1, 2, 3]


def test_memory_that_queued_work_still_holds_is_waited_for():
    events = []

    def create(size, usage):
        if size > 256 and events[-2:] != ["destroy", "wait"]:
            raise MemoryError

    buffers = pool.Pool(create, lambda _: events.append("destroy"), lambda: events.append("wait"))
    buffers.give(buffers.take(1, "any", 1 << 20))
    assert buffers.take(1024, "any", 1 << 20).size == 1024


def test_a_lost_device_is_an_error(own):
    x = mt.ones(3, backend=own)
    fast = mt.specialize(lambda x: x + 1, x, backend=own)
    fast(x.numpy())
    own.gpu._device.destroy()
    for use in (x.numpy, lambda: x + x, lambda: fast(np.ones(3, "float32")), own.synchronize):
        with pytest.raises(mt.BackendError, match="was lost"):
            use()


def test_closing_is_harmless_twice_and_the_name_opens_it_again():
    gpu()
    first = mt.get_backend("gpu")
    x = mt.ones(3, backend="wgpu")
    first.close()
    first.close()
    with pytest.raises(mt.BackendError, match="is closed"):
        x.numpy()
    assert mt.get_backend(mt.Wgpu) is not first and mt.ones(3, backend="wgpu").sum().item() == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_is_told_to_spawn():
    x = mt.ones(3, backend=gpu())
    if (child := os.fork()) == 0:
        try:
            x.numpy()
        except mt.BackendError as error:
            os._exit(7 * ("spawn" in str(error)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7 and x.tolist() == [1, 1, 1]


def test_operations_are_queued_and_an_index_fails_only_what_depends_on_it():
    backend = gpu()
    table = mt.tensor([10.0, 20, 30], backend=backend)
    bad, good = table[mt.tensor([3], backend=backend)] + 1, table[mt.tensor([2], backend=backend)] + 1
    assert good.tolist() == [31]
    for x in (bad, (bad + good).T, bad[:0], bad):
        with pytest.raises(IndexError, match="gather"):
            x.numpy()
    at = mt.tensor([0], backend=backend)
    for _ in range(100):
        good = good + table[at]
    assert len(good.native.array.checks) < 40 and good.item() == 1031


def test_new_sizes_are_no_new_shaders(own):
    def work(rows, columns):
        x = mt.tensor(np.ones((rows, columns), "float32"), backend=own)
        assert_array_equal(mt.softmax(x[1:] * rows).argmax(1), np.zeros(rows - 1))

    work(5, 9)
    before = own.gpu.counts["pipelines"]
    for rows in range(6, 200, 13):
        work(rows, 2 * rows + 1 if rows < 100 else 3)
    assert own.gpu.counts["pipelines"] == before


def test_many_tensors_are_joined_by_a_few_shaders(own):
    arrays = [np.full((2, length), length, "float32") for length in range(101)]
    assert_array_equal(mt.concatenate([mt.tensor(x, backend=own) for x in arrays], 1), np.concatenate(arrays, 1))
    assert own.gpu.counts["pipelines"] < 50


def test_threads_share_a_device():
    backend, results = gpu(), {}
    fast = mt.specialize(lambda x: (x * 2).sum(), mt.Spec("n"), backend=backend)

    def work(number):
        x = np.full(100 + number, number, "float32")
        results[number] = {(fast(x).item(), (mt.tensor(x, backend=backend) * 2).sum().item()) for _ in range(30)}

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: {(2.0 * n * (100 + n),) * 2} for n in range(4)}


def test_tensors_move_pickle_and_never_mix_silently():
    gpu()
    x = mt.tensor(np.arange(6, dtype="int8").reshape(2, 3)).to("wgpu").T
    again = pickle.loads(pickle.dumps(x))
    assert again.backend is x.backend and "backend=wgpu" in repr(again)
    assert_array_equal(again.to("cpu").numpy(), np.arange(6, dtype="int8").reshape(2, 3).T, strict=True)
    with pytest.raises(mt.BackendError, match="move one"):
        x + mt.ones(2)
