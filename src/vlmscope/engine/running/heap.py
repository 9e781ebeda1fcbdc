"""Give the memory that passes on a CPU have freed back to the system.

glibc puts a pass's small results into the holes that its activations leave. The next activations then no longer fit
there, and the heap grows by about 100 MB for each picture although nearly all of it is free.
"""

from __future__ import annotations

import ctypes
import platform

import psutil

_SLACK = 2**29
"""By how many bytes the process may grow before the heap is trimmed, since memory that comes back is slow at first."""


class Heap:
    def __init__(self) -> None:
        self._trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
        self._lowest = 0

    def trim_if_grown(self) -> None:
        if self._trim is None:
            return
        size = psutil.Process().memory_info().rss
        if self._lowest and size > self._lowest + _SLACK:
            self._trim(0)
            self._lowest = psutil.Process().memory_info().rss
        else:
            self._lowest = min(self._lowest or size, size)


HEAP = Heap()
