"""Rotary position tables."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from elasticllm.core.errors import InvalidArgumentError

# "dynamic" changes nothing within max_position_embeddings, which is the most that we serve.
SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn")


def rotary_table(config: Any, head_dim: int, length: int) -> Tensor:
    """Return float32 [position, cos|sin, head_dim / 2]."""
    scaling = config.rope_parameters["rope_type"]
    if scaling not in SCALINGS:
        raise InvalidArgumentError(
            f"the RoPE scaling {scaling!r} is not supported; these are: {', '.join(SCALINGS)}"
        )
    if scaling == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, factor = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, factor = ROPE_INIT_FUNCTIONS[scaling](config, torch.device("cpu"))
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.stack((angles.cos(), angles.sin()), dim=1) * factor
