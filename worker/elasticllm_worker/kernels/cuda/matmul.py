"""Matrix products for a few tokens on Hopper, where the time goes into reading the weights.

They beat cuBLAS in the gaps: each starts under the end of the kernel before it and has its first
weights fetched by then, and the activation needs no launch of its own. The copy engine fills in
zeros beyond a matrix's edges, so one compiled variant serves every slice.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    arrives_last,
    ceil_div,
    prefetch,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.rowwise import gated
from elasticllm_worker.kernels.cuda.spare_rows import new_rows, token_tile, whole_tiles
from elasticllm_worker.kernels.interface import Activation

Kind = Literal["column", "relu", "row", "gated"]

_COLUMNS = 64
_PREFETCH_BYTES = 4 << 20  # more than this delays the kernels in between


def _tiling(tokens: int, kind: Kind) -> tuple[int, int]:
    """A step's depth, and the steps in flight. Two gated tiles share each multiprocessor."""
    if tokens > 64:
        return 64, 4 if kind == "gated" else 8
    if kind == "gated":
        return 128, 4 if tokens < 64 else 3
    return 128, 6


def _splits(gpu: Gpu, tiles: int, steps: int) -> int:
    """Adding up parts takes 3 microseconds, and half the multiprocessors saturate the memory.

    A very narrow matrix never does, so it is cut into shorter parts.
    """
    return max(min(gpu.multiprocessors // 2 // tiles, steps // (16 if tiles > 4 else 4)), 1)


def few_token_product(
    gpu: Gpu,
    counters: Tensor,
    kind: Kind,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """For 16-bit types, and a two-dimensional weight whose rows start on 16-byte boundaries."""
    m, k = x.shape
    n = weight.shape[1 if kind == "row" else 0]
    width = n // 2 if kind == "gated" else n
    out = new_rows(m, ceil_div(width, 16) * 16, x.dtype, x.device)
    if k % 8:
        x = functional.pad(x, (0, -k % 8))
    tokens = token_tile(m)
    depth, stages = _tiling(tokens, kind)
    tiles = ceil_div(n, _COLUMNS)
    splits = _splits(gpu, tiles, k // depth)
    parts = x.new_empty(
        tiles * splits * tokens * _COLUMNS if splits > 1 else 1, dtype=torch.float32
    )
    ahead = _PREFETCH_BYTES // (2 * tiles * splits * _COLUMNS * depth)
    tile = [depth, _COLUMNS] if kind == "row" else [_COLUMNS, depth]
    _product[(tiles, splits)](
        TensorDescriptor.from_tensor(whole_tiles(x, tokens), [tokens, depth]),
        TensorDescriptor.from_tensor(weight, tile),
        *(weight, bias, out, parts, counters, m, n, k, out.shape[1], ahead),
        *(tokens, _COLUMNS, depth, kind, activation),
        num_stages=stages,
        **gpu.overlap,
    )
    return out if out.shape[1] == width else out[:, :width].contiguous()


@triton.jit(do_not_specialize=["bias", "m", "n", "k", "ahead"])
def _product(
    x_tiles, weight_tiles, weight, bias, out, parts, counters, m, n, k, stride, ahead,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    steps = tl.cdiv(k, K)
    start, end = steps * split // splits * K, tl.minimum(steps * (split + 1) // splits * K, k)
    if OVERLAP:
        _prefetch(weight, n, k, start, tl.minimum(ahead * K, end - start), N, KIND)
    wait_for_inputs(OVERLAP)
    # The tensor cores want 64 rows or more, which the weights have. The gate wants its pairs of
    # columns in one thread, so it is faster the other way round once there are as many tokens.
    TRANSPOSED: tl.constexpr = KIND != "gated" or M < 64
    acc = tl.zeros((N, M) if TRANSPOSED else (M, N), tl.float32)
    for at in range(start, end, K):
        x = x_tiles.load([0, at])
        if KIND == "row":
            w = weight_tiles.load([at, tile * N]).T
        else:
            w = weight_tiles.load([tile * N, at])
        acc = tl.dot(w, x.T, acc) if TRANSPOSED else tl.dot(x, w.T, acc)
    start_next_kernel(OVERLAP)
    result = acc.T if TRANSPOSED else acc

    if splits == 1:
        _finish(result, bias, out, m, n, stride, KIND, ACTIVATION)
    else:
        rows = tl.arange(0, M)[:, None]
        part = parts + tile * splits * (M * N) + rows * N + tl.arange(0, N)[None, :]
        tl.store(part + split * (M * N), result, rows < m)
        if arrives_last(counters + tile, splits):
            total = tl.zeros((M, N), tl.float32)
            AT_ONCE: tl.constexpr = 4 if M <= 32 else 2
            for base in tl.range(0, splits, AT_ONCE, num_stages=1):
                for i in tl.static_range(AT_ONCE):
                    there = (rows < m) & (base + i < splits)
                    total += tl.load(part + (base + i) * (M * N), there, 0.0)
            _finish(total, bias, out, m, n, stride, KIND, ACTIVATION)


@triton.jit
def _prefetch(weight, n, k, start, depth, N: tl.constexpr, KIND: tl.constexpr):
    """Ask the L2 cache for the weights of the `depth` input channels from `start` on."""
    lane = tl.arange(0, 128)  # one for each thread
    if KIND == "row":
        rows = lane * tl.num_programs(0) + tl.program_id(0)
        at, size = weight + (start + rows).to(tl.int64) * n, tl.where(rows < depth, 2 * n, 0)
    else:
        rows = tl.program_id(0) * N + lane
        at = weight + rows.to(tl.int64) * k + start
        size = tl.where((lane < N) & (rows < n), 2 * depth, 0)
    prefetch(at, size)


@triton.jit
def _finish(acc, bias, out, m, n, stride, KIND: tl.constexpr, ACTIVATION: tl.constexpr):
    if bias is not None:
        at = tl.program_id(0) * acc.shape[1] + tl.arange(0, acc.shape[1])
        acc += tl.load(bias + at, at < n, 0.0).to(tl.float32)[None, :]
    if KIND == "relu":
        acc = tl.maximum(acc, 0.0)
    result = gated(acc, ACTIVATION) if KIND == "gated" else acc
    rows = tl.arange(0, result.shape[0])[:, None]
    columns = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + rows * stride + columns, result, (rows < m) & (columns < stride))
