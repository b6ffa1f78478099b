import itertools
import sys
from pathlib import Path

import pytest

from tests.support.workers import WorkerProcess

ARENA_BYTES = 64 << 20


def extra_arenas(pid):
    """glibc reserves an aligned range for each, and opens it from its start as it fills."""
    rows = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    ranges = [(*(int(end, 16) for end in row[0].split("-")), row[1]) for row in rows]
    return [
        hex(start)
        for (start, _, rights), (_, end, rest) in itertools.pairwise(ranges)
        if (rights, rest, start % ARENA_BYTES, end - start) == ("rw-p", "---p", 0, ARENA_BYTES)
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_workers_threads_share_the_one_heap_that_can_be_given_back():
    worker = WorkerProcess()
    try:
        assert not extra_arenas(worker.connect().process.pid)
    finally:
        worker.stop()
