"""All that the cost policy learns from the leaders' totals, kept as running sums."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, exp, inf
from statistics import median_high

from elasticllm.core.layout import useful_widths
from elasticllm.core.policy.forecast import capacity
from elasticllm.core.policy.forecast.capacity import Capacity, GroupSize, Latencies, total_rate
from elasticllm.core.policy.forecast.costs import Costs
from elasticllm.core.policy.forecast.demand import Counts, Demand
from elasticllm.core.policy.forecast.record import MEMORY_S, RATIO, Record, count_late
from elasticllm.core.policy.observe.observation import Observation, Replica
from elasticllm.core.spec import Spec
from elasticllm.core.stats import ModelInfo, Totals

REFRESH_S = 10.0
HOLD_STARTS = 7  # A worker is kept for this many times as long as it takes to get another.
# The allowance is the number of requests that may be late in an hour.
AMPLE = 0.35  # With this share of it saved up, a sudden rise of the load can be afforded.
CAUTION = 0.12  # With none of it saved, this share of the capacity is kept free for such a rise.
UNTRIED = 0.9  # A width that has not run is trusted with this share of its calculated capacity.
UNPROVEN = 0.8  # Shrinking trusts this share, until a higher load has been served in time.
OUT_OF_REACH = 2.0  # A target that even an idle group misses is eased to this many times its best.
LINGER_S = 10.0  # A burst's misses are counted for some time after it.


@dataclass(frozen=True, kw_only=True)
class Forecast:
    costs: Costs = field(default_factory=Costs)
    demand: Demand = field(default_factory=Demand)
    record: Record = field(default_factory=Record)
    load: float = 0.0  # as in Record, at its recent peak
    asked: Latencies = field(default_factory=Latencies)  # the spec's targets
    targets: Latencies = field(default_factory=Latencies)  # the same, eased where out of reach
    widest: int = 0  # the widest group that it is safe to try
    is_overspent: bool = False  # The misses have overrun what was allowed by a whole allowance.
    refreshed_at: float = -inf
    calculated: Mapping[int, Capacity] = field(default_factory=dict)  # of one group, by width
    capacities: Mapping[int, Capacity] = field(default_factory=dict)  # corrected by the record
    assured: Mapping[int, Capacity] = field(default_factory=dict)  # what shrinking counts on
    weight: float = 0.0  # the seconds that a request takes of the narrowest group, when saturated

    def after(
        self,
        readings: Sequence[tuple[Replica, Totals]],
        seconds: float,
        spec: Spec,
        seen: Observation,
        lead_s: float,
    ) -> "Forecast":
        """Learn from one round. `readings` pairs each group with its totals of `seconds` ago."""
        rules, costs, counts, late = spec.autoscaling, self.costs, Counts(), 0.0
        asked = Latencies(rules.target_ttft_s or inf, rules.target_tpot_s or inf)
        if (asked, rules.misses) != (self.asked, self.record.misses):
            # The record of other targets says nothing about these.
            fresh = replace(self, record=Record(misses=rules.misses), refreshed_at=-inf)
            return replace(fresh, asked=asked).after(readings, seconds, spec, seen, lead_s)
        for replica, old in readings:
            new = replica.stats.totals
            counts = counts.plus(old, new)
            if replica.is_steady:  # A copy would distort the step times.
                costs = costs.after(replica.width, old, replica.stats)
                late += count_late(old.first_tokens, new.first_tokens, self.targets.first_token_s)
                late += count_late(old.token_gaps, new.token_gaps, self.targets.gap_s)
        groups = seen.up_to_date
        demand = self.demand.after(
            counts,
            seconds,
            longest=max((group.stats.kv_blocks_longest for group in groups), default=0),
            weight=self.weight,
            late=late,
            period_s=max(1.0, rules.narrow_after_s),
            hold_s=max(1.0, rules.narrow_after_s, HOLD_STARTS * lead_s),
            misses=rules.misses,
        )
        load, record = self.load, self.record
        if groups and all(group.width in self.calculated for group in groups):
            if sum(group.stats.waiting for group in groups) <= len(groups):
                load *= exp(-seconds / LINGER_S)
            load = max(load, demand.rate / total_rate([g.width for g in groups], self.calculated))
            if rules.has_targets and (counts.started or late) and not seen.changing:
                width = median_high([group.width for group in groups])
                record = record.after(width, load, counts.started, late)
        return replace(self, costs=costs, demand=demand, record=record, load=load)

    def refreshed(
        self, spec: Spec, model: ModelInfo, widths: Sequence[int], seen: Observation
    ) -> "Forecast":
        """Work out the capacities again, if they are old or of other widths."""
        now = seen.now
        is_fresh = now - self.refreshed_at < min(REFRESH_S, 1 + self.demand.watched_s / 10)
        if is_fresh and list(self.calculated) == list(widths):
            return self
        if not ((mix := self.demand.mix) and (measured := self.costs.measured())):
            return self
        engine, device, misses = spec.engine, model.device, spec.autoscaling.misses
        seats, step_tokens = engine.seats(device), engine.step_tokens(device)
        # A state or a window makes a request take more or fewer blocks than its tokens would fill.
        groups, length = {}, ceil(mix.context / mix.output)
        tokens_per_block = length / model.cache.blocks_needed(length)
        for width in widths:
            cache_tokens = model.kv_blocks_by_width[width - 1] * tokens_per_block
            cost = self.costs.infer(width, measured, model.num_shards, model.cache_lanes)
            groups[width] = cost, GroupSize(cache_tokens, seats, step_tokens)
        widest = max(widths[0], self._widest_to_try(max(measured), spec, model, seen))
        idle = [capacity.when_idle(*groups[width], mix) for width in widths if width <= widest]
        best = zip(self.asked, map(min, zip(*idle, strict=True)), strict=True)
        targets = Latencies(*(aim if time < aim else OUT_OF_REACH * time for aim, time in best))
        calculated = {w: capacity.find_capacity(*groups[w], mix, targets, misses) for w in widths}
        record = self.record.faded(now - self.refreshed_at)
        allowance = misses * MEMORY_S * self.demand.requests / self.demand.watched_s
        # The requests that wait in a long queue are as good as late.
        saved = (record.balance - sum(group.stats.waiting for group in seen.up_to_date)) / allowance
        corrections = record.corrections(widths, pardon=allowance)
        caution = CAUTION * min(1, max(0, 1 - saved / AMPLE)) if spec.autoscaling.has_targets else 0
        sure = max(UNPROVEN, RATIO * record.proven())
        capacities, assured = {}, {}
        trusted = calculated[max(width for width in widths if width <= widest)]
        for width in widths:
            # A long request can force a width that is not safe to try. Until such a group has run,
            # it counts as a narrower one, so that it replaces no replicas.
            each = calculated[width] if width <= widest else min(calculated[width], trusted)
            # Any wait for cache room counts as a miss, so such a capacity has a margin already.
            margin = 1 - caution if each.limit == capacity.COMPUTE else 1
            trust = corrections[width] * (1 if width in measured else UNTRIED)
            capacities[width] = each.times(margin * trust)
            assured[width] = each.times(margin * min(trust, sure))
        return replace(
            self,
            record=record,
            targets=targets,
            widest=widest,
            refreshed_at=now,
            calculated=calculated,
            capacities=capacities,
            is_overspent=saved < -1,
            assured=assured,
            weight=1 / capacity.find_capacity(*groups[widths[0]], mix, Latencies()).evened,
        )

    def _widest_to_try(self, measured: int, spec: Spec, model: ModelInfo, seen: Observation) -> int:
        """Go one width beyond what is known. A link between nodes is slow until it is timed."""
        blocks, widths = model.kv_blocks_by_width, useful_widths(model.num_shards)
        gains = (w for w in widths if w > measured and blocks[w - 1] > blocks[measured - 1])
        wider = next(gains, measured)
        is_last_resort = len(seen.up_to_date) >= spec.max_replicas and (
            spec.max_replicas * measured < (spec.max_workers or inf)
        )
        if self.costs.links or is_last_resort:
            return wider
        together = max(Counter(worker.node for worker in seen.usable).values(), default=0)
        return max(measured, min(wider, together))
