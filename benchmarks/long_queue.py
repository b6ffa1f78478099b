"""How long a split and a merge pause with a short queue and with a long one, on the CPU.

python -m benchmarks.long_queue

The pause is the one that the workers report. The gap is the longest wait between two tokens of a
running request as its client sees it, from the start of the reshape until the queue is back.
"""

import argparse
import asyncio
from itertools import pairwise
from statistics import median

from benchmarks.reshape import Load
from elasticllm import AsyncLLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNNING = 2


async def wait_in_queue(llm: AsyncLLM) -> None:
    params = SamplingParams(max_tokens=None, ignore_eos=True, detokenize=False)
    async for _ in llm.generate({"prompt_token_ids": [7]}, params):
        pass


async def until_queued(llm: AsyncLLM, count: int) -> None:
    while sum(g["waiting"] + g["running"] for g in (await llm.status())["groups"]) < count:  # noqa: ASYNC110
        await asyncio.sleep(0.5)


async def main(model: str, queues: list[int], times: int) -> None:
    async with AsyncLLM(
        model,
        device="cpu",
        worker_memory="1GiB",
        max_tensor_parallel_size=2,
        max_num_seqs=RUNNING,
        autoscale=False,
        spares=1,
        max_workers=2,
        skip_tokenizer_init=True,
    ) as llm:
        await llm.reshape([2])
        load, tasks, pauses = Load(llm, RUNNING, 8), [], {}
        await load.steps(2)
        for count in queues:
            tasks += [asyncio.create_task(wait_in_queue(llm)) for _ in range(count - len(tasks))]
            await until_queued(llm, RUNNING + count)
            results: dict[str, list[tuple[float, float]]] = {"split": [], "merge": []}
            for name, shape in (("split", [1, 1]), ("merge", [2])) * times:
                firsts = [len(each) - 1 for each in load.arrivals]
                report = await llm.reshape(shape)
                await until_queued(llm, RUNNING + count)
                await load.steps(2)
                since = (each[first:] for each, first in zip(load.arrivals, firsts, strict=True))
                gap = max(b - a for each in since for a, b in pairwise(each))
                results[name].append((report.pause_s, gap))
            for name, values in results.items():
                pause, gap = (1000 * median(column) for column in zip(*values, strict=True))
                ratio = pause / pauses.setdefault(name, pause)
                figures = f"pause {pause:.1f} ms ({ratio:.2f} times the first), gap {gap:.0f} ms"
                print(f"{name}, {count} waiting: {figures}", flush=True)
        for task in tasks:
            task.cancel()
        await load.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--queues", type=int, nargs="+", default=[30, 30_000])
    parser.add_argument("--times", type=int, default=5)
    asyncio.run(main(**vars(parser.parse_args())))
