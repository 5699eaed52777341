"""A saved training step learns without the engine, from Python and from C, and its weights find their way back."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn, optim
from tests.artifacts.programs import compiled, imported, run
from tests.training.runs import blobs, network

STEPS = 20
X, Y = blobs(24)[0].astype("float32"), blobs(24)[1]

IN_PYTHON = f"""
import sys
sys.modules.update(monotensor=None, numba=None, llvmlite=None)
import numpy as np, learner
x, y = np.fromfile("x", "float32").reshape(-1, 6), np.fromfile("y", "int64")
for _ in range({STEPS}):
    learner.learn(x, y)
np.savez("state", **learner.get_state())
"""

IN_C = f"""
#include <stdio.h>
#include <stdlib.h>
#include "learner.h"

int main(void) {{
    float x[24 * 6], loss;
    int64_t y[24];
    if (!fread(x, sizeof x, 1, fopen("x", "rb")) || !fread(y, sizeof y, 1, fopen("y", "rb"))) return 1;
    void *state = aligned_alloc(64, learner_state_bytes()), *workspace = malloc(learner_learn_workspace_bytes(24));
    learner_reset(state);
    while (*learner_STATE_optimizer_steps(state) < {STEPS})
        if (learner_learn_run(state, workspace, 24, x, y, &loss) != learner_OK) return 2;
    return !fwrite(learner_STATE_4_weight(state), sizeof(float), learner_COUNT_4_weight, fopen("weight", "wb"));
}}
"""


def learning(model, optimizer):
    def learn(x, y):
        grads, loss = mt.grad(lambda: nn.cross_entropy(model(x), y), model.parameters(), return_value=True)()
        optimizer.step(grads)
        return loss

    return learn


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    """The artifact, and the model that the same steps give eagerly. The first layer is frozen."""
    pytest.importorskip("ziglang")
    folder, model = tmp_path_factory.mktemp("device"), network()
    model[0].freeze()
    adam, x = optim.Adam(model, 0.02), mt.Spec(("batch", 6))
    first, learn = copy.deepcopy((model, adam)), learning(model, adam)
    program = mt.specialize(
        {"learn": (learn, x, mt.Spec(("batch",), "int64")), "predict": (model, x)}, training=["learn"]
    )
    losses = [learn(mt.tensor(X), mt.tensor(Y)).item() for _ in range(STEPS)]
    assert losses[-1] < losses[0] / 2
    X.tofile(folder / "x"), Y.tofile(folder / "y")
    return SimpleNamespace(folder=folder, package=program.save(folder, "learner"), first=first, trained=(model, adam))


def test_from_python_and_back_into_the_module(device):
    run(sys.executable, "-c", IN_PYTHON, cwd=device.folder)
    learner, (model, adam) = imported(device.package), copy.deepcopy(device.first)
    with np.load(device.folder / "state.npz") as state:
        learner.set_state(state)
    mt.load(learner, model, adam)
    for got, want in zip((model, adam), device.trained, strict=True):
        for name, state in want.states().items():
            np.testing.assert_allclose(got.states()[name].value, state.value, atol=1e-4, err_msg=name)
    np.testing.assert_allclose(learner.predict(X), model.eval()(mt.tensor(X)), atol=1e-4)


def test_from_c(device):
    (source := device.folder / "main.c").write_text(IN_C)
    run(compiled(source, device.folder / "main", device.package), cwd=device.folder)
    weight = np.fromfile(device.folder / "weight", "float32")
    np.testing.assert_allclose(weight.reshape(3, 16), device.trained[0][4].weight.value, atol=1e-4)


def test_a_session_that_does_not_fit_the_module(device):
    with pytest.raises(mt.FormatError, match=r"extra: 4\.weight"):
        mt.load(imported(device.package), nn.Linear(6, 3))


def test_names_of_state():
    class Trainer(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(6, 3, bias=False)
            self.sgd = optim.SGD(self, momentum=0.5)

        def forward(self, x, y):
            return learning(self.layer, SimpleNamespace(step=lambda g: self.sgd.step({"layer.weight": g["weight"]})))(
                x, y
            )

    trainer, layer, criterion = Trainer(), nn.Linear(6, 3, bias=False), nn.CrossEntropyLoss()
    sgd = optim.SGD(layer)

    @mt.jit
    def learn(x, y):
        sgd.step(mt.grad(lambda: criterion(layer(x), y), sgd.params)())

    assert set(mt.specialize(learn, X, Y).get_state()) == {"weight", "optimizer.steps", "optimizer.counts"}
    program = mt.specialize(trainer, X, Y)
    program(X, Y)
    mt.load(program, trainer)
    assert {"layer.weight", "optimizer.momentum_buffer.layer.weight"} < program.get_state().keys()
    assert trainer.sgd.steps.value.item() == 1


def test_training_names_entry_points():
    with pytest.raises(mt.OptionError, match="lern"):
        mt.specialize({"learn": (network(), X)}, training=["lern"])
