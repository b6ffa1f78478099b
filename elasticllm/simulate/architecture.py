"""A model's sizes, from its config.json alone. Tests hold them equal to a worker's."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elasticllm.core.checks import check_bool, check_choice, check_int, check_number
from elasticllm.core.errors import InvalidArgumentError, NotFoundError
from elasticllm.core.families import CONFIG_DEFAULTS

LLAMAS = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    context: int
    mlp_matrices: int = 2
    embedding: int  # channels of a token's embedding
    is_tied: bool
    unsplit: int = 0  # parameters that every worker holds, but for norms and biases

    @property
    def attention_params(self) -> int:
        return self.layers * self.hidden * self.head_dim * 2 * (self.heads + self.kv_heads)

    @property
    def mlp_params(self) -> int:
        return self.layers * self.hidden * self.mlp * self.mlp_matrices

    @property
    def head_params(self) -> int:
        return self.vocab * self.embedding

    @property
    def split_params(self) -> int:
        return self.attention_params + self.mlp_params + self.head_params * (2 - self.is_tied)

    @property
    def kv_values(self) -> int:
        """Numbers in one token's KV."""
        return self.layers * 2 * self.kv_heads * self.head_dim


def read_architecture(model: str) -> Architecture:
    """`model` is a folder, a config.json or a name on the hub."""
    path = find_config(model)
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise NotFoundError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not JSON ({error}): give a config.json") from None
    if not isinstance(config, dict):
        raise InvalidArgumentError(f"{path} must hold one JSON object, a model's configuration")
    try:
        return parse_architecture(model, config)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def find_config(model: str) -> Path:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - Path's own raises for an unknown user
    if os.path.lexists(path) or path.suffix == ".json":
        return path / "config.json" if path.is_dir() else path

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's client has no one base class for its errors
        cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise NotFoundError(
            f"{model} is no folder or file, and the hub gave no config.json for it ({cause}): "
            "check the name, set HF_TOKEN if it is gated, or give the file"
        ) from None


def parse_architecture(name: str, config: Mapping[str, Any]) -> Architecture:
    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        check_int(key, value, 1)
        return int(value or 0)

    family = config.get("model_type")
    check_choice("model_type", family, tuple(CONFIG_DEFAULTS))
    config = {**CONFIG_DEFAULTS[str(family)], **config}
    if config.get("quantization_config") or config.get("compression_config"):
        raise InvalidArgumentError("quantized checkpoints are not supported: give the plain one")
    is_tied = config.get("tie_word_embeddings")
    check_bool(
        "tie_word_embeddings", is_tied := family not in LLAMAS if is_tied is None else is_tied
    )
    is_gpt2 = family == "gpt2"
    hidden = size("n_embd" if is_gpt2 else "hidden_size")
    heads = size("n_head" if is_gpt2 else "num_attention_heads")
    context = size("n_positions" if is_gpt2 else "max_position_embeddings")
    sizes: dict[str, Any] = {
        "name": name,
        "layers": size("n_layer" if is_gpt2 else "num_hidden_layers"),
        "hidden": hidden,
        "heads": heads,
        "head_dim": size("head_dim", hidden // heads),
        "vocab": size("vocab_size"),
        "is_tied": is_tied,
    }
    if family in LLAMAS:
        return Architecture(
            **sizes,
            kv_heads=size("num_key_value_heads", heads),
            mlp=size("intermediate_size"),
            mlp_matrices=3,
            context=_stretch(context, config),
            embedding=hidden,
        )
    embedding = size("word_embed_proj_dim", hidden)
    return Architecture(
        **sizes,
        kv_heads=heads,
        mlp=size("n_inner", 4 * hidden) if is_gpt2 else size("ffn_dim"),
        context=context,
        embedding=embedding,
        unsplit=hidden * (context + 2 * embedding * (embedding != hidden)),
    )


def _stretch(context: int, config: Mapping[str, Any]) -> int:
    """Two scalings of rotary positions lengthen the context."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    kind = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
    if not rope or kind not in ("linear", "yarn") or "factor" not in rope:
        return context
    key = "original_max_position_embeddings"
    original = context if kind == "linear" else config.get(key) or rope.get(key) or context
    check_int(key, original, 1)
    check_number("the rotary scaling's factor", rope["factor"], 0, 1e6, above=True)
    return max(context, int(original * rope["factor"]))
