"""Turns engine options into a model with reserved memory, and fills shards from its checkpoint."""

import hashlib
import json
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from elasticllm.core.errors import InvalidArgumentError, UnavailableError
from elasticllm.core.model.config import with_overrides
from elasticllm.core.model.description import ModelDescription
from elasticllm.core.model.drafters import PREFIX
from elasticllm.core.model.families import describe, has_family
from elasticllm.core.model.memory_as_context import has_memory, with_memory, without_memory
from elasticllm.core.model.parts import Attention
from elasticllm.core.model.quant.methods import MODELOPT_FILE, with_modelopt_file
from elasticllm.core.model.sizing import Sizing
from elasticllm.core.options import DTYPE_ALIASES, EngineOptions
from elasticllm.core.overlay import Overlay
from elasticllm.core.stats import BORROWED_LAYERS
from elasticllm.version import __version__
from elasticllm_worker.device import Device
from elasticllm_worker.kernels import kernels_for
from elasticllm_worker.layers.rotary import rotary_table
from elasticllm_worker.loading.checkpoint import Checkpoint
from elasticllm_worker.loading.drafter import DrafterFiles
from elasticllm_worker.loading.origins import Origins
from elasticllm_worker.loading.pieces import join_pieces
from elasticllm_worker.loading.repository import Repository
from elasticllm_worker.memory.adapters import AdapterSlots
from elasticllm_worker.memory.budget import check_swap_space, choose_budget, find_overhead
from elasticllm_worker.memory.store import ShardStore
from elasticllm_worker.quant.products import products_for

logger = logging.getLogger(__name__)


