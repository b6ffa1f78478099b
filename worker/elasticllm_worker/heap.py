"""Settings of glibc's heap. Other C libraries lack these calls, and do without."""

import ctypes

_libc = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def keep_freed_pages() -> None:
    """By default a chunk or an activation gets fresh pages, whose faults cost ten times a copy."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_TRIM_THRESHOLD, 128 << 20)
        _libc.mallopt(_ARENA_MAX, 1)  # the only one that trim_heap can empty to its end


def trim_heap() -> None:
    """Return the pages that were kept."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
