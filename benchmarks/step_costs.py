"""Times steps of many sizes on one device, for benchmarks.fit_profile.

python -m benchmarks.step_costs llama-3-8b --out 8b.json    # a shape, with random weights
python -m benchmarks.step_costs HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --out cpu.json
"""

import argparse
import json
import random
from pathlib import Path
from statistics import median

from benchmarks.shapes import SHAPES, write_shape
from elasticllm import LLM, SamplingParams
from elasticllm.simulate.architecture import find_config

# Decodes as (requests, prompt tokens), with the steps to time. Prompts, with the repeats.
DECODES = {
    "cuda": [(n, 16) for n in (1, 8, 32, 64, 128, 256, 512)] + [(8, 4000), (48, 1500), (192, 500)],
    "cpu": [(n, 8) for n in (1, 2, 3, 4, 8, 16, 32, 64)]
    + [(2, 1000), (8, 400), (24, 150), (56, 60)],
}
STEPS = {"cuda": 48, "cpu": 16}
SPREAD = {"cuda": 0, "cpu": 0.8}  # of their lengths: a CPU pays for uneven ones
PROMPTS = {
    "cuda": [1, 16, 128, 512, 1024, 2048, 3072, 4096, 6144, 8000],
    "cpu": [1, 20, 44, 70, 100, 150, 250, 500, 1000],
}
# Added to a prompt's length in each repeat. A CPU builds kernels for a length that is new to it, as
# most are in real traffic.
REPEATS = {"cuda": (0,) * 5, "cpu": (-1, 0, 1)}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=f"a hub name, a folder, or one of {', '.join(SHAPES)}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    parser.add_argument("--out", type=Path, required=True)


def engine_arguments(model: str, device: str, options: dict) -> dict:
    dtype = "bfloat16" if device == "cuda" else "float32"
    arguments = {"model": model, "device": device, "dtype": dtype, "enable_prefix_caching": False}
    if model in SHAPES:
        arguments |= {"model": write_shape(model), "load_format": "dummy"}
    return arguments | options


def prompt(length: int) -> dict:
    return {"prompt_token_ids": random.choices(range(3, 500), k=length)}


def exactly(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def time_decodes(llm: LLM, requests: int, length: int, steps: int, spread: float) -> dict:
    """The last request is the last to start and the first to end, so it sees only full steps."""
    llm.generate(
        [prompt(1)] * requests, exactly(4), use_tqdm=False
    )  # a new size's graph is captured
    lead = 2 + requests * length // 512  # the most steps by which the first one is ahead
    params = [exactly(steps + 1 + lead)] * (requests - 1) + [exactly(steps + 1)]
    lengths = [round(length * (1 + spread * ((2 * n + 1) / requests - 1))) for n in range(requests)]
    last = llm.generate(list(map(prompt, lengths)), params, use_tqdm=False)[-1].metrics
    return {
        "requests": requests,
        "context": sum(lengths) + requests * (steps // 2),
        "seconds": (last.finished_time - last.first_token_time) / steps,
    }


def time_prompt(llm: LLM, length: int, repeats: tuple[int, ...]) -> dict:
    lengths = [length + more for more in repeats] if length > 1 else [1] * 9
    runs = [llm.generate(prompt(n), exactly(1), use_tqdm=False)[0].metrics for n in lengths]
    return {"tokens": length, "seconds": median(m.first_token_time - m.arrival_time for m in runs)}


def main(model: str, device: str, options: dict, out: Path) -> None:
    arguments = engine_arguments(model, device, options)
    config = json.loads(find_config(arguments["model"]).read_bytes())
    with LLM(**arguments, skip_tokenizer_init=True) as llm:
        group, memory = llm.status()["groups"][0], llm.workers[0].memory()
        room = group["kv_blocks_total"] * group["block_size"]
        context = options.get("max_model_len") or config.get("max_position_embeddings", 1024)
        prompts = [time_prompt(llm, n, REPEATS[device]) for n in PROMPTS[device] if n < context]
        decodes = [
            time_decodes(llm, requests, length, STEPS[device], SPREAD[device])
            for requests, length in DECODES[device]
            if length * (1 + SPREAD[device]) + 256 < context and requests * (length + 256) < room
        ]
    raw = {
        "format_version": 1,
        "model": model,
        "config": config,
        "device": device,
        "dtype": arguments["dtype"],
        "memory_bytes": memory.device_total_bytes if device == "cuda" else memory.budget_bytes,
        "kv_blocks": group["kv_blocks_total"],
        "options": options,
        "prompts": prompts,
        "decodes": decodes,
    }
    out.write_text(json.dumps(raw))
    for each in prompts + decodes:
        print(each)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    main(**vars(parser.parse_args()))
