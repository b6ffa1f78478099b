"""The experts' two products, tile by tile, and each token's weighted sum of their results."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    ceil_div,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.routing import load_tile
from elasticllm_worker.kernels.cuda.rowwise import gated
from elasticllm_worker.kernels.cuda.spare_rows import new_rows
from elasticllm_worker.kernels.interface import (
    Activation,
    Experts,
    ExpertTiles,
    PackedExperts,
    Routing,
)

_SUM_COLUMNS = 512


def _tiling(gpu: Gpu, rows: int, itemsize: int) -> tuple[int, int, int, int]:
    """A program's columns, the depth of a step, the warps, and the steps in flight."""
    if itemsize == 4:
        return 32, 16, 4, 2
    if not gpu.hopper:
        return (64, 128, 4, 3) if rows < 64 else (128, 64, 8, 3)
    if rows < 64:
        return 64, 128, 4, 4
    return (128, 64, 4, 4) if rows == 64 else (256, 64, 8, 4)


def sum_experts(
    gpu: Gpu, x: Tensor, routing: Routing, experts: Experts, add: Tensor | None
) -> Tensor:
    if routing.tiles is None:
        return torch.zeros_like(x) if add is None else add
    hidden = _product(
        gpu, x, routing.tiles, experts.gate_up, experts.gate_up_bias, experts.activation
    )
    results = _product(gpu, hidden, routing.tiles, experts.down, experts.down_bias, None)
    (tokens, channels), top_k = x.shape, routing.tiles.top_k
    out = new_rows(tokens, channels, x.dtype, x.device)
    _sum[(tokens, ceil_div(channels, _SUM_COLUMNS))](
        *(results, routing.experts, routing.weights, add, out),
        *(routing.held.start, routing.held.stop, channels, top_k, _SUM_COLUMNS),
        num_warps=2,
        **gpu.overlap,
    )
    return out


def _product(
    gpu: Gpu,
    x: Tensor,
    tiles: ExpertTiles,
    matrices: Tensor | PackedExperts,
    bias: Tensor | None,
    activation: Activation | None,
) -> Tensor:
    if not isinstance(matrices, Tensor):
        return matrices.product(x, tiles, bias, activation)
    weight = matrices.flatten(0, -2)
    n, k = len(weight) // len(matrices), weight.shape[1]
    out = x.new_empty((len(x) * tiles.top_k, n // 2) if activation else (len(x), n))
    columns, depth, warps, stages = _tiling(gpu, tiles.rows, x.itemsize)
    copy_engine = gpu.hopper and tiles.rows >= 64 and x.itemsize == 2 and k % 8 == 0
    _grouped_product[(len(tiles.tiles) * ceil_div(n, columns),)](
        TensorDescriptor.from_tensor(weight, [columns, depth]) if copy_engine else weight,
        *(x, bias, out, tiles.tiles, tiles.pairs),
        *(n, k, tiles.top_k, tiles.rows, columns, depth, activation, copy_engine),
        num_warps=warps,
        num_stages=stages,
        **gpu.overlap,
    )
    return out


@triton.jit(do_not_specialize=["bias"])
def _grouped_product(
    weight, x, bias, out, tiles, pairs, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr,
    COPY_ENGINE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Does what `PackedExperts.product` describes. Programs that share a tile run side by side."""
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) % ACROSS * COLUMNS
    wait_for_inputs(OVERLAP)
    expert, count, pair, live = load_tile(tiles, pairs, tl.program_id(0) // ACROSS, ROWS)
    if count == 0:
        return
    columns, c = first + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)[None, :]
    x += (pair if ACTIVATION is None else pair // TOP_K).to(tl.int64)[:, None] * K + c
    # The tensor cores want 64 rows or more, which the weights have.
    TRANSPOSED: tl.constexpr = ROWS < 64
    acc = tl.zeros((COLUMNS, ROWS) if TRANSPOSED else (ROWS, COLUMNS), tl.float32)
    for at in range(0, K, DEPTH):
        inside = c < (DEPTH if K % DEPTH == 0 else K - at)
        rows = tl.load(x + at, live[:, None] & inside, 0.0)
        if COPY_ENGINE:
            w = weight.load([expert * N + first, at])
        else:
            source = weight + (expert * N + columns).to(tl.int64)[:, None] * K + c + at
            w = tl.load(source, (columns < N)[:, None] & inside, 0.0)
        if TRANSPOSED:
            acc = tl.dot(w, rows.T, acc, input_precision="ieee")
        else:
            acc = tl.dot(rows, w.T, acc, input_precision="ieee")
    start_next_kernel(OVERLAP)
    result = acc.T if TRANSPOSED else acc
    if bias is not None:
        result += tl.load(bias + expert * N + columns, columns < N, 0.0).to(tl.float32)[None, :]
    if ACTIVATION is None:
        _store_rows(out, result, pair, live, first, N)
    else:
        _store_rows(out, gated(result, ACTIVATION), pair, live, first // 2, N // 2)


@triton.jit
def _store_rows(out, values, rows, live, first, WIDTH: tl.constexpr):
    columns = first + tl.arange(0, values.shape[1])[None, :]
    target = out + rows.to(tl.int64)[:, None] * WIDTH + columns
    tl.store(target, values, live[:, None] & (columns < WIDTH))


@triton.jit(do_not_specialize=["first", "stop"])
def _sum(
    results, chosen, weights, add, out, first, stop,
    C: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    token, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_inputs(OVERLAP)
    total = tl.zeros((COLUMNS,), tl.float32)
    if add is not None:
        total += tl.load(add + token * C + c, c < C, 0.0)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert, weight = tl.load(chosen + pair), tl.load(weights + pair)
        # Loading even a row that was never written spares the wait for `expert`.
        values = tl.load(results + pair * C + c, c < C, 0.0).to(tl.float32)
        total += tl.where((expert >= first) & (expert < stop), values * weight, 0.0)
    tl.store(out + token * C + c, total, c < C)
