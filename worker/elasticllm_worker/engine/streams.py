"""Generate calls, and the one message that each gets for a step."""

from collections import defaultdict, deque
from collections.abc import Iterator
from queue import SimpleQueue

from elasticllm.core.errors import ElasticLLMError
from elasticllm.core.scheduling.scheduler import Outcome, Step
from elasticllm_proto.v1.worker_pb2 import GenerateResponse, Logprobs


class Stream:
    """What it holds for a slow reader is bounded by its requests' lengths."""

    def __init__(self) -> None:
        self.request_ids: set[str] = set()
        self.accepting = True
        self._outbox = deque[GenerateResponse | ElasticLLMError | None]()
        self._bell = SimpleQueue[None]()

    def send(self, item: GenerateResponse | ElasticLLMError | None) -> None:
        self.put_quietly(item)
        self.wake_reader()

    def put_quietly(self, item: GenerateResponse | ElasticLLMError | None) -> None:
        """The item keeps its place, but the reader sleeps on until it is woken."""
        self._outbox.append(item)

    def wake_reader(self) -> None:
        self._bell.put(None)

    def refuse(self, request_id: str, error: ElasticLLMError) -> None:
        response = GenerateResponse()
        response.finished.add(
            request_id=request_id, reason="error", error_code=error.code, error=str(error)
        )
        self.send(response)

    def end(self, error: ElasticLLMError | None = None) -> None:
        self.send(error)

    def __iter__(self) -> Iterator[GenerateResponse]:
        while True:
            while not self._outbox:
                self._bell.get()
            if (item := self._outbox.popleft()) is None:
                return
            if isinstance(item, ElasticLLMError):
                raise item
            yield item


def post_step(
    step: Step,
    outcome: Outcome,
    tokens: list[int],
    logprobs: dict[int, Logprobs],
    streams: dict[str, Stream],
) -> list[Stream]:
    """Return the streams that have news. Their readers have yet to be woken."""
    responses: dict[Stream, GenerateResponse] = defaultdict(GenerateResponse)
    for sequence, queue_s, cached_tokens in outcome.starts:
        responses[streams[sequence.request_id]].started.add(
            request_id=sequence.request_id, queue_s=queue_s, cached_tokens=cached_tokens
        )
    for row in outcome.rows:
        sequence, position, _ = step.rows[row]
        response = responses[streams[sequence.request_id]]
        if row in logprobs:
            response.logprobs.append(logprobs[row])
        if position >= sequence.prompt_len:
            response.request_ids.append(sequence.request_id)
            response.positions.append(position - sequence.prompt_len)
            response.token_ids.append(tokens[row])
    for sequence, reason in outcome.finished:
        response = responses[streams[sequence.request_id]]
        response.finished.add(request_id=sequence.request_id, reason=reason)
    for stream, response in responses.items():
        stream.put_quietly(response)
    return list(responses)
