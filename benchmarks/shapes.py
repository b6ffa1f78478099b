"""Models for `load_format="dummy"`: the published sizes, and no weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

_LLAMA_3 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
_LLAMA_3_8B = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_LLAMA_3_1_ROPE = {
    "rope_type": "llama3",
    "original_max_position_embeddings": 8192,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_QWEN3 = {
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_QWEN3_32B = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
    "activation_scheme": "dynamic",
}
_AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128, "zero_point": True}
_GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "original_max_position_embeddings": 4096}
    | {"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "quantization_config": {"quant_method": "mxfp4"},
}
_QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",  # Without this, vLLM would keep the states in 16 bits.
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
SHAPES = {
    "llama-3-8b": _LLAMA_3_8B,
    "llama-3.1-8b": _LLAMA_3_8B
    | {"max_position_embeddings": 131072, "rope_scaling": _LLAMA_3_1_ROPE},
    "llama-3-70b": _LLAMA_3
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    | {"num_attention_heads": 64},
    "llama-3.2-1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True},
    "llama-3.2-3b": _LLAMA_3
    | {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    | {"num_attention_heads": 24, "tie_word_embeddings": True},
    "qwen3-32b": _QWEN3_32B,
    "qwen3-32b-fp8": _QWEN3_32B | {"quantization_config": _BLOCK_FP8},
    "qwen3-32b-awq": _QWEN3_32B | {"quantization_config": _AWQ},
    "qwen3-30b-a3b": _QWEN3
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    | {"num_attention_heads": 32, "num_key_value_heads": 4},
    "gpt-oss-20b": _GPT_OSS_20B,
    "qwen3.5-27b": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": _QWEN3_5_27B,
        "vision_config": {"out_hidden_size": 5120, "deepstack_visual_indexes": []},
    },
    # With 24 of its 64 layers, two workers fit on one GPU.
    "qwen3.5-27b-cut": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 8192,
    },
    "opt-6.7b": {
        "architectures": ["OPTForCausalLM"],
        "model_type": "opt",
        "hidden_size": 4096,
        "word_embed_proj_dim": 4096,
        "ffn_dim": 16384,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 50272,
        "max_position_embeddings": 4608,  # the real one's 2048 is too short for W3 and W4
    },
}
# These sizes let a CPU try a benchmark within seconds.
_TINY = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128),
    **dict.fromkeys(("word_embed_proj_dim", "ffn_dim"), 128),
    **dict.fromkeys(("num_hidden_layers", "full_attention_interval"), 2),
    **dict.fromkeys(("num_attention_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads"), 1),
}


def config_of(name: str, *, tiny: bool = False) -> dict[str, Any]:
    return _shrunk(SHAPES[name]) if tiny else SHAPES[name]


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _shrunk(value) if key == "text_config" else _TINY.get(key, value)
        for key, value in config.items()
    }


def write_shape(name: str, *, tiny: bool = False, layers: int | None = None) -> str:
    """Return the model's folder. It is always the same one, so that compile caches find it."""
    config = config_of(name, tiny=tiny)
    if layers:
        config, name = config | {"num_hidden_layers": layers}, f"{name}-{layers}-layers"
    folder = Path(tempfile.gettempdir()) / f"elasticllm-{'tiny' if tiny else 'shape'}-{name}"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
