"""Attention for sequences with one new token, with its rotation and cache write, in one launch.

The cached keys of all sequences are laid end to end, in tiles, and each of a KV head's programs
takes an equal stretch. So the work is even whatever the lengths are, and the grid does not depend
on them, which a CUDA graph needs. A sequence that spans programs is joined by the last to finish.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    arrives_last,
    power_of_two,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.paged import (
    BLOCK,
    LOG2_E,
    NO_SCORE,
    attend,
    load_rotated,
    look_up,
    slot_offset,
)
from elasticllm_worker.kernels.interface import Batch

_SEQUENCES = 512  # in one launch


def _tiling(gpu: Gpu, wide: int, itemsize: int) -> tuple[int, int]:
    """Keys in a tile, and programs on a multiprocessor, where one computes while another waits."""
    tile_bytes = 32768 if gpu.hopper and itemsize == 2 else 16384
    keys = min(tile_bytes // (wide * itemsize), 128)
    return keys, 2 if keys * wide * itemsize == 32768 else 4


def decode(
    gpu: Gpu,
    counters: Tensor,
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
    rotary: Tensor | None,
    scale: float,
    window: int | None,
) -> None:
    _, heads, width, dim = qkv.shape
    group, wide = width - 2, max(power_of_two(dim), 16)
    keys, resident = _tiling(gpu, wide, qkv.itemsize)
    programs = max(resident * gpu.multiprocessors // heads, 1)
    for first in range(0, batch.num_decodes, _SEQUENCES):
        count = min(batch.num_decodes - first, _SEQUENCES)
        parts = qkv.new_empty((programs + count) * heads * 2 * group * dim, dtype=torch.float32)
        _decode[(heads, programs)](
            *(qkv, cache, out, rotary, parts, counters),
            *(batch.counts, batch.seq_lens, batch.slots, batch.table_starts, batch.block_table),
            *(first, count, cache.stride(0), cache.stride(1), scale * LOG2_E),
            *(group, power_of_two(group), dim, wide, keys, _SEQUENCES, window),
            num_stages=2,
            **gpu.overlap,
        )


@triton.jit
def _visible(length, WINDOW: tl.constexpr):
    """The cached keys that a sequence's new token sees, as the first and the count."""
    cached = tl.maximum(length - 1, 0)
    count = cached if WINDOW is None else tl.minimum(cached, WINDOW - 1)
    return cached - count, count


@triton.jit(
    do_not_specialize=[
        "in_use", "seq_lens", "slots", "table_starts", "block_table", "first", "count",
    ]
)  # fmt: skip
def _decode(
    qkv, cache, out, rotary, parts, counters, in_use, seq_lens, slots, table_starts, block_table,
    first, count, head_stride: tl.int64, block_stride: tl.int64, scale,
    G: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, KEYS: tl.constexpr,
    SEQUENCES: tl.constexpr, WINDOW: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, heads, program = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    index = tl.arange(0, SEQUENCES)
    _, counts = _visible(tl.load(seq_lens + first + index, index < count, 0), WINDOW)
    tiles = tl.where(first + index < tl.load(in_use), counts // KEYS + 1, 0)
    all_tiles = tl.sum(tiles)
    least = tl.minimum(1 + all_tiles // 24, 3)  # shorter stretches take longer to join than to read
    share = tl.maximum(tl.cdiv(all_tiles, tl.num_programs(1)), least)
    tile, stop = program * share, tl.minimum((program + 1) * share, all_tiles)
    before = tl.cumsum(tiles, 0) <= tile
    seq, seq_start = first + tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, tiles, 0))

    g, d = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    cache += head * head_stride
    length = tl.load(seq_lens + seq, tile < stop, 0)
    table_start = tl.load(table_starts + seq, tile < stop, 0)
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    while tile < stop:
        oldest, cached = _visible(length, WINDOW)
        table, slot = block_table + table_start, tl.load(slots + seq)
        position, seq_end = oldest + cached, seq_start + cached // KEYS + 1
        start = oldest + (tile - seq_start) * KEYS
        end = tl.minimum(oldest + (stop - seq_start) * KEYS, position)
        blocks = look_up(table, start, end, KEYS)
        length = tl.load(seq_lens + seq + 1, seq_end < stop, 0)
        table_start = tl.load(table_starts + seq + 1, seq_end < stop, 0)

        # The new token opens the softmax of the sequence's last stretch, straight from registers.
        newest = seq_end <= stop
        row = qkv + (seq * heads + head) * ((G + 2) * D)
        dtype = qkv.dtype.element_ty
        q = load_rotated(row + g * D, rotary, position, g < G, D, WIDE).to(dtype)
        k = load_rotated(row + G * D, rotary, position, newest, D, WIDE).to(dtype)
        v = tl.load(row + (G + 1) * D + d, newest & (d < D), 0.0)
        target = cache + slot_offset(slot, block_stride, D) + d
        tl.store(target, k, newest & (slot >= 0) & (d < D))
        tl.store(target + BLOCK * D, v, newest & (slot >= 0) & (d < D))
        best = tl.where(newest, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale, NO_SCORE)
        total = tl.full((ROWS,), 1.0, tl.float32)  # with NO_SCORE, the first real key wipes it out
        acc = tl.broadcast_to(v.to(tl.float32), (ROWS, WIDE))
        best, total, acc = attend(
            q, best, total, acc, cache, block_stride, table, blocks, start, end, end - 1, 0, scale,
            D, KEYS, None,
        )  # fmt: skip

        result = out + ((seq * heads + head) * G + g) * D + d
        real = (g < G) & (d < D)
        opener, closer = seq_start // share, (seq_end - 1) // share
        if opener == closer:
            tl.store(result, acc / total[:, None], real)
        else:
            # Programs and sequences both ascend, so their sum numbers the stretches.
            stride = heads * (2 * G * D)
            part = parts + (seq - first) * stride + (head * 2 * G + g) * D + d
            tl.store(part + program * stride, acc / total[:, None], real)
            tl.store(part + program * stride + G * D, (best + tl.log2(total))[:, None], real)
            if arrives_last(counters + opener * heads + head, closer - opener + 1):
                tl.store(result, _join(part, real, stride, opener, closer, G * D), real)
        tile, seq_start = seq_end, seq_end
        seq += 1


@triton.jit
def _join(part, real, stride, opener, closer, SIZE: tl.constexpr):
    """Average the stretches' results. SIZE after each value is the logarithm of its weight."""
    AT_ONCE: tl.constexpr = 8 if SIZE <= 512 else 4 if SIZE <= 1024 else 2
    best = tl.full(part.shape, NO_SCORE, tl.float32)
    total, acc = tl.zeros(part.shape, tl.float32), tl.zeros(part.shape, tl.float32)
    for base in tl.range(opener, closer + 1, AT_ONCE, num_stages=1):
        for i in tl.static_range(AT_ONCE):
            at, there = part + (base + i) * stride, real & (base + i <= closer)
            values, scores = tl.load(at, there, 0.0), tl.load(at + SIZE, there, NO_SCORE)
            new_best = tl.maximum(best, scores)
            fade, weight = tl.exp2(best - new_best), tl.exp2(scores - new_best)
            best, total, acc = new_best, total * fade + weight, acc * fade + values * weight
    return acc / total
