"""Chooses the next tokens from logits. It keeps no state: all comes from the requests' values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from elasticllm.core.request import MAX_LOGPROBS, SamplingParams
from elasticllm.core.scheduling.batching import SAMPLED_AT_ONCE, Row
from elasticllm_proto.v1.worker_pb2 import Logprobs
from elasticllm_worker.engine.processed import processed_logits
from elasticllm_worker.kernels import SamplingRows
from elasticllm_worker.loading.model import LoadedModel

GREEDY_BELOW = 1e-5  # a lower temperature would overflow the scores

Masks = dict[int, bytes]  # by row: a bit for each token of the tokenizer, set if it is allowed


@dataclass(frozen=True, kw_only=True)
class Samples:
    """On their way to the host: read them once `ready` has passed."""

    tokens: Tensor
    scored_rows: list[int]
    scores: list[Tensor]  # for those rows: the token's logprob, its rank, top logprobs, top ids
    ready: Any
    drafts: Tensor | None = None  # The placeholders among the step's drafts stand for these.

    def logprobs(self, rows: list[Row]) -> dict[int, Logprobs]:
        messages = {}
        for number, logprob, rank, top, top_ids in zip(
            self.scored_rows, *(column.tolist() for column in self.scores), strict=True
        ):
            count = _logprobs_wanted(rows[number])
            messages[number] = Logprobs(
                request_id=rows[number].sequence.request_id,
                index=rows[number].position - rows[number].sequence.prompt_start,
                logprob=logprob,
                rank=rank,
                top_token_ids=top_ids[:count],
                top_logprobs=top[:count],
            )
        return messages


def _logprobs_wanted(row: Row) -> int | None:
    params = row.sequence.params
    return params.prompt_logprobs if row.position < row.sequence.prompt_len else params.logprobs


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Most steps have one part, which is not worth a copy."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _temperature(params: SamplingParams) -> float:
    return params.temperature if params.temperature >= GREEDY_BELOW else 0


class Sampler:
    def __init__(self, model: LoadedModel) -> None:
        self._kernels, self._device = model.kernels, model.device
        self._vocab, self._eos = model.info.vocab_size, model.info.eos_token_ids

    def sample(
        self, logits: Tensor, rows: list[Row], previous: Tensor, masks: Masks | None = None
    ) -> tuple[Tensor, Samples]:
        """Return the tokens on the device too. `previous` is what the last step sampled."""
        scored = [number for number, row in enumerate(rows) if _logprobs_wanted(row) is not None]
        parts = []
        for first in range(0, len(logits), SAMPLED_AT_ONCE):
            end = first + SAMPLED_AT_ONCE
            own_scored = [n - first for n in scored if first <= n < end]
            own_masks = {n - first: mask for n, mask in (masks or {}).items() if first <= n < end}
            part = slice(first, end)
            parts.append(
                self._sample_part(logits[part], rows[part], previous, own_masks, own_scored)
            )
        tokens = _joined([tokens for tokens, _ in parts])
        columns = zip(*(scores for _, scores in parts if scores), strict=True)
        return tokens, Samples(
            tokens=tokens.to("cpu", non_blocking=True),
            scored_rows=scored,
            scores=[_joined(column).to("cpu", non_blocking=True) for column in columns],
            ready=self._device.mark(),
        )

    def _sample_part(
        self, logits: Tensor, rows: list[Row], previous: Tensor, masks: Masks, scored: list[int]
    ) -> tuple[Tensor, list[Tensor]]:
        raw = logits[self._put(scored, np.int64)].float() if scored else None
        if masks:
            self._mask(logits, masks)
        logits = self._adjust(logits, rows, previous)
        tokens = self._choose(logits, rows)
        if raw is None:
            return tokens, []
        reported = self._report(raw, logits, scored, rows, tokens)
        return tokens, self._score(reported, scored, rows, tokens)

    def draw(self, logits: Tensor, rows: list[Row], previous: Tensor) -> Tensor:
        """Return drafts. They have the noise and the penalties that the real tokens will have."""
        return self._choose(self._adjust(logits, rows, previous), rows)

    def fetch(self, tokens: Tensor) -> Samples:
        on_host = tokens.to("cpu", non_blocking=True)
        return Samples(tokens=on_host, scored_rows=[], scores=[], ready=self._device.mark())

    def after_all_work(self, samples: Samples) -> Samples:
        """Return samples that are ready only when all that was started since is done too."""
        return replace(samples, ready=self._device.mark())

    def _adjust(self, logits: Tensor, rows: list[Row], previous: Tensor) -> Tensor:
        return self._bias(self._penalize(logits, rows, previous), rows)

    def _put(self, values: Any, dtype: Any) -> Tensor:
        return self._device.upload(np.asarray(values, dtype=dtype))

    def _mask(self, logits: Tensor, masks: Masks) -> None:
        """A model may have more tokens than its tokenizer. Those are never allowed."""
        size = -(-self._vocab // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        packed = self._put(joined, np.uint8).view(len(masks), size, 1)
        bits = (packed & self._put(1 << np.arange(8), np.uint8)).flatten(1)[:, : self._vocab]
        numbers = self._put(list(masks), np.int64)
        logits[numbers] = logits[numbers].masked_fill_(bits == 0, -np.inf)

    def _choose(self, logits: Tensor, rows: list[Row]) -> Tensor:
        if not any(_temperature(row.sequence.params) for row in rows):
            return self._kernels.greedy(logits)
        return self._kernels.sample(logits, self._settings(rows))

    def _settings(self, rows: list[Row]) -> SamplingRows:
        params, vocab = [row.sequence.params for row in rows], self._vocab
        top_k = [p.top_k if 0 < p.top_k < vocab else vocab for p in params]
        return SamplingRows(
            temperature=self._put([_temperature(p) for p in params], np.float32),
            top_k=self._put(top_k, np.int32),
            top_p=self._put([p.top_p for p in params], np.float32),
            min_p=self._put([p.min_p for p in params], np.float32),
            seeds=self._put([p.seed or 0 for p in params], np.int64),
            positions=self._put([row.position for row in rows], np.int32),
        )

    def _penalize(self, logits: Tensor, rows: list[Row], previous: Tensor) -> Tensor:
        """Works on one entry for each earlier token, never on whole rows of the vocabulary."""
        # Rows that only score a prompt are left out: their histories add up to its length squared.
        drawing = {
            number: sequence.params
            for number, (sequence, position, _) in enumerate(rows)
            if position >= sequence.prompt_len
        }
        repeats = [n for n, params in drawing.items() if params.repetition_penalty != 1]
        counted = [n for n, p in drawing.items() if p.presence_penalty or p.frequency_penalty]
        if not repeats and not counted:
            return logits
        flat = logits.float().view(-1)

        def by_row(name: str, numbers: Tensor) -> Tensor:
            values = [getattr(row.sequence.params, name) for row in rows]
            return self._put(values, np.float32)[numbers]

        # A token that occurs twice is assigned the same value twice, and added to twice.
        if repeats:
            numbers, places = self._history(rows, repeats, previous, with_prompt=True)
            seen, penalty = flat[places], by_row("repetition_penalty", numbers)
            flat[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if counted:
            numbers, places = self._history(rows, counted, previous, with_prompt=False)
            flat[places] -= by_row("presence_penalty", numbers)
            flat.index_add_(0, places, -by_row("frequency_penalty", numbers))
        return flat.view_as(logits)

    def _history(
        self, rows: list[Row], numbers: list[int], previous: Tensor, *, with_prompt: bool
    ) -> tuple[Tensor, Tensor]:
        """For each earlier token of those rows: its row, and its place in the flat logits."""
        histories = []
        for sequence, position, unconfirmed in (rows[number] for number in numbers):
            first = sequence.prompt_start if with_prompt else sequence.prompt_len
            history = sequence.tokens[first:position]
            history.extend(unconfirmed)
            histories.append(history)
        owners = self._put(np.repeat(numbers, [len(history) for history in histories]), np.int64)
        ids = self._put(np.concatenate(histories), np.int64)
        ids = torch.where(ids < 0, previous[(-1 - ids).clamp(min=0)], ids)
        return owners, owners * self._vocab + ids

    def _bias(self, logits: Tensor, rows: list[Row]) -> Tensor:
        biases: dict[int, float] = {}
        for number, (sequence, position, _) in enumerate(rows):
            params, start = sequence.params, number * self._vocab
            for token, bias in (params.logit_bias or {}).items():
                biases[start + token] = bias
            if params.min_tokens and position - sequence.prompt_len < params.min_tokens:
                ends = (*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos))
                biases.update((start + token, -np.inf) for token in ends)
        if biases:
            logits = logits.float()
            places, values = self._put(list(biases), np.int64), list(biases.values())
            logits.view(-1).index_add_(0, places, self._put(values, np.float32))
        return logits

    def _report(
        self, raw: Tensor, logits: Tensor, numbers: list[int], rows: list[Row], drawn: Tensor
    ) -> Tensor:
        """Return what each scored row's logprobs_mode asks for. `raw` has only those rows."""
        modes = [rows[number].sequence.params.logprobs_mode or "" for number in numbers]
        places = [  # a prompt's tokens are not drawn, so nothing is done to their logits
            place
            for place, (number, mode) in enumerate(zip(numbers, modes, strict=True))
            if mode.startswith("processed")
            and rows[number].position >= rows[number].sequence.prompt_len
        ]
        if places:
            chosen = [rows[numbers[place]] for place in places]
            picked = self._put([numbers[place] for place in places], np.int64)
            params = (row.sequence.params for row in chosen)
            raw[self._put(places, np.int64)] = processed_logits(
                logits[picked].float(),
                self._settings(chosen),
                drawn[picked],
                filters=any(p.top_k > 0 or p.top_p < 1 or p.min_p for p in params),
            )
        wants_logits = [mode.endswith("logits") for mode in modes]
        if not any(wants_logits):
            return raw.log_softmax(-1)
        return torch.where(self._put(wants_logits, np.bool_)[:, None], raw, raw.log_softmax(-1))

    def _score(
        self, logprobs: Tensor, numbers: list[int], rows: list[Row], sampled: Tensor
    ) -> list[Tensor]:
        known = [
            sequence.tokens[position] if position < sequence.prompt_len else -1
            for sequence, position, _ in (rows[number] for number in numbers)
        ]
        tokens = self._put(known, np.int64)
        tokens = torch.where(tokens < 0, sampled[self._put(numbers, np.int64)], tokens)
        own = logprobs.gather(1, tokens[:, None])
        top = logprobs.topk(min(MAX_LOGPROBS, self._vocab))
        return [own[:, 0], (logprobs > own).sum(1) + 1, top.values, top.indices]
