"""Streams that never let up, each compared with an undisturbed run of the same request."""

import asyncio
import random
from itertools import cycle

from elasticllm.core.adapter import Adapter
from elasticllm.core.request import SamplingParams
from elasticllm.core.structured import StructuredOutputsParams
from tests.chaos.faults import POISON, SLOW
from tests.support.families import save_family
from tests.support.mock_worker import byte_tokenizer_files

STREAMS = 4
REQUESTS = 24
NEVER = {POISON: -100, SLOW: -100}
SCHEMA = {"type": "array", "items": {"enum": ["north", "south", 12.5, None]}, "minItems": 6}
THINKING = 'start: "<think>" /[a-z ]{4,16}/ "</think>" @answer'


def save_model(folder, family="llama"):
    """The tiny checkpoint with a tokenizer of bytes, for stop strings."""
    save_family(folder, family, vocab_size=SLOW + 1, bos_token_id=256, eos_token_id=257)
    for name, data in byte_tokenizer_files().items():
        (folder / name).write_bytes(data)
    return folder


def _make_request(rng):
    """Some prompts begin alike, and some take several steps to prefill."""
    prompt = [7] * rng.choice([0, 40]) + rng.choices(range(256), k=rng.randint(1, 100))
    fields = rng.choice([{"temperature": 0}, {"seed": rng.getrandbits(32), "top_k": 40}])
    fields |= rng.choice(
        [{}, {"repetition_penalty": 1.3}, {"presence_penalty": 0.8, "frequency_penalty": 0.4}]
    )
    frame = THINKING if len(prompt) % 2 else None
    grammar = {"structured_outputs": StructuredOutputsParams(json=SCHEMA, frame=frame)}
    fields |= grammar if rng.random() < 0.25 else {"ignore_eos": True}
    params = SamplingParams(max_tokens=rng.randint(20, 70), logit_bias=NEVER, **fields)
    return {"prompt_token_ids": prompt}, params


class Load:
    def __init__(self, client, folders=()):
        """The requests take turns with the base model and the LoRA adapters in `folders`."""
        self._folders = folders
        self.finished, self.tokens = 0, [0] * STREAMS
        self._client, self._stopping = client, False
        rng = random.Random(0)  # the same in every run: no two top scores of these are a near tie
        self._requests = [_make_request(rng) for _ in range(REQUESTS)]

    def make_guessable(self):
        """A drafter with random weights is right only where there are few tokens to choose from."""
        for _, params in self._requests[1::2]:
            if not params.structured_outputs:
                params.logit_bias = NEVER | {ord("a"): 40, ord("b"): 38}

    async def rehearse(self):
        """Learn the right answers. Some requests get a stop string out of their own."""
        sources = (Adapter(name=folder.name, path=str(folder)) for folder in self._folders)
        adapters = cycle([None, *[await self._client.check_adapter(each) for each in sources]])
        self._requests = [(*request, next(adapters)) for request in self._requests]
        answers = await asyncio.gather(*(self._ask(request) for request in self._requests))
        for (_, params, _), (text, *_) in zip(self._requests[::2], answers[::2], strict=True):
            if not params.structured_outputs:
                params.stop = [text[len(text) * 2 // 3 :][:3]]
        self._answers = await asyncio.gather(*(self._ask(request) for request in self._requests))
        assert {reason for *_, reason in self._answers} == {"stop", "length"}
        assert any("</think>[" in text for text, *_ in self._answers)

    async def run(self):
        async with asyncio.TaskGroup() as streams:
            for stream in range(STREAMS):
                streams.create_task(self._stream(stream))

    def stop(self):
        self._stopping = True

    async def _stream(self, stream):
        rng = random.Random(stream)
        while not self._stopping:
            await self._check(rng.randrange(REQUESTS), stream)

    async def burst(self, rng, count):
        await asyncio.gather(*map(self._check, rng.sample(range(REQUESTS), count)))

    async def _check(self, number, stream=0):
        answer = await self._ask(self._requests[number], stream)
        assert answer == self._answers[number], f"{answer} is not {self._answers[number]}"
        self.finished += 1

    async def prefill(self, token):
        await self._ask(({"prompt_token_ids": [token]}, SamplingParams(max_tokens=1), None))

    async def _ask(self, request, stream=0):
        """Put the answer together from its pieces, as a caller would."""
        prompt, params, adapter = request
        text, tokens, job = (
            "",
            [],
            await self._client.prepare(prompt, params, "chaos", adapter=adapter),
        )
        with self._client.run([job], stream=True) as news:
            async for sample in news:
                piece = sample.output(delta=True)
                text += piece.text
                tokens += piece.token_ids
                self.tokens[stream] += len(piece.token_ids)
        return text, tokens, piece.finish_reason
