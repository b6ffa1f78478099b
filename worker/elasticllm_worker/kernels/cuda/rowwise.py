"""Kernels that treat each token by itself."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from elasticllm_worker.kernels.cuda.gpu import (
    Gpu,
    ceil_div,
    power_of_two,
    start_next_kernel,
    wait_for_inputs,
)
from elasticllm_worker.kernels.cuda.spare_rows import new_rows
from elasticllm_worker.kernels.interface import Activation

_GATE_TILE = 2048


def embed(token_ids: Tensor, table: Tensor, first_id: int) -> Tensor:
    rows, channels = table.shape
    out = table.new_empty(len(token_ids), channels)
    _embed[(len(out),)](token_ids, table, out, first_id, rows, channels, power_of_two(channels))
    return out


@triton.jit(do_not_specialize=["token_ids", "first_id", "rows"])
def _embed(token_ids, table, out, first_id, rows, C: tl.constexpr, WIDTH: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(token_ids + token).to(tl.int64) - first_id
    c = tl.arange(0, WIDTH)
    values = tl.load(table + row * C + c, (c < C) & (row >= 0) & (row < rows), 0.0)
    tl.store(out + token * C + c, values, c < C)


def add_rms_norm(
    gpu: Gpu, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    count, channels = x.shape
    out = new_rows(count, channels, x.dtype, x.device) if residual is None else x
    total = x if residual is None else residual
    width = power_of_two(channels)
    _add_rms_norm[(count,)](
        *(x, total, weight, out, eps, offset, int(residual is not None), channels, width),
        num_warps=min(max(width // 512, 1), 16),
        **gpu.overlap,
    )
    return out, total


@triton.jit(do_not_specialize=["add"])
def _add_rms_norm(
    x, total, weight, out, eps, offset, add,
    C: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    c = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * C + c
    gain = tl.load(weight + c, c < C).to(tl.float32) + offset
    wait_for_inputs(OVERLAP)
    adding = (c < C) & (add != 0)
    summed = tl.load(x + at, c < C, 0.0) + tl.load(total + at, adding, 0.0)
    tl.store(total + at, summed, adding)
    values = summed.to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / C + eps) * gain, c < C)


def add_layer_norm(
    gpu: Gpu, x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    count, channels = x.shape
    width = power_of_two(channels)
    _add_layer_norm[(count,)](
        *(x, bias, residual, gain, shift, eps, channels, width),
        num_warps=min(max(width // 512, 1), 16),
        **gpu.overlap,
    )
    return x, residual


@triton.jit
def _add_layer_norm(
    x, bias, total, gain, shift, eps, C: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr
):
    start_next_kernel(OVERLAP)
    c = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * C + c
    biases = tl.load(bias + c, c < C, 0.0).to(tl.float32)
    gains, shifts = tl.load(gain + c, c < C).to(tl.float32), tl.load(shift + c, c < C)
    wait_for_inputs(OVERLAP)
    summed = tl.load(x + at, c < C, 0.0).to(tl.float32) + biases + tl.load(total + at, c < C, 0.0)
    tl.store(total + at, summed, c < C)
    centered = tl.where(c < C, summed - tl.sum(summed) / C, 0.0)
    scale = tl.rsqrt(tl.sum(centered * centered) / C + eps)
    tl.store(x + at, centered * scale * gains + shifts, c < C)


def sigmoid_gate(gpu: Gpu, x: Tensor, gate: Tensor) -> Tensor:
    count, channels = x.shape
    _sigmoid_gate[(count, ceil_div(channels, _GATE_TILE))](
        x, gate, channels, int(gate.shape[1] > 1), _GATE_TILE, **gpu.overlap
    )
    return x


@triton.jit(do_not_specialize=["channels"])
def _sigmoid_gate(x, gate, channels, EACH: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    token, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = token * channels + c
    wait_for_inputs(OVERLAP)
    gates = tl.load(gate + at, c < channels, 0.0) if EACH else tl.load(gate + token)
    tl.store(x + at, tl.load(x + at, c < channels) * tl.sigmoid(gates.to(tl.float32)), c < channels)


def activate(gpu: Gpu, pairs: Tensor, activation: Activation) -> Tensor:
    out = new_rows(len(pairs), pairs.shape[1] // 2, pairs.dtype, pairs.device)
    size = out.numel()
    _gate[(ceil_div(size, _GATE_TILE),)](
        pairs, out, size, _GATE_TILE, activation, num_warps=8, **gpu.overlap
    )
    return out


@triton.jit
def gated(pairs, ACTIVATION: tl.constexpr):
    """Activates float32 [row, 2 * n], whose columns alternate between gate and up: [row, n]."""
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    if ACTIVATION.kind == "clamped":
        gate = tl.minimum(gate, ACTIVATION.limit)
        up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit) + 1
        opening = ACTIVATION.alpha * gate
    elif ACTIVATION.kind == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 * x)
        opening = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)
    else:
        opening = gate
    return gate * up / (1 + tl.exp(-opening))


@triton.jit(do_not_specialize=["size"])
def _gate(
    pairs, out, size: tl.int64, TILE: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr
):
    start_next_kernel(OVERLAP)
    start = tl.program_id(0).to(tl.int64) * TILE
    source = 2 * start + tl.arange(0, 2 * TILE)[None, :]
    target = start + tl.arange(0, TILE)[None, :]
    wait_for_inputs(OVERLAP)
    if start + TILE <= size:  # a mask that may end anywhere would rule out wide loads
        tl.store(out + target, gated(tl.load(pairs + source).to(tl.float32), ACTIVATION))
    else:
        values = tl.load(pairs + source, source < 2 * size, 0.0)
        tl.store(out + target, gated(values.to(tl.float32), ACTIVATION), target < size)
