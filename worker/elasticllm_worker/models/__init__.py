"""Model families, written once from shard-aware layers."""

from typing import Any

from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.families import CONFIG_DEFAULTS
from elasticllm_worker.models.config import Config
from elasticllm_worker.models.gpt2 import Gpt2
from elasticllm_worker.models.layers import Model
from elasticllm_worker.models.llama import Llama
from elasticllm_worker.models.memory_as_context import has_memory
from elasticllm_worker.models.mistral import Mistral
from elasticllm_worker.models.opt import Opt
from elasticllm_worker.models.qwen2 import Qwen2
from elasticllm_worker.models.qwen3 import Qwen3

FAMILIES: dict[str, type[Llama | Opt | Gpt2]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "opt": Opt,
    "gpt2": Gpt2,
}
WHAT_WORKS = ", ".join(f"{kind.ARCHITECTURES[0]} ({name})" for name, kind in FAMILIES.items())


def model_for(values: dict[str, Any]) -> Model:
    """Take the content of config.json."""
    _check_supported(values)
    family = FAMILIES[values["model_type"]]
    config = Config(CONFIG_DEFAULTS[values["model_type"]] | values)
    config.require("is_causal", True)
    return family(config)


def _check_supported(values: dict[str, Any]) -> None:
    model_type, named = values.get("model_type"), values.get("architectures") or []
    names = [str(name) for name in (named if isinstance(named, list) else [named])]
    # Trainers put a prefix on the name, and early Llamas have other capitals.
    known = tuple(name.lower() for kind in FAMILIES.values() for name in kind.ARCHITECTURES)
    causal = not names or any(name.lower().endswith(known) for name in names)
    causal |= has_memory(values)  # its class is the trainer's own
    if str(model_type) not in FAMILIES or not causal:
        raise InvalidArgumentError(
            f"{', '.join(names) or 'this model'} (model_type {model_type!r}) is not supported; "
            f"these are: {WHAT_WORKS}"
        )
    if quantization := values.get("quantization_config") or values.get("compression_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise InvalidArgumentError(
            f"quantized checkpoints ({method or 'quantization_config'}) are not supported: use a "
            f"float32, float16 or bfloat16 checkpoint of {WHAT_WORKS}"
        )
