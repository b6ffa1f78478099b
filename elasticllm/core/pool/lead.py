"""How long a model's streams could stand still, and yet keep their target between tokens."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

MOST_PAUSE_S = 5.0  # A long stream could wait for minutes, but its reader would take it for dead.


class Progress(NamedTuple):
    """One open request. Its times mean nothing until it has a token."""

    tokens: int
    first_at: float
    last_at: float

    def due_at(self, target_tpot_s: float) -> float:
        """Return when it needs its next token. The first one is needed at once."""
        if not self.tokens:
            return -inf
        return min(self.first_at + self.tokens * target_tpot_s, self.last_at + MOST_PAUSE_S)


def lead_of(requests: Iterable[Progress], target_tpot_s: float, now: float) -> float:
    """Return the seconds until one of the requests needs a token. With no target, that is 0."""
    if not target_tpot_s:
        return 0.0
    due = (each.due_at(target_tpot_s) for each in requests)
    return max(0.0, min(due, default=now) - now)
