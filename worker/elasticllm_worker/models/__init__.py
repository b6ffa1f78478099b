"""Model families, written once from shard-aware layers."""

from collections.abc import Callable
from typing import Any

import transformers

from elasticllm.core.errors import InvalidArgumentError
from elasticllm_worker.models.layers import Model
from elasticllm_worker.models.llama import Llama

FAMILIES: dict[str, Callable[[Any], Model]] = {"llama": Llama}


def model_for(raw_config: dict[str, Any]) -> Model:
    """Take the content of config.json."""
    model_type = raw_config.get("model_type")
    if model_type not in FAMILIES:
        raise InvalidArgumentError(
            f"the model type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    if "quantization_config" in raw_config:
        raise InvalidArgumentError(
            "quantized checkpoints are not supported: use the float32, float16 or bfloat16 one"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(raw_config))
    except Exception as error:  # its checks raise many types
        raise InvalidArgumentError(f"config.json is not valid: {error}") from error
    return FAMILIES[model_type](config)
