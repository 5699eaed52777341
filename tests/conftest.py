"""What every test shares: a compile cache of its own, verified loop IR, and the paths that a function runs on."""

import pytest

from monotensor.codegen.loops import ir
from monotensor.codegen.loops.builder import Builder
from tests.paths import COMPILED, EAGER, TARGETS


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


def _parameter(path):
    """The quick run has every target once, and both kinds of size."""
    quick = path.target is None or path.symbolic == (TARGETS.index(path.target) == 1) or len(TARGETS) == 1
    return pytest.param(path, id=str(path), marks=() if quick else pytest.mark.full)


@pytest.fixture(params=[_parameter(path) for path in (EAGER, *COMPILED)])
def path(request):
    """Eager, and specialised for each target that runs here, with static and with symbolic sizes."""
    return request.param


@pytest.fixture(params=[_parameter(path) for path in COMPILED])
def compiled_path(request):
    return request.param
