"""The short window of past observations. A controller that loses it only waits a little longer."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from operator import itemgetter

from elasticllm.core.policy.goal import Chooser, Goal
from elasticllm.core.policy.lead_time import LeadTime
from elasticllm.core.policy.limits import find_limits, within_reach
from elasticllm.core.policy.observation import Observation, Replica
from elasticllm.core.policy.outlook import Outlook
from elasticllm.core.policy.record import Record
from elasticllm.core.policy.turns import Turn
from elasticllm.core.spec import Spec
from elasticllm.core.stats import GroupStats, ModelInfo

Samples = tuple[tuple[float, GroupStats], ...]  # each holds from its time until the next one's


@dataclass(frozen=True, kw_only=True)
class History:
    now: float = -inf
    samples: Mapping[tuple[str, int], Samples] = field(default_factory=dict)  # by group and epoch
    regrouped_at: float = -inf  # when a group last came or went
    turns: Mapping[str, Turn] = field(default_factory=dict)  # by group
    demand_at: float = -inf
    highest_epoch: int = 0
    template: str = ""
    model: ModelInfo | None = None  # as that template's workers load it
    revision: str = ""  # pinned for all later loads, so that a new image brings no new weights
    source: tuple[str, str | None] | None = None  # the model and the revision that were asked for
    lead_time: LeadTime = field(default_factory=LeadTime)
    outlook: Outlook = field(default_factory=Outlook)  # only the cost policy has one
    goal: Goal | None = None  # and only with targets, once steps have been measured
    targets: tuple[float | None, float | None] = (None, None)  # those of the outlook's record

    def after(self, seen: Observation, spec: Spec) -> "History":
        keep_s = max(spec.autoscaling.widen_after_s, spec.autoscaling.narrow_after_s)
        samples = {
            _key(replica): _extend(self.samples.get(_key(replica), ()), replica, seen.now, keep_s)
            for replica in seen.replicas
        }
        regrouped = {name for name, _ in samples} != {name for name, _ in self.samples}
        epochs = (worker.stats.highest_epoch for worker in seen.workers if worker.stats)
        model = self._model(seen)
        pinned = self.revision if self.source == spec.engine.source else ""
        history = History(
            now=seen.now,
            samples=samples,
            regrouped_at=seen.now if regrouped else self.regrouped_at,
            turns=self._turns(seen, keep_s),
            demand_at=seen.now if seen.demand else self.demand_at,
            highest_epoch=max((self.highest_epoch, *epochs)),
            template=seen.template,
            model=model,
            revision=model.revision if model else pinned,
            source=spec.engine.source,
            lead_time=self.lead_time.after(seen),
            targets=(spec.autoscaling.target_ttft_s, spec.autoscaling.target_tpot_s),
        )
        rules = spec.autoscaling
        has_a_choice = rules.has_targets or min(spec.max_replicas, spec.max_width) > 1
        needs_costs = rules.enabled and rules.policy == "cost" and has_a_choice
        if needs_costs and model and model == self.model:
            return self._look_ahead(history, model, seen, spec)
        return history

    def _look_ahead(
        self, new: "History", model: ModelInfo, seen: Observation, spec: Spec
    ) -> "History":
        outlook, start_s = self.outlook, new.lead_time.seconds
        if new.targets != self.targets:
            outlook = replace(outlook, record=Record(), refreshed_at=-inf)
        if seen.now > self.now:
            readings = [
                (replica, samples[-1][1].totals)
                for replica in seen.up_to_date
                if (samples := self.samples.get(_key(replica)))
                and samples[-1][1].totals.requests <= replica.stats.totals.requests
            ]
            outlook = outlook.after(readings, seen.now - self.now, spec, seen, start_s)
        limits = find_limits(spec, model, seen.unit_size)
        if not limits.is_feasible or limits.budget < limits.floor * max(1, spec.min_replicas):
            return replace(new, outlook=outlook)
        widths = [
            w for w in range(limits.floor, limits.ceiling + 1) if model.kv_blocks_by_width[w - 1]
        ]
        outlook = outlook.refreshed(spec, model, widths, seen)
        is_free = not (seen.is_pinned or spec.paused) and list(outlook.capacities) == widths
        if not (spec.autoscaling.has_targets and is_free):
            return replace(new, outlook=outlook)
        goal = Chooser(spec, within_reach(limits, spec, seen), model, outlook, seen, start_s).after(
            self.goal
        )
        return replace(new, outlook=outlook, goal=goal)

    def recent(self, replica: Replica, seconds: float) -> list[GroupStats]:
        """The group's stats over the last `seconds`, as far as it had its present layout."""
        return [stats for _, stats in _since(self.samples[_key(replica)], self.now - seconds)]

    def throughout(self, replica: Replica, seconds: float) -> list[GroupStats]:
        """The same, but nothing unless the layout was watched for all of that time."""
        watched_s = self.now - self.samples[_key(replica)][0][0]
        return self.recent(replica, seconds) if watched_s >= seconds else []

    def _turns(self, seen: Observation, soon_s: float) -> dict[str, Turn]:
        turns = {name: turn for name, turn in self.turns.items() if name in seen.changing}
        for replica in seen.replicas:
            turn = self.turns.get(replica.name, Turn(replica.width))
            turns[replica.name] = turn.after(replica.width, seen.now, soon_s)
        return turns

    def _model(self, seen: Observation) -> ModelInfo | None:
        serving = [replica.model for replica in seen.up_to_date]
        known = [self.model] if self.model and self.template == seen.template else []
        holders_first = sorted(seen.usable, key=lambda worker: not worker.shards)
        loaded = [worker.model for worker in holders_first if worker.model]
        return next(iter(serving + known + loaded), None)


def _key(replica: Replica) -> tuple[str, int]:
    return replica.name, replica.layout.epoch


def _extend(samples: Samples, replica: Replica, now: float, keep_s: float) -> Samples:
    stats = replace(replica.stats, reshapes=()) if replica.stats.reshapes else replica.stats
    if not samples or samples[-1][1] != stats:
        samples = (*samples, (now, stats))
    return _since(samples, now - keep_s)


def _since(samples: Samples, start: float) -> Samples:
    return samples[max(0, bisect_right(samples, start, key=itemgetter(0)) - 1) :]
