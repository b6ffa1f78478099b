"""The caller's side of running requests: prompts with their samples, and news of them."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from elasticllm.client.outputs import RequestMetrics, RequestOutput
from elasticllm.client.sample import Sample
from elasticllm.core.errors import ElasticLLMError


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """A prompt that was tokenized and checked, with its `n` samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    samples: list[Sample]

    @property
    def finished(self) -> bool:
        return all(sample.finish_reason for sample in self.samples)

    def abort(self) -> None:
        for sample in self.samples:
            sample.finish("abort")

    def output(self, *, delta: bool = False) -> RequestOutput:
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=self.samples[0].prompt_logprobs(),
            outputs=[sample.output(delta=delta) for sample in self.samples],
            finished=self.finished,
            metrics=self.metrics(),
            num_cached_tokens=self.samples[0].cached_tokens,
        )

    def metrics(self) -> RequestMetrics:
        to_unix = time.time() - time.monotonic()
        firsts = [s.first_token_at + to_unix for s in self.samples if s.first_token_at]
        ends = [s.finished_at + to_unix for s in self.samples if s.finished_at]
        waits = [s.queue_s for s in self.samples if s.queue_s is not None]
        return RequestMetrics(
            arrival_time=self.samples[0].arrived_at + to_unix,
            first_token_time=min(firsts, default=None),
            time_in_queue=min(waits, default=None),
            finished_time=max(ends) if self.finished else None,
        )


class Generation:
    """Iterates over the samples that have news, until all have finished or one has failed.

    News is the end of a sample and, with `stream`, its tokens. A slow reader gets many tokens as
    one piece of news, so nothing queues up. Leaving the `with` block aborts what is unfinished.
    """

    def __init__(self, jobs: Sequence[Job], *, stream: bool) -> None:
        self.samples = [sample for job in jobs for sample in job.samples]
        self._unfinished = len(self.samples)
        self._news: dict[Sample, None] = {}
        self._error: ElasticLLMError | None = None
        self._waiter: asyncio.Future[None] | None = None
        for sample in self.samples:
            sample.on_token = self._note if stream else None
            sample.on_finish.append(self._note)

    def _note(self, sample: Sample) -> None:
        self._news[sample] = None
        self._error = self._error or sample.error
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        for sample in self.samples:
            sample.finish("abort")

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Sample:
        if not self._unfinished:
            raise StopAsyncIteration
        if not self._news:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error:
            raise self._error
        sample = next(iter(self._news))
        del self._news[sample]
        if sample.finish_reason:
            self._unfinished -= 1
        return sample
