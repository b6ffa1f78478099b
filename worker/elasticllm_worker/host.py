"""What this process may really use of its machine. Linux's answers have fallbacks elsewhere."""

import math
import os
import socket
from functools import cache
from pathlib import Path

import psutil


def _words(*paths: str) -> list[str]:
    """The content of those files that exist."""
    return [word for path in map(Path, paths) if path.exists() for word in path.read_text().split()]


@cache
def host_id() -> str:
    """The same in all containers of one machine."""
    return "".join(_words("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def is_intel() -> bool:
    return "GenuineIntel" in _words("/proc/cpuinfo")


def memory_limit() -> int:
    limits = _words("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(word) for word in limits if word.isdigit())])


def thread_count(neighbours: int) -> int:
    """This worker's share of the cores, when `neighbours` workers of its group are on the host."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = min(cores or 1, psutil.cpu_count(logical=False) or 1) // neighbours
    quota = _words(
        "/sys/fs/cgroup/cpu.max",
        "/sys/fs/cgroup/cpu/cpu.cfs_quota_us",
        "/sys/fs/cgroup/cpu/cpu.cfs_period_us",
    )
    if len(quota) == 2 and quota[0].isdigit():
        share = min(share, math.ceil(int(quota[0]) / int(quota[1])))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        share = min(share, int(asked))
    return max(1, share)


def set_urgency(*, urgent: bool) -> None:
    """Whether this thread, and those it starts, seize a core when woken rather than wait for one.

    gRPC's threads must not push a step aside. OpenMP's must, or they take turns on one core.
    """
    if hasattr(os, "SCHED_BATCH"):
        try:
            policy = os.SCHED_OTHER if urgent else os.SCHED_BATCH
            os.sched_setscheduler(0, policy, os.sched_param(0))
        except OSError:  # some sandboxes forbid it, and it is only for speed
            return
