"""All that the cost policy learns from the leaders' totals, kept as running sums."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import exp, inf
from statistics import median_high

from elasticllm.core.layout import useful_widths
from elasticllm.core.options import DEFAULT_MAX_NUM_BATCHED_TOKENS, DEFAULT_MAX_NUM_SEQS
from elasticllm.core.policy.capacity import (
    Capacity,
    Room,
    Targets,
    find_capacity,
    total_rate,
    when_idle,
)
from elasticllm.core.policy.costs import Costs
from elasticllm.core.policy.demand import PERIODS, Counts, Demand
from elasticllm.core.policy.observation import Observation, Replica
from elasticllm.core.policy.record import RATIO, Record, count_late
from elasticllm.core.spec import Spec
from elasticllm.core.stats import ModelInfo, Totals

REFRESH_S = 10.0
HOLD_STARTS = 10  # a worker is kept for this many times as long as it takes to get another
UNTRIED = 0.9  # the share of its calculated capacity that a width is trusted with before it has run
UNPROVEN = 0.8  # the same for shrinking, until a higher load has been served in time
OUT_OF_REACH = 2.0  # a target that even an idle group misses is taken as this many times its best
LINGER_S = 10.0  # a burst's misses are counted some time after it


@dataclass(frozen=True, kw_only=True)
class Outlook:
    costs: Costs = field(default_factory=Costs)
    demand: Demand = field(default_factory=Demand)
    record: Record = field(default_factory=Record)
    load: float = 0.0  # as in Record, at its recent peak
    targets: Targets = field(default_factory=Targets)  # eased where they are out of reach
    widest: int = 0  # that it is safe to try
    refreshed_at: float = -inf
    calculated: Mapping[int, Capacity] = field(default_factory=dict)  # of one group, by width
    capacities: Mapping[int, Capacity] = field(default_factory=dict)  # corrected by the record
    assured: Mapping[int, Capacity] = field(default_factory=dict)  # what shrinking counts on
    evenness: Mapping[int, float] = field(default_factory=dict)  # alone / evened, as a slow mean
    weight: float = 0.0  # the seconds that a request takes of the narrowest group, when saturated

    def after(
        self,
        readings: Sequence[tuple[Replica, Totals]],
        seconds: float,
        spec: Spec,
        seen: Observation,
        start_s: float,
    ) -> "Outlook":
        """`readings` pairs each group with its totals of `seconds` ago."""
        rules, costs, counts, late = spec.autoscaling, self.costs, Counts(), 0.0
        targets = self.targets
        for replica, old in readings:
            new = replica.stats.totals
            counts = counts.plus(old, new)
            if replica.is_steady:  # a copy would distort the step times
                costs = costs.after(replica.width, old, replica.stats)
                late += count_late(old.first_tokens, new.first_tokens, targets.first_token_s)
                late += count_late(old.token_gaps, new.token_gaps, targets.gap_s)
        groups = seen.up_to_date
        demand = self.demand.after(
            counts,
            seconds,
            longest=max((group.stats.kv_blocks_longest for group in groups), default=0),
            weight=self.weight,
            late=late,
            period_s=max(1.0, rules.narrow_after_s),
            hold_s=max(1.0, rules.narrow_after_s, HOLD_STARTS * start_s),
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
    ) -> "Outlook":
        """Work out the capacities again, if they are old or of other widths."""
        now = seen.now
        is_fresh = now - self.refreshed_at < min(REFRESH_S, 1 + self.demand.watched_s / 10)
        if is_fresh and list(self.calculated) == list(widths):
            return self
        if not ((mix := self.demand.mix) and (measured := self.costs.measured())):
            return self
        seats = spec.engine.max_num_seqs or DEFAULT_MAX_NUM_SEQS[model.device]
        step_tokens = (
            spec.engine.max_num_batched_tokens or DEFAULT_MAX_NUM_BATCHED_TOKENS[model.device]
        )
        groups = {
            width: (
                self.costs.infer(width, measured, model.num_shards),
                Room(model.kv_blocks_by_width[width - 1] * model.block_size, seats, step_tokens),
            )
            for width in widths
        }
        widest = max(widths[0], self._widest_to_try(max(measured), spec, model, seen))
        idle = zip(*(when_idle(*groups[w], mix) for w in widths if w <= widest), strict=True)
        targets = Targets(
            *(
                target if min(times) < target else OUT_OF_REACH * min(times)
                for target, times in zip(targets_of(spec), idle, strict=True)
            )
        )
        calculated = {width: find_capacity(*group, mix, targets) for width, group in groups.items()}
        record = self.record.faded(now - self.refreshed_at)
        corrections = record.corrections(widths)
        trust = {w: corrections[w] * (1 if w in measured else UNTRIED) for w in widths}
        sure = max(UNPROVEN, RATIO * record.proven())
        # A few long prompts sway the evenness, so shrinking goes by its mean since it was known.
        kept = exp(
            (self.refreshed_at - now) / (PERIODS * max(1.0, spec.autoscaling.narrow_after_s))
        )
        means = self.evenness if self.demand.is_known else {}
        evenness, assured = {}, {}
        for width, (alone, evened, limit) in calculated.items():
            ratio = alone / evened
            evenness[width] = ratio + kept * (means.get(width, ratio) - ratio)
            worst = Capacity(evenness[width] * evened, evened, limit)
            assured[width] = worst.times(min(trust[width], sure))
        return replace(
            self,
            record=record,
            targets=targets,
            widest=widest,
            refreshed_at=now,
            calculated=calculated,
            capacities={width: calculated[width].times(trust[width]) for width in widths},
            assured=assured,
            evenness=evenness,
            weight=1 / find_capacity(*groups[widths[0]], mix, Targets()).evened,
        )

    def _widest_to_try(self, measured: int, spec: Spec, model: ModelInfo, seen: Observation) -> int:
        """One step beyond what is known. A link between nodes counts as slow until it is timed."""
        wider = next((w for w in useful_widths(model.num_shards) if w > measured), measured)
        is_last_resort = len(seen.up_to_date) >= spec.max_replicas and (
            spec.max_replicas * measured < (spec.max_workers or inf)
        )
        if self.costs.links or is_last_resort:
            return wider
        together = max(Counter(worker.node for worker in seen.usable).values(), default=0)
        return max(measured, min(wider, together))


def targets_of(spec: Spec) -> Targets:
    return Targets(spec.autoscaling.target_ttft_s or inf, spec.autoscaling.target_tpot_s or inf)
