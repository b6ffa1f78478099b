"""How ElasticLLM and vLLM spread tokens over experts, each with its own random weights.

python -m benchmarks.expert_spread [qwen3-30b-a3b] [gpt-oss-20b] [--engines elasticllm]

A step reads only the experts that its tokens chose, so two engines' speeds can be compared only
if these figures are alike. Both run without CUDA graphs here, so that their routers can be watched.
"""

import argparse
import random
from collections.abc import Callable
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import engines
from benchmarks.engines import PROMPT_TOKENS, Figure
from benchmarks.shapes import SHAPES, write_shape

WITH_EXPERTS = [name for name, shape in SHAPES.items() if "num_experts_per_tok" in shape]
REQUESTS, PROMPT, DECODES = 64, 128, 32
LAYERS = 6  # With such small weights a layer hardly changes its input, so all layers route alike.

Note = Callable[[Tensor], None]  # It takes one layer's choices in one step, as [token, top_k].


def watch_vllm(folder: str, prompts: list[list[int]], note: Note, top_k: int) -> None:
    """Its own record of routed experts is all zeros where one kernel routes and computes."""
    from vllm import SamplingParams

    def on_logits(router: Any, inputs: Any, output: Any) -> None:
        note((output[0] if isinstance(output, tuple) else output).topk(top_k).indices)

    def watch(model: torch.nn.Module) -> None:
        for name, module in model.named_modules():
            if name.endswith((".gate", ".router")):
                module.register_forward_hook(on_logits)

    llm = engines.load("vllm", folder, enforce_eager=True, **engines.SHARING_VLLM)
    llm.apply_model(watch)
    params = SamplingParams(
        temperature=0, max_tokens=1 + DECODES, ignore_eos=True, detokenize=False
    )
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def watch_ours(folder: str, prompts: list[list[int]], note: Note, options: dict[str, Any]) -> None:
    """This takes a worker's steps in this process. Every request keeps its own blocks."""
    from elasticllm.core.cache.blocks import BLOCK_SIZE, blocks_for
    from elasticllm.core.options import EngineOptions
    from elasticllm.core.scheduling.step import StepPlan
    from elasticllm_worker.collectives import Communicator
    from elasticllm_worker.device import open_device
    from elasticllm_worker.engine.runner import Runner
    from elasticllm_worker.loading.model import LoadedModel

    tokens, count = np.array(prompts, np.int32), len(prompts)
    usual = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "enforce_eager": True}
    usual |= {"max_model_len": engines.MAX_MODEL_LEN, "max_num_batched_tokens": tokens.size}
    settings = EngineOptions(model=folder, **usual | options)
    model = LoadedModel(settings, open_device(settings.device, 0))
    route = model.kernels.route

    def watched_route(*arguments: Any) -> Any:
        note((routing := route(*arguments)).experts)
        return routing

    model.kernels.route = watched_route
    shards, length = range(model.info.num_shards), tokens.shape[1]
    tables = count * model.limits.cache.kv_tables
    blocks = blocks_for(length + DECODES, BLOCK_SIZE)
    model.read_shards(shards)
    model.store.hold(shards, tables * blocks)
    runner = Runner(model, [shards], 0, Communicator(), model.store.bank)
    for step in range(1 + DECODES):
        plan = StepPlan(
            token_ids=tokens.ravel(),
            query_lens=np.full(count, tokens.shape[1], np.int32),
            seq_lens=np.full(count, length + step, np.int32),
            table_starts=np.arange(0, tables * blocks, blocks, np.int32),
            block_table=np.arange(tables * blocks, dtype=np.int32),
            logit_rows=np.arange(tokens.size, dtype=np.int32),  # The last layer then routes all.
        )
        logits = runner.forward(plan).unflatten(0, tokens.shape)[:, -1]
        tokens = logits.argmax(1, keepdim=True).int().cpu().numpy()


def measure(engine: str, shape: str, tiny: bool) -> dict[str, Figure]:
    rng, count = random.Random(1), 8 if tiny else REQUESTS
    prompts = [rng.choices(PROMPT_TOKENS, k=PROMPT) for _ in range(count)]
    steps: dict[str, list[Tensor]] = {"prompts": [], "decodes": []}

    def note(choices: Tensor) -> None:
        shares = choices.flatten().long().bincount().cpu() / len(choices)
        steps["prompts" if len(choices) > count else "decodes"].append(shares)

    folder = write_shape(shape, tiny=tiny, layers=None if tiny else LAYERS)
    with torch.no_grad():
        if engine == "vllm":
            watch_vllm(folder, prompts, note, SHAPES[shape]["num_experts_per_tok"])
        else:
            watch_ours(
                folder, prompts, note, engines.ON_CPU if tiny else {"worker_memory": "12GiB"}
            )
    figures = {}
    for kind, seen in steps.items():
        if not seen:
            raise RuntimeError(f"no router of {engine} was seen to run for {kind}")
        used = mean(shares.count_nonzero().item() for shares in seen)
        busiest = mean(shares.max().item() for shares in seen)
        figures[f"{kind}: a layer uses"] = Figure(used, "experts", "")
        figures[f"{kind}: the busiest expert has"] = Figure(100 * busiest, "% of tokens", "")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", default=WITH_EXPERTS)
    engines.add_engine_flags(parser)
    flags = parser.parse_args()
    if unknown := set(flags.shapes) - set(WITH_EXPERTS):
        parser.error(f"choose from {', '.join(WITH_EXPERTS)}, and not {', '.join(unknown)}")
    table = engines.Table(flags.results)
    for shape in flags.shapes:
        for engine in flags.engines:
            figures = engines.call_apart(
                engines.python_for(engine, flags),
                "benchmarks.expert_spread:measure",
                *(engine, shape, flags.tiny),
                environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},  # Its model must be at hand.
            )
            table.add(f"{shape}, experts", engine, figures)
        table.show(f"{shape}, experts")


if __name__ == "__main__":
    main()
