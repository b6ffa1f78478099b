"""The life of one generating request: admit, tokenize, run, and write it whole or as events."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Sequence

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from elasticllm.client.generation import Generation, Job
from elasticllm.client.outputs import CompletionOutput
from elasticllm.client.prompts import Prompt
from elasticllm.client.sample import Sample
from elasticllm.core.errors import ElasticLLMError, InvalidArgumentError
from elasticllm.gateway.choices import ChatChoice, CompletionChoice
from elasticllm.gateway.errors import HANDLED, describe_error
from elasticllm.gateway.schema import ChatBody, CompletionBody, StreamOptions
from elasticllm.gateway.state import Gateway
from elasticllm.gateway.tool_calls import Json

MAX_ECHOED_LOGPROBS = 1_000_000

log = logging.getLogger(__name__)


class EventStream:
    """The status line waits for the first event, so that an early failure can have its own."""

    def __init__(self, send: Send, request_id: str) -> None:
        self.begun = False
        self._send = send
        self._headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-request-id", request_id.encode()),
        ]

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if not self.begun:
            self.begun = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": self._headers}
            )
        body = b"data: %b\n\n" % data
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


class Answer(Response):
    """All the work is in the sending, so that one `with` block frees what a request holds."""

    def __init__(
        self, gateway: Gateway, body: CompletionBody | ChatBody, prompts: Sequence[Prompt]
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._body = body
        self._prompts = prompts
        self._params = body.params()
        self._format: type[ChatChoice | CompletionChoice] = (
            ChatChoice if isinstance(body, ChatBody) else CompletionChoice
        )
        self._id = f"{self._format.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._jobs: list[Job] = []
        self._choices: dict[Sample, tuple[int, CompletionChoice | ChatChoice]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, began, outcome = self._gateway, time.monotonic(), "disconnected"
        try:
            with gateway.request_quota.take(len(self._prompts) * self._params.n):
                await self._prepare()
                with (
                    gateway.token_quota.take(self._prompt_tokens * self._params.n),
                    gateway.client.run(self._jobs, stream=self._body.stream) as generation,
                ):
                    gateway.metrics.watch(generation.samples)
                    if self._body.stream:
                        outcome = await self._send_events(generation, EventStream(send, self._id))
                    else:
                        await (await self._whole(generation))(scope, receive, send)
                        outcome = "200"
        except HANDLED as error:
            outcome = str(describe_error(error)[0])
            raise
        finally:
            gateway.metrics.count_answer(outcome)
            usage = self._usage()
            log.info(
                "request_id=%s outcome=%s prompt_tokens=%d completion_tokens=%d seconds=%.3f",
                *(self._id, outcome, usage["prompt_tokens"], usage["completion_tokens"]),
                time.monotonic() - began,
            )

    async def _prepare(self) -> None:
        gateway, body = self._gateway, self._body
        if wanted := self._params.structured_outputs:
            await gateway.check_schema(wanted, body.structure_field)
        model = await gateway.model(body.model)
        may_call = isinstance(body, ChatBody) and body.may_call
        call_format = gateway.call_format(model) if may_call else None
        for prompt in self._prompts:
            job = await gateway.client.prepare(
                prompt, self._params, self._id, add_special_tokens=body.add_special_tokens
            )
            self._jobs.append(job)
            for sample in job.samples:
                choice = (
                    ChatChoice(body, sample, call_format)
                    if isinstance(body, ChatBody)
                    else CompletionChoice(body, job, sample)
                )
                self._choices[sample] = len(self._choices), choice
        if self._params.prompt_logprobs is not None:
            entries = self._prompt_tokens * self._params.n * (self._params.prompt_logprobs + 1)
            if entries > MAX_ECHOED_LOGPROBS:
                raise InvalidArgumentError(
                    f"echo would return {entries} logprobs, and the most is "
                    f"{MAX_ECHOED_LOGPROBS}: split the request, or lower logprobs or n",
                    param="echo",
                )

    async def _whole(self, generation: Generation) -> Response:
        async for _ in generation:
            pass

        def render() -> bytes:
            choices = [self._choice(sample, sample.output()) for sample in generation.samples]
            head = self._head(self._format.whole_object)
            return to_json(head | {"choices": choices} | self._totals())

        # The logprobs of long texts take seconds to write out.
        content = render() if self._params.logprobs is None else await asyncio.to_thread(render)
        return Response(content, headers={"X-Request-Id": self._id}, media_type="application/json")

    async def _send_events(self, generation: Generation, events: EventStream) -> str:
        options, outcome = self._body.stream_options or StreamOptions(), "200"
        chunk = self._head(self._format.chunk_object)
        if options.include_usage:
            chunk["usage"] = None
        try:
            async for sample in generation:
                output = sample.output(delta=True)
                if self._params.prompt_logprobs is None:
                    chunk["choices"] = [self._choice(sample, output)]
                else:
                    chunk["choices"] = [await asyncio.to_thread(self._choice, sample, output)]
                if options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                await events.write(to_json(chunk))
            if options.include_usage:
                await events.write(to_json(chunk | {"choices": []} | self._totals()))
        except ElasticLLMError as error:
            if not events.begun:
                raise
            status, body = describe_error(error)
            await events.write(json.dumps(body).encode())
            outcome = str(status)
        await events.write(b"[DONE]", last=True)
        return outcome

    def _head(self, kind: str) -> Json:
        name = self._body.model or self._gateway.model_name
        return {"id": self._id, "object": kind, "created": self._created, "model": name}

    def _choice(self, sample: Sample, output: CompletionOutput) -> Json:
        index, formatter = self._choices[sample]
        choice = {
            "index": index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **formatter.content(output),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    @property
    def _prompt_tokens(self) -> int:
        return sum(len(job.prompt_token_ids) for job in self._jobs)

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, sum(len(s.tokens) for s in self._choices)
        cached = sum(job.samples[0].cached_tokens for job in self._jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _totals(self) -> Json:
        queue_s = max(sample.queue_s or 0.0 for sample in self._choices)
        return {"usage": self._usage(), "metrics": {"queue_time_s": queue_s}}
