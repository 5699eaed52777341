"""The steps that random graphs are made of.

A move looks at a traced tensor, and gives a function with its operands, or None if it does not apply. The function
reads sizes from its own operands, so that it serves for symbolic shapes and for concrete ones.
"""

import numpy as np

import monotensor as mt
from monotensor import nn
from monotensor.tensors.symbolic import at_most, bounds, product, same

STATIC_SIZES = (1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 17, 32, 33, 64, 70)
LARGEST_RUN_SIZE = 21


def _least(size):
    return max(bounds(size)[0], 0)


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
    if not (least := _least(x.shape[at])):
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
    least = _least(x.shape[at])
    choices = [
        lambda x: (x * 4).astype(dtype).astype(x.dtype),
        lambda x: ((x * 4).astype(dtype) % 3).sum(at).astype(x.dtype),
        lambda x: mt.where(x > 0.5, x, x.flip(at)),
        lambda x: mt.where((x > 1).any(at, keepdims=True), x, -x),
        lambda x: x.masked_fill(mt.arange(x.shape[-1]) % 3 == 1, 2),
        lambda x: x.argsort(at).astype(x.dtype),
        lambda x: mt.take_along_axis(x, (x * 2).astype(dtype).argsort(at, descending=True), at),
        lambda x: (x * 4).astype(dtype).cumsum(at).astype(x.dtype),
    ]
    if at_most(1, x.shape[at]):
        choices += [lambda x: x.argmax(at).astype(x.dtype), lambda x: mt.take_along_axis(x, x.argmin(at, True), at)]
        choices += [lambda x: x.topk(min(least, 3), at)[1].astype(x.dtype)]
    return (d.choice(choices), x) if d.is_exact(x) else None


def unary(d, x):
    choices = [mt.tanh, mt.abs, mt.sigmoid, nn.relu, nn.gelu, lambda x: x * 0.5 + 1, lambda x: (x * x + 1).sqrt()]
    return d.choice([*choices, lambda x: (x.astype(d.widest) / 3).astype(x.dtype)]), x


def binary(d, x):
    choices = [mt.add, mt.subtract, mt.maximum, lambda a, b: a * b.tanh(), lambda a, b: b / (1 + a.abs())]
    return d.choice(choices), x, d.partner(x)


def bias(d, x):
    weight = d.weight(*[n if isinstance(n, int) else 1 for n in d.stretching(x.shape)])
    return lambda x: x + weight, x


def reduce(d, x):
    axes, keep = tuple(d.random.sample(range(x.ndim), d.choice([1, 1, d.axis(x) + 1]))), d.choice([True, False])
    spread = "var" if d.differentiated else "std"  # whose slope, among equal values, is all rounding error
    name = d.choice(["sum", "mean", spread]) if all(at_most(1, x.shape[axis]) for axis in axes) else "sum"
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


def pad(d, x):
    mode, value = d.choice(["constant", "constant", "constant", "edge", "reflect", "wrap"]), d.choice([0, 0, -1.5])
    most = [3 if mode == "constant" else min(3, max(_least(size) - 1, 0)) for size in x.shape]
    widths = [(d.random.randint(0, n), d.random.randint(0, n)) if d.random.random() < 0.5 else (0, 0) for n in most]
    return lambda x: mt.pad(x, widths, mode, value) if mode == "constant" else mt.pad(x, widths, mode), x


def unfold(d, x):
    at, step = d.axis(x), d.choice([1, 1, 2, 3])
    size = min(d.choice([1, 2, 3, 8]), _least(x.shape[at]))
    return (lambda x: mt.unfold(x, at, size, step), x) if size else None


def rearrange(d, x):
    at, shift = d.axis(x), d.choice([1, -2, 5])
    choices = [lambda x: x.roll(shift, at), lambda x: x.repeat(2, axis=at), lambda x: x.flip(at)]
    return d.choice(choices + [mt.tril] * (x.ndim > 1)), x


def order(d, x):
    at, down = d.axis(x), d.choice([True, False])
    choices = [lambda x: x.sort(at, descending=down), lambda x: x.cummax(at), lambda x: x.cummin(at)]
    k = d.random.randint(0, _least(x.shape[at]))
    return d.choice([*choices, lambda x: x.topk(k, at, largest=down)[0]]), x


def running(d, x):
    at = d.axis(x)
    return d.choice([lambda x: x.cumsum(at), lambda x: x.tanh().cumprod(at)]), x


def window(d, x):
    """Read or write a part whose offset comes from data."""
    at = d.axis(x)
    size = d.random.randint(0, least := _least(x.shape[at]))
    start, other = (d.input((), "int64", (0, least - size + 1)) for _ in range(2))
    if d.random.random() < 0.3:
        return lambda x, i: mt.dynamic_slice(x, i, size, axis=at), x, start

    def function(x, y, i, j):
        return mt.dynamic_update_slice(x, mt.dynamic_slice(y.broadcast_to(x.shape), j, size, axis=at), i, axis=at)

    return function, x, d.choice([x, d.partner(x)]), start, other


