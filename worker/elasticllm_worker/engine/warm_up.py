"""Compiles and loads every kernel at LoadModel, so that no request or reshape waits for that."""

from dataclasses import replace

import numpy as np

from elasticllm.core.cache.blocks import blocks_for
from elasticllm.core.cache.shape import CacheShape
from elasticllm.core.layout import split_evenly
from elasticllm.core.request import Request, SamplingParams
from elasticllm.core.scheduling.batching import Row
from elasticllm.core.scheduling.scheduler import SchedulerConfig
from elasticllm.core.scheduling.sequence import Sequence
from elasticllm.core.scheduling.step import PlanKind, StepPlan
from elasticllm_worker.collectives import Communicator
from elasticllm_worker.engine.runner import Runner
from elasticllm_worker.engine.sampler import Sampler
from elasticllm_worker.kernels import BLOCK_SIZE
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.memory.adapters import AdapterWeights

_SETTINGS = (SamplingParams(temperature=0), SamplingParams(top_p=0.9))


def warm_up(model: LoadedModel) -> None:
    """On the engine thread, before any shard is held. It runs on whatever fresh pages contain."""
    sizes, limits = model.kernels.warm_up_sizes, model.limits
    if model.description.quantization or getattr(model.drafter, "quantization", None):
        sizes += model.products.warm_up_sizes
    if not sizes or model.description.borrowed:  # Those are checked once they have weights.
        return
    model.store.hold([0], 1)
    runner = Runner(model, [range(1)], 0, Communicator(), model.store.bank)
    if model.options.has_fp8_cache:  # A long prompt has kernels of its own, but never in a graph.
        sizes += (runner.graph_shapes.most_tokens + 1,)
    # The largest graph comes before the others, which then fit in its memory.
    counts = {runner.graph_shapes.most_tokens}
    counts |= {min(size, limits.max_num_batched_tokens) for size in sizes}
    try:
        for lengths in [*(_lengths(count, limits) for count in sorted(counts)[::-1]), (1,)]:
            logits = runner.forward(plan := _plan(lengths, limits.cache))
            if model.adapters:  # These steps have kernels of their own, which any adapter runs.
                version = np.ones(2, dtype="<i4")
                model.adapters.library.add(AdapterWeights(version.tobytes().hex(), {}))
                runner.forward(replace(plan, adapters=np.tile(version, len(lengths))))
            if model.drafter:
                runner.draft(replace(_plan(lengths, CacheShape()), kind=PlanKind.DRAFTS))
        logits = logits.new_zeros(1, model.info.vocab_size)
        for params in _SETTINGS:
            sequence = Sequence(Request(request_id="", prompt_token_ids=[0], params=params), 0)
            Sampler(model).sample(logits, [Row(sequence, 1)], runner.sampled)
    finally:
        model.device.wait()
        runner.close()
        model.store.hold((), 0)


def _lengths(tokens: int, limits: SchedulerConfig) -> tuple[int, ...]:
    count = blocks_for(tokens, limits.max_model_len)
    return tuple(map(len, split_evenly(tokens, count)))[: limits.max_num_seqs]


def _plan(lengths: tuple[int, ...], cache: CacheShape) -> StepPlan:
    """New sequences of these lengths, all in block 0."""
    lens = np.array(lengths, dtype=np.int32)
    return StepPlan(
        token_ids=np.zeros(sum(lengths), dtype=np.int32),
        query_lens=lens,
        seq_lens=lens,
        table_starts=np.zeros(cache.kv_tables * len(lens), dtype=np.int32),
        state_starts=np.zeros(len(lens) if cache.state_blocks else 0, dtype=np.int32),
        block_table=np.zeros(
            max(blocks_for(max(lengths), BLOCK_SIZE), cache.state_blocks), dtype=np.int32
        ),
        logit_rows=np.cumsum(lens, dtype=np.int32) - 1,
    )
