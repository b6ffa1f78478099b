"""The time from killing a leader to its stream's next token: SmolLM2-135M, with a warm spare.

python -m benchmarks.recovery
"""

import asyncio
import time

import psutil

from elasticllm import AsyncLLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
PARAMS = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)


async def measure(width: int) -> None:
    options = {"device": "cpu", "dtype": "float32", "worker_memory": "1GiB"}
    async with AsyncLLM(MODEL, tensor_parallel_size=width, spares=1, **options) as llm:
        *_, undisturbed = [output async for output in llm.generate(PROMPT, PARAMS)]
        (group,) = (await llm.status())["groups"]
        stream = llm.generate(PROMPT, PARAMS)
        await anext(stream)
        psutil.Process(group["workers"][0]["pid"]).kill()
        killed_at = previous = time.monotonic()
        gaps = []
        async for output in stream:  # noqa: B007
            gaps.append((time.monotonic() - previous, previous := time.monotonic()))
        assert output.outputs[0].token_ids == undisturbed.outputs[0].token_ids
        _, resumed_at = max(gaps)  # a token may have been on its way at the kill
        print(f"width {width}: the next token came {resumed_at - killed_at:.2f} s after the kill")


if __name__ == "__main__":
    for width in (1, 2):
        asyncio.run(measure(width))
