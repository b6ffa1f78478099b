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
    Layer,
    attend,
    capped,
    from_stored,
    head_cache,
    load_heads,
    load_scales,
    load_values,
    look_up,
    slot_offset,
    store_result,
    to_operand,
    to_stored,
)
from elasticllm_worker.kernels.interface import Batch

_SEQUENCES = 512  # in one launch
_WEIGHT_ROOM = tl.constexpr(4)  # after each row of a stretch's result, which keeps the rows aligned


def _tiling(gpu: Gpu, rows: int, wide: int, itemsize: int) -> tuple[int, int, int, int]:
    """Keys in a tile, and programs on a multiprocessor, where one computes while another waits."""
    # A third program hides the conversion of FP8. With more rows, it would not have the registers.
    if gpu.hopper and (wide, itemsize) == (128, 1) and rows <= 4:
        return 64, 3, 3, 4
    tile_bytes = 32768 if gpu.hopper and itemsize == 2 else 16384
    keys = max(min(tile_bytes // (wide * itemsize), 128), 16)
    return keys, 2 if keys * wide * max(itemsize, 2) >= 32768 else 4, 2, 4


def decode(gpu: Gpu, counters: Tensor, layer: Layer, batch: Batch) -> None:
    heads, form = layer.qkv.shape[1], layer.form()
    rows = power_of_two(form.group)
    keys, resident, stages, warps = _tiling(gpu, rows, form.wide, layer.cache.itemsize)
    programs = max(resident * gpu.multiprocessors // heads, 1)
    for first in range(0, batch.num_decodes, _SEQUENCES):
        count = min(batch.num_decodes - first, _SEQUENCES)
        size = (programs + count) * heads * rows * (form.wide + _WEIGHT_ROOM.value)
        parts = layer.qkv.new_empty(size, dtype=torch.float32)
        _decode[(heads, programs)](
            *(layer.qkv, layer.gate, layer.out, layer.rotary, *layer.gains(), layer.sinks),
            *(*layer.cache_arguments(), parts, counters),
            *(batch.counts, batch.seq_lens, batch.slots, batch.table_starts, batch.block_table),
            *(first, count, layer.scale, layer.kv_scales),
            *(rows, keys, _SEQUENCES, form),
            num_stages=stages,
            num_warps=warps,
            # If more or fewer programs fitted on a multiprocessor, they would spread unevenly.
            maxnreg={2: 255, 3: 168}.get(resident),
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
        "sinks", "kv_scales", "head_offsets", "in_use", "seq_lens", "slots",
        "table_starts", "block_table", "first", "count",
    ]
)  # fmt: skip
def _decode(
    qkv, gate, out, rotary, q_gains, k_gains, sinks,
    cache, head_offsets, head_stride: tl.int64, block_stride: tl.int64, parts, counters,
    in_use, seq_lens, slots, table_starts, block_table, first, count, scale, kv_scales,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SEQUENCES: tl.constexpr, FORM: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    G: tl.constexpr = FORM.group
    D: tl.constexpr = FORM.dim
    WIDE: tl.constexpr = FORM.wide
    head, heads, program = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    index = tl.arange(0, SEQUENCES)
    _, counts = _visible(tl.load(seq_lens + first + index, index < count, 0), FORM.window)
    tiles = tl.where(first + index < tl.load(in_use), counts // KEYS + 1, 0)
    all_tiles = tl.sum(tiles)
    least = tl.minimum(1 + all_tiles // 24, 3)  # shorter stretches take longer to join than to read
    share = tl.maximum(tl.cdiv(all_tiles, tl.num_programs(1)), least)
    tile, stop = program * share, tl.minimum((program + 1) * share, all_tiles)
    before = tl.cumsum(tiles, 0) <= tile
    seq, seq_start = first + tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, tiles, 0))

    g, d = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    k_scale, v_scale = load_scales(kv_scales)
    scale *= k_scale * LOG2_E
    cache = head_cache(cache, head_offsets, head_stride, head)
    length = tl.load(seq_lens + seq, tile < stop, 0)
    table_start = tl.load(table_starts + seq, tile < stop, 0)
    if sinks is not None:
        queries = tl.arange(0, ROWS)
        sink = tl.load(sinks + head * G + queries, queries < G, 0.0).to(tl.float32) * LOG2_E
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    while tile < stop:
        oldest, cached = _visible(length, FORM.window)
        table, slot = block_table + table_start, tl.load(slots + seq)
        position, seq_end = oldest + cached, seq_start + cached // KEYS + 1
        start = oldest + (tile - seq_start) * KEYS
        end = tl.minimum(oldest + (stop - seq_start) * KEYS, position)
        blocks = look_up(table, start, end, KEYS)
        length = tl.load(seq_lens + seq + 1, seq_end < stop, 0)
        table_start = tl.load(table_starts + seq + 1, seq_end < stop, 0)

        # The new token opens the softmax of the sequence's last stretch, straight from registers.
        newest, kv_head = seq_end <= stop, seq * heads + head
        row = qkv + kv_head * FORM.pitch
        q = load_heads(row + g * D, q_gains, rotary, position, g < G, FORM)
        k = load_heads(row + G * D, k_gains, rotary, position, newest, FORM)
        v = load_values(row + (G + 1) * D, newest, FORM)
        q = to_operand(q, qkv, cache)
        k, v = to_stored(k, k_scale, cache), to_stored(v, v_scale, cache)
        target = cache + slot_offset(slot, block_stride, D) + d
        tl.store(target, k, newest & (slot >= 0) & (d < D))
        tl.store(target + BLOCK * D, v, newest & (slot >= 0) & (d < D))
        own = capped(tl.sum(q.to(tl.float32) * from_stored(k, tl.float32), 1), scale, FORM)
        best = tl.where(newest, own * scale, NO_SCORE)
        total = tl.full((ROWS,), 1.0, tl.float32)  # with NO_SCORE, the first real key wipes it out
        acc = tl.broadcast_to(from_stored(v, tl.float32), (ROWS, WIDE))
        if sinks is not None:
            # The sink joins the new token, as one score that has the weight of both.
            both = tl.maximum(best, sink) + tl.log2(1 + tl.exp2(-tl.abs(best - sink)))
            acc, best = acc * tl.exp2(best - both)[:, None], tl.where(newest, both, NO_SCORE)
        best, total, acc = attend(
            q, best, total, acc, cache, block_stride, table, blocks, start, end, end - 1, 0, scale,
            KEYS, None, FORM,
        )  # fmt: skip

        result, live = acc * (v_scale / total)[:, None], g < G
        opener, closer = seq_start // share, (seq_end - 1) // share
        if opener == closer:
            store_result(out, gate, result, kv_head, g, live, FORM)
        else:
            # Programs and sequences both ascend, so their sum numbers the stretches.
            stride = heads * (ROWS * (WIDE + _WEIGHT_ROOM))
            part = parts + (seq - first) * stride + (head * ROWS + g) * (WIDE + _WEIGHT_ROOM)
            tl.store(part + program * stride + d, result, live)
            tl.store(part + program * stride + WIDE, (best + tl.log2(total))[:, None], live)
            if arrives_last(counters + opener * heads + head, closer - opener + 1):
                joined = _join(part, d, live, stride, opener, closer)
                store_result(out, gate, joined, kv_head, g, live, FORM)
        tile, seq_start = seq_end, seq_end
        seq += 1


@triton.jit
def _join(part, d, live, stride, opener, closer):
    """Averages the stretches' results. After each row comes the logarithm of its weight."""
    ROWS: tl.constexpr = part.shape[0]
    WIDE: tl.constexpr = d.shape[1]
    AT_ONCE: tl.constexpr = max(min(8192 // (ROWS * WIDE), 12), 1)
    best = tl.full((ROWS, 1), NO_SCORE, tl.float32)
    total, acc = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, WIDE), tl.float32)
    for base in tl.range(opener, closer + 1, AT_ONCE, num_stages=1):
        for i in tl.static_range(AT_ONCE):
            at, there = part + (base + i) * stride, live & (base + i <= closer)
            values = tl.load(at + d, there, 0.0)
            scores = tl.load(at + WIDE, there, NO_SCORE)
            new_best = tl.maximum(best, scores)
            fade, weight = tl.exp2(best - new_best), tl.exp2(scores - new_best)
            best, total, acc = new_best, total * fade + weight, acc * fade + values * weight
    return acc / total
