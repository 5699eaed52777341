"""Arrays that lie against memory which may not be touched, so that one stray access ends the process."""

import ctypes
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_GUARD = 16 * mmap.PAGESIZE  # a stray access may be a whole row away
_NO_ACCESS = 0


def guarded(array, side, writable=False):
    """A copy whose "start" or "end" touches a guard. Unless it is writable, its own pages are read-only."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, _GUARD + (room - array.nbytes) * (side == "end"))
    copy[...] = array
    copy.flags.writeable = writable
    assert _mprotect(memory.ctypes.data, memory.size, _NO_ACCESS) == 0
    assert _mprotect(memory.ctypes.data + _GUARD, room, mmap.PROT_READ | mmap.PROT_WRITE * writable) == 0
    return copy


def call_guarded(program, arrays, like):
    """Check that a program gives the results in `like` with its inputs and outputs against guards on either side."""
    for side in ("start", "end"):
        out = [guarded(np.full_like(x, 77), side, writable=True) for x in like]
        program(*[guarded(x, side) for x in arrays], out=out)
        for got, want in zip(out, like, strict=True):
            assert got.tobytes() == want.tobytes()