def update(d, x):
    """Write some elements of one value over, or combine them with, some of another."""
    at, how, style = d.axis(x), d.choice(["set", "set", "add", "add", "multiply", "min", "max"]), d.random.randrange(5)
    source, least, before = d.choice([x, d.partner(x)]), _least(x.shape[at]), (slice(None),) * at

    def function(x, y, to, origin):
        values = y.broadcast_to(x.shape)[*before, *origin]
        return getattr(x.at[*before, *to], how)(values.tanh() if how == "multiply" else values)

    if style == 0 or not least:
        cuts = [(slice(1, None), slice(-1)), (slice(None, None, 2),) * 2, (slice(None, None, -1), slice(None))]
        to, origin = d.choice(cuts)
        return lambda x, y: function(x, y, [to], [origin]), x, source
    if style == 1 and all(isinstance(n, int | mt.Dim) for n in x.shape):
        indices, scatter = d.input(x.shape, "int32", (-least, least)), d.choice([mt.scatter, mt.scatter_add])
        return lambda x, y, i: scatter(x, at, i, y.broadcast_to(x.shape)), x, source, indices
    shape = [d.size() for _ in range(d.choice([0, 1, 1, 2]))]
    if not d.fits((*shape, product(x.shape[:at] + x.shape[at + 1 :]))):
        return None
    paired = style == 2 and at + 1 < x.ndim and at_most(1, x.shape[at + 1])
    least = min(least, _least(x.shape[at + 1])) if paired else least
    i, j = (d.input(shape, "int64", (-least, least)) for _ in range(2))
    if paired:
        return lambda x, y, i, j: function(x, y, [i, j], [j, i]), x, source, i, j
    return lambda x, y, i, j: function(x, y, [i], [j]), x, source, i, j


def _is_image(x):
    return 3 <= x.ndim <= 5 and isinstance(x.shape[1], int) and x.shape[1] > 0


