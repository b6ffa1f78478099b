"""Gathers one step's tokens under its budget, and lays them out as a plan."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from elasticllm.core.cache.shape import CacheShape
from elasticllm.core.scheduling.adapters import AdapterGate, pack_versions
from elasticllm.core.scheduling.sequence import Sequence
from elasticllm.core.scheduling.step import Ints, PlanKind, StepPlan, ints

MAX_SCORED_ROWS = 256  # prompt logprobs in a step: each takes a row of logits
SAMPLED_AT_ONCE = 384  # The sampler may copy this many rows of logits twice, in float32.


class Row(NamedTuple):
    """A row of logits, for the token at `position`: to score if in the prompt, else sample."""

    sequence: Sequence
    position: int
    # The sequence does not have these last tokens before it yet. They are placeholders or drafts.
    unconfirmed: tuple[int, ...] = ()


class Span(NamedTuple):
    """Some of a sequence's tokens, for a pass beside the model's own."""

    sequence: Sequence
    tokens: "array[int]"
    end: int


class Work:
    """How many tokens each sequence computes in the step being scheduled."""

    def __init__(self, tokens: int, gate: AdapterGate | None = None) -> None:
        self.gate = gate  # A model that takes adapters has one.
        self.counts: dict[Sequence, int] = {}
        self.drafts: dict[Sequence, array[int]] = {}  # These are computed after a next token.
        self.swaps: list[tuple[int, int]] = []
        self.state_copies: list[tuple[int, int]] = []
        self.order: list[Sequence] = []  # This is the order of the plan, once there is one.
        self.tokens_left = tokens
        self._scores_left = MAX_SCORED_ROWS

    def take(self, sequence: Sequence, length: int) -> None:
        count = min(length - sequence.computed, self.tokens_left)
        if sequence.scored < sequence.prompt_len:
            count = min(count, self._scores_left)
            self._scores_left -= count
        if count:
            self.counts[sequence] = count
            self.tokens_left -= count

    @property
    def spare_rows(self) -> int:
        """This many more tokens could each have a row of logits."""
        return min(self.tokens_left, self._scores_left)

    def lay_out(self, cache: CacheShape) -> tuple[StepPlan, list[Row]]:
        """Make the plan, and move its sequences past it."""
        counts = self.counts
        order = sorted(counts, key=lambda sequence: counts[sequence] > 1 or sequence in self.drafts)
        self.order = order
        prompts = [s.prompt for s in order if s.computed < s.prompt_start]
        token_ids, logit_rows, rows = array("i"), [], []
        for sequence in order:
            start, known, unconfirmed = sequence.computed, len(sequence.tokens), sequence.on_device
            end = sequence.computed = start + counts[sequence]
            token_ids += sequence.tokens[start:end]
            if end > known:
                token_ids.extend(unconfirmed)
            while sequence.scored < sequence.prompt_len and sequence.scored <= end:
                logit_rows.append(len(token_ids) - 1 - (end - sequence.scored))
                rows.append(Row(sequence, sequence.scored))
                sequence.scored += 1
            if end == known + sequence.pending:
                sequence.pending, sequence.row = sequence.pending + 1, len(rows)
                logit_rows.append(len(token_ids) - 1)
                rows.append(Row(sequence, end, unconfirmed))
            for draft in self.drafts.get(sequence, ()):
                token_ids.append(draft)
                counts[sequence] += 1
                sequence.computed, sequence.pending = sequence.computed + 1, sequence.pending + 1
                logit_rows.append(len(token_ids) - 1)
                unconfirmed += (draft,)
                rows.append(Row(sequence, sequence.computed, unconfirmed))
        table_starts, state_starts, block_table = _join_tables(order, cache)
        plan = StepPlan(
            token_ids=np.array(token_ids, dtype=np.int32),
            query_lens=ints([counts[sequence] for sequence in order]),
            seq_lens=ints([sequence.computed for sequence in order]),
            table_starts=table_starts,
            state_starts=state_starts,
            block_table=block_table,
            logit_rows=ints(logit_rows),
            prompts=np.frombuffer(bytearray().join(prompts), dtype=np.int32),
            prompt_lens=ints([len(prompt) for prompt in prompts]),
            adapters=pack_versions(order if self.gate else ()),
            swaps=ints([block for pair in self.swaps for block in pair]),
            state_copies=ints([block for pair in self.state_copies for block in pair]),
        )
        return plan, rows


def plan_spans(spans: list[Span], cache: CacheShape, kind: PlanKind = PlanKind.MODEL) -> StepPlan:
    """Return a plan with no rows. The spans with one token must come first."""
    table_starts, state_starts, block_table = _join_tables([span.sequence for span in spans], cache)
    return StepPlan(
        kind=kind,
        token_ids=np.frombuffer(bytearray().join(span.tokens for span in spans), dtype=np.int32),
        query_lens=ints(len(span.tokens) for span in spans),
        seq_lens=ints(span.end for span in spans),
        table_starts=table_starts,
        state_starts=state_starts,
        block_table=block_table,
        logit_rows=ints(()),
    )


def _join_tables(order: list[Sequence], cache: CacheShape) -> tuple[Ints, Ints, Ints]:
    """Return a plan's `table_starts`, `state_starts` and `block_table`."""
    numbers = range(cache.kv_tables + bool(cache.state_blocks))
    tables = [sequence.tables[number] for number in numbers for sequence in order]
    starts = ints(accumulate(map(len, tables[:-1]), initial=0)).reshape(-1, len(order))
    if cache.window_tables:
        starts[cache.paged_tables : cache.kv_tables] -= [s.window_start for s in order]
    block_table = np.frombuffer(bytearray().join(tables), dtype=np.int32)
    return starts[: cache.kv_tables].ravel(), starts[cache.kv_tables :].ravel(), block_table
