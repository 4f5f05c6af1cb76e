"""Settings of glibc's memory allocator, for work on a CPU. Elsewhere these functions do nothing."""

import ctypes
import platform

import psutil

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
M_TRIM_THRESHOLD = -1  # the names of mallopt's settings, from malloc.h
M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Otherwise, the system maps and zeroes the memory of each large tensor anew."""
    if GLIBC is not None:
        GLIBC.mallopt(M_MMAP_MAX, 0)
        GLIBC.mallopt(M_TRIM_THRESHOLD, -1)


def give_back_above(limit: float) -> None:
    """If the process holds over `limit` bytes, return those that it has freed to the system.

    Freed blocks leave gaps that later tensors do not fit, so a heap that is kept grows.
    """
    if GLIBC is not None and psutil.Process().memory_info().rss > limit:
        GLIBC.malloc_trim(0)