def convolution(d, x):
    if not _is_image(x) or x.shape[1] > 130:
        return None
    rank, channels, style = x.ndim - 2, x.shape[1], d.choice(["same", "same", "any", "any", "transposed"])
    groups = d.choice([1, 1, 1, channels, d.choice([n for n in (1, 2, 3, 4) if channels % n == 0])])
    outputs = d.choice([channels, groups * d.choice([1, 2, 3] if groups > 4 else [1, 2, 5, 16, 32, 70 // groups])])
    if style == "same":
        sizes, stride, dilation = [d.choice([1, 3, 3, 3])] * rank, [1] * rank, [1] * rank
        padding = [sizes[0] // 2] * rank
    else:
        sizes, stride, dilation, padding = (
            [d.choice(among) for _ in range(rank)]
            for among in ([1, 2, 3, 3, 5][: 7 - rank], [1, 1, 2, 3], [1, 1, 1, 2], [0, 0, 1, 2])
        )
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    for size, taps, step, margin, gap in zip(x.shape[2:], sizes, stride, padding, dilation, strict=True):
        least, span = _least(size), (taps - 1) * gap + 1
        room = (least - 1) * step + span - 2 * margin if style == "transposed" else least + 2 * margin - span + 1
        if not least or room < 1:
            return None
    shape = (outputs, channels // groups, *sizes)
    if style == "transposed":
        shape, options["output_padding"] = (
            (channels, outputs // groups, *sizes),
            [d.random.randrange(n) for n in stride],
        )
    convolve = getattr(nn, f"conv{'_transpose' * (style == 'transposed')}{rank}d")
    scale, b = (channels // groups * product(sizes)) ** -0.5, d.choice([None, d.weight(outputs)])
    if d.random.random() < (0.5 if d.differentiated else 0.15):
        return lambda x, w: convolve(x, w, b, **options) * scale, x, d.input(shape)
    w = d.weight(*shape) * np.float32(scale)
    return lambda x: convolve(x, mt.tensor(w, x.dtype), b, **options), x


def by_channel(d, x):
    if not _is_image(x):
        return None
    mean, spread, scale, shift = d.weight(4, x.shape[1])
    s, t = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in (scale, shift))
    choices = [lambda x: x * s, lambda x: (x + t) * s + t, lambda x: s * x, lambda x: x * s[:1] - t]
    return d.choice([*choices, lambda x: nn.batch_norm(x, mean, spread**2 + 0.5, scale, shift)]), x


def pooling(d, x):
    if not _is_image(x) or not all(at_most(1, size) for size in x.shape[2:]):
        return None
    rank, kind, style = x.ndim - 2, d.choice(["max", "avg"]), d.random.randrange(6)
    if style == 0:
        size = [d.choice([1, 1, 2, 3, None]) for _ in range(rank)]
        return lambda x: getattr(nn, f"adaptive_{kind}_pool{rank}d")(x, size), x
    if style == 1:
        mode, factor = d.choice(["nearest", ["linear", "bilinear", "trilinear"][rank - 1]]), d.choice([2, 3])
        return lambda x: nn.interpolate(x, scale_factor=factor, mode=mode), x
    sizes, stride = ([d.choice(among) for _ in range(rank)] for among in ([1, 2, 3, 3, 7], [1, 1, 2, 3]))
    padding = [d.choice([0, n // 2, n // 2]) for n in sizes]
    if not all(at_most(n, size + 2 * p) for n, size, p in zip(sizes, x.shape[2:], padding, strict=True)):
        return None
    options = {"ceil_mode": d.random.random() < 0.3}
    if kind == "avg":
        options["count_include_pad"] = d.choice([True, False])
    return lambda x: getattr(nn, f"{kind}_pool{rank}d")(x, sizes, stride, padding, **options), x


def control(d, x):
    """Run the last few steps that led to `x` again, in a branch or a loop that changes one of their operands."""
    recipe, last = d.recipe, d.number(x)
    inner, free = [], {last}
    while len(inner) < d.choice([1, 2, 4]) and (made := free & recipe.steps.keys()):
        inner.insert(0, max(made))
        free = free - {inner[0]} | set(recipe.steps[inner[0]][2])
    if not (floats := sorted(n for n in free if d.values[n].dtype.kind == "f")):
        return None
    varied, free, style, reverse = d.choice(floats), sorted(free), d.random.randrange(6), d.choice([True, False])
    start, change = d.values[varied], d.random.randrange(4)
    jumps = any(recipe.steps[n][0] in ("discrete", "control") for n in inner)
    feedback = same(start.shape, x.shape) and not jumps and d.random.random() < 0.7
    indexable, stacked = start.ndim and at_most(1, start.shape[0]), d.fits((LARGEST_RUN_SIZE, *x.shape))
    # A long loop would amplify errors through feedback, and take too long in eager code around another loop.
    long = d.dims if stacked and not feedback and not jumps else ()
    turns = d.input([d.choice([0, 1, 2, 3, 3, *long])], "int64", (-1, 1))
    count = d.input((), "int64", (0, 4))
    d.enclosed.add(last)

    def function(turns, count, *values):
        known = dict(zip(free, values, strict=True))
        first = known[varied]

        def body(value):
            return recipe.run(inner, known | {varied: value})[last]

        def step(carry, i):
            value, _ = carry
            y = body(value)
            value = y if feedback else value
            if change > 1 and indexable:
                value = value.at[i].set(-value[0] if change == 2 else first[-1])
            return (-value if change == 1 else value, y), y

        if style == 0:
            return mt.cond(count > 1, body, lambda value: value if feedback else body(-value), first)
        init = first, body(first) if reverse else mt.zeros_like(body(first))
        if style == 1 and d.differentiated:  # a while loop has no gradient
            carry, _ = mt.scan(lambda c, i: (mt.cond(i < 0, lambda c: step(c, i)[0], lambda c: c, c), ()), init, turns)
        elif style == 1:
            _, carry = mt.while_loop(
                lambda c: c[0] < count, lambda c: (c[0] + 1, step(c[1], -(c[0] % 2))[0]), (0, init)
            )
        else:
            carry, ys = mt.scan(step, init, turns, reverse=reverse)
        return (ys if stacked else ys.sum(0)) if style > 3 else carry[0 if feedback else 1]

    return function, turns, count, *[d.values[n] for n in free]


EXACT_MOVES = (permute, permute, reshape, reshape, broadcast, slicing, slicing, concat, gather, extreme, discrete)
EXACT_MOVES += (pad, unfold, rearrange, order, window)
MOVES = (*EXACT_MOVES, unary, binary, binary, bias, reduce, reduce, normalise, linear, linear, matmul, attention)
MOVES += (running, update, convolution, by_channel, pooling, control)
IMAGE_MOVES = (convolution, convolution, convolution, by_channel, by_channel, pooling, unary, binary, pad, concat)
UPDATE_MOVES = (update, update, window, control, control, unary, binary)
SCALAR_MOVES = (unary, binary, bias, broadcast)


def repertoire(random, images):
    """The moves of one graph. One that has only a few kinds meets their rare combinations."""
    if images:
        return [*IMAGE_MOVES, *random.sample(MOVES, 3)]
    if random.random() < 0.2:
        return [*UPDATE_MOVES, *random.sample(MOVES, 3)]
    return random.choice([MOVES, [permute, reshape, *random.sample(MOVES, 2)], [unary, *random.sample(MOVES, 4)]])
