"""CUDA graphs for steps of decodes. Each is captured when its size first comes up.

A capture costs about one eager step, so neither a start nor a reshape waits for a set of them. The
choice follows from the plan alone, so all members of a group capture and replay together.
"""

import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from elasticllm_worker.memory.footprint import round_up

# PyTorch's records of graphs are not safe to change from two threads.
changing = threading.Lock()


def graph_size(decodes: int, most: int) -> int:
    step = 1 if decodes <= 2 else 4 if decodes <= 4 else 8 if decodes <= 64 else 16
    return min(round_up(decodes, step), most)


def _capture(forward: Callable[[], Tensor], pool: "torch.cuda._POOL_HANDLE | None") -> "_Graph":
    graph = torch.cuda.CUDAGraph()
    with changing:
        # Not torch.cuda.graph, which waits for the device and empties the allocator's cache.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            return graph, forward()
        finally:
            graph.capture_end()


_Graph = tuple[torch.cuda.CUDAGraph, Tensor]


@cache
def _first_graph() -> _Graph:
    """All graphs share its memory pool, which lasts only as long as one of them does."""
    return _capture(lambda: torch.zeros(1, device="cuda"), None)


class Graphs:
    """Those of one epoch. A result is good until the next replay."""

    def __init__(self) -> None:
        self._by_size: dict[int, _Graph] = {}

    def run(self, size: int, forward: Callable[[], Tensor]) -> Tensor:
        if size not in self._by_size:
            self._by_size[size] = _capture(forward, _first_graph()[0].pool())
        graph, output = self._by_size[size]
        graph.replay()
        return output

    def close(self) -> None:
        while self._by_size:
            with changing:
                self._by_size.popitem()
