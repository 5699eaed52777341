"""Draws plausible models from a seed, so that there are always shapes that nobody has tuned."""

import math
from collections.abc import Callable
from functools import cache, partial
from random import Random

from benchmarks import models
from benchmarks.workloads import Workload
from monotensor import nn

MOST_FLOPS = 4e9  # of one call, about that of ResNet-18: a larger draw is drawn again

_Drawn = tuple[str, Callable[[], nn.Module], tuple[int, ...]]  # a title, the model and the shape of one example


class _Dice(Random):
    def between(self, low: int, high: int) -> int:
        """Each octave is as likely as any other."""
        return min(int(math.exp(self.uniform(math.log(low), math.log(high + 1)))), high)

    def width(self, low: int, high: int) -> int:
        """Half are multiples of 8, as people choose them, and half are anything."""
        width = self.between(low, high)
        return width if self.random() < 0.5 else max(round(width / 8), 1) * 8


def _mlp(dice: _Dice) -> _Drawn:
    widths = [dice.width(8, 1024), *[dice.width(16, 1024) for _ in range(dice.randint(1, 4))], dice.between(1, 200)]
    activation = dice.choice([nn.ReLU, nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU])
    title = f"MLP {'-'.join(map(str, widths))}, {activation.__name__}"
    return title, partial(models.mlp, *widths, activation=activation), (widths[0],)


def _cnn(dice: _Dice) -> _Drawn:
    kinds, colours = dice.sample(list(models.BLOCKS), dice.randint(1, 2)), dice.choice([1, 3])
    blocks = [("plain", dice.width(8, 40), dice.choice([3, 3, 5, 7]), dice.choice([1, 2]))]
    for _ in range(dice.randint(2, 6)):
        kind, width, stride = dice.choice(kinds), blocks[-1][1], dice.choice([1, 2])
        size = dice.choice([3, 3, 5]) if kind in ("separable", "inverted") else 3
        blocks.append((kind, width if stride == 1 else dice.width(min(width, 128), min(2 * width, 256)), size, stride))
    title = f"CNN {'-'.join(str(block[1]) for block in blocks)}, {' and '.join(kinds)}"
    model = partial(models.convolutional, colours, tuple(blocks), dice.between(2, 1000))
    return title, model, (colours, dice.width(24, 224), dice.width(24, 224))


def _unet(dice: _Dice) -> _Drawn:
    first, levels = dice.width(4, 32), dice.randint(2, 4)
    widths, unit = [first << level for level in range(levels)], 1 << levels - 1
    shape = (3, *[dice.between(32, 192) // unit * unit for _ in range(2)])
    return f"U-Net {'-'.join(map(str, widths))}", partial(models.unet, *widths), shape


def _recurrent(dice: _Dice) -> _Drawn:
    kind, inputs, hidden = dice.choice(["LSTM", "GRU"]), dice.width(4, 256), dice.width(16, 512)
    layers, both = dice.randint(1, 2), dice.random() < 0.3
    title = f"{'Two-way ' * both}{kind} {inputs}{f'→{hidden}' * layers}"
    return title, partial(models.recurrent, kind, inputs, hidden, layers, both), (dice.between(8, 256), inputs)


def _transformer(dice: _Dice) -> _Drawn:
    heads, layers = dice.between(1, 8), dice.randint(1, 4)
    width = heads * dice.width(12, 64)
    title = f"Encoder {width} wide, {heads} heads, {layers} layers"
    return title, partial(models.encoder, width, heads, layers), (dice.between(8, 512), width)


FAMILIES = (_mlp, _cnn, _recurrent, _transformer, _unet)


@cache
def draw(seed: int) -> Workload:
    """Consecutive seeds go through the families in turn. A third have a batch of 1, and half have symbolic sizes."""
    dice = _Dice(seed)
    while True:
        title, model, shape = FAMILIES[seed % len(FAMILIES)](dice)
        most = min(int(MOST_FLOPS / Workload(title, model, (1, *shape)).flops()), 512)
        if most:
            break
    shape, symbolic = (1 if dice.random() < 1 / 3 else dice.between(1, most), *shape), dice.random() < 0.5
    return Workload(f"{title}; {'symbolic ' * symbolic}{'×'.join(map(str, shape))}", model, shape, symbolic=symbolic)
