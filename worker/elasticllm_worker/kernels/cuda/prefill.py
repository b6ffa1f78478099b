"""Attention for sequences with several new tokens: one launch stores them, and one attends.

A row of a tile is one query head of one token, so a KV head's queries share each read of it.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from elasticllm.core.step import Ints, StepPlan
from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    ceil_div,
    power_of_two,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.paged import (
    BLOCK,
    LOG2_E,
    NO_SCORE,
    TILE_FIELDS,
    attend,
    load_rotated,
    look_up,
    slot_offset,
)
from elasticllm_worker.kernels.interface import Batch

_STORE_TOKENS = 16


def _tiling(wide: int, itemsize: int) -> tuple[int, int, int]:
    """Rows, keys and pipeline stages, within Ada's 99 KiB of shared memory."""
    if itemsize == 4:
        return 32, 16, 2
    return (64, 64, 3) if wide <= 128 else (64, 32, 2)


def list_tiles(plan: StepPlan, group: int, rows: int) -> Ints:
    """[tile, 5]: its first row within its sequence, and that sequence's first token, number of new
    tokens, number of cached tokens and start in the block table. The longest work comes first.
    """
    counts = np.where(plan.query_lens > 1, -(-plan.query_lens * group // rows), 0)
    seqs = np.repeat(np.arange(len(counts)), counts)
    first_rows = (np.arange(len(seqs)) - (np.cumsum(counts) - counts)[seqs]) * rows
    cached = (plan.seq_lens - plan.query_lens)[seqs]
    columns = plan.query_starts[seqs], plan.query_lens[seqs], cached, plan.table_starts[seqs]
    tiles: Ints = np.stack((first_rows, *columns), 1, dtype=np.int32)
    return tiles[np.argsort(-(cached + first_rows // group), kind="stable")]


class Prefill:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._plan: StepPlan | None = None
        self._tiles: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
        rotary: Tensor | None,
        scale: float,
        window: int | None,
    ) -> None:
        gpu = self._gpu
        count, heads, width, dim = qkv.shape
        group, wide = width - 2, max(power_of_two(dim), 16)
        strides = cache.stride(0), cache.stride(1)
        _store[(ceil_div(count - batch.num_decodes, _STORE_TOKENS), heads)](
            *(qkv, cache, rotary, batch.positions, batch.slots, batch.num_decodes, count, *strides),
            *(group, dim, wide, _STORE_TOKENS),
            **gpu.overlap,
        )
        if gpu.gluon and qkv.itemsize == 2 and dim in (64, 128) and window is None:
            # Not at the top: under another release of Triton, it may not even import.
            from elasticllm_worker.kernels.cuda.prefill_hopper import ROWS, attend_tiles

            tiles = self._tiles_on_device(batch, group, ROWS)
            attend_tiles(gpu, qkv, cache, out, rotary, tiles, batch.block_table, scale)
        else:
            rows, keys, stages = _tiling(wide, qkv.itemsize)
            tiles = self._tiles_on_device(batch, group, rows)
            _prefill[(len(tiles) * heads,)](
                *(qkv, cache, out, rotary, tiles, batch.block_table, heads, *strides),
                *(scale * LOG2_E, group, rows, dim, wide, keys, window),
                num_stages=stages,
                **gpu.overlap,
            )

    def _tiles_on_device(self, batch: Batch, group: int, rows: int) -> Tensor:
        """Made for a step's first layer, and kept for the others."""
        assert batch.plan is not None, "a graph holds decodes only"
        if batch.plan is not self._plan:
            self._plan, self._tiles = batch.plan, {}
        if (group, rows) not in self._tiles:
            tiles = torch.from_numpy(list_tiles(batch.plan, group, rows))
            if batch.slots.is_cuda:  # a copy from pageable memory may wait for the previous step
                tiles = tiles.pin_memory().to(batch.slots.device, non_blocking=True)
            self._tiles[group, rows] = tiles
        return self._tiles[group, rows]


@triton.jit(do_not_specialize=["positions", "slots", "first", "count"])
def _store(
    qkv, cache, rotary, positions, slots, first, count,
    head_stride: tl.int64, block_stride: tl.int64,
    G: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    head, heads = tl.program_id(1), tl.num_programs(1)
    tokens = first + tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    live, d = tokens < count, tl.arange(0, WIDE)[None, :]
    source = qkv + ((tokens.to(tl.int64) * heads + head) * (G + 2) + G) * D
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    slot = tl.load(slots + tokens, live, 0)
    k = load_rotated(source, rotary, tl.load(positions + tokens, live, 0), live, D, WIDE)
    v = tl.load(source + D + d, live & (d < D))
    target = cache + head * head_stride + slot_offset(slot, block_stride, D) + d
    tl.store(target, k, live & (d < D))
    tl.store(target + BLOCK * D, v, live & (d < D))


@triton.jit(do_not_specialize=["block_table", "heads"])
def _prefill(
    qkv, cache, out, rotary, tiles, block_table, heads,
    head_stride: tl.int64, block_stride: tl.int64, scale,
    G: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, KEYS: tl.constexpr,
    WINDOW: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    tile, head = tiles + tl.program_id(0) // heads * TILE_FIELDS, tl.program_id(0) % heads
    first_row, first_token, new = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    cached, table = tl.load(tile + 3), block_table + tl.load(tile + 4)
    rows = first_row + tl.arange(0, ROWS)[:, None]
    live, positions = rows // G < new, cached + rows // G
    kv_heads = (first_token + rows // G).to(tl.int64) * heads + head
    q = load_rotated(qkv + (kv_heads * (G + 2) + rows % G) * D, rotary, positions, live, D, WIDE)

    earliest = cached + first_row // G
    start = 0 if WINDOW is None else tl.maximum(earliest - WINDOW + 1, 0)
    end = cached + tl.minimum((first_row + ROWS - 1) // G + 1, new)
    _, total, acc = attend(
        q.to(qkv.dtype.element_ty),
        tl.full((ROWS,), NO_SCORE, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, WIDE), tl.float32),
        cache + head * head_stride, block_stride, table, look_up(table, start, end, KEYS),
        start, end, positions, earliest + 1, scale, D, KEYS, WINDOW,
    )  # fmt: skip
    d = tl.arange(0, WIDE)[None, :]
    tl.store(out + (kv_heads * G + rows % G) * D + d, acc / total[:, None], live & (d < D))
