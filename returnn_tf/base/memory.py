"""Keep the C allocator and Python's garbage collector from doing the same work over and over."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["collector_paused", "keep_freed_memory", "release_freed_memory", "share_heaps"]

# The parameters of mallopt(3).
_SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 1 << 30),
    "MALLOC_TOP_PAD_": (-2, 1 << 26),  # as large as a thread's heap, so that an empty one is kept
    "MALLOC_MMAP_THRESHOLD_": (-3, 1 << 25),  # the greatest value allowed
}
_ARENA_MAX, _THREADS_PER_HEAP = -8, 4
_keeps_freed_memory = False


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, which then has to clear every page again.

    That can take a third of a training step on a CPU. The environment variables of mallopt(3) take precedence.
    """
    global _keeps_freed_memory
    if platform.libc_ver()[0] == "glibc":
        for variable, (parameter, value) in _SETTINGS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, value)
                _keeps_freed_memory = True


def share_heaps(threads: int) -> None:
    """After `keep_freed_memory`: let the threads that start from now on take their memory from few heaps.

    Otherwise each thread that has run a step of a search keeps the memory of a whole KV cache to itself.
    """
    if _keeps_freed_memory and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_ARENA_MAX, max(threads // _THREADS_PER_HEAP, 1))


def release_freed_memory() -> None:
    """After `keep_freed_memory`: return what is free now, such as the memory of weights that have been packed."""
    if _keeps_freed_memory:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work whose objects nearly all stay, as a trace's do. The garbage collector would walk them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
