"""The products for one or two tokens on Hopper, in Gluon.

Such a product can be over in 20 microseconds, so it cannot afford to add up the shares of several
programs. Here a program has so few outputs that there are enough programs without sharing. Its
warps take turns with the tiles, and read them straight into registers, one turn ahead.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from elasticllm.core.model.quant import tiling
from elasticllm_worker.kernels.cuda.gpu import Gpu, start_next_kernel, wait_for_inputs
from elasticllm_worker.kernels.cuda.spare_rows import new_rows
from elasticllm_worker.kernels.interface import Activation, ExpertTiles
from elasticllm_worker.quant.cuda.activations import DEPTH
from elasticllm_worker.quant.cuda.epilogue import finish
from elasticllm_worker.quant.cuda.jobs import target_rows, tokens_of
from elasticllm_worker.quant.cuda.product import (
    BAND,
    STRIPE,
    form_constants,
    result_shape,
    rows_per_token,
    strides,
)
from elasticllm_worker.quant.cuda.unpack import shortfall, unpack_4_bits, unpack_fp8_words
from elasticllm_worker.quant.matrix import QuantizedMatrix

_TOKENS = gl.constexpr(8)  # The tensor cores take no fewer.
_OUTPUTS = gl.constexpr(2 * tiling.STRIPE)  # A gated program then has both halves of its units.


def product(
    gpu: Gpu,
    x: Tensor,
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    activation: Activation | None,
    experts: ExpertTiles | None,
) -> Tensor:
    """No expert may have more than eight tokens."""
    m, k = x.shape
    out = new_rows(*result_shape(m, matrix, activation, experts), x.dtype, x.device)
    _product[(matrix.outputs // _OUTPUTS.value, len(experts.tiles) if experts else 1)](
        *(x, matrix.codes, matrix.scales, matrix.factors, bias, out),
        *((experts.tiles, experts.pairs) if experts else (None, None)),
        *(m, matrix.outputs, k, *strides(matrix)),
        **form_constants(matrix),
        TOP_K=rows_per_token(activation, experts),
        ACTIVATION=activation,
        num_warps=4 if experts else 8,  # Experts have fewer tiles to take turns with.
        maxnreg=80,  # Three programs of eight warps then fit on a multiprocessor.
        **gpu.overlap,
    )
    return out


_VARYING = ["m", "bands", "tiles", "band_stride", "tile_stride"]


@gluon.jit(do_not_specialize=[*_VARYING, "bias", "expert_tiles", "pairs"])
def _product(
    x, codes, scales, factors, bias, out, expert_tiles, pairs, m, n, k, bands, tiles, band_stride,
    tile_stride, FORM: gl.constexpr, SCALE_WORDS: gl.constexpr, TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    DTYPE: gl.constexpr = x.dtype.element_ty
    WORDS: gl.constexpr = DEPTH // (4 if FORM == "fp8" else 8)  # of one output in a tile
    output = gl.program_id(0) * _OUTPUTS
    row, tile = output % BAND, output // BAND * band_stride
    if expert_tiles is not None:  # Which weights to read then depends on the kernel before.
        wait_for_inputs(OVERLAP)
    expert, first, count = tokens_of(gl.program_id(1), m, expert_tiles, _TOKENS)
    if count == 0:
        return
    tile += expert * bands * tiles
    SHAPE: gl.constexpr = [WARPS, _OUTPUTS, WORDS]
    stored = codes, scales, tile, tile_stride, tiles, row
    words, scale_words = _load(stored, 0, SHAPE, FORM, SCALE_WORDS)
    if expert_tiles is None:
        wait_for_inputs(OVERLAP)

    # Each of four neighbouring threads has runs of inputs that fill its 16-byte loads of codes.
    RUN: gl.constexpr = 4 * DEPTH // WORDS
    steps, tokens, inputs = _indices([WARPS, _TOKENS, DEPTH], RUN)
    inputs += steps * DEPTH
    sources = x + target_rows(pairs, first, count, tokens) // TOP_K * k + inputs
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    sums = gl.zeros([WARPS, _OUTPUTS, _TOKENS], gl.float32, layout)
    for step in range(0, tiles, WARPS):
        there = (tokens < count) & (inputs < k - step * DEPTH)
        values = gl.load(sources + step * DEPTH, there, 0.0)
        coming = _load(stored, step + WARPS, SHAPE, FORM, SCALE_WORDS)
        weights = _interleave(_unpack(words, scale_words, FORM, SCALE_WORDS, DTYPE), RUN)
        values = _interleave(values, RUN).permute(0, 2, 1)
        sums = mma_v2(
            gl.convert_layout(weights, gl.DotOperandLayout(0, layout, 2), True),
            gl.convert_layout(values, gl.DotOperandLayout(1, layout, 2), True),
            sums,
        )
        words, scale_words = coming
    start_next_kernel(OVERLAP)  # Any earlier, its waiting programs would crowd these out.

    total = gl.sum(sums, 0).permute(1, 0) * shortfall(FORM, DTYPE)
    result = finish(total, output, expert, n, bands, factors, bias, ACTIVATION)
    SHRINK: gl.constexpr = 1 if ACTIVATION is None else 2
    rows = gl.arange(0, _TOKENS, gl.SliceLayout(1, result.type.layout))[:, None]
    columns = gl.arange(0, _OUTPUTS // SHRINK, gl.SliceLayout(0, result.type.layout))[None, :]
    targets = out + (target_rows(pairs, first, count, rows) * n + output) // SHRINK + columns
    gl.store(targets, result.to(out.dtype.element_ty), rows < count)


@gluon.jit
def _indices(SHAPE: gl.constexpr, RUN: gl.constexpr):
    """Returns what counts along each of three dimensions. A thread has runs along the last."""
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, RUN], [1, 8, 4], [gl.num_warps(), 1, 1], [2, 1, 0]
    )
    a = gl.arange(0, SHAPE[0], gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    b = gl.arange(0, SHAPE[1], gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    c = gl.arange(0, SHAPE[2], gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    return a, b, c


@gluon.jit
def _interleave(values, RUN: gl.constexpr):
    """Renumbers the inputs so that four threads take turns with pairs, as the tensor cores expect.

    Nothing moves. Weights and tokens are renumbered alike, so their product stays the same.
    """
    runs = values.reshape(values.shape[0], values.shape[1], DEPTH // (4 * RUN), 4, RUN // 2, 2)
    return runs.permute(0, 1, 2, 4, 3, 5).reshape(values.shape)


@gluon.jit
def _load(stored, step, SHAPE: gl.constexpr, FORM: gl.constexpr, SCALE_WORDS: gl.constexpr):
    """Returns codes of [step, output, word] and scales of [step, output, run], 0 past the end."""
    codes, scales, tile, tile_stride, tiles, row = stored
    tile = (tile + step * tile_stride).to(gl.int64)
    steps, rows, words = _indices(SHAPE, 4)
    if FORM == "fp8":
        start, at = row * SHAPE[2], rows * SHAPE[2] + words
    else:
        start, at = row * 4, (words // 4 * BAND + rows) * 4 + words % 4
    CODES: gl.constexpr = BAND * SHAPE[2]
    at = codes + (tile * CODES + start) + steps * (tile_stride * CODES) + at
    code_words = gl.load(at, steps < tiles - step, 0, cache_modifier=".cg")

    steps, rows, runs = _indices([SHAPE[0], SHAPE[1], 1 if FORM == "fp8" else 4], 1)
    if FORM == "fp8":
        start, at = row // STRIPE, rows // STRIPE
    else:
        start, at = row, runs // (4 // SCALE_WORDS) * BAND + rows
    if scales is None:
        scale_words = gl.full_like(steps, 1.0, dtype=gl.float32).to(gl.int32, bitcast=True)
    else:
        SCALES: gl.constexpr = BAND // STRIPE if FORM == "fp8" else BAND * SCALE_WORDS
        at = scales + (tile * SCALES + start) + steps * (tile_stride * SCALES) + at
        scale_words = gl.load(at, steps < tiles - step, 0)
    return code_words, scale_words


@gluon.jit
def _unpack(words, scales, FORM: gl.constexpr, SCALE_WORDS: gl.constexpr, DTYPE: gl.constexpr):
    """Returns 16-bit weights of [step, output, input]."""
    STEPS: gl.constexpr = words.shape[0]
    N: gl.constexpr = words.shape[1]
    if FORM == "fp8":
        scales = gl.convert_layout(scales, words.type.layout, True).to(gl.float32, bitcast=True)
        weights = unpack_fp8_words(words, scales, DTYPE)
    else:
        words = words.reshape(STEPS * N, SCALE_WORDS, 4 // SCALE_WORDS, 4)
        by_run: gl.constexpr = gl.SliceLayout(3, words.type.layout)
        scales = gl.convert_layout(scales.reshape(words.shape[:3]), by_run, True)
        runs = gl.arange(0, 4 // SCALE_WORDS, gl.SliceLayout(0, gl.SliceLayout(1, by_run)))
        weights = unpack_4_bits(
            words, scales[:, :, :, None], runs[None, None, :, None], FORM, DTYPE
        )
    return weights.reshape(STEPS, N, DEPTH)
