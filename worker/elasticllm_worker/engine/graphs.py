"""CUDA graphs for the steps that take a GPU less time than their launches take its host.

Each is captured when its shape first comes up. That costs about one eager step, so neither a start
nor a reshape waits for a set of them. The choice follows from the plan alone, so all members of a
group capture and replay together.
"""

import threading
from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

from elasticllm.core.scheduling.scheduler import SchedulerConfig
from elasticllm.core.scheduling.step import StepPlan
from elasticllm.core.sizes import round_up
from elasticllm_worker.engine.inputs import Shape
from elasticllm_worker.kernels.tiles import most_tiles

# Up to each pair's number of requests, the graphs' sizes are multiples of its second number.
_DECODE_STEPS = (2, 1), (4, 4), (64, 8), (512, 16)
_MOST_PROMPTS = 16  # in one graph, where each costs a launch some idle programs
# Tokens × hidden² at which a layer takes an H100 as long as its launches take the host.
_LAUNCH_BOUND_WORK = 1 << 33

# PyTorch's records of graphs are not safe to change from two threads.
changing = threading.Lock()


class GraphShapes:
    """Steps are padded to a few shapes, so that few graphs serve them all."""

    def __init__(self, hidden: int, group: int, limits: SchedulerConfig, width: int) -> None:
        """`group` is the most query heads that a KV head has."""
        self._group, self._limits = group, limits
        bound = min(2048, max(128, _LAUNCH_BOUND_WORK * width // hidden**2))
        self.most_tokens = min(_padded_tokens(bound), limits.max_num_batched_tokens)

    def holding(self, plan: StepPlan, tiles: int) -> Shape | None:
        tokens, most_seqs = len(plan.token_ids), self._limits.max_num_seqs
        if len(plan.prompts):  # The host directs how the positions before a prompt are made.
            return None
        if not tiles:
            size = min(_padded_decodes(tokens), most_seqs)
            return Shape(size, size, 0)
        size = min(_padded_tokens(tokens), self.most_tokens)
        prompts = _MOST_PROMPTS
        if self._limits.speculation and size <= self._limits.cheap_tokens:
            prompts = max(prompts, size // 2)  # Each sequence with drafts is attended as a prompt.
        room = most_tiles(size, min(prompts, most_seqs), self._group)
        return Shape(size, min(size, most_seqs), room) if tokens <= size and tiles <= room else None


def _padded_decodes(count: int) -> int:
    return round_up(count, next((step for most, step in _DECODE_STEPS if count <= most), 64))


def _padded_tokens(count: int) -> int:
    """Four sizes for each doubling."""
    return round_up(count, max(16, 1 << (count - 1).bit_length() >> 3))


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
        self._by_shape: dict[Hashable, _Graph] = {}

    def run(self, shape: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        """`shape` has all that decides which kernels `forward` launches."""
        if shape not in self._by_shape:
            self._by_shape[shape] = _capture(forward, _first_graph()[0].pool())
        graph, output = self._by_shape[shape]
        graph.replay()
        return output

    def close(self) -> None:
        while self._by_shape:
            with changing:
                self._by_shape.popitem()
