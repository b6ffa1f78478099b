"""Gives long prompts a 16-bit copy of their blocks of an FP8 cache, for one layer's attention.

Attention would otherwise convert a key again for each tile of queries that sees it.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from dataclasses import replace

import triton
import triton.language as tl

from elasticllm.core.cache.blocks import BLOCK_SIZE
from elasticllm_worker.kernels.cuda.gpu import Gpu, wait_for_inputs
from elasticllm_worker.kernels.cuda.paged import BLOCK, Layer, from_stored, head_cache
from elasticllm_worker.kernels.interface import Batch

FEWEST_TOKENS = 1024  # A shorter prompt reads each key too few times to be worth a launch.


def widened(gpu: Gpu, layer: Layer, batch: Batch) -> tuple[Layer, Batch]:
    """Returns what to attend with, once the step's keys and values are in the cache."""
    (count, heads, _, dim), plan = layer.qkv.shape, batch.plan
    is_fp8 = layer.cache.itemsize == 1
    if not (is_fp8 and plan and layer.window is None and count - plan.num_decodes >= FEWEST_TOKENS):
        return layer, batch
    # The prompts' tables lie side by side, after those of the decodes.
    lengths = plan.seq_lens[plan.num_decodes :]
    starts = plan.table_starts[plan.num_decodes : len(plan.seq_lens)]
    first, end = int(starts.min()), int((starts + (lengths - 1) // BLOCK_SIZE).max()) + 1
    # A copy that is no larger than the projection fits in the room that the MLP needs later.
    if (end - first) * 2 * BLOCK_SIZE * heads * dim > layer.qkv.numel():
        return layer, batch
    copy = layer.qkv.new_empty(heads, end - first, 2, BLOCK_SIZE, dim)
    table = batch.block_table.new_empty(end)
    _widen[(end - first, heads)](
        *layer.cache_arguments(), batch.block_table, first, copy, table, layer.form(), **gpu.overlap
    )
    return layer._replace(cache=copy, head_offsets=None), replace(batch, block_table=table)


@triton.jit(do_not_specialize=["head_offsets", "block_table", "first"])
def _widen(
    cache, head_offsets, head_stride: tl.int64, block_stride: tl.int64, block_table, first,
    copy, copy_table, FORM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    index, head = tl.program_id(0), tl.program_id(1)
    SIZE: tl.constexpr = 2 * BLOCK * FORM.dim
    at = tl.arange(0, 2 * BLOCK * FORM.wide)
    source = head_cache(cache, head_offsets, head_stride, head)
    source += tl.load(block_table + first + index) * block_stride
    target = copy + (head * tl.num_programs(0) + index).to(tl.int64) * SIZE
    wait_for_inputs(OVERLAP)
    values = from_stored(tl.load(source + at, at < SIZE), copy.dtype.element_ty)
    tl.store(target + at, values, at < SIZE)
    tl.store(copy_table + first + index, index, head == 0)
