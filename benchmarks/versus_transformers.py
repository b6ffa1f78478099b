"""SmolLM2-135M in float32 on the CPU, against `transformers.generate` on the same cores.

python -m benchmarks.versus_transformers
"""

import random
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from elasticllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Requests = list[tuple[list[int], int]]  # a prompt, and how many tokens to generate
Run = Callable[[Requests], None]

_rng = random.Random(0)
BATCH: Requests = [
    (_rng.choices(range(49_000), k=_rng.randint(16, 256)), _rng.randint(16, 128)) for _ in range(24)
]
SINGLE: Requests = [(_rng.choices(range(49_000), k=64), 64)]


def seconds(runs: list[Run], requests: Requests, repeats: int = 1) -> list[float]:
    """The median time of each. They take turns, since a shared machine's speed drifts."""
    for run in runs:
        run([(prompt[:8], 2) for prompt, _ in requests])
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run(requests)
            taken.append(time.perf_counter() - start)
        latest = ", ".join(f"{taken[-1]:.2f} s" for taken in times)
        print(f"{len(requests)} requests: {latest}", file=sys.stderr, flush=True)
    return [median(taken) for taken in times]


def with_transformers() -> Run:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def run(requests: Requests) -> None:
        width, count = max(len(p) for p, _ in requests), max(n for _, n in requests)
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in requests])
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids.clamp(min=0), attention_mask=ids >= 0, do_sample=False, **lengths)

    return run


def with_ours(llm: LLM) -> Run:
    def run(requests: Requests) -> None:
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        fixed = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        params = [SamplingParams(max_tokens=count, **fixed) for _, count in requests]
        llm.generate(prompts, params, use_tqdm=False)

    return run


if __name__ == "__main__":
    options = {"device": "cpu", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    with LLM(MODEL, max_tensor_parallel_size=2, autoscale=False, **options) as llm:
        ours, theirs = with_ours(llm), with_transformers()
        single, their_single = seconds([ours, theirs], SINGLE, 3)
        their_batch, batch = seconds([theirs, ours], BATCH)
        llm.reshape(2)
        (wide,) = seconds([ours], BATCH)
    print(f"24 requests: {batch:.1f} s against {their_batch:.1f} s, {their_batch / batch:.2f}×")
    print(f"one request: {single:.2f} s against {their_single:.2f} s, {their_single / single:.2f}×")
    print(f"24 requests at width 2: {wide:.1f} s, {batch / wide:.0%} of the speed at width 1")
