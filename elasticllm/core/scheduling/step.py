"""One step's work, as integers. It is all that a follower needs: it keeps no request state."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


def _empty() -> Ints:
    return np.empty(0, dtype=np.int32)


def ints(values: Iterable[int]) -> Ints:
    return np.array(list(values), dtype=np.int32)


def placeholder(row: int) -> int:
    """Stands for the token that the previous step, still on the device, samples from `row`."""
    return -1 - row


def slots_of(blocks: Ints, block_size: int) -> Ints:
    return np.add.outer(blocks * block_size, range(block_size), dtype=np.int32).ravel()


def pack_slots(slots: Ints) -> bytes:
    return slots.astype("<i4").tobytes()


class PlanKind(IntEnum):
    MODEL = 0
    DRAFTS = 1  # This is a pass of the drafter, and a draft is sampled from each of its rows.
    DRAFTER_KV = 2  # This is a pass of the drafter that samples nothing.
    # The recurrent states go through some of the last step's tokens again. In place of its id,
    # each token has its index in that step.
    REPLAY = 3


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """Sequences with one token come first. Negative token ids are placeholders."""

    kind: PlanKind = PlanKind.MODEL
    first_sample: int = 0  # Drafts are kept among the sampled tokens, from this row on.
    token_ids: Ints
    query_lens: Ints
    seq_lens: Ints  # this step's tokens included
    # Where each sequence's block for position 0 is, or would be, in `block_table`. A model with
    # windows has several tables, and this has the starts of all sequences for one after the other.
    table_starts: Ints
    block_table: Ints
    logit_rows: Ints  # the tokens whose logits are wanted, ascending
    # Blocks to copy first and in this order, as source, target, source, ...
    # Those in swap space are negative.
    swaps: Ints = field(default_factory=_empty)
    # The positions before a prompt depend on all of it, so a step with any of them carries it.
    prompts: Ints = field(default_factory=_empty)
    prompt_lens: Ints = field(default_factory=_empty)
    # Where the blocks of each sequence's recurrent state are in `block_table`.
    state_starts: Ints = field(default_factory=_empty)
    # If any sequence has a LoRA adapter, this has each one's version, or zeros: see adapters.py.
    adapters: Ints = field(default_factory=_empty)
    # Drafts run on copies of the states, which are made after the swaps and listed as they are.
    state_copies: Ints = field(default_factory=_empty)
    # An MTP head reads these rows of its last output. Without any, it reads the model's.
    hidden_rows: Ints = field(default_factory=_empty)

    @classmethod
    def empty(cls) -> "StepPlan":
        none = _empty()
        return cls(
            token_ids=none,
            query_lens=none,
            seq_lens=none,
            table_starts=none,
            block_table=none,
            logit_rows=none,
        )

    @cached_property
    def num_decodes(self) -> int:
        return int(self.query_lens.tolist().count(1))

    @cached_property
    def query_starts(self) -> Ints:
        return ints(accumulate(self.query_lens.tolist(), initial=0))

    @cached_property
    def positions(self) -> Ints:
        shift = (self.seq_lens - self.query_starts[1:]).repeat(self.query_lens)
        return np.arange(len(self.token_ids), dtype=np.int32) + shift

    def slots(self, block_size: int) -> Ints:
        """Return where each token's KV is written, for one table after the other."""
        index, offset = np.divmod(self.positions, block_size)
        starts = self.table_starts.reshape(-1, len(self.query_lens)).repeat(self.query_lens, 1)
        slots: Ints = self.block_table[starts + index] * np.int32(block_size) + offset
        return slots.ravel()

    def written_slots(self, block_size: int) -> Ints:
        """The recurrent states are left out, because every step rewrites all of them."""
        return np.concatenate((self.slots(block_size), slots_of(self.swaps[1::2], block_size)))

    def pack(self) -> bytes:
        arrays = [getattr(self, name) for name in _ARRAYS]
        head = [self.kind, self.first_sample, *map(len, arrays)]
        return np.concatenate([head, *arrays], dtype="<i4").tobytes()

    @classmethod
    def unpack(cls, data: bytes) -> "StepPlan":
        values = np.frombuffer(data, dtype="<i4").copy()
        kind, first_sample, *lengths = values[: 2 + len(_ARRAYS)].tolist()
        arrays = np.split(values[2 + len(_ARRAYS) :], np.cumsum(lengths[:-1]))
        named = dict(zip(_ARRAYS, arrays, strict=True))
        return cls(kind=PlanKind(kind), first_sample=first_sample, **named)


_ARRAYS = [part.name for part in fields(StepPlan) if part.type == Ints]
