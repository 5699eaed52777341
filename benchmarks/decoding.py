"""Times the chat example at each precision, beside llama.cpp and transformers, and against the memory's bandwidth.

    python -m benchmarks.decoding [--perplexity]

llama.cpp takes part if it is installed. Build it for this CPU, since a ready-made one may use no vector instructions:

    pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

import argparse
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pydoc_data.topics import topics
from typing import Protocol

import numpy as np

import monotensor as mt
from benchmarks import tables
from benchmarks.__main__ import THREAD_VARIABLES, positive
from benchmarks.machine import Machine
from benchmarks.timing import Contender, Timing, interleaved
from examples import chat

PRECISIONS = ["float32", "float16", "bfloat16", "int8", "int8-weights", "int4"]
PASSAGE, PASSAGES = 512, 4  # of prose, for perplexity
TOPICS = ["objects", "execmodel", "exceptions", "import", "types"]
CHECKED = 8  # tokens that each contender decodes before it is timed
# How far its predictions may lie from float32's, as a mean Kullback-Leibler divergence. A wrong model is above 2.
DIVERGENCE, DIVERGENCE_OF_4_BITS = 0.05, 0.7


class Model(Protocol):
    """One text, which is read in pieces."""

    weight_bytes: int

    def rewind(self, length: int) -> None: ...
    def read(self, tokens: np.ndarray) -> np.ndarray: ...


class Ours:
    def __init__(self, precision: str) -> None:
        model = chat.load(chat.PUBLISHED, precision)
        self._program = mt.specialize(chat.entry_points(model), backend="ndarray", precision=precision)
        self.weight_bytes = self._program.memory_ledger("decode")["weights"]

    def rewind(self, length: int) -> None:
        self._program.set_state({"length": length})

    def read(self, tokens: np.ndarray) -> np.ndarray:
        return self._program.decode(tokens.reshape(())) if len(tokens) == 1 else self._program.prefill(tokens)


class Transformers:
    def __init__(self) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(chat.PUBLISHED, dtype=torch.float32)
        self._cache = transformers.DynamicCache()
        self.weight_bytes = sum(x.nbytes for x in self._model.parameters())

    def rewind(self, length: int) -> None:
        if extra := self._cache.get_seq_length() - length:
            self._cache.crop(-extra)

    def read(self, tokens: np.ndarray) -> np.ndarray:
        import torch

        with torch.inference_mode():
            result = self._model(torch.from_numpy(tokens)[None], cache=self._cache, logits_to_keep=1)
        return result.logits[0, 0].numpy()


def prose() -> np.ndarray:
    """The tokens of some English that comes with Python."""
    paragraphs = [x for topic in TOPICS for x in topics[topic].split("\n\n") if re.match(r"[A-Z][^*=]*\.$", x)]
    text = "\n\n".join(" ".join(x.split()) for x in dict.fromkeys(paragraphs))
    return np.array(chat.load_tokenizer(chat.PUBLISHED).encode(text).ids[: PASSAGE * PASSAGES])


def perplexity(precision: str) -> float:
    """Over passages that are each read from an empty cache."""
    model = chat.load(chat.PUBLISHED, precision, PASSAGE)

    def surprise(tokens: mt.Tensor) -> mt.Tensor:
        return mt.nn.cross_entropy(model.logits(model.read(tokens[:-1])), tokens[1:])

    program = mt.specialize(surprise, mt.Spec((PASSAGE,), "int64"), precision=precision)
    return float(np.exp(np.mean([program.session()(passage) for passage in prose().reshape(PASSAGES, PASSAGE)])))


def _predictions(model: Model, tokens: np.ndarray) -> np.ndarray:
    """Log probabilities after a prompt, and after each of the last tokens, which are read one at a time."""
    pieces = np.split(tokens, range(len(tokens) - CHECKED, len(tokens)))
    logits = np.array([model.read(piece).astype(np.float64) for piece in pieces])
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _check(models: dict[str, Model], tokens: np.ndarray) -> None:
    predictions = {name: _predictions(model, tokens) for name, model in models.items()}
    expected = next(iter(predictions.values()))
    for name, got in predictions.items():
        divergence = (np.exp(expected) * (expected - got)).sum(axis=1).mean()
        if not divergence < (DIVERGENCE_OF_4_BITS if re.search("int4|Q4", name) else DIVERGENCE):
            raise RuntimeError(f"{name} disagrees with {next(iter(models))}: the divergence is {divergence:.3f}")


def _decoding(model: Model, tokens: np.ndarray) -> Contender:
    """Each turn goes on from the prompt, for a few tokens."""

    @contextmanager
    def after_the_prompt() -> Iterator[None]:
        model.rewind(len(tokens) - CHECKED)
        yield

    return Contender(model.read, (tokens[-1:],), after_the_prompt)


def _prefill(model: Model, tokens: np.ndarray) -> Contender:
    def read_afresh() -> None:
        model.rewind(0)
        model.read(tokens[:-CHECKED])

    return Contender(read_afresh, (), repeats=len(tokens) - CHECKED)


def _rate(timing: Timing) -> str:
    return f"{tables.number(1 / timing.median)} ±{timing.spread / 2:.0%}"


def _peers(names: list[str], threads: int) -> dict[str, list[Model]]:
    """Each row's model, with the settings that are worth trying. A row shows the best of them."""
    rows: dict[str, list[Model]] = {}
    if "llama.cpp" in names:
        from benchmarks.llama import Llama

        model = chat.load(chat.PUBLISHED)
        for kind in ("Q8_0", "Q4_0"):
            rows[f"llama.cpp {kind}"] = [Llama(model, kind, threads, flash) for flash in (True, False)]
    return rows | ({"transformers float32": [Transformers()]} if "transformers" in names else {})


