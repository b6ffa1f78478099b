"""Turns a trace's rows into the requests to send, and counts the rows that it leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from elasticllm.core.errors import InvalidArgumentError
from elasticllm.replay.trace import Row


@dataclass(frozen=True, kw_only=True)
class Workload:
    rows: Sequence[Row]  # at least one, in order of time from 0
    skipped_empty: int = 0
    skipped_too_long: int = 0
    clipped: int = 0

    def totals(self) -> dict[str, float]:
        return {
            "requests": len(self.rows),
            "input_tokens": sum(row.input_tokens for row in self.rows),
            "output_tokens": sum(row.output_tokens for row in self.rows),
            "duration_s": round(self.rows[-1].arrival_s, 6),
        }

    def fit(self, context: int, *, clip: bool) -> "Workload":
        """Skip or clip the rows that are longer than the model's context."""
        fitting = [row for row in self.rows if row.input_tokens + row.output_tokens <= context]
        too_long = len(self.rows) - len(fitting)
        if clip:
            return replace(self, rows=[_clip(row, context) for row in self.rows], clipped=too_long)
        if not fitting:
            raise InvalidArgumentError(
                f"every row is longer than the model's context of {context} tokens: lower "
                "--length-scale, or pass --too-long clip"
            )
        rows = [row._replace(arrival_s=row.arrival_s - fitting[0].arrival_s) for row in fitting]
        return replace(self, rows=rows, skipped_too_long=too_long)


def scale_trace(rows: Sequence[Row], *, speed: float = 1, length_scale: float = 1) -> Workload:
    """Rows with no input or no output are left out: BurstGPT records failed calls that way."""
    kept = [row for row in rows if row.input_tokens and row.output_tokens]
    if not kept:
        raise InvalidArgumentError("every row has 0 input or 0 output tokens: nothing can be sent")
    scaled = [
        Row(
            (row.arrival_s - kept[0].arrival_s) / speed,
            max(1, round(row.input_tokens * length_scale)),
            max(1, round(row.output_tokens * length_scale)),
        )
        for row in kept
    ]
    return Workload(rows=scaled, skipped_empty=len(rows) - len(kept))


def _clip(row: Row, context: int) -> Row:
    """The prompt gives way first, but keeps half the context if it needs that much."""
    output_tokens = min(row.output_tokens, max(context - row.input_tokens, context // 2))
    return Row(row.arrival_s, min(row.input_tokens, context - output_tokens), output_tokens)
