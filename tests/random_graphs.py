"""Draws random float32 functions that can be called at any sizes, in float64 too.

A move looks at a traced tensor, and gives a function with its operands, or None if it does not apply. The function
reads sizes from its own operands, so that it serves for symbolic shapes and for concrete ones.
"""

from dataclasses import dataclass, field

import numpy as np

import monotensor as mt
from monotensor import nn
from monotensor.tensors.symbolic import at_most, product, same, substitute
from monotensor.tensors.tracer import Tracer

STATIC_SIZES = (1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 17, 32, 33, 64, 70)
LARGEST_RUN_SIZE = 21
_MOST_ELEMENTS = 150_000


@dataclass
class Recipe:
    """Values are numbered as they are made. `exact` ones are the same in float32 and in float64."""

    inputs: dict = field(default_factory=dict)  # number: (spec, bound of an index or None)
    steps: dict = field(default_factory=dict)  # number: (name, function, operand numbers)
    exact: set = field(default_factory=set)
    outputs: list = field(default_factory=list)

    def __call__(self, *inputs, disturb=None):
        values = dict(zip(self.inputs, inputs, strict=True))
        for number, (_, function, operands) in self.steps.items():
            values[number] = function(*[values[n] for n in operands])
            if disturb is not None and number not in self.exact:
                values[number] = disturb(values[number], [values[n] for n in operands])
        return [values[number] for number in self.outputs]

    def arrays(self, rng, sizes):
        shapes = [(spec, [sizes.get(str(n), n) for n in spec.shape], bound) for spec, bound in self.inputs.values()]
        return [
            np.asarray(rng.standard_normal(shape) if bound is None else rng.integers(*bound, shape), spec.dtype)
            for spec, shape, bound in shapes
        ]


class Drawing:
    def __init__(self, random):
        self.random, self.choice, self.recipe = random, random.choice, Recipe()
        self.tracer, self.values, self.pool = Tracer(mt.NdArray()), [], []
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
        largest = substitute(product(shape), dict.fromkeys(self.dims, LARGEST_RUN_SIZE))
        return len(shape) <= 5 and largest <= _MOST_ELEMENTS

    def draw(self):
        random, recipe = self.random, self.recipe
        while not self.fits(shape := [self.size() for _ in range(self.choice([1, 2, 2, 3, 3, 3, 4]))]):
            pass
        self.pool.append(self.input(shape))
        # A graph that has only a few kinds of move meets their rare combinations.
        moves = random.choice([MOVES, [permute, reshape, *random.sample(MOVES, 2)], [unary, *random.sample(MOVES, 4)]])
        wanted = random.randint(2, 14)
        for _ in range(10 * wanted):
            if len(recipe.steps) == wanted:
                break
            move = self.choice(moves)
            x = self.pool[-1] if random.random() < 0.7 else self.choice(self.pool)
            with self.tracer.active():
                made = move(self, x) if x.ndim or move in (unary, binary, bias, broadcast) else None
                result = made and made[0](*made[1:])
            if made and self.fits(result.shape):
                if move in EXACT_MOVES and all(map(self.is_exact, made[1:])):
                    recipe.exact.add(len(self.values))
                recipe.steps[len(self.values)] = move.__name__, made[0], [self.number(y) for y in made[1:]]
                self.values.append(self.tracer.tensor(result.native))
                self.pool.append(self.values[-1])
        used = {number for _, _, operands in recipe.steps.values() for number in operands}
        recipe.outputs = [number for number in recipe.steps if number not in used or random.random() < 0.1]
        return recipe


def permute(d, x):
    order = d.random.sample(range(x.ndim), x.ndim)
    return lambda x: x.permute(order), x


