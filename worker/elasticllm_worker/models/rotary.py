"""Rotary positions, with the scalings that stretch them over a longer context."""

import math

import torch
from torch import Tensor

from elasticllm.core.checks import check_number
from elasticllm_worker.models.config import Config

SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn")
ORIGINAL_CONTEXT = "original_max_position_embeddings"


class Rotary:
    """A scaling slows some of the frequencies down by its factor, wholly or in part."""

    def __init__(self, config: Config, head_dim: int) -> None:
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        for place in (config, rope):
            place.require("partial_rotary_factor", 1)
        for layer_type in ("full_attention", "sliding_attention"):
            rope.require(layer_type, None)
        scaling = rope.choice("rope_type", SCALINGS, rope.get("type", "default"))
        theta = rope.number("rope_theta", config.get("rope_theta", 10_000))
        self.context = config.size("max_position_embeddings")
        self._frequencies = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
        self._magnitude = 1.0
        original = config.size(ORIGINAL_CONTEXT, rope.size(ORIGINAL_CONTEXT, self.context))

        # Past max_position_embeddings, "dynamic" turns all earlier keys anew with each token. A
        # cache cannot follow that, so the context ends there, and up to there nothing is scaled.
        if scaling == "linear":
            self._frequencies /= rope.number("factor")
            self.context = max(self.context, int(self.context * rope.number("factor")))
        elif scaling == "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = self._frequencies * (original / math.tau)
            self._slow_down(rope.number("factor"), 1 - _ramp(turns, low, high))
        elif scaling == "yarn":
            check_number(rope.label("rope_theta"), theta, 1, above=True)
            factor = rope.number("factor", self.context / original)
            self._slow_down(factor, _yarn_shares(rope, theta, head_dim, original))
            self._magnitude = rope.number("attention_factor", _yarn_magnitude(rope, factor))
            self.context = max(self.context, int(original * factor))

    def _slow_down(self, factor: float, shares: Tensor) -> None:
        self._frequencies = self._frequencies.lerp(self._frequencies / factor, shares)

    def table(self, length: int) -> Tensor:
        """Return float32 [position, cos|sin, head_dim / 2]."""
        angles = torch.outer(torch.arange(length, dtype=torch.float32), self._frequencies)
        return torch.stack((angles.cos(), angles.sin()), dim=1) * self._magnitude


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    return ((values - start) / (end - start or 1e-3)).clamp(0, 1)


def _yarn_shares(rope: Config, theta: float, head_dim: int, original: int) -> Tensor:
    """From the pair that turns beta_fast times in the original context, to that of beta_slow."""
    first, last = (
        head_dim / 2 * math.log(original / (math.tau * turns), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return _ramp(torch.arange(head_dim // 2), max(first, 0), min(last, head_dim - 1))


def _yarn_magnitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
