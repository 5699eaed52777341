"""The paths that the tests of control flow run on, as fixtures to import in place of the usual ones."""

import pytest

from tests.paths import COMPILED, EAGER, GPU_COMPILED

# Loops are the same on every target, so the quick run has one compiled path.
_COMPILED = [pytest.param(x, id=str(x), marks=() if x is COMPILED[-1] else pytest.mark.full) for x in COMPILED]
_COMPILED += [pytest.param(x, id=str(x), marks=() if x.symbolic else pytest.mark.full) for x in GPU_COMPILED]


@pytest.fixture(params=[pytest.param(EAGER, id="eager"), *_COMPILED])
def path(request):
    return request.param


@pytest.fixture(params=_COMPILED)
def compiled_path(request):
    return request.param
