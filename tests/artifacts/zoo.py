"""Four typical small models as the entry points of one program, with inputs and the float64 oracle's results."""

from functools import cache

import numpy as np

import monotensor as mt
from benchmarks import models
from monotensor import nn

STREAMS, STEPS = 4, 5
SHAPES = {"mlp": (3, 40), "kws": (1, 1, 49, 10), "encoder": (1, 13, 32), "stream": (STREAMS, STEPS, 1, 24)}
INPUTS = {name: np.random.default_rng(1).standard_normal(shape, "float32") for name, shape in SHAPES.items()}
STATELESS = {"mlp": models.mlp(40, 70, 33, 5), "kws": models.keyword_spotter(), "encoder": models.encoder(32, 4, 2)}
CELL = nn.LSTMCell(24, 20)


class Stream(nn.Module):
    def __init__(self):
        self.cell, self.hidden, self.memory = CELL, *[mt.State(np.zeros((1, 20), "float32")) for _ in range(2)]

    def forward(self, frame):
        self.hidden.value, self.memory.value = self.cell(frame, (self.hidden.value, self.memory.value))
        return self.hidden.value


def entries():
    shapes = {"mlp": ("batch", 40), "kws": SHAPES["kws"], "encoder": (1, mt.Dim("tokens", 1, 64), 32)}
    stateless = {name: (model, mt.Spec(shapes[name])) for name, model in STATELESS.items()}
    return stateless | {"stream": (Stream(), mt.Spec((1, 24)))}


@cache
def expected():
    """Each stream runs by itself. Float64 inputs widen every step."""
    found = {name: model(mt.tensor(INPUTS[name], "float64")).numpy() for name, model in STATELESS.items()}
    outputs = []
    for frames in INPUTS["stream"]:
        carried = (mt.zeros((1, 20), "float64"),) * 2
        outputs.append([(carried := CELL(mt.tensor(frame, "float64"), carried))[0].numpy() for frame in frames])
    return found | {"stream": np.array(outputs)}


def input_bytes():
    return b"".join(array.tobytes() for array in INPUTS.values())


def assert_close(name, got):
    want = expected()[name]
    np.testing.assert_allclose(np.reshape(got, want.shape), want, rtol=0, atol=2e-5 * np.abs(want).max(), err_msg=name)


def check_output(data):
    """The results of each model in order, and last those of the streams again, from taking turns."""
    *results, interleaved = np.split(np.frombuffer(data, "float32"), np.cumsum([x.size for x in expected().values()]))
    for name, got in zip(expected(), results, strict=True):
        assert_close(name, got)
    np.testing.assert_array_equal(interleaved, results[-1])
