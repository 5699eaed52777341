"""What a random graph should give: its results and gradients in eager float64, and how far a program may stray.

The tolerance comes from the graph itself. The oracle runs again with an error of float32's size added after each
inexact step, and after each step of the way back, and a program may stray a small multiple of how far those runs do.
"""

import numpy as np

import monotensor as mt
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.tracer import Tracer

_EPSILON, _TINY = float(np.finfo("float32").eps), float(np.finfo("float32").tiny)
_MARGIN = 16  # a step may be a few ulp off, and the disturbed runs may happen to stay close
_RUNS = 12  # at most. A gradient jumps at a corner, and only some runs cross the one that the program has
_NORM_SLOPE = 10  # of a norm with an eps of 0.01, where the values that it takes are all alike


def _largest(x):
    return np.abs(x).max(initial=0)


def _scale(x, count):
    """How large the sums are that make `count` numbers of `x`. Those of n terms wander to sqrt(n) times a term."""
    return max(_largest(x), np.linalg.norm(x.ravel()) / max(count, 1) ** 0.5)


def _roughness(name, operands):
    """Winograd's transforms lose a few bits. A scatter adds in order, so each repeat of an index may round one way.

    A score's error grows with the score, and becomes the relative error of attention's weight.
    """
    if name == "attention":
        q, k = (x.numpy() for x in operands[:2])
        return max(1, _largest(q) * _largest(k) * q.shape[-1] ** 0.5 / _MARGIN)
    indices = [x.numpy() for x in operands if x.dtype == np.int64]
    repeats = max((np.unique(x, return_counts=True)[1].max(initial=0) for x in indices), default=0)
    return 4 if name == "convolution" else max(1, repeats / _MARGIN)


def _slope(name, floats):
    """What may multiply an arriving gradient, in terms that then cancel: an operand, or a product of two rows."""
    largest = max(1, *map(_largest, floats))
    if name == "attention":
        return largest**2 * floats[0].shape[-1] ** 0.5
    return max(largest, _NORM_SLOPE) if name == "normalise" else largest


def _on_the_way_back(x, change):
    """The same value, whose gradient goes through `change`."""
    same = mt.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (change(g),))
    return same(x) if x.dtype.kind == "f" else x


class _Noise:
    def __init__(self, rng):
        self.rng = rng

    def added(self, x, size):
        amounts = self.rng.uniform(-0.5, 0.5, x.shape)
        return x + np.asarray(_EPSILON * size * (amounts + np.copysign(0.5, amounts)))

    def step(self, name, function, operands, exact):
        transform = TRANSFORM.get()
        if transform and any(isinstance(each, Tracer) for each in transform.stack()):
            return function(*operands)  # a scan of no steps traces its body to learn the shapes
        roughness = _roughness(name, operands)
        floats, arrived = [x.numpy() for x in operands if x.dtype.kind == "f"], []

        def leaving(g):
            slope = 1 if exact else _slope(name, floats)
            return self.added(g, roughness * max(_largest(g.numpy()), slope * _scale(arrived[0].numpy(), g.size)))

        value = function(*[_on_the_way_back(x, leaving) for x in operands] if transform else operands)
        if not exact:
            value = self.added(value, roughness * max(_scale(x, value.size) for x in (value.numpy(), *floats)))
        return _on_the_way_back(value, lambda g: arrived.append(g) or g) if transform else value


class Oracle:
    def __init__(self, recipe, arrays, rng):
        inputs = [mt.tensor(x, "float64" if x.dtype.kind == "f" else None) for x in arrays]
        self._disturbed = lambda: recipe(*inputs, noise=_Noise(rng))
        self._forward, self._strays = len(recipe.outputs), []
        self.expected = [x.numpy() for x in recipe(*inputs)]

    def allowed(self, number, runs):
        """The error that a result may have, going by some disturbed runs."""
        while len(self._strays) < runs:
            pairs = zip(self._disturbed(), self.expected, strict=True)
            self._strays.append([_largest(x.numpy() - want) for x, want in pairs])
        return _MARGIN * max((strays[number] for strays in self._strays[:runs]), default=0) + _TINY

    def check(self, results, where):
        for number, (got, want) in enumerate(zip(results, self.expected, strict=True)):
            label = f"{'result' if number < self._forward else 'gradient'} {number} {where}"
            assert (got.dtype, got.shape) == (np.float32, want.shape), f"{label} is {got.dtype}{got.shape}"
            error = _largest(got - want)
            close = any(error <= self.allowed(number, runs) for runs in range(_RUNS + 1))  # the first is usually enough
            assert close, (
                f"{label} is off by {error:.3g}, not {self.allowed(number, _RUNS):.3g}, in {_largest(want):.3g}"
            )
