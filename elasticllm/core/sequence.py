"""A request inside the scheduler, and the plain data in which it moves to another leader."""

from array import array
from dataclasses import dataclass
from hashlib import blake2b

from elasticllm.core.request import Request, SamplingParams

DIGEST_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class SequenceState:
    """Long lists are packed, because they are copied while no step runs."""

    request_id: str
    params: SamplingParams
    tokens: bytes
    prompt_len: int
    blocks: bytes
    digests: bytes
    computed: int
    published: int
    scored: int
    started: bool
    age_s: float


def split_digests(packed: bytes) -> list[bytes]:
    return [packed[at : at + DIGEST_BYTES] for at in range(0, len(packed), DIGEST_BYTES)]


class Sequence:
    """There are no phases: `computed` catches up with the tokens, and then a token is sampled."""

    def __init__(self, request: Request, arrival: float) -> None:
        self.request_id = request.request_id
        self.params = request.params
        self.arrival = arrival
        self.prompt_len = len(request.prompt_token_ids)
        self.tokens = array("i", request.prompt_token_ids + request.output_token_ids)
        self.blocks = array("i")
        self.computed = 0  # tokens whose KV a scheduled step writes or wrote
        self.pending = 0  # sampled tokens that are still on the device
        self.row = 0  # where the newest of them is in its step's samples
        self.published = 0  # leading blocks offered to the prefix cache
        # The first prompt token that still needs a logprob. None has one before it.
        wants_scores = request.params.prompt_logprobs is not None and not request.output_token_ids
        self.scored = 1 if wants_scores else self.prompt_len
        self.started = False
        self.detached = False  # handed over, and its client has not come back yet
        self.ended = False
        self._digests: list[bytes] = []

    @property
    def full_length(self) -> int:
        """As Request.full_length."""
        limit = self.params.max_tokens
        return len(self.tokens) + 1 if limit is None else self.prompt_len + limit

    def request(self) -> Request:
        return Request(
            request_id=self.request_id,
            prompt_token_ids=self.tokens[: self.prompt_len].tolist(),
            output_token_ids=self.tokens[self.prompt_len :].tolist(),
            params=self.params,
        )

    def digest(self, index: int, block_size: int) -> bytes:
        """Names all tokens up to a full block's end. Cryptographic, as users share the cache."""
        digests = self._digests
        while len(digests) <= index:
            start = len(digests) * block_size
            hasher = blake2b(digests[-1] if digests else b"", digest_size=DIGEST_BYTES)
            hasher.update(self.tokens[start : start + block_size])
            digests.append(hasher.digest())
        return digests[index]

    def state(self, now: float) -> SequenceState:
        assert not self.pending
        return SequenceState(
            request_id=self.request_id,
            params=self.params,
            tokens=self.tokens.tobytes(),
            prompt_len=self.prompt_len,
            blocks=self.blocks.tobytes(),
            digests=b"".join(self._digests),
            computed=self.computed,
            published=self.published,
            scored=self.scored,
            started=self.started,
            age_s=now - self.arrival,
        )

    @classmethod
    def restore(cls, state: SequenceState, now: float) -> "Sequence":
        request = Request(request_id=state.request_id, prompt_token_ids=[], params=state.params)
        sequence = cls(request, now - state.age_s)
        sequence.tokens.frombytes(state.tokens)
        sequence.blocks.frombytes(state.blocks)
        sequence._digests = split_digests(state.digests)
        sequence.prompt_len, sequence.scored = state.prompt_len, state.scored
        sequence.computed, sequence.published = state.computed, state.published
        sequence.started, sequence.detached = state.started, True
        return sequence
