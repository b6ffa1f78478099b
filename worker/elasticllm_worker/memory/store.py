"""A worker's weights and KV cache. Nothing is concatenated or reallocated: pages come and go."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from math import prod

import torch
from torch import Tensor

from elasticllm.core.errors import ConflictError, DoesNotFitError
from elasticllm.core.sizes import format_size
from elasticllm.core.step import Ints
from elasticllm_worker.device import Device
from elasticllm_worker.kernels.interface import BLOCK_SIZE
from elasticllm_worker.memory.footprint import Footprint, Span
from elasticllm_worker.memory.swap import HostBlocks
from elasticllm_worker.models.sharding import Axis, Dimensions, Param

COPY_BYTES = 32 << 20  # the most that compaction holds outside the budget


class ShardStore:
    """Steps use the views freely, so callers drop only what no step can be using."""

    def __init__(
        self,
        device: Device,
        footprint: Footprint,
        dimensions: Dimensions,
        dtype: torch.dtype,
        swap_blocks: int,
    ) -> None:
        self.device, self.footprint, self.dtype = device, footprint, dtype
        self.sharding = footprint.sharding
        self.shards: frozenset[int] = frozenset()  # whose weights are all there
        self.mapped: frozenset[int] = frozenset()  # those, and the ones being filled
        self.kv_blocks = 0
        self._region = device.reserve(footprint.size)
        self._values = self._region.data.view(dtype)
        self._spans: set[Span] = set()
        self._lock = threading.RLock()
        block = torch.empty(dimensions.layers, 2, BLOCK_SIZE, dimensions.head_dim, device="meta")
        # [head, block, layer, K|V, token, dim]
        self._cache = self._values.as_strided(
            (dimensions.kv_heads, footprint.blocks_per_head, *block.shape),
            (footprint.head_bytes // dtype.itemsize, block.numel(), *block.stride()),
            footprint.kv_offset // dtype.itemsize,
        )
        self.host_blocks = HostBlocks(device, swap_blocks, tuple(block.shape), dtype)
        self.slot_shape = (dimensions.layers, 2, dimensions.head_dim)

    # ---- Pages

    def hold(self, shards: Collection[int], kv_blocks: int | None = None) -> None:
        """Have pages for exactly these shards. It unmaps first, so the budget holds throughout."""
        with self._lock:
            kv_blocks = self.kv_blocks if kv_blocks is None else kv_blocks
            self.check_budget(shards, kv_blocks)
            before = self.mapped, self.kv_blocks
            self.shards = self.shards.intersection(shards)
            self.mapped, self.kv_blocks = frozenset(shards), kv_blocks
            try:
                self._remap()
            except DoesNotFitError:  # the device has less than the budget: keep what was there
                self.mapped, self.kv_blocks = self.mapped & before[0], min(kv_blocks, before[1])
                self._remap()
                raise

    def check_budget(self, shards: Collection[int], kv_blocks: int) -> None:
        weights = self.footprint.weight_bytes(shards)
        cache = self.footprint.kv_bytes(shards, kv_blocks)
        if weights + cache > self.footprint.budget:
            raise DoesNotFitError(
                f"shards {sorted(shards)} need {format_size(weights)} of weights and "
                f"{format_size(cache)} of KV cache, but a worker has "
                f"{format_size(self.footprint.budget)}: use more workers, or give each more memory"
            )

    def _remap(self) -> None:
        wanted = self.footprint.spans(self.mapped, self.kv_blocks)
        for span in self._spans - wanted:
            self._region.unmap(*span)
            self._spans.remove(span)
        for span in sorted(wanted - self._spans):
            self._region.map(*span)
            self._spans.add(span)
        self.host_blocks.hold(self._heads(self.mapped if self.kv_blocks else ()))

    def _heads(self, shards: Collection[int]) -> set[int]:
        return {head for shard in shards for head in self.sharding.heads(shard)}

    @contextmanager
    def filling(self, shards: Collection[int]) -> Iterator[None]:
        """Map the shards, and count them as held if the block ends well. Calls may overlap."""
        with self._lock:
            added = set(shards) - self.mapped
            self.hold(self.mapped | added)
        try:
            yield
        except BaseException:
            self.device.wait()
            with self._lock:
                self.hold(self.mapped - added)
            raise
        self.device.wait()
        with self._lock:
            self.shards |= set(shards)

    @contextmanager
    def pinned(self, shard: int, kv_blocks: int = 0) -> Iterator[None]:
        """Keep a shard's pages while a thread that is not the engine's reads them."""
        with self._lock:
            if shard not in self.shards or kv_blocks > self.kv_blocks:
                raise ConflictError(f"shard {shard} was deleted or resized during the call")
            yield

    def close(self) -> None:
        self.hold((), 0)
        self._region.close()

    # ---- Views

    def weight(self, param: Param, shards: range) -> Tensor:
        """[units, *param.unit_shape]"""
        units, unit = self.sharding.units(param.axis, shards), prod(param.unit_shape)
        start = self.footprint.offsets[param.name] // self.dtype.itemsize + units.start * unit
        return self._values[start : start + len(units) * unit].view(len(units), *param.unit_shape)

    def caches(self, shards: range) -> list[Tensor]:
        """For each layer, [head, block, K|V, token, dim]."""
        heads = self.sharding.units(Axis.HEADS, shards)
        return list(self._cache[heads.start : heads.stop].unbind(2))

    # ---- KV

    def blocks(self, head: int, *, swapped: bool) -> Tensor:
        """[block, layer, K|V, token, dim]"""
        return self.host_blocks.by_head[head] if swapped else self._cache[head]

    def swap(self, pairs: Ints, heads: range) -> None:
        """On the engine thread, in order with the steps. `pairs` is as StepPlan.swaps."""
        for head in heads if len(pairs) else ():
            places = self.blocks(head, swapped=False), self.blocks(head, swapped=True)
            for source, target in pairs.reshape(-1, 2).tolist():
                places[target < 0][target].copy_(places[source < 0][source], non_blocking=True)

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        pairs = torch.tensor([sources, targets], dtype=torch.int64, device=self.device.torch)
        with self._lock:
            for head in self._heads(self.shards):
                for source, target in pairs.split(
                    max(1, COPY_BYTES // self.footprint.block_bytes), 1
                ):
                    self._cache[head][target] = self._cache[head][source]
            self.device.wait()
