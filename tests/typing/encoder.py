"""A BERT-style encoder in generic tensor code, which must both run and pass `mypy --strict`."""

import math
from typing import Literal, TypeAlias

import monotensor as mt
from monotensor import B, Bool, D, Int, Tensor, nn

Hidden: TypeAlias = Tensor[B, Literal[3]]


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        self.weight, self.bias = mt.Param(mt.ones(width)), mt.Param(mt.zeros(width))

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        centred = x - x.mean(-1, keepdims=True)
        scale = mt.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-12)
        return centred * scale * self.weight.value + self.bias.value


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def split(self, x: Hidden[B]) -> Tensor[B, 4]:
        return x.reshape(*x.shape[:-1], self.heads, -1).permute(0, 2, 1, 3)

    def forward(self, x: Hidden[B], mask: Tensor[B, 2, Bool], fused: bool = False) -> Hidden[B]:
        batch, length, width = x.shape
        q, k, v = self.split(self.query(x)), self.split(self.key(x)), self.split(self.value(x))
        if fused:
            mixed = mt.attention(q, k, v, mask[:, None, None, :])
        else:
            scores = q @ k.mT / math.sqrt(q.shape[-1])
            mixed = mt.where(mask[:, None, None], scores, -math.inf).softmax(-1) @ v
        return self.output(mixed.swapaxes(1, 2).reshape(batch, length, width))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        self.layers = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.tanh)

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return self.layers(x)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.attention, self.feed_forward = SelfAttention(width, heads), FeedForward(width)
        self.first_norm, self.second_norm = Norm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor[B, 3], mask: Tensor[B, 2, Bool]) -> Tensor[B, 3]:
        x += self.attention(x, mask)
        x = self.first_norm(x)
        return self.second_norm(x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self, vocabulary: int = 11, width: int = 8, heads: int = 2, depth: int = 2) -> None:
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(16, width)
        self.blocks = [Block(width, heads) for _ in range(depth)]
        self.pooler = nn.Linear(2 * width, width)

    def forward(self, ids: Tensor[B, 2, Int]) -> tuple[Tensor[B, 3], Tensor[B, 2]]:
        mask = ids != 0
        x = self.words(ids) + self.positions(mt.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x, mask)
        weights = mask.astype(x.dtype).unsqueeze(-1)
        average = (x * weights).sum(axis=1) / weights.sum(axis=1).clip(min=1)
        return x, mt.tanh(self.pooler(mt.concat([x[:, 0], average], axis=-1)))


def loss(model: Encoder, ids: Tensor[B, 2, Int], labels: Tensor[B, 1, Int]) -> Tensor[B, 0]:
    _, logits = model(ids)
    return -logits.log_softmax()[mt.arange(labels.shape[0]), labels].mean()


if __name__ == "__main__":
    print(f"{loss(Encoder(), mt.tensor([[1, 2, 3], [4, 5, 0]]), mt.tensor([0, 1])):.3f}")
