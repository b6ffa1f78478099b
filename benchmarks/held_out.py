"""Runs workloads that no profile is fitted to, for benchmarks.validate to hold the simulator to.

python -m benchmarks.held_out llama-3-8b --trace conv.csv --out real.json
"""

import argparse
import asyncio
import json
import random
import time
from pathlib import Path

from benchmarks.step_costs import add_model_flags, engine_arguments, exactly, prompt
from elasticllm import AsyncLLM
from elasticllm.replay.trace import Row, read_trace
from elasticllm.replay.workload import Workload, scale_trace
from elasticllm.simulate.architecture import find_config, parse_architecture


def batch(requests: int, scale: float, seed: int) -> list[Row]:
    rng = random.Random(seed)
    rows = [Row(0, rng.randint(100, 1500), rng.randint(50, 500)) for _ in range(requests)]
    return list(scale_trace(rows, length_scale=scale).rows)


async def serve(llm: AsyncLLM, rows: list[Row]) -> dict:
    """An open loop. Times count from each row's own time, as the simulator's do."""
    prompts = [prompt(row.input_tokens) for row in rows]
    start = time.time()

    async def one(row: Row, tokens: dict) -> tuple[float, float]:
        due = start + row.arrival_s
        await asyncio.sleep(due - time.time())
        async for output in llm.generate(tokens, exactly(row.output_tokens), delta=True):
            metrics = output.metrics
        return metrics.first_token_time - due, metrics.finished_time - due

    first_token, end_to_end = zip(*await asyncio.gather(*map(one, rows, prompts)), strict=True)
    return {"rows": rows, "first_token": first_token, "end_to_end": end_to_end}


async def main(args: argparse.Namespace) -> None:
    arguments = engine_arguments(args.model, args.device, args.options)
    config = json.loads(find_config(arguments["model"]).read_bytes())
    context = args.options.get("max_model_len") or parse_architecture(args.model, config).context
    workloads = {"batch": batch(args.requests, args.length_scale, seed=1)}
    trace = read_trace(args.trace)
    for speed in args.speeds:
        rows = scale_trace(trace, speed=speed, length_scale=args.length_scale).rows
        workloads[f"trace ×{speed:g}"] = [row for row in rows if row.arrival_s < args.seconds]
    runs = {}
    async with AsyncLLM(**arguments, skip_tokenizer_init=True) as llm:
        warm_up = batch(args.requests // 8, args.length_scale, seed=0)
        await serve(llm, [row._replace(output_tokens=1 + n) for n, row in enumerate(warm_up)])
        for name, rows in workloads.items():
            runs[name] = await serve(llm, list(Workload(rows=rows).fit(context, clip=True).rows))
            print(f"{name}: {len(rows)} requests", flush=True)
        blocks = (await llm.status())["groups"][0]["kv_blocks_total"]
    raw = {"format_version": 1, "model": args.model, "config": config, "options": args.options}
    args.out.write_text(json.dumps(raw | {"kv_blocks": blocks, "runs": runs}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=15, help="of the trace, at each speed")
    parser.add_argument("--speeds", type=float, nargs="*", default=[1])
    parser.add_argument("--requests", type=int, default=300, help="in the batch")
    parser.add_argument("--length-scale", type=float, default=1)
    asyncio.run(main(parser.parse_args()))
