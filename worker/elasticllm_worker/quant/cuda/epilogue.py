"""Turns the sums of a Gluon product into its result."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from elasticllm_worker.quant.cuda.activations import FP8_MAX, LEAST_MAGNITUDE
from elasticllm_worker.quant.cuda.jobs import target_rows
from elasticllm_worker.quant.cuda.product import BAND, activate, unit_order


@gluon.jit
def finish(total, output, expert, n, bands, factors, bias, ACTIVATION: gl.constexpr):
    """Applies the factors, the bias and the activation to a sum of [token, output]."""
    outputs = output + gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    if factors is not None:
        total *= gl.load(factors + expert * bands * BAND + outputs, outputs < n, 0.0)[None, :]
    if bias is not None:
        at = unit_order(outputs) if ACTIVATION is not None else outputs
        total += gl.load(bias + expert * n + at, outputs < n, 0.0).to(gl.float32)[None, :]
    return total if ACTIVATION is None else activate(total, ACTIVATION)


@gluon.jit
def to_fp8_range(low, high, scales, pairs, where):
    """Scales the two halves of a group of 128 channels to the range of FP8."""
    first, count = where
    largest = gl.maximum(gl.max(gl.maximum(gl.abs(low), gl.abs(high)), 1), LEAST_MAGNITUDE)
    index = gl.arange(0, low.shape[0], largest.type.layout)
    gl.store(scales + target_rows(pairs, first, count, index), largest / FP8_MAX, index < count)
    gain = (1 / largest * FP8_MAX)[:, None]
    return low * gain, high * gain


@gluon.jit
def store(result, out, output, n, pairs, where, ACTIVATION: gl.constexpr):
    first, count = where
    SHRINK: gl.constexpr = 1 if ACTIVATION is None else 2
    RUN: gl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    LANES: gl.constexpr = result.shape[1] // RUN
    by_row: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [4, 1], [1, 0])
    rows = gl.arange(0, result.shape[0], gl.SliceLayout(1, by_row))[:, None]
    columns = gl.arange(0, result.shape[1], gl.SliceLayout(0, by_row))[None, :]
    # The divisions tell the compiler that the rows and the mask allow wide stores.
    width, start = n // (SHRINK * 16) * 16, output // (SHRINK * 16) * 16
    targets = out + target_rows(pairs, first, count, rows).to(gl.int64) * width + start + columns
    values = gl.convert_layout(result.to(out.dtype.element_ty), by_row)
    gl.store(targets, values, (rows < count) & (start + columns < width))
