"""Draws random float32 functions that can be called at any sizes, in float64 too."""

from dataclasses import dataclass, field

import numpy as np

import monotensor as mt
from monotensor.tensors.symbolic import product, same, substitute
from monotensor.tensors.tracer import Tracer
from tests.sweep.moves import EXACT_MOVES, LARGEST_RUN_SIZE, SCALAR_MOVES, STATIC_SIZES, repertoire

_RANKS = (1, 2, 2, 3, 3, 3, 4)
_MOST_ELEMENTS = 150_000


def _pattern(y):
    return ((mt.arange(y.size) % 13).astype(y.dtype) / 4 - 1.375).reshape(y.shape)


_SEEDS = (_pattern, _pattern, lambda y: y, mt.ones_like)  # of a weighted sum, a sum of squares and a sum


@dataclass
class Recipe:
    """Values are numbered as they are made. `exact` ones are the same in float32 and in float64."""

    inputs: dict = field(default_factory=dict)  # number: (spec, bound of an index or None)
    steps: dict = field(default_factory=dict)  # number: (name, function, operand numbers)
    exact: set = field(default_factory=set)
    outputs: list = field(default_factory=list)
    varied: list = field(default_factory=list)  # the inputs whose gradients follow the outputs
    seeds: list = field(default_factory=list)  # for each output, the function that gives its gradient
    noise: object = None  # that of the present call, which control flow needs for the steps that it repeats

    def __call__(self, *inputs, noise=None):
        self.noise = noise
        given = dict(zip(self.inputs, inputs, strict=True))

        def forward(*varied):
            values = self.run(self.steps, given | dict(zip(self.varied, varied, strict=True)))
            return [values[number] for number in self.outputs]

        if not self.varied:
            return forward()
        outputs, pullback = mt.vjp(forward, *[given[number] for number in self.varied])
        return [*outputs, *pullback([seed(y) for seed, y in zip(self.seeds, outputs, strict=True)])]

    def __str__(self):
        lines = {number: f"{spec}" for number, (spec, _) in self.inputs.items()}
        lines |= {number: f"{name} of {operands}" for number, (name, _, operands) in self.steps.items()}
        ending = f"outputs {self.outputs}, gradients by {self.varied}"
        return "\n".join([*[f"{number} = {lines[number]}" for number in sorted(lines)], ending])

    def run(self, numbers, values):
        for number in numbers:
            name, function, operands = self.steps[number]
            operands = [values[n] for n in operands]
            if self.noise is None:
                values[number] = function(*operands)
            else:
                values[number] = self.noise.step(name, function, operands, number in self.exact)
        return values

    def arrays(self, rng, sizes):
        shapes = [(spec, [sizes.get(str(n), n) for n in spec.shape], bound) for spec, bound in self.inputs.values()]
        return [
            np.asarray(rng.standard_normal(shape) if bound is None else rng.integers(*bound, shape), spec.dtype)
            for spec, shape, bound in shapes
        ]


class Drawing:
    def __init__(self, random, widest="float64"):
        self.widest, self.differentiated = widest, random.random() < 1 / 3
        self.random, self.choice, self.recipe = random, random.choice, Recipe()
        self.tracer, self.values, self.pool = Tracer(mt.NdArray()), [], []
        self.enclosed = set()  # values that control flow computes again, and that so need not be results
        self.sizes = random.choice([STATIC_SIZES, STATIC_SIZES, (1, 2, 3, 4), (1, 4, 8, 16, 64), (0, 1, 2, 6, 20)])
        self.dims = random.choice([(), (mt.Dim("m"),), (mt.Dim("m"), mt.Dim("n")), (mt.Dim("m"), mt.Dim("p", min=1))])

    def size(self):
        return self.choice(self.dims if self.dims and self.random.random() < 0.35 else self.sizes)

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def weight(self, *shape):
        return np.random.default_rng(self.random.getrandbits(32)).standard_normal(shape).astype("float32")

    def number(self, x):
        return next(number for number, value in enumerate(self.values) if value is x)

    def is_exact(self, x):
        return self.number(x) in self.recipe.exact

    def input(self, shape, dtype="float32", bound=None):
        self.recipe.inputs[len(self.values)] = mt.Spec(shape, dtype), bound
        self.recipe.exact.add(len(self.values))
        self.values.append(self.tracer.input(tuple(shape), np.dtype(dtype)))
        return self.values[-1]

    def partner(self, x):
        """A value that broadcasts to the shape of `x`: an old one if there is one, or else a new input."""
        pairs = [(y, zip(y.shape[::-1], x.shape[::-1], strict=False)) for y in self.pool if y.ndim <= x.ndim]
        old = [y for y, sizes in pairs if y is not x and all(same(a, 1) or same(a, b) for a, b in sizes)]
        if old and self.random.random() < 0.75:
            return self.choice(old)
        return self.input(self.stretching(x.shape))

    def stretching(self, shape):
        kept = shape[self.choice([0, 0, self.random.randint(0, len(shape))]) :]
        return [n if isinstance(n, int | mt.Dim) and self.random.random() < 0.75 else 1 for n in kept]

    def fits(self, shape):
        largest = substitute(product(shape), self.largest)
        return len(shape) <= 5 and largest <= _MOST_ELEMENTS

    def image(self):
        channels = self.choice([1, 3, 4, 7, 8, 16, 24, 32, 64])
        return [
            self.choice([1, 1, 2, *self.dims]),
            channels,
            *[self.size() for _ in range(self.choice([1, 2, 2, 2, 3]))],
        ]

    def draw(self):
        random, recipe = self.random, self.recipe
        if (images := random.random() < 0.25) and self.dims:  # a window needs room
            self.dims = mt.Dim("p", min=1), mt.Dim("q", min=self.choice([1, 3, 7]))
        self.largest = dict.fromkeys(self.dims, LARGEST_RUN_SIZE)  # sizes cannot be made keys while tracing
        while not self.fits(shape := self.image() if images else [self.size() for _ in range(self.choice(_RANKS))]):
            pass
        self.pool.append(self.input(shape))
        moves = repertoire(random, images)
        wanted = random.randint(2, 14)
        for _ in range(10 * wanted):
            if len(recipe.steps) == wanted:
                break
            move = self.choice(moves)
            x = self.pool[-1] if random.random() < 0.7 else self.choice(self.pool)
            with self.tracer.active():
                made = move(self, x) if x.ndim or move in SCALAR_MOVES else None
                result = made and made[0](*made[1:])
            if made and self.fits(result.shape):
                if move in EXACT_MOVES and all(map(self.is_exact, made[1:])):
                    recipe.exact.add(len(self.values))
                recipe.steps[len(self.values)] = move.__name__, made[0], [self.number(y) for y in made[1:]]
                self.values.append(self.tracer.tensor(result.native))
                self.pool.append(self.values[-1])
        used = {number for _, _, operands in recipe.steps.values() for number in operands}
        used |= self.enclosed
        recipe.outputs = [number for number in recipe.steps if number not in used or random.random() < 0.1]
        if self.differentiated and recipe.outputs:
            floats = [number for number in recipe.inputs if number in used and self.values[number].dtype.kind == "f"]
            recipe.varied = random.sample(floats, random.randint(1, min(len(floats), 3)))
            recipe.seeds = [self.choice(_SEEDS) for _ in recipe.outputs]
        return recipe
