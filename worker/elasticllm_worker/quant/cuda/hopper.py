"""The products on Hopper, in Gluon, Triton's explicit dialect.

Each multiprocessor works through a list of jobs. A job is a tile of tokens and a column of 128 or
256 outputs. Where there are too few jobs to go round evenly, programs share them: the steps of all
columns are laid end to end, and each program takes an equal stretch (stream-K).

Four warps only copy operands into a ring of buffers in shared
memory, running ahead into the next job. Two groups of four warps compute, so that the tensor cores
work for one while the other unpacks weights or applies scales.

With 16-bit activations, the groups divide the outputs, and unpack their weights into registers.
With FP8 activations they divide the tokens, because a thread then needs only a few scales.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from elasticllm.core.model.quant import tiling
from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    ceil_div,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.spare_rows import new_rows, whole_tiles
from elasticllm_worker.kernels.interface import Activation, ExpertTiles
from elasticllm_worker.quant.cuda.activations import DEPTH, empty_rows
from elasticllm_worker.quant.cuda.epilogue import finish, store, to_fp8_range
from elasticllm_worker.quant.cuda.jobs import job_range, locate_job, target_rows, tokens_of
from elasticllm_worker.quant.cuda.launch import Launch
from elasticllm_worker.quant.cuda.product import (
    BAND,
    STRIPE,
    form_constants,
    prefetch_tiles,
    result_shape,
    rows_per_token,
    strides,
)
from elasticllm_worker.quant.cuda.shares import add_shares
from elasticllm_worker.quant.cuda.unpack import shortfall, unpack_4_bits, unpack_fp8
from elasticllm_worker.quant.matrix import QuantizedMatrix
from elasticllm_worker.quant.products import Fp8Rows

_PANEL = gl.constexpr(2 * tiling.BAND)  # the outputs in one buffer of codes
_TILE_WORDS = gl.constexpr(tiling.BAND * tiling.DEPTH // 8)  # of 4-bit codes
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@cache
def _swizzled(bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, element_bitwidth=bits, rank=rank)


def product(
    gpu: Gpu,
    counters: Tensor,
    launch: Launch,
    x: Tensor | Fp8Rows,
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    activation: Activation | None,
    experts: ExpertTiles | None,
    *,
    quantized: bool = False,
) -> Tensor | Fp8Rows:
    """A `quantized` result needs FP8 rows, an activation, and jobs of 256 outputs."""
    rows, x_scales = (x.codes, x.scales) if isinstance(x, Fp8Rows) else (x, None)
    (m, k), form = rows.shape, matrix.tiling.form
    shape = result_shape(m, matrix, activation, experts)
    out = (empty_rows if quantized else new_rows)(*shape, x.dtype, rows.device)
    token_tiles = len(experts.tiles) if experts else ceil_div(m, launch.tokens)
    columns = ceil_div(matrix.outputs, launch.outputs)
    programs = token_tiles * launch.sharing or min(token_tiles * columns, gpu.multiprocessors)
    shares = token_tiles * (launch.sharing + columns) if launch.sharing else 1
    ahead = launch.prefetch // (programs * launch.outputs * (128 if form.is_fp8 else 64))
    _product[(programs,)](
        *(rows, None if experts else _token_tiles(rows, launch.tokens)),
        *(x_scales, matrix.codes, _fp8_panels(matrix) if form.is_fp8 else None, matrix.scales),
        *(matrix.factors, bias, *(out[:2] if isinstance(out, Fp8Rows) else (out, None))),
        *(rows.new_empty(shares * launch.tokens * launch.outputs, dtype=torch.float32), counters),
        *((experts.tiles, experts.pairs) if experts else (None, None)),
        *(m, matrix.outputs, k, token_tiles, launch.sharing, *strides(matrix), ahead),
        **form_constants(matrix),
        TOP_K=rows_per_token(activation, experts),
        ACTIVATION=activation,
        M=launch.tokens,
        PANELS=launch.outputs // _PANEL.value,
        SLOTS=launch.stages,
        CAN_SHARE=launch.can_share,
        REGISTERS=launch.registers,
        maxnreg=launch.registers,
        **gpu.overlap,
    )
    return out


def _token_tiles(rows: Tensor, tokens: int) -> TensorDescriptor:
    layout = _swizzled(8 * rows.itemsize, 2)
    return TensorDescriptor.from_tensor(whole_tiles(rows, tokens), [tokens, tiling.DEPTH], layout)


def _fp8_panels(matrix: QuantizedMatrix) -> TensorDescriptor:
    """The copy engine reads one tile from each of two bands, and zeros beyond the last band."""
    codes = matrix.codes.view(torch.int8)
    experts, bands, *rest = codes.shape
    block = [2, 1, tiling.BAND, tiling.DEPTH]
    return TensorDescriptor(
        codes, [experts * bands, *rest], codes.stride()[1:], block, _swizzled(8, 4)
    )


_VARYING = ["m", "token_tiles", "sharing", "bands", "tiles", "band_stride", "tile_stride", "ahead"]


@gluon.jit(do_not_specialize=[*_VARYING, "bias", "expert_tiles", "pairs"])
def _product(
    x, x_tiles, x_scales, codes, code_panels, scales, factors, bias, out, out_scales, parts,
    counters, expert_tiles, pairs, m, n, k, token_tiles, sharing, bands, tiles, band_stride,
    tile_stride, ahead, FORM: gl.constexpr, SCALE_WORDS: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, M: gl.constexpr, PANELS: gl.constexpr, SLOTS: gl.constexpr,
    CAN_SHARE: gl.constexpr, REGISTERS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    columns = gl.cdiv(bands, 2 * PANELS)
    work = token_tiles, columns, sharing if CAN_SHARE else gl.to_tensor(0), tiles
    grid = bands, band_stride, tile_stride
    if OVERLAP and expert_tiles is None:
        _, column, start, end = locate_job(job_range(work)[0], work)
        lane = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        WORDS: gl.constexpr = DEPTH // (4 if FORM == "fp8" else 8)
        count = gl.minimum(ahead, end - start)
        prefetch_tiles(codes, lane, grid, column, start, count, PANELS * _PANEL, WORDS)

    X_TYPE: gl.constexpr = x.dtype.element_ty
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, X_TYPE.primitive_bitwidth, 2)
    tokens = gl.allocate_shared_memory(X_TYPE, [SLOTS, M, DEPTH], swizzled)
    if FORM == "fp8":
        shape: gl.constexpr = [SLOTS * PANELS, 2, 1, BAND, DEPTH]
        panels = gl.allocate_shared_memory(gl.int8, shape, code_panels.layout)
    else:
        panels = gl.allocate_shared_memory(gl.int32, [SLOTS * PANELS, 2 * _TILE_WORDS], _FLAT)
    SCALES: gl.constexpr = 4 if x_scales is not None else _PANEL * SCALE_WORDS
    panel_scales = gl.allocate_shared_memory(gl.int32, [SLOTS * PANELS, SCALES], _FLAT)
    token_scales = gl.allocate_shared_memory(gl.float32, [SLOTS, M], _FLAT)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), 129)  # each copying thread, and the copy engine
        mbarrier.init(drained.index(slot), 2)
    wait_for_inputs(OVERLAP)

    ring = tokens, panels, panel_scales, token_scales, filled, drained
    COPYING: gl.constexpr = 56 if x_tiles is None else 40  # the others get the registers it spares
    COMPUTING: gl.constexpr = (3 * REGISTERS - COPYING) // 16 * 8
    SCALED: gl.constexpr = scales is not None
    gl.warp_specialize(
        [
            (_compute, (
                ring, work, m, n, bands, expert_tiles, pairs, factors, bias, out, out_scales, parts,
                counters, FORM, SCALED, TOP_K, ACTIVATION, CAN_SHARE, 0,
            )),
            (_compute, (
                ring, work, m, n, bands, expert_tiles, pairs, factors, bias, out, out_scales, parts,
                counters, FORM, SCALED, TOP_K, ACTIVATION, CAN_SHARE, 1,
            )),
            (_copy, (
                ring, work, grid, m, k, expert_tiles, pairs, x, x_tiles, x_scales, codes,
                code_panels, scales, TOP_K,
            )),
        ],
        [4, 4],
        [COMPUTING, COPYING],
    )  # fmt: skip


@gluon.jit
def _next(slot, lap, SLOTS: gl.constexpr):
    last = slot == SLOTS - 1
    return gl.where(last, 0, slot + 1), lap ^ last.to(gl.int32)


@gluon.jit
def _copy(
    ring, work, grid, m, k, expert_tiles, pairs, x, x_tiles, x_scales, codes, code_panels, scales,
    TOP_K: gl.constexpr,
):  # fmt: skip
    tokens, panels, panel_scales, token_scales, filled, drained = ring
    tiles = work[3]
    bands, band_stride, tile_stride = grid
    SLOTS: gl.constexpr = tokens.shape[0]
    M: gl.constexpr = tokens.shape[1]
    PANELS: gl.constexpr = panels.shape[0] // SLOTS
    SIZE: gl.constexpr = tokens.dtype.primitive_bitwidth // 8
    ENGINE_BYTES: gl.constexpr = (0 if x_tiles is None else M * DEPTH * SIZE) + (
        0 if code_panels is None else PANELS * _PANEL * DEPTH
    )
    by_row: gl.constexpr = gl.BlockedLayout([1, 16 // SIZE], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, M, gl.SliceLayout(1, by_row))[:, None]
    channels = gl.arange(0, DEPTH, gl.SliceLayout(0, by_row))[None, :]
    lanes = gl.arange(0, M, gl.BlockedLayout([1], [32], [4], [0]))
    slot, lap = 0, 1
    first_job, last_job, stride = job_range(work)
    for job in range(first_job, last_job, stride):
        token_tile, column, start, end = locate_job(job, work)
        expert, first, count = tokens_of(token_tile, m, expert_tiles, M)
        sources = (target_rows(pairs, first, count, rows) // TOP_K).to(gl.int64) * k
        scaled = target_rows(pairs, first, count, lanes) // TOP_K
        for step in range(start, gl.where(count > 0, end, start)):
            barrier = filled.index(slot)
            mbarrier.wait(drained.index(slot), lap)
            if ENGINE_BYTES > 0:
                mbarrier.expect(barrier, ENGINE_BYTES)
            else:
                mbarrier.arrive(barrier)
            if x_tiles is None:
                there = (rows < count) & (channels < k - step * DEPTH)
                source = x + step * DEPTH + sources + channels
                async_copy.async_copy_global_to_shared(tokens.index(slot), source, there)
            else:
                at = [first, step * DEPTH]
                tma.async_copy_global_to_shared(x_tiles, at, barrier, tokens.index(slot))
            if x_scales is not None:
                source = x_scales + step * m + scaled
                async_copy.async_copy_global_to_shared(
                    token_scales.index(slot), source, lanes < count
                )
            for i in gl.static_range(PANELS):
                band, buffer = (column * PANELS + i) * 2, slot * PANELS + i
                tile = expert.to(gl.int64) * (bands * tiles) + (
                    band * band_stride + step * tile_stride
                )
                if code_panels is None:
                    _copy_words(panels.index(buffer), codes, tile, bands - band, band_stride)
                else:
                    at = [expert * bands + band, step, 0, 0]
                    tma.async_copy_global_to_shared(code_panels, at, barrier, panels.index(buffer))
                if scales is not None:
                    target = panel_scales.index(buffer)
                    if code_panels is None:
                        _copy_words(target, scales, tile, bands - band, band_stride)
                    else:
                        _copy_block_scales(target, scales, tile, bands - band, band_stride)
            async_copy.mbarrier_arrive(barrier, increment_count=False)
            slot, lap = _next(slot, lap, SLOTS)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _copy_words(target, words, tile, bands, band_stride):
    """Copies one tile's codes or scales from each of two bands, of which `bands` exist."""
    SIZE: gl.constexpr = target.shape[0] // 2
    index = gl.arange(0, 2 * SIZE, gl.BlockedLayout([4], [32], [4], [0]))
    source = words + tile * SIZE + (index // SIZE * (band_stride * SIZE) + index % SIZE)
    async_copy.async_copy_global_to_shared(target, source, index // SIZE < bands)


@gluon.jit
def _copy_block_scales(target, scales, tile, bands, band_stride):
    """A band has at most two different scales, which alternate: the gate's and the up's.

    The target takes either just those, or a scale for each output.
    """
    SIZE: gl.constexpr = target.shape[0] // 2
    index = gl.arange(0, 2 * SIZE, gl.BlockedLayout([1], [32], [4], [0]))
    stripe = index % 2 if SIZE == 2 else index % BAND // STRIPE
    source = scales + (tile + index // SIZE * band_stride) * (BAND // STRIPE) + stripe
    async_copy.async_copy_global_to_shared(target, source, index // SIZE < bands)


@gluon.jit
def _compute(
    ring, work, m, n, bands, expert_tiles, pairs, factors, bias, out, out_scales, parts, counters,
    FORM: gl.constexpr, SCALED: gl.constexpr, TOP_K: gl.constexpr, ACTIVATION: gl.constexpr,
    CAN_SHARE: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    tokens, panels, _, _, filled, drained = ring
    SLOTS: gl.constexpr = tokens.shape[0]
    M: gl.constexpr = tokens.shape[1]
    PANELS: gl.constexpr = panels.shape[0] // SLOTS
    FP8_ROWS: gl.constexpr = tokens.dtype.primitive_bitwidth == 8
    WIDTH: gl.constexpr = _PANEL if FP8_ROWS else M
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, WIDTH, 32 if FP8_ROWS else 16]
    )
    slot, lap = 0, 0
    first_job, last_job, stride = job_range(work)
    for job in range(first_job, last_job, stride):
        token_tile, column, start, end = locate_job(job, work)
        expert, first, count = tokens_of(token_tile, m, expert_tiles, M)
        if count > 0:
            # There is one sum for each panel. The compiler drops the second if it is not used.
            left = gl.zeros([64, WIDTH], gl.float32, layout)
            right = gl.zeros([64, WIDTH], gl.float32, layout)
            for _step in range(start, end):
                mbarrier.wait(filled.index(slot), lap)
                if FP8_ROWS:
                    left = _add_fp8_product(left, ring, slot, slot * PANELS, SCALED, GROUP)
                    if PANELS == 2:
                        right = _add_fp8_product(right, ring, slot, slot * 2 + 1, SCALED, GROUP)
                else:
                    left, right = _add_products(left, right, ring, slot, FORM, SCALED, GROUP)
                gl.thread_barrier()  # one thread arrives for all four warps
                mbarrier.arrive(drained.index(slot))
                slot, lap = _next(slot, lap, SLOTS)

            is_last = gl.to_tensor(True)
            if CAN_SHARE and end - start < work[3]:
                left, right, is_last = add_shares(
                    left, right, parts, counters, work, column, PANELS, GROUP
                )
            # From here on, both kinds of sum are [token, output].
            if not FP8_ROWS:
                left_sum = left.permute(1, 0) * shortfall(FORM, tokens.dtype)
                right_sum = right.permute(1, 0) * shortfall(FORM, tokens.dtype)
            else:
                left_sum, right_sum = left, right
            skipped: gl.constexpr = GROUP * 64 if FP8_ROWS else 0
            if is_last:
                output = column * (PANELS * _PANEL) + (0 if FP8_ROWS else GROUP * BAND)
                where = first + skipped, count - skipped
                low = finish(left_sum, output, expert, n, bands, factors, bias, ACTIVATION)
                if PANELS == 2:
                    high = finish(
                        right_sum, output + _PANEL, expert, n, bands, factors, bias, ACTIVATION
                    )
                    if out_scales is not None:
                        start_at = out_scales + column * m * TOP_K
                        low, high = to_fp8_range(low, high, start_at, pairs, where)
                    store(high, out, output + _PANEL, n, pairs, where, ACTIVATION)
                store(low, out, output, n, pairs, where, ACTIVATION)


@gluon.jit
def _add_products(
    left, right, ring, slot, FORM: gl.constexpr, SCALED: gl.constexpr, GROUP: gl.constexpr
):
    """Adds a step to sums of [output, token]. The second panel is unpacked during the first."""
    tokens, panels = ring[0], ring[1]
    PANELS: gl.constexpr = panels.shape[0] // tokens.shape[0]
    x = tokens.index(slot).permute((1, 0))
    operand: gl.constexpr = gl.DotOperandLayout(0, left.type.layout, 2)
    first = _weights(ring, slot * PANELS, operand, FORM, SCALED, GROUP)
    left_done = warpgroup_mma(first, x, left, is_async=True)
    if PANELS == 2:
        second = _weights(ring, slot * 2 + 1, operand, FORM, SCALED, GROUP)
        right_done = warpgroup_mma(second, x, right, is_async=True)
        left, right, _, _ = warpgroup_mma_wait(0, [left_done, right_done, first, second])
    else:
        left, _ = warpgroup_mma_wait(0, [left_done, first])
    return left, right


@gluon.constexpr_function
def _word_layout(scale_words, runs):
    """Thread t of each four has word t of every run, for the outputs that it gives the product."""
    within = [[0, 0, 1 << i, 0] for i in range(runs.bit_length() - 1)]
    across = [[0, 1 << i, 0, 0] for i in range(scale_words.bit_length() - 1)]
    lanes = [[0, 0, 0, 1], [0, 0, 0, 2], [1, 0, 0, 0], [2, 0, 0, 0], [4, 0, 0, 0]]
    warps = [[16, 0, 0, 0], [32, 0, 0, 0]]
    shape = [tiling.BAND, scale_words, runs, 4]
    return gl.DistributedLinearLayout([[8, 0, 0, 0], *within, *across], lanes, warps, [], shape)


@gluon.jit
def _weights(
    ring, buffer, operand: gl.constexpr, FORM: gl.constexpr, SCALED: gl.constexpr,
    GROUP: gl.constexpr,
):  # fmt: skip
    """Returns this group's band of a panel, as 16-bit [output, input]."""
    DTYPE: gl.constexpr = ring[0].dtype
    panel, scales = ring[1].index(buffer), ring[2].index(buffer)
    SCALE_WORDS: gl.constexpr = scales.shape[0] // _PANEL
    scales = scales.slice(GROUP * BAND * SCALE_WORDS, BAND * SCALE_WORDS)
    if FORM == "fp8":
        octets = panel.reshape([_PANEL, DEPTH]).slice(GROUP * BAND, BAND).load(operand)
        if SCALED:
            block_scales = scales.load(gl.SliceLayout(1, operand)).to(gl.float32, bitcast=True)
        else:
            block_scales = gl.full([BAND], 1.0, gl.float32, gl.SliceLayout(1, operand))
        return unpack_fp8(octets, block_scales[:, None], DTYPE)
    else:  # noqa: RET505
        RUNS: gl.constexpr = DEPTH // 32 // SCALE_WORDS
        layout: gl.constexpr = _word_layout(SCALE_WORDS, RUNS)
        by_scale: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(3, layout))
        # The layout in which to load is found by taking the one that is wanted back into storage.
        stored = gl.zeros([BAND, SCALE_WORDS, RUNS, 4], gl.int32, layout).permute(1, 2, 0, 3)
        words = panel.slice(GROUP * _TILE_WORDS, _TILE_WORDS).load(gl.ravel(stored).type.layout)
        words = gl.convert_layout(words.reshape(stored.shape).permute(2, 0, 1, 3), layout, True)
        stored_scales = gl.zeros([BAND, SCALE_WORDS], gl.int32, by_scale).permute(1, 0)
        scale_words = scales.load(gl.ravel(stored_scales).type.layout).reshape(stored_scales.shape)
        scale_words = gl.convert_layout(scale_words.permute(1, 0), by_scale, True)
        by_run: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, layout)))
        runs = gl.arange(0, RUNS, by_run)[None, None, :, None]
        weights = unpack_4_bits(words, scale_words[:, :, None, None], runs, FORM, DTYPE)
        return gl.convert_layout(weights, operand, True)


