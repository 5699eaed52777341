"""Aligned memory for weights, state and workspaces."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_WORTH_A_HUGE_PAGE = 512 << 10  # from here on, small pages make lines collide in the second-level cache


def allocate(size: int, purpose: str, *, whole_pages: bool = True) -> NDArray[np.uint8]:
    """Zeroed bytes. They are private to a process after a fork. A large block may take `whole_pages`, huge ones."""
    huge = whole_pages and size >= _WORTH_A_HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        if huge:
            pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(pages, np.uint8)
        else:
            block = np.zeros(size + ALIGNMENT, np.uint8)
    except (OSError, OverflowError, MemoryError):
        raise MemoryError(f"cannot allocate {size:,} bytes for {purpose}") from None
    start = -block.ctypes.data % (HUGE_PAGE if huge else ALIGNMENT)
    return block[start : start + size]
