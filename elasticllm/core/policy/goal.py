"""The cheapest shape that meets the latency targets. It changes only for a clear reason."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from elasticllm.core.policy.actions import widths_of
from elasticllm.core.policy.limits import Limits
from elasticllm.core.policy.observation import Observation
from elasticllm.core.policy.outlook import Outlook
from elasticllm.core.spec import Spec
from elasticllm.core.stats import ModelInfo

Widths = tuple[int, ...]  # widest first

HEADROOM = 1.05  # that a new shape must have, so that noise does not call the old one back
GAIN = 1.15  # in capacity, that makes it worth regrouping the same workers
QUEUE_S = 60.0  # in which a queue should be worked off


@dataclass(frozen=True, kw_only=True)
class Goal:
    shape: Widths
    reason: str
    since: float


@dataclass(frozen=True)
class Chooser:
    spec: Spec
    limits: Limits
    model: ModelInfo
    outlook: Outlook
    seen: Observation
    start_s: float

    def after(self, goal: Goal | None) -> Goal | None:
        """None leaves it to the thresholds, which also scale to zero and back."""
        seen, demand = self.seen, self.outlook.demand
        is_idle = not (demand.peaks.all_but_few or self._latest_rates)
        if (is_idle and not self.spec.min_replicas) or not (goal or seen.up_to_date):
            return None
        if not goal:
            shape = widths_of(group.layout for group in seen.up_to_date)
            goal = Goal(shape=shape, reason=f"{list(shape)} has served so far", since=seen.now)
        peaks, stats = demand.peaks, [group.stats for group in seen.up_to_date]
        lasting = demand.forecast(self.start_s) + sum(each.waiting for each in stats) / QUEUE_S
        longest = max((each.kv_blocks_longest for each in stats), default=0)
        recent = max(peaks.longest, demand.periods[-1].longest)
        now, least = f"{lasting:.3g} requests/s are expected", max(lasting, peaks.most)
        if peaks.most > lasting:
            now = f"requests came at up to {peaks.most:.3g}/s"

        if not self._is_allowed(goal.shape):
            best, why = self._cheapest(least * HEADROOM, longest, goal.shape), "the bounds changed"
        elif self._blocks(goal.shape[0]) < min(longest, self._blocks(self._steps[-1])):
            best = self._cheapest(least * HEADROOM, longest, goal.shape)
            why = f"a request needs {longest} KV blocks of {self._blocks(goal.shape[0])}"
        elif (rate := self._rate(goal.shape)) < least:
            best = self._cheapest(least * HEADROOM, recent, goal.shape)
            if self._rate(best) <= rate * (1 if sum(best) > sum(goal.shape) else GAIN):
                return goal
            lack = self.outlook.capacities[goal.shape[-1]].limit
            why = f"{now}, and {list(goal.shape)} is short of {lack} above {rate:.3g}"
        else:
            peak = max(lasting, peaks.all_but_few, demand.rate, *self._latest_rates)
            is_early = seen.now - goal.since < self.spec.autoscaling.narrow_after_s
            if is_early or demand.watched_s < peaks.span_s:
                return goal
            best = self._cheapest(peak * HEADROOM, recent, goal.shape)
            if sum(best) >= sum(goal.shape) or self._rate(best) < peak * HEADROOM:
                return goal
            why = f"at most {peak:.3g} requests/s for {peaks.span_s:.0f} s"
        if best == goal.shape:
            return goal
        reason = f"{why}; {list(best)} takes {self._rate(best):.3g}/s within the targets"
        return Goal(shape=best, reason=reason, since=seen.now)

    @property
    def _latest_rates(self) -> list[float]:
        return [rate for rate, _ in self.outlook.demand.periods[-1].arrivals]

    @property
    def _steps(self) -> list[int]:
        return self.limits.steps(self.model)

    def _blocks(self, width: int) -> int:
        return self.model.kv_blocks_by_width[width - 1]

    def _rate(self, shape: Widths) -> float:
        return sum(self.outlook.capacities[width].rate for width in shape)

    def _is_allowed(self, shape: Widths) -> bool:
        spec, limits = self.spec, self.limits
        if not max(1, spec.min_replicas) <= len(shape) <= spec.max_replicas:
            return False
        is_within = limits.floor <= shape[-1] and shape[0] <= limits.ceiling
        return is_within and sum(shape) <= limits.budget and self._filled(shape) == shape

    def _cheapest(self, rate: float, longest: int, present: Widths) -> Widths:
        """If none takes that rate, the one that comes nearest."""

        def merit(shape: Widths) -> tuple[int, float]:
            takes = self._rate(shape)
            workers = sum(shape) if takes >= rate else self.limits.budget + 1
            return -workers, takes * (GAIN if present and shape[-1] == present[-1] else 1)

        return max(self._candidates(rate, longest), key=merit)

    def _candidates(self, rate: float, longest: int) -> Iterator[Widths]:
        """Like groups, since requests are spread evenly, but for one that holds the longest."""
        spec, budget, steps = self.spec, self.limits.budget, self._steps
        holding = next((width for width in steps if self._blocks(width) >= longest), steps[-1])
        # The link between nodes counts as slow until a group that had to span them has timed it.
        together = max(Counter(worker.node for worker in self.seen.usable).values(), default=0)
        for width in steps:
            if width > max(holding, together) and not self.outlook.costs.links:
                break
            first = max(width, holding)
            more = ceil((rate - self._rate((first,))) / self._rate((width,)))
            more = min(more, spec.max_replicas - 1, (budget - first) // width)
            more = max(more, spec.min_replicas - 1, 0)
            if first + more * width <= budget or width == steps[0]:
                yield self._filled((first, *[width] * more))

    def _filled(self, shape: Widths) -> Widths:
        """A fixed total is all put to work: as more such groups, and then as width."""
        if self.spec.workers is None:
            return shape
        left = self.limits.budget - sum(shape)
        more = max(0, min(left // shape[-1], self.spec.max_replicas - len(shape)))
        widths = [*shape, *[shape[-1]] * more]
        for _ in range(self.limits.budget - sum(widths)):
            if min(widths) < self.limits.ceiling:
                widths[widths.index(min(widths))] += 1
        return tuple(sorted(widths, reverse=True))
