"""The short window of past observations. A controller that loses it only waits a little longer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf

from elasticllm.core.policy.observation import Observation, Replica
from elasticllm.core.spec import Spec
from elasticllm.core.stats import GroupStats, ModelInfo

Samples = tuple[tuple[float, GroupStats], ...]  # each holds from its time until the next one's


@dataclass(frozen=True, kw_only=True)
class History:
    now: float = -inf
    samples: Mapping[tuple[str, int], Samples] = field(default_factory=dict)  # by group and epoch
    regrouped_at: float = -inf  # when a group last came or went
    demand_at: float = -inf
    highest_epoch: int = 0
    template: str = ""
    model: ModelInfo | None = None  # as that template's workers load it
    revision: str = ""  # pinned for all their later loads

    def after(self, seen: Observation, spec: Spec) -> "History":
        keep_s = max(spec.autoscaling.widen_after_s, spec.autoscaling.narrow_after_s)
        samples = {
            _key(replica): _extend(self.samples.get(_key(replica), ()), replica, seen.now, keep_s)
            for replica in seen.replicas
        }
        regrouped = {name for name, _ in samples} != {name for name, _ in self.samples}
        epochs = (worker.stats.highest_epoch for worker in seen.workers if worker.stats)
        model = self._model(seen)
        pinned = self.revision if self.template == seen.template else ""
        return History(
            now=seen.now,
            samples=samples,
            regrouped_at=seen.now if regrouped else self.regrouped_at,
            demand_at=seen.now if seen.demand else self.demand_at,
            highest_epoch=max((self.highest_epoch, *epochs)),
            template=seen.template,
            model=model,
            revision=model.revision if model else pinned,
        )

    def recent(self, replica: Replica, seconds: float) -> list[GroupStats]:
        """The group's stats over the last `seconds`, as far as it had its present layout."""
        return [stats for _, stats in _since(self.samples[_key(replica)], self.now - seconds)]

    def throughout(self, replica: Replica, seconds: float) -> list[GroupStats]:
        """The same, but nothing unless the layout was watched for all of that time."""
        watched_s = self.now - self.samples[_key(replica)][0][0]
        return self.recent(replica, seconds) if watched_s >= seconds else []

    def _model(self, seen: Observation) -> ModelInfo | None:
        serving = [replica.model for replica in seen.up_to_date]
        known = [self.model] if self.model and self.template == seen.template else []
        holders_first = sorted(seen.usable, key=lambda worker: not worker.shards)
        loaded = [worker.model for worker in holders_first if worker.model]
        return next(iter(serving + known + loaded), None)


def _key(replica: Replica) -> tuple[str, int]:
    return replica.name, replica.layout.epoch


def _extend(samples: Samples, replica: Replica, now: float, keep_s: float) -> Samples:
    stats = replace(replica.stats, reshapes=())
    if not samples or samples[-1][1] != stats:
        samples = (*samples, (now, stats))
    return _since(samples, now - keep_s)


def _since(samples: Samples, start: float) -> Samples:
    return samples[max(0, sum(time <= start for time, _ in samples) - 1) :]
