"""When to try again what has failed. Each kind of work has its own timer, as has each group."""

from dataclasses import dataclass

from elasticllm.core.policy.actions import Action, Form, Reshape, Start, Stop, Warm
from elasticllm.core.policy.reasons import Reason
from elasticllm.core.spec import Problem

STARTING, LOADING, OTHER = "starting workers", "loading the model", "other calls"
MAX_DELAY_S = 60.0


def topic_of(action: Action) -> str:
    match action:
        case Start() | Stop():
            return STARTING
        case Warm() | Form():
            return LOADING
        case Reshape():
            return action.layout.group
    return OTHER


@dataclass(frozen=True, kw_only=True)
class Failure:
    problem: Problem
    delay_s: float
    retry_at: float

    def is_stale(self, now: float) -> bool:
        return now > self.retry_at + 2 * MAX_DELAY_S


def next_failure(last: Failure | None, topic: str, problem: Problem, now: float) -> Failure:
    if problem.reason == Reason.PARTLY_SCHEDULED:
        delay = MAX_DELAY_S  # long enough for others to take what was given back
    elif last is None:
        delay = 0.0 if topic == STARTING else 1.0  # one lost worker is replaced at once
    elif now < last.retry_at:
        delay = last.delay_s  # calls that were made together fail together
    else:
        delay = min(MAX_DELAY_S, max(1.0, 2 * last.delay_s))
    return Failure(problem=problem, delay_s=delay, retry_at=now + delay)
