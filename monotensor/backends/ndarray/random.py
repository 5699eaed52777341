"""Eager Threefry: in NumPy for small draws, and as a Numba loop for those that repay importing Numba."""

from typing import Any

import numpy as np

from monotensor.backends.ndarray.loops import Array, loop, reads, writes
from monotensor.tensors.threefry import INJECTIONS, PARITY, ROTATIONS

_WORTH_NUMBA = 1 << 20  # words; NumPy takes a few hundredths of a second for these, and Numba's import a few tenths
_BLOCK = 1 << 15  # words that go through all the rounds together, so that they stay in the cache


def _rounds(key0: Any, key1: Any, a: Any, b: Any) -> Any:
    keys = (key0, key1, key0 ^ key1 ^ np.uint32(PARITY))
    a, b = a + key0, b + key1
    for turn in range(1, INJECTIONS + 1):
        for bits in ROTATIONS[(turn - 1) % 2]:
            a += b
            b = (b << bits | b >> 32 - bits) ^ a
        a += keys[turn % 3]
        b += keys[(turn + 1) % 3] + np.uint32(turn)
    return a ^ b


@loop(*[reads("uint32")] * 4, writes("uint32"))
def _native_rounds(key0: Array, key1: Array, first: Array, second: Array, out: Array) -> None:
    word = np.uint32  # Numba widens every result, and only 32-bit lanes rotate in one instruction
    for i in range(out.size):
        now, following, last = key0[i], key1[i], word(key0[i] ^ key1[i] ^ PARITY)
        a, b = word(first[i] + now), word(second[i] + following)
        for turn in range(1, INJECTIONS + 1):
            for bits in ROTATIONS[(turn - 1) % 2]:
                a = word(a + b)
                b = word((word(b << word(bits)) | word(b >> word(32 - bits))) ^ a)
            now, following, last = following, last, now
            a, b = word(a + now), word(b + following + word(turn))
        out[i] = a ^ b


def threefry(*words: Array) -> Array:
    """Of two words of key and two of counter."""
    result = np.empty(np.broadcast(*words).shape, np.uint32)
    native = result.size >= _WORTH_NUMBA or _native_rounds.is_compiled
    modes: Any = [["readonly", "contig"]] * 4 + [["writeonly", "contig"]]
    with np.nditer([*words, result], ["external_loop", "buffered", "zerosize_ok"], modes, buffersize=_BLOCK) as blocks:
        for *given, out in blocks:
            if native:
                _native_rounds.run(*given, out)
            else:
                out[...] = _rounds(*given)
    return result
