"""Quantizes activations to FP8, with one scale for each token and each 128 channels."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from elasticllm.core.model.quant import tiling
from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    ceil_div,
    power_of_two,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.spare_rows import new_rows
from elasticllm_worker.quant import matrix
from elasticllm_worker.quant.products import Fp8Rows

DEPTH = tl.constexpr(tiling.DEPTH)
FP8_MAX = tl.constexpr(matrix.FP8_MAX)
LEAST_MAGNITUDE = tl.constexpr(1e-30)  # keeps the scale of a group of zeros from being zero
_ROWS = 16


def empty_rows(count: int, channels: int, dtype: torch.dtype, device: torch.device) -> Fp8Rows:
    groups = ceil_div(channels, tiling.DEPTH)
    codes = new_rows(count, groups * tiling.DEPTH, torch.float8_e4m3fn, device)
    return Fp8Rows(codes, torch.empty(groups, count, dtype=torch.float32, device=device), dtype)


def quantize(gpu: Gpu, x: Tensor) -> Fp8Rows:
    count, channels = x.shape
    out = empty_rows(count, channels, x.dtype, x.device)
    grid = (len(out.scales), ceil_div(count, _ROWS))
    _quantize[grid](x, out.codes, out.scales, count, channels, _ROWS, **gpu.overlap)
    return out


@triton.jit
def _scaled(groups):
    """Returns the codes and the scales of float32 [group, 128]."""
    largest = tl.maximum(tl.max(tl.abs(groups), 1), LEAST_MAGNITUDE)
    return (groups * (1 / largest * FP8_MAX)[:, None]).to(tl.float8e4nv), largest / FP8_MAX


@triton.jit(do_not_specialize=["count"])
def _quantize(x, codes, scales, count, channels, ROWS: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    group, groups = tl.program_id(0), tl.num_programs(0)
    tokens = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, c = tokens[:, None], group * DEPTH + tl.arange(0, DEPTH)[None, :]
    wait_for_inputs(OVERLAP)
    values = tl.load(x + rows * channels + c, (rows < count) & (c < channels), 0.0)
    quantized, scale = _scaled(values.to(tl.float32))
    tl.store(codes + rows * (groups * DEPTH) + c, quantized, rows < count)
    tl.store(scales + group * count + tokens, scale, tokens < count)


def add_rms_norm(
    gpu: Gpu, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> tuple[Fp8Rows, Tensor]:
    """Does what `Kernels.add_rms_norm` does, but writes the norm only in its quantized form."""
    count, channels = x.shape
    out = empty_rows(count, channels, x.dtype, x.device)
    total, width = x if residual is None else residual, power_of_two(len(out.scales))
    _add_rms_norm[(count,)](
        *(x, total, weight, out.codes, out.scales, eps, offset, int(residual is not None)),
        *(channels, width),
        num_warps=min(max(width // 8, 1), 16),
        **gpu.overlap,
    )
    return out, total


@triton.jit(do_not_specialize=["add"])
def _add_rms_norm(
    x, total, weight, codes, scales, eps, offset, add,
    C: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    GROUPS: tl.constexpr = (C + DEPTH - 1) // DEPTH
    token, groups = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    c = groups[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    gain = tl.load(weight + c, c < C, 0.0).to(tl.float32) + offset
    wait_for_inputs(OVERLAP)
    adding = (c < C) & (add != 0)
    summed = tl.load(x + token * C + c, c < C, 0.0) + tl.load(total + token * C + c, adding, 0.0)
    tl.store(total + token * C + c, summed, adding)
    values = summed.to(tl.float32)
    quantized, scale = _scaled(values * gain)
    # The norm is the same factor for every channel, so it changes only the scales.
    scale *= tl.rsqrt(tl.sum(values * values) / C + eps)
    tl.store(codes + token * (GROUPS * DEPTH) + c, quantized, c < GROUPS * DEPTH)
    tl.store(scales + groups * tl.num_programs(0) + token, scale, groups < GROUPS)