@gluon.jit
def _add_fp8_product(total, ring, slot, buffer, SCALED: gl.constexpr, GROUP: gl.constexpr):
    """Adds a step of one panel to a sum of [token, output]."""
    tokens, panels, panel_scales, token_scales, _, _ = ring
    layout: gl.constexpr = total.type.layout
    panel = panels.index(buffer).reshape([_PANEL, DEPTH])
    weights = panel._reinterpret(tokens.dtype, panel.shape, tokens.layout).permute((1, 0))
    x = tokens.index(slot).slice(GROUP * 64, 64)
    done = warpgroup_mma(x, weights, gl.zeros_like(total), use_acc=False, is_async=True)
    scales = token_scales.index(slot).slice(GROUP * 64, 64).load(gl.SliceLayout(1, layout))[:, None]
    if SCALED:
        # An output's index is taken apart into its band, its pair of stripes, and so on.
        parted = gl.reshape(total, [64, 2, 4, 2, STRIPE])
        by_scale: gl.constexpr = gl.SliceLayout(
            0, gl.SliceLayout(2, gl.SliceLayout(4, parted.type.layout))
        )
        flat: gl.constexpr = gl.ravel(gl.zeros([2, 2], gl.int32, by_scale)).type.layout
        words = gl.convert_layout(
            panel_scales.index(buffer).load(flat).reshape(2, 2), by_scale, True
        )
        words, _ = gl.broadcast(words[None, :, None, :, None], parted)
        words = gl.convert_layout(words.reshape(total.shape), layout, True)
        scales *= words.to(gl.float32, bitcast=True)
    total += warpgroup_mma_wait(0, [done]) * scales
    # This keeps the sum before the next product, for whose result there would be no registers.
    return gl.inline_asm_elementwise("", "=f,0", [total], gl.float32, False, 1)
