"""Sampling without a sort: one program for each row makes a few passes over its logits.

Min-p and top-k come down to a lowest score, the latter by bisection. Top-p is by rejection: draw
among the tokens above the lowest score, and if too much mass lies above the winner, exclude it and
all below it and draw again. The noise is the same each time, so the first winner that passes is
the one that a draw among the passing tokens alone would give.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from elasticllm_worker.kernels import noise
from elasticllm_worker.kernels.interface import SamplingRows

_FIRST, _SECOND = (tl.constexpr(multiplier) for multiplier in noise.MULTIPLIERS)
_STRIDE = tl.constexpr(noise.STRIDE)
_ALMOST_ONE = tl.constexpr(noise.ALMOST_ONE)
_HOPELESS = tl.constexpr(-32.0)  # the noise spans less than this, so a lower score never wins
_INF = tl.constexpr(float("inf"))
_TILE, _WARPS = 4096, 16


def greedy(logits: Tensor) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.int32)
    _greedy[(len(out),)](_aligned(logits), out, logits.shape[1], _TILE, num_warps=_WARPS)
    return out


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.int32)
    _sample[(len(out),)](
        *(_aligned(logits), out, rows.temperature, rows.top_k, rows.top_p, rows.min_p),
        *(rows.seeds, rows.positions, logits.shape[1], _TILE),
        num_warps=_WARPS,
    )
    return out


def _aligned(logits: Tensor) -> Tensor:
    return logits if logits.data_ptr() % 16 == 0 else logits.clone()


@triton.jit
def _row(logits, vocab):
    """This program's row, as the 16-byte boundary before it and the entries from there to it."""
    PER_LOAD: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    start = tl.program_id(0).to(tl.int64) * vocab
    return logits + start // PER_LOAD * PER_LOAD, (start % PER_LOAD).to(tl.int32)


@triton.jit
def _load(row, lead, vocab, first, TILE: tl.constexpr):
    """Token ids and their logits, by whole 16-byte loads whatever the vocabulary's size."""
    PER_LOAD: tl.constexpr = 128 // row.dtype.element_ty.primitive_bitwidth
    at = first + tl.arange(0, TILE)
    values = tl.load(row + at, at < tl.cdiv(lead + vocab, PER_LOAD) * PER_LOAD)
    tokens = at - lead
    return tokens, tl.where(tokens.to(tl.uint32) < vocab, values.to(tl.float32), -_INF)


@triton.jit
def _first_largest(values, tokens):
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, tokens, 0x7FFFFFFF))


@triton.jit
def _best(row, lead, vocab, TILE: tl.constexpr):
    best, winners = tl.full((TILE,), -_INF, tl.float32), tl.zeros((TILE,), tl.int32)
    for first in tl.range(0, lead + vocab, TILE, num_stages=4):
        tokens, values = _load(row, lead, vocab, first, TILE)
        winners = tl.where(values > best, tokens, winners)
        best = tl.where(values > best, values, best)
    return _first_largest(best, winners)


@triton.jit(do_not_specialize=["vocab"])
def _greedy(logits, out, vocab, TILE: tl.constexpr):
    row, lead = _row(logits, vocab)
    _, token = _best(row, lead, vocab, TILE)
    tl.store(out + tl.program_id(0), token)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 15)


@triton.jit
def _gumbel(seed, position, tokens):
    at = position.to(tl.uint32)
    inner = _mix(seed.to(tl.uint32) + _mix(at + _STRIDE))
    outer = _mix((seed >> 32).to(tl.uint32) + _mix(inner + at))
    bits = _mix(_mix(tokens.to(tl.uint32) + inner) ^ outer)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, _ALMOST_ONE)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))  # 1 - u would round a small u away
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _kth_score(row, lead, vocab, peak, sharpness, low, k, TILE: tl.constexpr):
    """The k-th largest score, or `low` if that is more. Each bound moves on to a real score."""
    high = 0.0
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        counts = tl.zeros((TILE,), tl.int32)
        above, below = tl.zeros((TILE,), tl.float32), tl.full((TILE,), low, tl.float32)
        for first in tl.range(0, lead + vocab, TILE, num_stages=4):
            _, values = _load(row, lead, vocab, first, TILE)
            scores = (values - peak) * sharpness
            counts += (scores >= middle).to(tl.int32)
            above = tl.where(scores >= middle, tl.minimum(above, scores), above)
            below = tl.where(scores < middle, tl.maximum(below, scores), below)
        count = tl.sum(counts)
        if count >= k:
            low = tl.min(above)
            high = tl.where(count == k, low, high)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _draw(row, lead, vocab, peak, sharpness, low, rejected, seed, position, TILE: tl.constexpr):
    best, winners = tl.full((TILE,), -_INF, tl.float32), tl.zeros((TILE,), tl.int32)
    for first in tl.range(0, lead + vocab, TILE, num_stages=2):
        tokens, values = _load(row, lead, vocab, first, TILE)
        scores = (values - peak) * sharpness
        noisy = scores + _gumbel(seed, position, tokens)
        wins = (scores >= low) & (values > rejected) & (noisy > best)
        best, winners = tl.where(wins, noisy, best), tl.where(wins, tokens, winners)
    _, token = _first_largest(best, winners)
    return token


@triton.jit
def _share_above(row, lead, vocab, peak, sharpness, low, logit, TILE: tl.constexpr):
    """The probability of the tokens with more than `logit`, among those that score `low`."""
    above, total = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for first in tl.range(0, lead + vocab, TILE, num_stages=4):
        _, values = _load(row, lead, vocab, first, TILE)
        scores = (values - peak) * sharpness
        mass = tl.where(scores >= low, tl.exp(scores), 0.0)
        total += mass
        above += tl.where(values > logit, mass, 0.0)
    return tl.sum(above) / tl.sum(total)


@triton.jit(
    do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "seeds", "positions", "vocab"]
)
def _sample(
    logits, out, temperatures, top_ks, top_ps, min_ps, seeds, positions, vocab, TILE: tl.constexpr
):
    index = tl.program_id(0)
    row, lead = _row(logits, vocab)
    peak, token = _best(row, lead, vocab, TILE)
    temperature = tl.load(temperatures + index)
    if (temperature > 0) & (tl.abs(peak) < _INF):
        sharpness = 1 / tl.clamp(temperature, 1e-30, 1e30)
        low = tl.maximum(tl.log(tl.load(min_ps + index)), _HOPELESS)
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        if top_k < vocab:
            low = _kth_score(row, lead, vocab, peak, sharpness, low, top_k, TILE)
        seed, position = tl.load(seeds + index), tl.load(positions + index)
        rejected = -_INF
        while rejected < peak:
            token = _draw(row, lead, vocab, peak, sharpness, low, rejected, seed, position, TILE)
            logit = tl.load(row + lead + token).to(tl.float32)
            passes = top_p >= 1
            if not passes:
                passes = _share_above(row, lead, vocab, peak, sharpness, low, logit, TILE) < top_p
            rejected = tl.where(passes | ~(logit > rejected), peak, logit)
    tl.store(out + index, token)