def compare(ours: dict[str, list[Model]], options: argparse.Namespace, threads: int) -> None:
    rows = ours | _peers(options.peers, threads)
    models = {f"{name} #{number}": model for name, ways in rows.items() for number, model in enumerate(ways)}
    tokens, machine = prose()[: options.prompt + CHECKED], Machine(threads)
    _check(models, tokens)
    # On a shared host the bandwidth changes from one second to the next, so each round has its own.
    steps = {name: _decoding(model, tokens) for name, model in models.items()}
    bandwidths, rounds = zip(
        *[(machine.bandwidth(tries=3), interleaved(steps, 1)) for _ in range(options.rounds)], strict=True
    )
    seconds = {name: np.array([each[name].median for each in rounds]) for name in models}
    prefill = interleaved({name: _prefill(model, tokens) for name, model in models.items()}, -(-options.rounds // 5))

    low, middle, high = np.quantile(bandwidths, [0, 0.5, 1]) / 1e9
    print(f"\n{machine.cpu}, threads: {threads}. Memory is read at {middle:.1f} GB/s ({low:.1f} to {high:.1f}).")
    tables.heading(
        f"Tokens a second, with a prompt of {options.prompt}", "Weights, MB", "Prefill", "Decoding", "Of the limit"
    )
    for name, ways in rows.items():
        keys = [f"{name} #{number}" for number in range(len(ways))]
        reading, writing = min(prefill[x].median for x in keys), min((seconds[x] for x in keys), key=np.median)
        size = models[keys[0]].weight_bytes
        share = np.median(size / writing / bandwidths)
        tables.row(
            name, tables.number(size / 1e6), tables.number(1 / reading), _rate(Timing.of(writing)), f"{share:.0%}"
        )


def print_perplexities(precisions: list[str]) -> None:
    plain = perplexity("float32")
    tables.heading(f"{PASSAGES} passages of {PASSAGE} tokens", "Perplexity", "Over float32")
    for precision in precisions:
        value = plain if precision == "float32" else perplexity(precision)
        tables.row(precision, f"{value:.3f}", f"{value / plain - 1:+.2%}")


def main() -> None:
    packages = {"llama.cpp": "llama_cpp_python", "transformers": "transformers"}
    installed = [name for name in packages if find_spec(name.replace(".", "_"))]
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__.splitlines()[0])
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2], metavar="N", help="default: 1 2")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="default: all")
    parser.add_argument("--peers", nargs="*", choices=installed, default=installed, help="default: those installed")
    parser.add_argument("--prompt", type=positive, default=64, metavar="TOKENS", help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=9, metavar="N", help="default: %(default)s")
    parser.add_argument("--perplexity", action="store_true", help="print each precision's perplexity instead")
    options = parser.parse_args()
    if options.prompt > (longest := chat.Config.context - 128):
        parser.error(f"a prompt may have up to {longest} tokens, to leave room for decoding")
    if options.perplexity:
        print_perplexities(options.precisions)
        return
    print("Peers:", ", ".join(f"{packages[name]} {version(packages[name])}" for name in options.peers) or "none")
    ours = {f"monotensor {x}": [Ours(x)] for x in options.precisions}  # each process gets a copy
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # the peers get huge pages, as our weights do
    for threads in options.threads:
        os.environ.update(dict.fromkeys([*THREAD_VARIABLES, "MONOTENSOR_THREADS"], str(threads)))
        process = multiprocessing.get_context("spawn").Process(target=compare, args=(ours, options, threads))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The benchmark failed with exit status {process.exitcode}")


if __name__ == "__main__":
    main()
