"""Attention for sequences with several new tokens: one launch stores them, and one attends."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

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
    TILE_ROWS,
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


def prefill(
    gpu: Gpu,
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
    rotary: Tensor | None,
    scale: float,
    window: int | None,
) -> None:
    count, heads, width, dim = qkv.shape
    group, wide = width - 2, max(power_of_two(dim), 16)
    strides = cache.stride(0), cache.stride(1)
    _store[(ceil_div(count, _STORE_TOKENS), heads)](
        *(qkv, cache, rotary, batch.counts, batch.positions, batch.slots, count, *strides),
        *(group, dim, wide, _STORE_TOKENS),
        **gpu.overlap,
    )
    if gpu.gluon and qkv.itemsize == 2 and dim in (64, 128) and window is None:
        # Not at the top: under another release of Triton, it may not even import.
        from elasticllm_worker.kernels.cuda.prefill_hopper import attend_tiles

        attend_tiles(gpu, qkv, cache, batch, out, rotary, scale)
    else:
        rows, keys, stages = _tiling(wide, qkv.itemsize)
        _prefill[(len(batch.tiles) * heads * TILE_ROWS.value // rows,)](
            *(qkv, cache, out, rotary, batch.counts, batch.tiles, batch.block_table, heads),
            *(*strides, scale * LOG2_E, group, rows, dim, wide, keys, window),
            num_stages=stages,
            **gpu.overlap,
        )


@triton.jit(do_not_specialize=["in_use", "positions", "slots", "count"])
def _store(
    qkv, cache, rotary, in_use, positions, slots, count,
    head_stride: tl.int64, block_stride: tl.int64,
    G: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    head, heads = tl.program_id(1), tl.num_programs(1)
    tokens = tl.load(in_use) + tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    slot = tl.load(slots + tokens, tokens < count, -1)
    live, d = slot >= 0, tl.arange(0, WIDE)[None, :]
    source = qkv + ((tokens.to(tl.int64) * heads + head) * (G + 2) + G) * D
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    k = load_rotated(source, rotary, tl.load(positions + tokens, live, 0), live, D, WIDE)
    v = tl.load(source + D + d, live & (d < D))
    target = cache + head * head_stride + slot_offset(slot, block_stride, D) + d
    tl.store(target, k, live & (d < D))
    tl.store(target + BLOCK * D, v, live & (d < D))


@triton.jit(do_not_specialize=["in_use", "tiles", "block_table", "heads"])
def _prefill(
    qkv, cache, out, rotary, in_use, tiles, block_table, heads,
    head_stride: tl.int64, block_stride: tl.int64, scale,
    G: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, KEYS: tl.constexpr,
    WINDOW: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows of a tile, for one KV head."""
    wait_for_inputs(OVERLAP)
    PARTS: tl.constexpr = TILE_ROWS // ROWS
    part, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    tile = tiles + part // PARTS * TILE_FIELDS
    first_row = tl.load(tile) + part % PARTS * ROWS
    first_token, new = tl.load(tile + 1), tl.load(tile + 2)
    if (part // PARTS >= tl.load(in_use + 1)) | (first_row // G >= new):
        return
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
