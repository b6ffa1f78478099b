"""Attention for sequences with several new tokens: one launch stores them, and one attends."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    ceil_div,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.paged import (
    BLOCK,
    LOG2_E,
    NO_SCORE,
    TILE_FIELDS,
    TILE_ROWS,
    Layer,
    attend,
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
from elasticllm_worker.kernels.cuda.widen import widened
from elasticllm_worker.kernels.interface import Batch

_STORE_ELEMENTS = 2048


def _tiling(gpu: Gpu, wide: int, itemsize: int, window: int | None) -> tuple[int, int, int, int]:
    """Rows, keys, pipeline stages and warps. All but Hopper's fit Ada's 99 KiB of shared memory."""
    if itemsize == 4:
        return (32, 16, 2, 4) if wide <= 128 else (16, 16, 1, 4)
    if wide <= 128:
        return 64, 32 if window and window <= 128 else 64, 3, 4
    if wide <= 256:
        return (128, 64, 2, 8) if gpu.hopper else (64, 32, 2, 4)
    return (64, 32, 2, 8) if gpu.hopper else (16, 16, 2, 4)


def prefill(gpu: Gpu, layer: Layer, batch: Batch) -> None:
    (count, heads, width, dim), form = layer.qkv.shape, layer.form()
    # The attention kernels rotate their queries, but have no registers to spare for more than that.
    prepare = layer.norm is not None or form.rotated not in (0, dim)
    tokens = max(_STORE_ELEMENTS // form.wide, 1)
    _store[(ceil_div(count, tokens), heads, width - 1 if prepare else 1)](
        *(layer.qkv, layer.rotary, *layer.gains()),
        *(*layer.cache_arguments(), batch.counts, batch.positions, batch.slots, count),
        *(layer.kv_scales, tokens, prepare, form),
        **gpu.overlap,
    )
    if prepare:
        layer = layer._replace(norm=None, rotary=None)
        form = layer.form()
    layer, batch = widened(gpu, layer, batch)
    plain = layer.window is None and layer.softcap is None
    if gpu.gluon and layer.qkv.itemsize == 2 and dim in (64, 128) and plain:
        # Not at the top: under another release of Triton, it may not even import.
        from elasticllm_worker.kernels.cuda.prefill_hopper import attend_tiles

        attend_tiles(gpu, layer, batch)
    else:
        rows, keys, stages, warps = _tiling(gpu, form.wide, layer.qkv.itemsize, layer.window)
        _prefill[(len(batch.tiles) * heads * TILE_ROWS.value // rows,)](
            *(layer.qkv, layer.gate, layer.out, layer.rotary, layer.sinks),
            *layer.cache_arguments(),
            *(batch.counts, batch.tiles, batch.block_table, heads),
            *(layer.scale, layer.kv_scales, rows, keys, form),
            num_stages=stages,
            num_warps=warps,
            **gpu.overlap,
        )


@triton.jit(
    do_not_specialize=["head_offsets", "kv_scales", "in_use", "positions", "slots", "count"]
)
def _store(
    qkv, rotary, q_gains, k_gains,
    cache, head_offsets, head_stride: tl.int64, block_stride: tl.int64,
    in_use, positions, slots, count, kv_scales,
    TOKENS: tl.constexpr, QUERIES: tl.constexpr, FORM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Stores K and V. With QUERIES, further programs each prepare one query, in place."""
    G: tl.constexpr = FORM.group
    D: tl.constexpr = FORM.dim
    head, heads, query = tl.program_id(1), tl.num_programs(1), tl.program_id(2) - 1
    tokens = tl.load(in_use) + tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    slot = tl.load(slots + tokens, tokens < count, -1)
    live, d = slot >= 0, tl.arange(0, FORM.wide)[None, :]
    source = qkv + (tokens.to(tl.int64) * heads + head) * FORM.pitch
    position = tl.load(positions + tokens, tokens < count, 0)
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    if QUERIES and query >= 0:
        q = load_heads(source + query * D, q_gains, rotary, position, live, FORM)
        tl.debug_barrier()  # each dimension is read by its partner's thread too
        tl.store(source + query * D + d, q, live & (d < D))
    else:
        k = load_heads(source + G * D, k_gains, rotary, position, live, FORM)
        v = load_values(source + (G + 1) * D, live, FORM)
        k_scale, v_scale = load_scales(kv_scales)
        target = head_cache(cache, head_offsets, head_stride, head)
        target += slot_offset(slot, block_stride, D) + d
        tl.store(target, to_stored(k, k_scale, cache), live & (d < D))
        tl.store(target + BLOCK * D, to_stored(v, v_scale, cache), live & (d < D))


@triton.jit(
    do_not_specialize=[
        "sinks", "head_offsets", "kv_scales", "in_use", "tiles", "block_table",
        "heads",
    ]
)  # fmt: skip
def _prefill(
    qkv, gate, out, rotary, sinks,
    cache, head_offsets, head_stride: tl.int64, block_stride: tl.int64,
    in_use, tiles, block_table, heads, scale, kv_scales,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FORM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows of a tile, for one KV head."""
    wait_for_inputs(OVERLAP)
    G: tl.constexpr = FORM.group
    PARTS: tl.constexpr = TILE_ROWS // ROWS
    part, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    tile = tiles + part // PARTS * TILE_FIELDS
    first_row = tl.load(tile) + part % PARTS * ROWS
    first_token, new = tl.load(tile + 1), tl.load(tile + 2)
    if (part // PARTS >= tl.load(in_use + 1)) | (first_row // G >= new):
        return
    cached, table = tl.load(tile + 3), block_table + tl.load(tile + 4)
    rows = first_row + tl.arange(0, ROWS)
    tokens, g = (rows // G)[:, None], (rows % G)[:, None]
    live, positions = tokens < new, cached + tokens
    kv_heads = (first_token + tokens).to(tl.int64) * heads + head
    q = load_heads(qkv + kv_heads * FORM.pitch + g * FORM.dim, None, rotary, positions, live, FORM)
    if sinks is not None:
        best = tl.load(sinks + head * G + rows % G).to(tl.float32) * LOG2_E
    else:
        best = tl.full((ROWS,), NO_SCORE, tl.float32)  # the first real key wipes out its weight

    k_scale, v_scale = load_scales(kv_scales)
    scale *= k_scale * LOG2_E
    earliest = cached + first_row // G
    start = 0 if FORM.window is None else tl.maximum(earliest - FORM.window + 1, 0)
    end = cached + tl.minimum((first_row + ROWS - 1) // G + 1, new)
    _, total, acc = attend(
        to_operand(q, qkv, cache), best,
        tl.full((ROWS,), 1.0, tl.float32), tl.zeros_like(q),
        head_cache(cache, head_offsets, head_stride, head), block_stride,
        table, look_up(table, start, end, KEYS), start, end, positions, earliest + 1, scale,
        KEYS, FORM.window, FORM,
    )  # fmt: skip
    result = acc * (v_scale / total)[:, None]
    store_result(out, gate, result, kv_heads, g, live, FORM)
