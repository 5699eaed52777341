"""Sentence embeddings from all-MiniLM-L6-v2, specialised once for any batch size and sentence length.

pip install ".[examples]"
python examples/minilm.py "A cat sits on the mat." "A kitten rests on a rug." "Stocks fell."
monotensor specialize examples/minilm.py:minilm --input tokens:int64:batch,seq --input mask:bool:batch,seq -o build
"""

import argparse
import json
import time
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import monotensor as mt
from monotensor import B, Bool, Int, Tensor, nn

PUBLISHED = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Config:
    """The sizes of the model, under their names in `config.json`."""

    vocab_size: int = 30522
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_size: int = 384
    intermediate_size: int = 1536
    num_attention_heads: int = 12
    num_hidden_layers: int = 6
    layer_norm_eps: float = 1e-12


class Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.segments = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, tokens: Tensor[B, 2, Int]) -> Tensor[B, 3]:
        segment = self.segments.weight.value[0]  # a lone sentence lies wholly in the first segment
        return self.norm(self.words(tokens) + segment + self.positions(mt.arange(tokens.shape[1])))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    def by_head(self, x: Tensor[B, 3]) -> Tensor[B, 4]:
        batch, length, width = x.shape
        return x.reshape(batch, length, self.heads, width // self.heads).swapaxes(1, 2)

    def forward(self, x: Tensor[B, 3], mask: Tensor[B, 4, Bool] | None = None) -> Tensor[B, 3]:
        q, k, v = self.by_head(self.query(x)), self.by_head(self.key(x)), self.by_head(self.value(x))
        return self.output(mt.attention(q, k, v, mask).swapaxes(1, 2).reshape(x.shape))


class EncoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.attention = SelfAttention(config.hidden_size, config.num_attention_heads)
        self.attention_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.expand = nn.Linear(config.hidden_size, config.intermediate_size)
        self.contract = nn.Linear(config.intermediate_size, config.hidden_size)
        self.output_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor[B, 3], mask: Tensor[B, 4, Bool] | None = None) -> Tensor[B, 3]:
        x = self.attention_norm(x + self.attention(x, mask))
        return self.output_norm(x + self.contract(nn.gelu(self.expand(x))))


class MiniLM(nn.Module):
    """Maps each row of tokens to a unit vector. `mask` is false at padding."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = [EncoderLayer(config) for _ in range(config.num_hidden_layers)]

    def forward(self, tokens: Tensor[B, 2, Int], mask: Tensor[B, 2, Bool]) -> Tensor[B, 2]:
        x = self.embeddings(tokens)
        for layer in self.layers:
            x = layer(x, mask[:, None, None, :])
        return normalize(masked_mean(x, mask))


def masked_mean(x: Tensor[B, 3], mask: Tensor[B, 2, Bool]) -> Tensor[B, 2]:
    weights = mask[:, :, None].astype(x.dtype)
    return (x * weights).sum(axis=1) / mt.maximum(weights.sum(axis=1), 1)


def normalize(x: Tensor[B, 2]) -> Tensor[B, 2]:
    return x / mt.maximum(x.square().sum(axis=1, keepdims=True).sqrt(), 1e-12)


def specs(config: Config) -> tuple["mt.Spec", "mt.Spec"]:
    """Tokens and mask, of any batch size and any length that the model has positions for."""
    shape = ("batch", mt.Dim("seq", min=1, max=config.max_position_embeddings))
    return mt.Spec(shape, "int64"), mt.Spec(shape, "bool")


# Parts of the checkpoint's keys, and ours for them. They are replaced in this order.
NAMES = {
    "word_embeddings": "words",
    "position_embeddings": "positions",
    "token_type_embeddings": "segments",
    "embeddings.LayerNorm": "embeddings.norm",
    "encoder.layer": "layers",
    "attention.self": "attention",
    "attention.output.dense": "attention.output",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "expand",
    "output.dense": "contract",
    "output.LayerNorm": "output_norm",
}


def rename(key: str) -> str | None:
    """Our key for one of the checkpoint's, or None for a part of BERT that sentence embeddings do not use."""
    if key.startswith(("pooler.", "embeddings.position_ids")):
        return None
    for theirs, ours in NAMES.items():
        key = key.replace(theirs, ours)
    return key


def fetch(source: str, name: str) -> Path:
    """A file of the model, from a folder or from the Hugging Face Hub."""
    if Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def load(source: str) -> MiniLM:
    settings = json.loads(fetch(source, "config.json").read_text())
    model = MiniLM(Config(**{field.name: settings[field.name] for field in fields(Config)}))
    mt.load(fetch(source, "model.safetensors"), model, rename=rename)
    return model.eval()


def minilm() -> MiniLM:
    """The published model: the builder for `monotensor specialize` to name."""
    return load(PUBLISHED)


def tokenize(source: str, sentences: list[str], longest: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Tokens and mask, padded to the longest sentence."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(fetch(source, "tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(longest)
    rows = tokenizer.encode_batch(sentences)
    return np.array([row.ids for row in rows], np.int64), np.array([row.attention_mask for row in rows], bool)


SENTENCES = [
    "A cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The compiler fuses both loops into one kernel.",
    "Loop fusion makes generated code faster.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarity of each pair of sentences.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=PUBLISHED, help="a Hugging Face name or a folder (default: %(default)s)")
    parser.add_argument("--backend", help="ndarray or wgpu")
    options = parser.parse_args()
    mt.set_backend(options.backend)

    model = load(options.model)
    tokens, mask = tokenize(options.model, options.sentences, model.config.max_position_embeddings)

    start = time.perf_counter()
    embed = mt.specialize(model, *specs(model.config))
    print(f"Specialised in {time.perf_counter() - start:.2f} s")

    start = time.perf_counter()
    vectors = embed(tokens, mask)
    print(f"Embedded {len(tokens)} × {tokens.shape[1]} tokens in {1e3 * (time.perf_counter() - start):.1f} ms\n")

    for sentence, similarities in zip(options.sentences, vectors @ vectors.T, strict=True):
        print(*[f"{similarity:5.2f}" for similarity in similarities], "", sentence)


if __name__ == "__main__":
    main()
