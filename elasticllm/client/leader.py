"""The one Generate stream to a leader, which carries all of this client's samples there."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from math import inf

import grpc

from elasticllm.client.sample import Sample
from elasticllm.core.errors import DataLossError, ElasticLLMError, UnavailableError, error_for
from elasticllm.rpc.channel import translated
from elasticllm.rpc.codec import encode
from elasticllm.rpc.connection import WorkerConnection
from elasticllm_proto.v1 import worker_pb2 as pb

_MESSAGE_REQUESTS = 256  # Neither end handles a token while it works on one message.
_MESSAGE_BYTES = 128 << 10  # so that the engine starts on a large batch before all of it is sent

GapListener = Callable[[float], None]
Call = grpc.aio.StreamStreamCall[pb.GenerateRequest, pb.GenerateResponse]


class LeaderStream:
    def __init__(
        self,
        address: str,
        token: str,
        model_id: str,
        *,
        on_token_gap: GapListener | None,
        on_refusal: Callable[[str, Sample, ElasticLLMError], None],
        on_message: Callable[[], None],
    ) -> None:
        """`on_refusal` gets this address and a sample that the leader has ended with an error."""
        self.address = address
        self.model_id = model_id
        self.samples: dict[str, Sample] = {}
        self.oldest_begun = inf  # the earliest arrival of a sample that got its first token here
        self._connection = WorkerConnection(address, token)
        self._on_token_gap = on_token_gap
        self._on_refusal = on_refusal
        self._on_message = on_message
        # A plain dict finds its first key more slowly with each one that is taken from the front.
        self._unsent: OrderedDict[str, Sample] = OrderedDict()
        self._begun: deque[str] = deque()  # These have tokens already, so they pass a long queue.
        self._aborted: list[str] = []
        self._to_send = asyncio.Event()
        self._call: Call | None = None
        self._is_recalled = False

    def add(self, sample: Sample) -> None:
        request_id = sample.request.request_id
        self.samples[request_id] = self._unsent[request_id] = sample
        if sample.tokens:
            self._begun.append(request_id)
        sample.sent_at = time.monotonic()
        self._to_send.set()

    def discard(self, sample: Sample) -> None:
        request_id = sample.request.request_id
        if self.samples.pop(request_id, None) and not self._unsent.pop(request_id, None):
            self._aborted.append(request_id)
            self._to_send.set()

    def recall(self) -> None:
        """End the call, so that the leader drops its samples.

        Aborts would not do, as late tokens could then reach a sample that has been sent anew.
        """
        self._is_recalled = True
        if self._call:
            self._call.cancel()

    async def run(self) -> pb.GenerateResponse | None:
        """Return the message that names the next leaders, or None after a recall.

        If the stream ends in any other way, it raises the cause.
        """
        if self._is_recalled:
            return None
        call = self._call = self._connection.stub.Generate(metadata=self._connection.metadata)
        sender = asyncio.create_task(self._send(call))
        sender.add_done_callback(lambda _: _fault(sender) and call.cancel())
        try:
            with translated(self.address):
                async for message in call:
                    self._receive(message)
                    self._on_message()
                    if message.moved_to:
                        return message
            raise UnavailableError(f"worker {self.address} ended the stream")
        except asyncio.CancelledError:
            if fault := _fault(sender):
                raise fault from None
            if self._is_recalled and not ((task := asyncio.current_task()) and task.cancelling()):
                return None
            raise
        finally:
            sender.cancel()
            call.cancel()

    async def close(self) -> None:
        await self._connection.close()

    async def _send(self, call: Call) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reading side reports it
            while True:
                await self._to_send.wait()
                await call.write(self._next_message())

    def _next_message(self) -> pb.GenerateRequest:
        message = pb.GenerateRequest(abort=self._aborted, model_id=self.model_id)
        self._aborted = []
        size = 0
        if len(self._unsent) <= _MESSAGE_REQUESTS:  # A short queue keeps the router's order.
            self._begun.clear()
        while self._unsent and size < _MESSAGE_BYTES and len(message.add) < _MESSAGE_REQUESTS:
            request_id = self._begun.popleft() if self._begun else next(iter(self._unsent))
            if sample := self._unsent.pop(request_id, None):
                message.add.append(encode(sample.request, pb.Request))
                size += message.add[-1].ByteSize()
        if not self._unsent:
            self._to_send.clear()
        return message

    def _receive(self, message: pb.GenerateResponse) -> None:
        # News of a sample that is not here is late: it was aborted, or met a stop string.
        now, find, on_gap = time.monotonic(), self.samples.get, self._on_token_gap
        for started in message.started:
            if sample := find(started.request_id):
                sample.start(started)
        for logprobs in message.logprobs:
            if sample := find(logprobs.request_id):
                sample.add_logprobs(logprobs)
        rows = zip(message.request_ids, message.positions, message.token_ids, strict=True)
        for request_id, position, token in rows:
            if (sample := find(request_id)) is None:
                continue
            if position == len(sample.tokens):
                if not position:
                    self.oldest_begun = min(self.oldest_begun, sample.arrived_at)
                elif on_gap and sample.last_token_at:
                    on_gap(now - sample.last_token_at)
                sample.add_token(token, now)
            elif position > len(sample.tokens):
                sample.fail(DataLossError(f"worker {self.address} skipped output tokens"))
        for finished in message.finished:
            if sample := self.samples.pop(finished.request_id, None):
                if finished.reason == "error":
                    error = error_for(finished.error_code, finished.error)
                    self._on_refusal(self.address, sample, error)
                else:
                    sample.finish(finished.reason)


def _fault(task: asyncio.Task[None]) -> BaseException | None:
    return task.exception() if task.done() and not task.cancelled() else None
