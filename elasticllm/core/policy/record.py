"""At which loads the targets were really met, which corrects the capacities that are calculated.

A load is the rate of requests over the calculated capacity, so a perfect model fails just above 1.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import exp, log

from elasticllm.core.meter import BUCKET_ENDS_S
from elasticllm.core.policy.capacity import MISSES

RATIO = 1.04  # from one bin of load to the next
BINS = 28  # on each side of 1, so a capacity is corrected by a factor of 3 at most
# The credit that it takes to move a correction by one bin. Misses come in clusters, even by chance.
DOUBT_UP, DOUBT_DOWN = 0.15, 4.0
MEMORY_S = 3600.0
# A shape is at its highest load only briefly, so it may miss more there than the whole may.
AIM, BRIEFLY = 0.9 * MISSES, 2.5 * MISSES


def count_late(old: Sequence[int], new: Sequence[int], target_s: float) -> float:
    """Of the requests between two readings. The bucket with the target in it counts in part."""
    index = bisect_right(BUCKET_ENDS_S, target_s)
    if index == len(BUCKET_ENDS_S):
        return 0.0
    low, high = BUCKET_ENDS_S[index - 1], BUCKET_ENDS_S[index]
    within = sum(new[index : index + 1]) - sum(old[index : index + 1])
    return sum(new[index:]) - sum(old[index:]) - within * (target_s - low) / (high - low)


@dataclass(frozen=True, kw_only=True)
class Record:
    # By width, and for each bin: the misses that its requests were allowed, less those they had.
    credits: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    balance: float = 0.0  # the same over all loads, by AIM

    def after(self, width: int, load: float, requests: float, late: float) -> "Record":
        credits = list(self.credits.get(width, [0.0] * (2 * BINS + 1)))
        allowed = BRIEFLY if self.balance > 0 else MISSES
        index = BINS + round(log(max(load, 1e-9), RATIO))
        credits[min(max(index, 0), 2 * BINS)] += allowed * requests - late
        balance = self.balance + AIM * requests - late
        return Record(credits={**self.credits, width: tuple(credits)}, balance=balance)

    def faded(self, seconds: float) -> "Record":
        kept = exp(-seconds / MEMORY_S)
        credits = {width: tuple([kept * c for c in each]) for width, each in self.credits.items()}
        return Record(credits=credits, balance=kept * self.balance)

    def corrections(self, widths: Sequence[int]) -> dict[int, float]:
        """The highest load at which the targets hold. Other widths tell a little about each."""
        if not self.credits:
            return dict.fromkeys(widths, 1.0)
        common = _best_cut([sum(each) for each in zip(*self.credits.values(), strict=True)], BINS)
        cuts = {w: _best_cut(self.credits[w], common) for w in widths if w in self.credits}
        return {width: RATIO ** (cuts.get(width, common) - BINS) for width in widths}

    def proven(self) -> float:
        """The highest load at which enough requests have been on time to count for anything."""
        credits = [sum(each) for each in zip(*self.credits.values(), strict=True)]
        above = accumulate(reversed(credits))
        return next((RATIO ** (BINS - i) for i, total in enumerate(above) if total > 1), 0.0)


def _best_cut(credits: Sequence[float], expected: int) -> int:
    """The last bin of the run that has the most credit in all."""
    scores = [
        total - max(DOUBT_UP * (i - expected), DOUBT_DOWN * (expected - i))
        for i, total in enumerate(accumulate(credits))
    ]
    return scores.index(max(scores))
