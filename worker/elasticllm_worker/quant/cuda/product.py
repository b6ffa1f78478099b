"""The product of any stored form, on any GPU, for a dense layer or for the experts.

The weights are the tensor cores' first operand, which may come straight from the registers where
they were unpacked. The tokens are the second, which may be as narrow as eight. A program takes
some bands of the matrix, and one tile of them in each step.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from elasticllm.core.model.quant import tiling
from elasticllm_worker.kernels.cuda.gated import place
from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    arrives_last,
    ceil_div,
    prefetch,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.routing import load_tile
from elasticllm_worker.kernels.cuda.rowwise import gated
from elasticllm_worker.kernels.interface import Activation, ExpertTiles
from elasticllm_worker.quant.cuda.launch import Launch
from elasticllm_worker.quant.cuda.unpack import shortfall, unpack_4_bits, unpack_fp8
from elasticllm_worker.quant.matrix import QuantizedMatrix
from elasticllm_worker.quant.products import Fp8Rows

BAND = tl.constexpr(tiling.BAND)
STRIPE = tl.constexpr(tiling.STRIPE)


def strides(matrix: QuantizedMatrix) -> tuple[int, int, int, int]:
    """The numbers of bands and of tiles in a band, and then the strides of the two, in tiles."""
    _, bands, tiles, rows, words = matrix.codes.shape
    return bands, tiles, *(matrix.codes.stride(i) // (rows * words) for i in (1, 2))  # type: ignore[return-value]


def form_constants(matrix: QuantizedMatrix) -> dict[str, str | int]:
    """What every kernel is compiled for. Both FP8 forms have the same codes, and so one name."""
    form, scale_words = matrix.tiling.form, matrix.tiling.scale_shape[0]
    return {"FORM": "fp8" if form.is_fp8 else form.value, "SCALE_WORDS": scale_words}


def rows_per_token(activation: Activation | None, experts: ExpertTiles | None) -> int:
    """The experts' first product, the gated one, gives a row for each of a token's choices."""
    return experts.top_k if experts and activation else 1


def result_shape(
    tokens: int, matrix: QuantizedMatrix, activation: Activation | None, experts: ExpertTiles | None
) -> tuple[int, int]:
    return tokens * rows_per_token(activation, experts), matrix.outputs // (2 if activation else 1)


def product(
    gpu: Gpu,
    counters: Tensor,
    launch: Launch,
    x: Tensor | Fp8Rows,
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    activation: Activation | None,
    experts: ExpertTiles | None,
) -> Tensor:
    rows, x_scales = (x.codes, x.scales) if isinstance(x, Fp8Rows) else (x, None)
    (m, k), form = rows.shape, matrix.tiling.form
    out = rows.new_empty(result_shape(m, matrix, activation, experts), dtype=x.dtype)
    token_tiles = len(experts.tiles) if experts else ceil_div(m, launch.tokens)
    columns = ceil_div(matrix.outputs, launch.outputs)
    jobs, splits = token_tiles * columns, max(launch.sharing // columns, 1)
    part_size = jobs * splits * launch.tokens * launch.outputs
    parts = rows.new_empty(part_size if splits > 1 else 1, dtype=torch.float32)
    ahead = launch.prefetch // (jobs * splits * launch.outputs * (128 if form.is_fp8 else 64))
    _product[(jobs, splits)](
        *(rows, x_scales, matrix.codes, matrix.scales, matrix.factors, bias, out, parts, counters),
        *((experts.tiles, experts.pairs) if experts else (None, None)),
        *(m, matrix.outputs, k, token_tiles, *strides(matrix), ahead),
        **form_constants(matrix),
        DEPTH=matrix.tiling.depth,
        RAGGED=k % matrix.tiling.depth != 0,
        TOP_K=rows_per_token(activation, experts),
        ACTIVATION=activation,
        M=launch.tokens,
        N=launch.outputs,
        STAGES=launch.stages,
        num_warps=launch.outputs // 16,
        **gpu.overlap,
    )
    return out


@triton.jit
def activate(sums, ACTIVATION: tl.constexpr):
    """Activates sums of [token, output], whose outputs alternate between gate and up by stripes."""
    stripes = tl.reshape(sums, (sums.shape[0], sums.shape[1] // (2 * STRIPE), 2, STRIPE))
    return gated(tl.reshape(tl.permute(stripes, (0, 1, 3, 2)), sums.shape), ACTIVATION)


_VARYING = ["bias", "m", "token_tiles", "bands", "tiles", "band_stride", "tile_stride", "ahead"]


@triton.jit(do_not_specialize=[*_VARYING, "expert_tiles", "pairs"])
def _product(
    x, x_scales, codes, scales, factors, bias, out, parts, counters, expert_tiles, pairs,
    m, n, k, token_tiles, bands, tiles, band_stride, tile_stride, ahead,
    FORM: tl.constexpr, DEPTH: tl.constexpr, SCALE_WORDS: tl.constexpr, RAGGED: tl.constexpr,
    TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    job, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    token_tile, column = place(job, token_tiles, tl.cdiv(n, N))
    start, end = tiles * split // splits, tiles * (split + 1) // splits
    WORDS: tl.constexpr = DEPTH // (4 if FORM == "fp8" else 8)
    if expert_tiles is None:
        if OVERLAP:
            count = tl.minimum(ahead, end - start)
            grid = bands, band_stride, tile_stride
            prefetch_tiles(codes, tl.arange(0, 2 * N), grid, column, start, count, N, WORDS)
        wait_for_inputs(OVERLAP)
        expert = 0
        targets = token_tile * M + tl.arange(0, M)
        live = targets < m
    else:
        wait_for_inputs(OVERLAP)
        expert, count, targets, live = load_tile(expert_tiles, pairs, token_tile, M)
        if count == 0:
            return
    sources = targets // TOP_K

    # A program that reaches beyond the last band repeats it, and stores nothing there.
    first_band = column * (N // BAND)
    last_band = bands - 1 - first_band
    tile = (
        tl.cast(expert, tl.int64) * bands * tiles + first_band * band_stride + start * tile_stride
    )
    walk = last_band, band_stride
    channels = tl.arange(0, DEPTH)[None, :]
    x_rows = x + sources.to(tl.int64)[:, None] * k + channels
    DTYPE: tl.constexpr = out.dtype.element_ty
    acc = tl.zeros((N, M), tl.float32)
    for step in tl.range(start, end, num_stages=STAGES):
        there = live[:, None] & (channels < k - step * DEPTH) if RAGGED else live[:, None]
        tokens = tl.load(x_rows + step * DEPTH, there, 0.0)
        if FORM != "fp8":
            weights = _load_4_bits(codes, scales, tile, walk, FORM, N, DEPTH, SCALE_WORDS, DTYPE)
            acc = tl.dot(weights, tokens.T, acc)
        else:
            octets, block_scales = _load_fp8(codes, scales, tile, walk, N, DEPTH)
            if x_scales is None:
                acc = tl.dot(unpack_fp8(octets, block_scales, DTYPE), tokens.T, acc)
            else:
                part = tl.dot(octets.to(tl.float8e4nv, bitcast=True), tokens.T) * block_scales
                acc += part * tl.load(x_scales + step * m + sources, live, 0.0)[None, :]
        tile += tile_stride
    start_next_kernel(OVERLAP)

    if splits > 1:
        at = tl.arange(0, M)[None, :] * N + tl.arange(0, N)[:, None]
        shares = parts + job * splits * (M * N) + at
        tl.store(shares + split * (M * N), acc, live[None, :])
        if not arrives_last(counters + job, splits):
            return
        acc = tl.zeros((N, M), tl.float32)
        AT_ONCE: tl.constexpr = 8 if M <= 16 else 2
        for base in tl.range(0, splits, AT_ONCE, num_stages=1):
            for i in tl.static_range(AT_ONCE):
                wanted = live[None, :] & (base + i < splits)
                acc += tl.load(shares + (base + i) * (M * N), wanted, 0.0)

    if x_scales is None:
        acc *= shortfall(FORM, DTYPE)
    outputs = column * N + tl.arange(0, N)
    if factors is not None:
        acc *= tl.load(factors + expert * bands * BAND + outputs, outputs < n)[:, None]
    if bias is not None:
        at_bias = unit_order(outputs) if ACTIVATION is not None else outputs
        acc += tl.load(bias + expert * n + at_bias, outputs < n, 0.0).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        result, width = activate(acc.T, ACTIVATION), tl.multiple_of(n // 2, 16)
    else:
        result, width = acc.T, n
    columns = column * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    wanted = live[:, None] & (columns < width)
    tl.store(out + targets.to(tl.int64)[:, None] * width + columns, result, wanted)


@triton.jit
def unit_order(outputs):
    """A bias alternates between gate and up one by one, where the matrix does so by stripes."""
    return outputs // (2 * STRIPE) * (2 * STRIPE) + outputs % STRIPE * 2 + outputs // STRIPE % 2


@triton.jit
def _load_fp8(codes, scales, tile, walk, N: tl.constexpr, DEPTH: tl.constexpr):
    last_band, band_stride = walk
    rows = tl.arange(0, N)[:, None]
    rows = tl.minimum(rows // BAND, last_band) * band_stride * BAND + rows % BAND
    start = codes.to(tl.pointer_type(tl.int8)) + tile * (BAND * DEPTH)
    octets = tl.load(start + (rows * DEPTH + tl.arange(0, DEPTH)[None, :]))
    if scales is None:
        block_scales = tl.full((N, 1), 1.0, tl.float32)
    else:
        words = tl.load(scales + tile * (BAND // STRIPE) + rows // STRIPE)
        block_scales = words.to(tl.float32, bitcast=True)
    return octets, block_scales


@triton.jit
def _load_4_bits(
    codes, scales, tile, walk, FORM: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr,
    SCALE_WORDS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    last_band, band_stride = walk
    CODES: tl.constexpr = BAND * DEPTH // 8
    SCALES: tl.constexpr = BAND * SCALE_WORDS
    RUNS: tl.constexpr = DEPTH // 32 // SCALE_WORDS
    bands = (tl.minimum(tl.arange(0, N // BAND), last_band) * band_stride)[:, None]
    words = tl.load(codes + tile * CODES + (bands * CODES + tl.arange(0, CODES)[None, :]))
    words = tl.permute(tl.reshape(words, (N // BAND, DEPTH // 32, BAND, 4)), (0, 2, 1, 3))
    scale_words = tl.load(scales + tile * SCALES + (bands * SCALES + tl.arange(0, SCALES)[None, :]))
    scale_words = tl.permute(tl.reshape(scale_words, (N // BAND, SCALE_WORDS, BAND)), (0, 2, 1))
    return unpack_4_bits(
        tl.reshape(words, (N, SCALE_WORDS, RUNS, 4)),
        tl.reshape(scale_words, (N, SCALE_WORDS, 1, 1)),
        tl.arange(0, RUNS)[None, None, :, None],
        FORM,
        DTYPE,
    )


@triton.jit
def prefetch_tiles(codes, lane, grid, column, start, count, N: tl.constexpr, WORDS: tl.constexpr):
    """Asks the L2 cache for `count` tiles of each of the program's bands, one in each thread."""
    bands, band_stride, tile_stride = grid
    band, step = column * (N // BAND) + lane % (N // BAND), lane // (N // BAND)
    at = codes + (band * band_stride + (start + step) * tile_stride).to(tl.int64) * (BAND * WORDS)
    prefetch(at, tl.where((band < bands) & (step < count), BAND * WORDS * 4, 0))
