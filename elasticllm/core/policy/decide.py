"""The decision: the shape that we want, the steps towards it, and what to tell the user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from elasticllm.core.policy.actions import (
    Action,
    Form,
    Regroup,
    Reshape,
    Stop,
    Unload,
    Warm,
    addresses_of,
)
from elasticllm.core.policy.backoff import LOADING, STARTING
from elasticllm.core.policy.history import History
from elasticllm.core.policy.limits import Limits, find_limits
from elasticllm.core.policy.observation import Observation
from elasticllm.core.policy.reasons import Reason
from elasticllm.core.policy.shape import want_shape
from elasticllm.core.policy.steps import Steps, correct_max_widths
from elasticllm.core.policy.supply import count_missing, plan_supply
from elasticllm.core.spec import Problem, Spec


@dataclass(frozen=True, kw_only=True)
class Decision:
    actions: tuple[Action, ...] = ()  # independent of each other, and of the pending ones
    progressing: Problem | None = None
    degraded: Problem | None = None
    reason: str = ""  # for a shape other than the present one

    @property
    def is_at_rest(self) -> bool:
        return not (self.actions or self.progressing)


def decide(spec: Spec, seen: Observation, history: History) -> Decision:
    """`history` includes `seen`: it is `earlier.after(seen, spec)`."""
    limits = find_limits(spec, history.model, seen.unit_size)
    corrections = correct_max_widths(spec, limits, seen)
    if spec.paused:
        return Decision(actions=tuple(corrections), degraded=next(_faults(limits, seen), None))

    shape = want_shape(spec, limits, seen, history)
    steps = Steps(spec, limits, seen, history)
    steps.plan(shape)
    actions = list(steps.actions)
    taken = {address for action in actions for address in addresses_of(action)}
    actions += [action for action in corrections if not addresses_of(action) & taken]
    if change := plan_supply(spec, shape, steps, seen, history):
        if isinstance(change, Stop):
            stopped = {worker.address for worker in seen.workers if worker.unit in change.units}
            actions = [action for action in actions if not addresses_of(action) & stopped]
        actions.append(change)

    progress = _progress((*seen.pending, *actions), steps, seen, count_missing(shape, seen))
    reasons = [a.reason for a in actions if isinstance(a, Form | Reshape | Regroup)]
    reasons += [target.reason for target in shape.targets if target.width != target.present_width]
    return Decision(
        actions=tuple(actions),
        progressing=next(progress, None),
        degraded=next(_faults(limits, seen), steps.blocked),
        reason=next(filter(None, reasons), ""),
    )


def _progress(
    actions: Sequence[Action], steps: Steps, seen: Observation, missing: int
) -> Iterator[Problem]:
    """What is being done or waited for, the most telling first."""
    for action in actions:
        if isinstance(action, Reshape):
            widths = f"from width {action.old.width} to {action.layout.width}"
            yield Reason.RESHAPING.because(f"{widths}: {action.reason}")
        elif isinstance(action, Regroup):
            yield Reason.RESHAPING.because(f"{action.change}: {action.reason}")
        elif isinstance(action, Form):
            width = action.layout.width
            yield Reason.LOADING_MODEL.because(f"for a group of width {width}: {action.reason}")
    if seen.is_stirring:
        yield Reason.RESHAPING.because("workers are finishing a call that was made earlier")
    for worker in seen.free:
        if worker.problem and worker.problem.reason == Reason.UNSCHEDULABLE:
            yield Reason.UNSCHEDULABLE.because(f"{worker.unit} waits: {worker.problem.message}")
    yield from steps.waits
    if any(isinstance(action, Warm) for action in actions):
        yield Reason.LOADING_MODEL.because("new workers are reading the model")
    is_short = missing > 0 or steps.short or any(not worker.model for worker in seen.free)
    for topic in (STARTING, LOADING):
        if is_short and seen.backs_off(topic):
            yield Reason.BACKING_OFF.because(f"{topic} failed, and will be retried")
    if is_short:
        why = steps.short[0].reason if steps.short else "spares are wanted"
        yield Reason.STARTING_WORKERS.because(why)
    for action in actions:
        if isinstance(action, Unload):
            yield Reason.DRAINING.because(action.reason)


def _faults(limits: Limits, seen: Observation) -> Iterator[Problem]:
    """Why the spec is not met, causes before their effects."""
    if limits.problem and not limits.is_feasible:
        yield limits.problem
    for worker in seen.workers:
        if worker.problem and worker.problem.reason != Reason.UNSCHEDULABLE:
            yield worker.problem
    for topic in sorted(seen.failures, key=lambda topic: topic != STARTING):
        yield seen.failures[topic].problem
    for replica in seen.replicas:
        if missing := replica.stats.missing_shards:
            yield Reason.SHARDS_MISSING.because(
                f"the shards {list(missing)} of group {replica.name} were deleted, so it neither "
                f"generates nor reshapes: append them again"
            )
    if limits.problem:
        yield limits.problem
