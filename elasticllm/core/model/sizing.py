"""What follows from a model and the engine's options: shards, limits, and blocks at each width."""

from dataclasses import replace

from elasticllm.core.cache.blocks import BLOCK_SIZE
from elasticllm.core.errors import DoesNotFitError, InvalidArgumentError
from elasticllm.core.model.adapter_layout import AdapterLayout
from elasticllm.core.model.cache_plan import CachePlan
from elasticllm.core.model.description import ModelDescription
from elasticllm.core.model.drafters import MtpHead, beside, kv_caches, mtp_head
from elasticllm.core.model.footprint import Footprint
from elasticllm.core.model.params import ITEM_BYTES
from elasticllm.core.model.parts import DeltaNet
from elasticllm.core.model.quant.apply import quantize, quantize_drafter
from elasticllm.core.model.quant.methods import choose_quantization
from elasticllm.core.model.sharding import Sharding
from elasticllm.core.options import CHEAP_TOKENS, EngineOptions
from elasticllm.core.scheduling.batching import SAMPLED_AT_ONCE
from elasticllm.core.scheduling.scheduler import SchedulerConfig
from elasticllm.core.sizes import format_size
from elasticllm.core.speculation import parse_speculation
from elasticllm.core.stats import ModelInfo


class Sizing:
    def __init__(
        self,
        model: ModelDescription,
        options: EngineOptions,
        *,
        device: str,
        dtype: str,
        eos_token_ids: tuple[int, ...] = (),
        draft_model: ModelDescription | None = None,
    ) -> None:
        text = options.speculative_config
        self._speculation = parse_speculation(text) if text else None
        head = mtp_head(model) if self._speculation and self._speculation.method == "mtp" else None
        self.model = model = quantize(model, options)
        self._options, self._device, self.dtype = options, device, dtype
        self.adapters = AdapterLayout(model, options.lora) if options.lora else None
        self.sharding = Sharding(model, options.num_shards)
        self.drafter: ModelDescription | MtpHead | None = None
        if head:
            self.drafter = quantize_drafter(head, model, options, self.sharding)
        elif draft_model:
            self.drafter = self._fit_in(draft_model)
        self.params = model.params() + (self.drafter.params() if self.drafter else [])
        self.weight_bytes = sum(param.size(dtype) for param in self.params)
        kv_dtype = "float8_e4m3fn" if options.has_fp8_cache else dtype
        self.cache_plan = CachePlan(
            model, self.sharding, dtype=dtype, kv_dtype=kv_dtype, drafter=kv_caches(self.drafter)
        )
        self.block_bytes = self.cache_plan.lanes * self.cache_plan.block_bytes
        self.limits = self._limits(eos_token_ids)

    def _fit_in(self, draft: ModelDescription) -> ModelDescription:
        settings = self._speculation
        assert settings
        longest = min(draft.context, settings.max_model_len or draft.context)
        self._speculation = replace(settings, max_model_len=longest)
        quantization = choose_quantization(draft.quantization, settings.quantization)
        draft = beside(self.model, replace(draft, quantization=quantization))
        return quantize_drafter(draft, draft, self._options, self.sharding)

    def _limits(self, eos_token_ids: tuple[int, ...]) -> SchedulerConfig:
        options, model = self._options, self.model
        context = model.context - model.prompt_start
        if (options.max_model_len or 0) > context:
            raise InvalidArgumentError(
                f"max_model_len is {options.max_model_len}, but the model's context is {context}: "
                "ask for at most that"
            )
        tokens = options.step_tokens(self._device)
        return SchedulerConfig(
            cache=self.cache_plan.shape(tokens),
            max_num_seqs=options.seats(self._device),
            max_num_batched_tokens=tokens,
            max_model_len=model.prompt_start + (options.max_model_len or context),
            eos_token_ids=eos_token_ids,
            speculation=self._speculation,
            cheap_tokens=CHEAP_TOKENS[self._device],
            lora=options.lora,
            enable_prefix_caching=options.enable_prefix_caching,
            swap_blocks=int(options.swap_space * 2**30) // self.block_bytes,
        )

    def gpu_budget(self, gpu_bytes: int) -> int:
        """Return what is left for weights and cache, once the largest step has its activations.

        The part beyond `gpu_memory_utilization` is for the CUDA context, graphs and communicators.
        """
        model, limits, item = self.model, self.limits, ITEM_BYTES[self.dtype]
        activations = limits.max_num_batched_tokens * (model.activations + 4 * model.hidden) * item
        # The logits come after the activations, and reuse their memory.
        rows = limits.max_num_seqs
        logits = model.vocabulary.axis.size * (rows * item + min(rows, SAMPLED_AT_ONCE) * 8)
        share = int(gpu_bytes * self._options.gpu_memory_utilization)
        return max(0, share - max(activations, logits) - self._kept_for_drafts() * item)

    def _kept_for_drafts(self) -> int:
        """Return the values that speculation keeps between passes, in two epochs at once."""
        limits, nets = self.limits, self.model.parts(DeltaNet) if self._speculation else ()
        projections = (product.weight for net in nets for product in (net.qkvz, net.ba))
        kept = limits.cheap_tokens * sum(each.units * each.unit_shape[0] for each in projections)
        if isinstance(self.drafter, MtpHead):
            kept += limits.max_num_batched_tokens * self.model.hidden
        return 2 * kept

    def footprint(self, *, page: int, budget: int) -> Footprint:
        return Footprint(
            params=[*self.params, self.adapters.slots] if self.adapters else self.params,
            dtype=self.dtype,
            sharding=self.sharding,
            cache_plan=self.cache_plan,
            page=page,
            budget=budget,
            max_blocks=self._options.num_gpu_blocks_override,
        )

    def info(self, footprint: Footprint, *, model_id: str, revision: str = "") -> ModelInfo:
        shards, cache = self.sharding.num_shards, self.limits.cache
        by_width = (footprint.kv_blocks_at_width(width) for width in range(1, shards + 1))
        # A cache that cannot hold one request's state is no cache.
        blocks = tuple(count if cache.tokens_fitting(count) else 0 for count in by_width)
        if not blocks[-1]:
            raise DoesNotFitError(
                f"the model's {format_size(self.weight_bytes)} of weights leave no room for a KV "
                f"cache even on {shards} workers of {format_size(footprint.budget)} each: give "
                "them more memory"
            )
        return ModelInfo(
            model_id=model_id,
            name=self._options.model,
            revision=revision,
            dtype=self.dtype,
            device=self._device,
            num_shards=shards,
            max_model_len=self.limits.max_model_len - self.model.prompt_start,
            vocab_size=self.model.vocabulary.axis.size,
            block_size=BLOCK_SIZE,
            eos_token_ids=self.limits.eos_token_ids,
            kv_blocks_by_width=blocks,
            weight_bytes=self.weight_bytes,
            memory_rows=self.model.prompt_start,
            cache=cache,
            cache_lanes=self.cache_plan.lanes,
            state_bytes=cache.state_blocks * self.block_bytes,
            max_loras=self.limits.lora.slots if self.limits.lora else 0,
            borrows_layers=bool(self.model.borrowed),
        )