class LoadedModel:
    """What stays the same from LoadModel to Unload, whichever shards are held."""

    def __init__(self, options: EngineOptions, device: Device, limit: int | None = None) -> None:
        self.options, self.device = options, device
        self.kernels = kernels_for(device.torch)
        self.products = products_for(self.kernels, device.torch)
        self.repository = Repository(options.model, options.revision, options.download_dir)
        config = with_overrides(self.repository.read_json("config.json"), options.hf_overrides)
        if not config.get("quantization_config"):
            # Few models have this file, and a cached model must load even when the hub is down.
            with suppress(UnavailableError):
                modelopt = self.repository.read_json(MODELOPT_FILE, required=False)
                config = with_modelopt_file(config, modelopt)
        model = self._describe(config)
        generation = self.repository.read_json("generation_config.json", required=False)
        check_swap_space(options)
        self._drafter_files = DrafterFiles(options, self.repository, model)
        sizing = Sizing(
            model,
            options,
            device=device.torch.type,
            dtype=_choose_dtype(options.dtype, model, device),
            eos_token_ids=_eos_token_ids(model, config, generation),
            draft_model=self._drafter_files.draft_model,
        )
        self.drafter = sizing.drafter
        self.description = model = sizing.model
        self.sharding, self.cache_plan, self.limits = (
            sizing.sharding,
            sizing.cache_plan,
            sizing.limits,
        )
        self.pieces = [(p, piece) for p in sizing.params for piece in self.sharding.pieces(p)]
        budget = choose_budget(options, device, sizing, limit is not None)
        footprint = sizing.footprint(page=device.page_size, budget=budget)
        self.origins = Origins(options, self.repository, model, self.sharding)
        self._facts = [config, sizing.dtype, self.sharding.num_shards, model.prompt_start]
        # These are added only where they apply, so other models keep their identity.
        if model.quantization:
            self._facts.append(model.quantization.names[0])
        if options.has_fp8_cache:
            self._facts.append(self.cache_plan.kv_dtype)
        if self.drafter:
            self._facts += self._drafter_files.locate(self.drafter, self.sharding)
        self.info = replace(
            sizing.info(footprint, model_id=self._identify(), revision=self.repository.revision),
            model_type=config.get("model_type", ""),
            generation_config=json.dumps(generation),
            fixed_bytes=footprint.fixed_bytes,
            block_bytes=sizing.block_bytes,
            overhead_bytes=find_overhead(options, device, sizing),
        )
        footprint.limit(limit)
        attentions = [
            *model.parts(Attention),
            *(self.drafter.parts(Attention) if self.drafter else ()),
        ]
        self.rotaries = {
            rotary: rotary_table(rotary, self.limits.max_model_len).to(device.torch)
            for rotary in {attention.rotary for attention in attentions}
            if rotary
        }
        self.store = ShardStore(device, footprint, sizing.dtype, self.limits.swap_blocks)
        self.adapters = AdapterSlots(self.store, sizing.adapters) if sizing.adapters else None

    @property
    def settings(self) -> str:
        """What the members of a group must share, beside the model, to run the same steps."""
        return f"{__version__} on {self.info.device}, {self.limits}, {self.options.enforce_eager=}"

    def _describe(self, config: dict[str, Any]) -> ModelDescription:
        if not has_family(config):
            from elasticllm_worker.loading.borrowed import describe_borrowed

            model = describe_borrowed(config)
            logger.warning("%s: %s", self.options.model, BORROWED_LAYERS)
            return model
        model = describe(config)
        if not self.options.use_mac:
            return without_memory(model)
        if not has_memory(config):
            return model
        if self.options.load_format == "dummy":
            raise InvalidArgumentError(
                "the memory of a memory-as-context model is sized by its checkpoint: with "
                "load_format dummy, set use_mac to false"
            )
        return with_memory(model, Checkpoint(self.repository).shape_of)

    def _identify(self) -> str:
        facts = [*self._facts, self.origins.fingerprint]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    def check_shards(self, shards: Collection[int]) -> None:
        if len(set(shards)) < len(shards) or not set(shards) <= set(self.sharding.all_shards):
            raise InvalidArgumentError(
                f"shards must be distinct ids from 0 to {self.info.num_shards - 1}, not "
                f"{list(shards)!s:.200}"
            )

    def use(self, overlays: Sequence[Overlay]) -> set[str]:
        """Become the model with these updates. Return the keys that held shards must read anew."""
        outdated = self.origins.use(overlays)
        self.info = replace(self.info, model_id=self._identify())
        return outdated

    def read_shards(self, shards: Collection[int]) -> None:
        lacks_common = not self.store.shards
        with self.store.filling(shards):
            self.fill(shards, None, common=lacks_common)

    def fill(self, shards: Collection[int], keys: Collection[str] | None, *, common: bool) -> None:
        """Read these tensors, or all, into mapped shards.

        Without `common`, it leaves alone what they have in common with the shards already held.
        """
        wanted, held = set(shards), frozenset() if common else self.store.shards
        pieces = [
            (param, rows)
            for param, (rows, owners) in self.pieces
            if not wanted.isdisjoint(owners) and held.isdisjoint(owners)
        ]
        if self.options.load_format != "dummy":  # Random weights are seeded piece by piece.
            pieces = join_pieces(pieces, self.info.dtype)
        # The drafter is small, so a fault in its files shows before the long read.
        readers = {False: self.origins.reading(keys)}
        if self.drafter and keys is None:
            readers = {True: self._drafter_files.reading()} | readers
        for is_drafter, reader in readers.items():
            with reader as read:
                for param, rows in pieces:
                    if param.name.startswith(PREFIX) == is_drafter:
                        read(param, rows, self.store.weight(param, rows))


def _choose_dtype(asked: str, model: ModelDescription, device: Device) -> str:
    if asked != "auto":
        return DTYPE_ALIASES.get(asked, asked)
    if device.torch.type != "cuda":
        return "float32"
    saved = str(model.config.get("dtype") or model.config.get("torch_dtype"))
    return saved if saved in ("float32", "float16", "bfloat16") else model.usual_dtype


def _eos_token_ids(model: ModelDescription, *files: dict[str, Any]) -> tuple[int, ...]:
    listed = (each.get("eos_token_id") for each in (model.config.values, *files))
    named = (token for ids in listed for token in (ids if isinstance(ids, list) else [ids]))
    vocab = model.vocabulary.axis.size
    return tuple(
        sorted({token for token in named if isinstance(token, int) and 0 <= token < vocab})
    )
