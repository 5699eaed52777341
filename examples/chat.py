"""A chat with SmolLM2-135M-Instruct. One program reads prompts and writes replies, and keeps its cache in place.

pip install ".[examples]"
python examples/chat.py --precision int8
python examples/chat.py "Name three rivers." "Which of them is the longest?"
monotensor specialize examples/chat.py:smollm --precision int8 -o build
"""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import monotensor as mt
from monotensor import B, Int, Tensor, nn

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Config:
    """The sizes of the model, under their names in `config.json`, and then what is ours to choose."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    num_hidden_layers: int = 30
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100000
    context: int = 2048  # tokens, each of which takes 45 KB of cache in float32
    cache_dtype: str = "float32"

    @property
    def head_width(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Cache(nn.Module):
    """A row for each head at each position. In a program, writing touches only the new rows."""

    def __init__(self, config: Config) -> None:
        shape = (config.num_key_value_heads, 1, config.context, config.head_width)
        self.rows = mt.State(mt.zeros(shape, config.cache_dtype), persistent=False)

    def forward(self, new: Tensor[B, 4], start: Tensor[B, 0, Int]) -> Tensor[B, 4]:
        rows = self.rows.value
        self.rows.value = mt.dynamic_update_slice(rows, new.astype(rows.dtype), start, axis=2)
        return self.rows.value.astype(new.dtype)


class SelfAttention(nn.Module):
    """Each head of keys and values serves a group of query heads, over which it is broadcast."""

    def __init__(self, config: Config) -> None:
        width, self.groups, self.head_width = config.hidden_size, config.num_key_value_heads, config.head_width
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, self.groups * self.head_width, bias=False)
        self.value = nn.Linear(width, self.groups * self.head_width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.rotary = nn.RotaryEmbedding(base=config.rope_theta)
        self.keys, self.values = Cache(config), Cache(config)

    def by_head(self, x: Tensor[B, 2]) -> Tensor[B, 4]:
        """From (time, width) to (group, head in the group, time, head width)."""
        return x.reshape(x.shape[0], self.groups, -1, self.head_width).permute((1, 2, 0, 3))

    def forward(self, x: Tensor[B, 2], start: Tensor[B, 0, Int]) -> Tensor[B, 2]:
        q = self.rotary(self.by_head(self.query(x)), start)
        k = self.keys(self.rotary(self.by_head(self.key(x)), start), start)
        v = self.values(self.by_head(self.value(x)), start)
        mixed = mt.attention(q, k, v, causal=True, kv_length=start + x.shape[0])
        return self.output(mixed.permute((2, 0, 1, 3)).reshape(x.shape))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.attention_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = SelfAttention(config)
        self.gate_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gate = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.expand = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.contract = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor[B, 2], start: Tensor[B, 0, Int]) -> Tensor[B, 2]:
        x = x + self.attention(self.attention_norm(x), start)
        y = self.gate_norm(x)
        return x + self.contract(nn.silu(self.gate(y)) * self.expand(y))


class SmolLM(nn.Module):
    """Reads one text in pieces, and remembers up to `config.context` tokens of it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [Layer(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.length = mt.State(0, persistent=False)

    def read(self, tokens: Tensor[B, 1, Int]) -> Tensor[B, 2]:
        x, start = self.words(tokens), self.length.value
        for layer in self.layers:
            x = layer(x, start)
        self.length.value = start + tokens.shape[0]
        return x

    def logits(self, x: Tensor[B, 2]) -> Tensor[B, 2]:
        return nn.linear(self.norm(x), self.words.weight.value)  # the head is the table of words

    def prefill(self, tokens: Tensor[B, 1, Int]) -> Tensor[B, 1]:
        """Read some tokens, and give the logits of the one to follow."""
        return self.logits(self.read(tokens)[-1:])[0]

    def decode(self, token: Tensor[B, 0, Int]) -> Tensor[B, 1]:
        """The same for one token, which the compiler gives kernels of its own."""
        return self.prefill(token[None])


def entry_points(model: SmolLM) -> dict[str, Any]:
    """They share the weights and the cache."""
    tokens = mt.Spec((mt.Dim("tokens", min=1, max=model.config.context),), "int64")
    return {"prefill": (model.prefill, tokens), "decode": (model.decode, mt.Spec((), "int64"))}


# Parts of the checkpoint's keys, and ours for them.
NAMES = {
    "model.": "",
    "embed_tokens": "words",
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "post_attention_layernorm": "gate_norm",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "expand",
    "mlp.down_proj": "contract",
}


def rename(key: str) -> str:
    for theirs, ours in NAMES.items():
        key = key.replace(theirs, ours)
    return key


def fetch(source: str, name: str) -> Path:
    """A file of the model, from a folder or from the Hugging Face Hub."""
    if Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def load(source: str, precision: str = "float32", context: int = Config.context) -> SmolLM:
    """The model for a program of this precision. One with narrow weights gets a narrow cache too."""
    settings = json.loads(fetch(source, "config.json").read_text())
    most = settings["max_position_embeddings"]
    if not 0 < context <= most:
        raise ValueError(f"{source} takes a context of 1 to {most} tokens, not {context}")
    settings |= {"context": context, "cache_dtype": "float32" if precision == "float32" else "float16"}
    model = SmolLM(Config(**{field.name: settings[field.name] for field in fields(Config)}))
    mt.load(fetch(source, "model.safetensors"), model, rename=rename)
    return model.eval()


def load_tokenizer(source: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(fetch(source, "tokenizer.json")))


def smollm() -> dict[str, Any]:
    """The published model: the builder for `monotensor specialize` to name."""
    return entry_points(load(PUBLISHED))


@dataclass
class Sampler:
    """Draws from the `top_k` likeliest tokens. At a temperature of 0 it takes the likeliest."""

    temperature: float = 0.0
    top_k: int = 50
    seed: int | None = None

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise ValueError(f"the temperature must be 0 or more, not {self.temperature}")
        self.generator = np.random.default_rng(self.seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        best = np.argpartition(logits, -min(self.top_k, len(logits)))[-self.top_k :]
        # Under Gumbel noise, the largest of the scaled logits is a draw from their softmax.
        return int(best[np.argmax(logits[best] + self.temperature * self.generator.gumbel(size=len(best)))])


class ContextFullError(ValueError):
    pass


START, END = "<|im_start|>", "<|im_end|>"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # as the model was tuned


class Chat:
    """A conversation. The program's cache holds the earlier turns, so only what is new is read."""

    def __init__(self, program: "mt.Specialized", tokenizer: "Tokenizer", context: int, sample: Sampler) -> None:
        self.session, self.tokenizer, self.context, self.sample = program.session(), tokenizer, context, sample
        self.tokens = self.encode(f"{START}system\n{SYSTEM}")
        self.cached = 0  # how many of them the program has read

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def next_token(self) -> int:
        """Read the tokens that are not in the cache yet, and choose one to follow."""
        new = self.tokens[self.cached :]
        logits = self.session.decode(np.array(new[0])) if len(new) == 1 else self.session.prefill(np.array(new))
        self.cached = len(self.tokens)
        return self.sample(logits)

    def extend(self, tokens: list[int]) -> None:
        if len(self.tokens) + len(tokens) > self.context:
            raise ContextFullError(
                f"the context is full: {len(self.tokens)} of its {self.context} tokens are taken, "
                f"which leaves no room for {len(tokens)} more. Start again, or give a larger --context"
            )
        self.tokens += tokens

    def reply(self, message: str, longest: int) -> Iterator[str]:
        """The answer, in pieces as they come. A character that spans several tokens waits for the last of them."""
        from tokenizers.decoders import DecodeStream

        self.extend(self.encode(f"{END}\n{START}user\n{message}{END}\n{START}assistant\n"))
        stream, end = DecodeStream(skip_special_tokens=True), self.tokenizer.token_to_id(END)
        for _ in range(longest):
            if (token := self.next_token()) == end:
                break
            self.extend([token])
            yield stream.step(self.tokenizer, token) or ""


def typed() -> Iterator[str]:
    try:
        while message := input("> "):
            yield message
    except EOFError:
        print()


def converse(chat: Chat, messages: Iterable[str], longest: int) -> None:
    for message in messages:
        times = []
        for piece in chat.reply(message, longest):
            print(piece, end="", flush=True)
            times.append(time.perf_counter())
        print(flush=True)
        if len(times) > 1:
            print(f"({(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second)\n", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer each message in turn, or else what you type.")
    parser.add_argument("messages", nargs="*")
    parser.add_argument("--model", default=PUBLISHED, help="a Hugging Face name or a folder (default: %(default)s)")
    parser.add_argument("--backend", help="ndarray or wgpu")
    parser.add_argument("--precision", default="float32", help="or float16, bfloat16, int8, int8-weights or int4")
    parser.add_argument("--context", type=int, default=Config.context, help="tokens in all (default: %(default)s)")
    parser.add_argument("--longest", type=int, default=256, help="tokens in a reply (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0 to sample (default: greedy)")
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument("--save", metavar="FOLDER", help="write the program as a package, and stop")
    options = parser.parse_args()

    try:
        sampler = Sampler(options.temperature, seed=options.seed)
        model = load(options.model, options.precision, options.context)
        start = time.perf_counter()
        program = mt.specialize(entry_points(model), backend=options.backend, precision=options.precision)
        print(f"Specialised in {time.perf_counter() - start:.1f} s\n", file=sys.stderr)
        if options.save:
            print("Wrote", program.save(options.save, name="smollm"))
        else:
            chat = Chat(program, load_tokenizer(options.model), model.config.context, sampler)
            converse(chat, options.messages or typed(), options.longest)
    except (ValueError, mt.Error) as error:
        sys.exit(f"\n{error}")


if __name__ == "__main__":
    main()
