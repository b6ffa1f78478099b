"""One step's work, as integers. It is all that a follower needs: it keeps no request state."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


def placeholder(row: int) -> int:
    """Stands for the token that the previous step, still on the device, samples from `row`."""
    return -1 - row


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """Sequences with one token come first. Negative token ids are placeholders."""

    token_ids: Ints
    query_lens: Ints
    seq_lens: Ints  # this step's tokens included
    table_starts: Ints  # where each sequence's blocks start in block_table
    block_table: Ints
    logit_rows: Ints  # the tokens whose logits are wanted, ascending

    @cached_property
    def num_decodes(self) -> int:
        return int(np.count_nonzero(self.query_lens == 1))

    @cached_property
    def query_starts(self) -> Ints:
        return np.concatenate(([0], np.cumsum(self.query_lens)), dtype=np.int32)

    @cached_property
    def positions(self) -> Ints:
        shift = np.repeat(self.seq_lens - self.query_starts[1:], self.query_lens)
        return np.arange(len(self.token_ids), dtype=np.int32) + shift

    def slots(self, block_size: int) -> Ints:
        """Where each token's KV is written."""
        index, offset = np.divmod(self.positions, block_size)
        blocks = self.block_table[np.repeat(self.table_starts, self.query_lens) + index]
        slots: Ints = blocks * np.int32(block_size) + offset
        return slots

    def pack(self) -> bytes:
        arrays = [getattr(self, field.name) for field in fields(self)]
        return np.concatenate([[len(array) for array in arrays], *arrays], dtype="<i4").tobytes()

    @classmethod
    def unpack(cls, data: bytes) -> "StepPlan":
        names = [field.name for field in fields(cls)]
        values = np.frombuffer(data, dtype="<i4").copy()
        arrays = np.split(values[len(names) :], np.cumsum(values[: len(names) - 1]))
        return cls(**dict(zip(names, arrays, strict=True)))
