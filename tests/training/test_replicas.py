"""`AsyncLLM` with two groups, tied embeddings and random first weights."""

import asyncio

import pytest
from safetensors.torch import load_file

from elasticllm import AsyncLLM, SamplingParams
from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError
from tests.support.families import save_family
from tests.support.reference import assert_greedy, random_prompts

PROMPTS = random_prompts(0, 6, 5, 30)
EMBEDDING = "transformer.wte.weight"


async def answer(llm, prompt, length=5):
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
    *_, last = [output async for output in llm.generate({"prompt_token_ids": prompt}, params)]
    return list(last.outputs[0].token_ids)


async def test_every_group_takes_whole_weights_and_no_request_is_dropped(tmp_path):
    weights = load_file(save_family(tmp_path, "gpt2") / "model.safetensors")
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "worker_memory": "32MiB"}
    async with AsyncLLM(tmp_path, min_replicas=2, **options) as llm:
        with pytest.raises(InvalidArgumentError, match="would stay random"):
            await llm.load_weights({EMBEDDING: weights[EMBEDDING]})
        with pytest.raises(InvalidArgumentError, match=r"ties lm_head\.weight"):
            await llm.load_weights(weights | {"lm_head.weight": -weights[EMBEDDING]})
        await llm.load_weights(weights | {"lm_head.weight": weights[EMBEDDING]})

        answers = asyncio.gather(*(answer(llm, prompt, 200) for prompt in PROMPTS))
        served = set()
        while len(served) < 2:
            assert not answers.done(), "a group was left out"
            served |= {
                group["name"] for group in (await llm.status())["groups"] if group["running"]
            }
        await llm.sleep(2)
        assert_greedy(tmp_path, PROMPTS, await answers)
        assert await llm.is_sleeping()
        with pytest.raises(FailedPreconditionError, match="asleep"):
            await answer(llm, PROMPTS[0])

        await llm.wake_up()
        *outputs, _ = await asyncio.gather(
            *(answer(llm, prompt) for prompt in PROMPTS), llm.load_weights(tmp_path)
        )
        assert_greedy(tmp_path, PROMPTS, outputs)
        await llm.sleep()
    with pytest.raises(FailedPreconditionError, match="closed"):
        await llm.wake_up()
