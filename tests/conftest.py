"""What every test shares: a compile cache of its own, verified loop IR, and the paths that a function runs on."""

import pytest

import monotensor as mt
from monotensor.codegen.loops import ir
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.runtime.status import INDEX_OUT_OF_RANGE
from monotensor.tensors.symbolic import at_most
from tests.gpus import gpu
from tests.paths import COMPILED, EAGER, GPU_COMPILED, GPU_EAGER, TARGETS


@pytest.fixture(scope="session", autouse=True)
def _private_cache_and_verified_ir(tmp_path_factory):
    finish = Builder.finish

    def verified(builder):
        procedure = finish(builder)
        ir.verify(procedure)
        return procedure

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONOTENSOR_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(Builder, "finish", verified)
        yield


@pytest.fixture
def checked_scratch(monkeypatch, tmp_path):
    """Make a call fail if a kernel strays outside its own arrays. Those are on the stack, where no guard page is."""

    def check(k, buffer, offset, lanes, mask):
        if buffer.length is None or isinstance(offset, Value):
            return
        last = buffer.length - (lanes if mask is None else 1)
        if not (at_most(0, offset) and at_most(offset, last)):
            with k.when((k.size(offset) < 0) | (k.size(offset) > last)):
                k.fail(INDEX_OUT_OF_RANGE)

    def load(k, buffer, offset, lanes=1, mask=None, plain=Builder.load):
        check(k, buffer, offset, lanes, mask)
        return plain(k, buffer, offset, lanes, mask)

    def store(k, buffer, offset, value, mask=None, plain=Builder.store):
        check(k, buffer, offset, value.lanes, mask)
        plain(k, buffer, offset, value, mask)

    monkeypatch.setenv("MONOTENSOR_CACHE", str(tmp_path))
    monkeypatch.setattr(Builder, "load", load)
    monkeypatch.setattr(Builder, "store", store)


def _parameter(path):
    """The quick run has every target once, and both kinds of size."""
    if path.gpu:
        quick = path.symbolic
    else:
        quick = path.target is None or path.symbolic == (TARGETS.index(path.target) == 1) or len(TARGETS) == 1
    return pytest.param(path, id=str(path), marks=() if quick else pytest.mark.full)


@pytest.fixture(params=[_parameter(path) for path in (EAGER, *COMPILED, GPU_EAGER, *GPU_COMPILED)])
def path(request):
    """Eager, and specialised for each target that runs here and for the GPU, with static and with symbolic sizes."""
    return request.param


@pytest.fixture(params=[_parameter(path) for path in (*COMPILED, *GPU_COMPILED)])
def compiled_path(request):
    return request.param


@pytest.fixture(params=["ndarray", "wgpu"])
def backend(request):
    return gpu() if request.param == "wgpu" else mt.get_backend("ndarray")
