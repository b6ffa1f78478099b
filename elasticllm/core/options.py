"""The engine's options, declared once. Flags, resource fields and the docs follow this list."""

import json
import os
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from elasticllm.core.adapter import (
    DEFAULT_MAX_LORA_RANK,
    DEFAULT_MAX_LORAS,
    MOST_LORA_RANK,
    MOST_LORAS,
    LoraLimits,
)
from elasticllm.core.checks import (
    INT32_MAX,
    check_bool,
    check_choice,
    check_int,
    check_number,
    refuse,
)
from elasticllm.core.sizes import parse_size
from elasticllm.core.speculation import parse_speculation

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
MAX_SWAP_GIB = 16384
LARGEST = {"max_loras": MOST_LORAS, "max_lora_rank": MOST_LORA_RANK}
CHEAP_TOKENS = {"cpu": 16, "cuda": 64}  # A step of this many takes little longer than one of 1.
DEFAULT_MAX_NUM_SEQS = {"cpu": 64, "cuda": 1024}
DEFAULT_MAX_NUM_BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}


def _option(default: Any, text: str, *choices: str) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """All that a worker needs to load a model. Whole-number options are at least 1."""

    model: str = _option(MISSING, "A Hugging Face Hub name, or a folder.")
    revision: str | None = _option(None, "A branch, tag or commit on the hub.")
    tokenizer: str | None = _option(None, "A hub name or folder, if not the model's own.")
    download_dir: str | None = _option(None, "Where hub files are kept, if not in the hub's cache.")
    load_format: str = _option(
        "auto", "dummy makes random weights, and needs only config.json.", "auto", "dummy"
    )
    dtype: str = _option(
        "auto",
        "The type of the weights and the cache. auto is the checkpoint's on a GPU, and float32 on "
        "a CPU.",
        *("auto", "float32", "float16", "bfloat16", *DTYPE_ALIASES),
    )
    quantization: str | None = field(
        default=None,
        metadata={
            "help": "fp8 quantizes a checkpoint's matrices while they load. A quantized checkpoint "
            "needs no option, and accepts the name of its own format.",
            "choices": (),
            "flags": ("-q",),
        },
    )
    kv_cache_dtype: str | None = _option(
        None,
        "fp8 stores the cache in 8 bits, with the checkpoint's scales if it has any. By default, "
        "and with auto, the cache has the type that dtype gives.",
        *("auto", "fp8", "fp8_e4m3"),
    )
    device: str = _option("auto", "auto takes a GPU if there is one.", "auto", "cpu", "cuda")
    num_shards: int | None = _option(
        None,
        "How many pieces the model is cut into, and so the largest width. By default there is "
        "one for each KV head, and newer families have at least 8.",
    )
    max_model_len: int | None = _option(
        None, "The most tokens in a request, prompt and output together. The model's context."
    )
    worker_memory: str | None = _option(
        None, "Each worker's budget for weights and KV cache, such as 640MiB."
    )
    gpu_memory_utilization: float = _option(
        0.9, "The share of a GPU that a worker takes, unless worker_memory is set."
    )
    num_gpu_blocks_override: int | None = _option(
        None, "An upper limit on a group's KV blocks, at every width."
    )
    swap_space: float = _option(
        0.0, "GiB of host memory, for a whole group, in which preempted requests keep their KV."
    )
    max_num_seqs: int | None = _option(
        None, "The most requests in a step. 1024 on a GPU, 64 on a CPU."
    )
    max_num_batched_tokens: int | None = _option(
        None, "The most tokens in a step. 8192 on a GPU, 512 on a CPU."
    )
    enable_prefix_caching: bool = _option(True, "Reuse the KV of prompts that start alike.")
    enforce_eager: bool = _option(False, "Use no CUDA graphs.")
    hf_overrides: str | None = _option(
        None, "A JSON object of settings that replace config.json's."
    )
    speculative_config: str | None = _option(
        None, 'Speculative decoding, as JSON: {"method": "ngram", "num_speculative_tokens": 4}.'
    )
    enable_lora: bool | None = _option(None, "Set memory aside for LoRA adapters, and serve them.")
    max_loras: int | None = _option(
        None, f"With enable_lora, the most adapters in a step. {DEFAULT_MAX_LORAS} by default."
    )
    max_lora_rank: int | None = _option(
        None, f"With enable_lora, an adapter's highest rank. {DEFAULT_MAX_LORA_RANK} by default."
    )
    use_mac: bool = _option(True, "Use the memory of a memory-as-context checkpoint.")

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_cache_dtype in ("fp8", "fp8_e4m3")

    @property
    def lora(self) -> LoraLimits | None:
        slots, rank = self.max_loras or DEFAULT_MAX_LORAS, self.max_lora_rank
        limits = LoraLimits(slots=slots, max_rank=rank or DEFAULT_MAX_LORA_RANK)
        return limits if self.enable_lora else None

    @property
    def source(self) -> tuple[str, str | None]:
        """What a pinned hub commit was resolved from."""
        return self.model, self.revision

    def step_tokens(self, device: str) -> int:
        return self.max_num_batched_tokens or DEFAULT_MAX_NUM_BATCHED_TOKENS[device]

    def seats(self, device: str) -> int:
        """Return how many requests a step can have. Each takes at least one of its tokens."""
        return min(self.step_tokens(device), self.max_num_seqs or DEFAULT_MAX_NUM_SEQS[device])

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value = option.name, getattr(self, option.name)
            if value is None and option.default is None:
                continue
            if option.type in (bool, bool | None):
                check_bool(name, value)
            elif name == "swap_space":
                check_number(name, value, 0, MAX_SWAP_GIB)
            elif option.type is float:
                check_number(name, value, 0, 1, above=True)
            elif option.type == int | None:
                check_int(name, value, 1, LARGEST.get(name, INT32_MAX))
            else:
                object.__setattr__(self, name, _as_text(name, value))
                if choices := option.metadata["choices"]:
                    check_choice(name, getattr(self, name), choices)
        object.__setattr__(self, "enable_lora", self.enable_lora or None)  # Off has one spelling.
        if self.worker_memory is not None:
            parse_size("worker_memory", self.worker_memory)
        if self.speculative_config is not None:
            parse_speculation(self.speculative_config)
        if self.hf_overrides is not None and not _is_json_object(self.hf_overrides):
            refuse("hf_overrides", "a JSON object", self.hf_overrides)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _as_text(name: str, value: object) -> str:
    """Take the spellings that Python callers use: a Path, a torch.dtype, a count of bytes."""
    if name == "dtype":
        return str(value).removeprefix("torch.")
    if name in ("hf_overrides", "speculative_config") and isinstance(value, dict):
        return json.dumps(value, default=str)
    if isinstance(value, os.PathLike) or (name == "worker_memory" and isinstance(value, int)):
        return str(value)
    if not isinstance(value, str) or not value:
        refuse(name, "a string that is not empty", value)
    return value