def reshape(d, x):
    """Merge some axes, then perhaps lay them out again in another order or with a factor split off."""
    first, last = sorted((d.axis(x), d.axis(x)))
    order, total = d.random.sample(range(first, last + 1), last + 1 - first), product(x.shape[first : last + 1])
    factor, style = d.choice([n for n in (1, 2, 3, 4, 8, 16) if same(total % n, 0)]), d.random.randrange(4)

    def function(x):
        sizes = [x.shape[axis] for axis in order]
        whole = product(sizes)
        middle = [[whole], sizes, [whole // factor, factor], [factor, whole // factor]][style]
        return x.reshape(*x.shape[:first], *middle, *x.shape[last + 1 :])

    return function, x


def broadcast(d, x):
    at, count = d.random.randint(0, x.ndim), d.choice([1, 2, 3, 17])
    return lambda x: x.unsqueeze(at).broadcast_to((*x.shape[:at], count, *x.shape[at:])), x


def slicing(d, x):
    def item(size):
        if d.random.random() < 0.5:
            return slice(None)
        if at_most(1, size) and d.random.random() < 0.2:
            return d.choice([0, -1])
        step, start, stop = d.choice([1, 1, 1, 2, 3, 5, -1, -2]), d.choice([None, 1, 2]), d.choice([None, -1, 5, 16])
        return slice(start, stop, step) if step > 0 else slice(stop, start, step)

    key = tuple(map(item, x.shape))
    return lambda x: x[key], x


def concat(d, x):
    at = d.axis(x)
    others = [y for y in d.pool if y.ndim == x.ndim]
    others = [y for y in others if same(y.shape[:at] + y.shape[at + 1 :], x.shape[:at] + x.shape[at + 1 :])]
    return lambda *parts: mt.concat(parts, at), x, *d.random.choices(others, k=d.choice([1, 1, 2]))


def gather(d, x):
    at, style = d.axis(x), d.random.randrange(3)
    least = x.shape[at] if isinstance(x.shape[at], int) else int(at_most(1, x.shape[at]))
    if not least:
        return None
    if style == 0 and all(isinstance(n, int | mt.Dim) for n in x.shape):
        shape = [d.size() if axis == at else n for axis, n in enumerate(x.shape)]
        return lambda x, i: mt.take_along_axis(x, i, at), x, d.input(shape, "int32", (-least, least))
    if style == 1:
        listed = [d.random.randrange(-least, least) for _ in range(d.choice(STATIC_SIZES))]
        return lambda x: mt.take(x, listed, at), x
    shape = [d.size() for _ in range(d.choice([0, 1, 1, 2]))]
    return lambda x, i: mt.take(x, i, at), x, d.input(shape, "int64", (-least, least))


def extreme(d, x):
    at, name, keep = d.axis(x), d.choice(["max", "min"]), d.choice([True, False])
    return (lambda x: getattr(x, name)(at, keep), x) if at_most(1, x.shape[at]) else None


def discrete(d, x):
    """Casts, comparisons and places. They jump, so the oracle can judge them only on exact values."""
    at, dtype = d.axis(x), d.choice(["int8", "uint8", "int16", "int32", "uint32", "int64"])
    choices = [
        lambda x: (x * 4).astype(dtype).astype(x.dtype),
        lambda x: ((x * 4).astype(dtype) % 3).sum(at).astype(x.dtype),
        lambda x: mt.where(x > 0.5, x, x.flip(at)),
        lambda x: mt.where((x > 1).any(at, keepdims=True), x, -x),
        lambda x: x.masked_fill(mt.arange(x.shape[-1]) % 3 == 1, 2),
    ]
    if at_most(1, x.shape[at]):
        choices += [lambda x: x.argmax(at).astype(x.dtype), lambda x: mt.take_along_axis(x, x.argmin(at, True), at)]
    return (d.choice(choices), x) if d.is_exact(x) else None


def unary(d, x):
    choices = [mt.tanh, mt.abs, mt.sigmoid, nn.relu, nn.gelu, lambda x: x * 0.5 + 1, lambda x: (x * x + 1).sqrt()]
    return d.choice([*choices, lambda x: (x.astype("float64") / 3).astype(x.dtype)]), x


def binary(d, x):
    choices = [mt.add, mt.subtract, mt.maximum, lambda a, b: a * b.tanh(), lambda a, b: b / (1 + a.abs())]
    return d.choice(choices), x, d.partner(x)


def bias(d, x):
    weight = d.weight(*[n if isinstance(n, int) else 1 for n in d.stretching(x.shape)])
    return lambda x: x + weight, x


def reduce(d, x):
    axes, keep = tuple(d.random.sample(range(x.ndim), d.choice([1, 1, d.axis(x) + 1]))), d.choice([True, False])
    name = d.choice(["sum", "mean", "std"]) if all(at_most(1, x.shape[axis]) for axis in axes) else "sum"
    return lambda x: getattr(x, name)(axes, keep), x


def normalise(d, x):
    at = d.choice([-1, d.axis(x)])
    choices = [
        lambda x: x.softmax(at),
        lambda x: x.log_softmax(at),
        lambda x: mt.layer_norm(x, x.shape[at:], eps=0.01),
        lambda x: x * mt.rsqrt((x * x).mean(at, keepdims=True) + 0.01),
    ]
    return d.choice(choices), x


def linear(d, x):
    if not isinstance(depth := x.shape[-1], int):
        return None
    columns, style = d.choice([*STATIC_SIZES, depth, depth, 130]), d.random.randrange(3)
    w, b = d.weight(columns, depth) / np.float32(max(depth, 1) ** 0.5), d.weight(columns)
    return [lambda x: x @ w.T, lambda x: nn.linear(x, mt.tensor(w), b), lambda x: w @ x[..., None]][style], x


def matmul(d, x):
    if x.ndim < 2:
        return None
    if not d.fits((*x.shape[:-1], x.shape[-2])) or d.random.random() < 0.5:
        if not isinstance(x.shape[-1], int | mt.Dim):
            return None
        return lambda a, b: a @ b / 4, x, d.input([*d.stretching(x.shape[:-2]), x.shape[-1], d.size()])
    return lambda a, b: a @ b.broadcast_to(a.shape).mT / 4, x, d.partner(x)


def attention(d, x):
    if x.ndim < 2 or not d.fits((*x.shape[:-1], x.shape[-2])):
        return None
    causal, skip, style = d.choice([True, False]), d.choice([0, 0, 1, 3]), d.random.randrange(4)
    mask = d.input(d.stretching((*x.shape[:-2], 1 if skip else x.shape[-2], x.shape[-2])))

    def function(q, k, v, mask):
        k, v = k.broadcast_to(q.shape), v.broadcast_to(q.shape)
        length = k.shape[-2] // 2 if style == 3 else None
        return mt.attention(q[..., skip:, :], k, v, [None, mask > -0.5, mask, None][style], causal, length)

    return function, x, d.partner(x), d.partner(x), mask


EXACT_MOVES = (permute, permute, reshape, reshape, broadcast, slicing, slicing, concat, gather, extreme, discrete)
MOVES = (*EXACT_MOVES, unary, binary, binary, bias, reduce, reduce, normalise, linear, linear, matmul, attention)
