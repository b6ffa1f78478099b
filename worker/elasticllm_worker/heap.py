"""Settings of glibc's heap. Other C libraries lack these calls, and do without."""

import ctypes

_libc = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def use_one_arena() -> None:
    """The first is the only one that `trim_heap` can empty to its end.

    Call it before any thread starts: an arena that one has opened stays, and later ones share it.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_ARENA_MAX, 1)


def keep_freed_pages() -> None:
    """By default a chunk or an activation gets fresh pages, whose faults cost ten times a copy."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_TRIM_THRESHOLD, 128 << 20)


def trim_heap() -> None:
    """Return the pages that were kept."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
