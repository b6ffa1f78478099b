"""Sampling one row at a time in NumPy, whose sort and argmax are vectorized."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from elasticllm_worker.kernels.interface import SamplingRows
from elasticllm_worker.kernels.noise import gumbel

Floats = NDArray[np.float32]


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    columns = rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.seeds, rows.positions
    values = zip(logits.float().numpy(), *(column.tolist() for column in columns), strict=True)
    with np.errstate(all="ignore"):
        return torch.tensor([_sample_row(*row) for row in values], dtype=torch.int32)


def _sample_row(
    logits: Floats,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    position: int,
) -> int:
    best = int(logits.argmax())
    if temperature == 0 or not np.isfinite(logits[best]):
        return best
    scores = (logits - logits[best]) / np.float32(temperature)
    tokens = np.flatnonzero(scores >= _lowest_score(scores, top_k, top_p, min_p))
    noise = gumbel(seed, position, tokens.astype(np.uint32))
    return int(tokens[(scores[tokens] + noise).argmax()])


def _lowest_score(scores: Floats, top_k: int, top_p: float, min_p: float) -> float:
    """The least score that passes all three filters. The best one is 0."""
    lowest = float(np.log(min_p))
    if top_k < len(scores):
        lowest = max(lowest, float(np.partition(scores, -top_k)[-top_k]))
    if top_p < 1:
        ranked = np.sort(scores[scores >= lowest])[::-1]
        mass = np.exp(ranked).cumsum(dtype=np.float64)
        lowest = float(ranked[np.searchsorted(mass, top_p * mass[-1])])
    return lowest
