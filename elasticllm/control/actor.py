"""Carries out actions, each in a task of its own, and keeps the back-off timers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

from elasticllm.control.observer import Observer
from elasticllm.control.reporter import Reporter
from elasticllm.core.errors import (
    ConflictError,
    DoesNotFitError,
    ElasticLLMError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from elasticllm.core.fleet import Fleet
from elasticllm.core.overlay import Overlay
from elasticllm.core.policy.actions import (
    Action,
    Form,
    Regroup,
    Reshape,
    SetMaxWidth,
    Start,
    Stop,
    Unload,
    Warm,
    addresses_of,
    describe_change,
)
from elasticllm.core.policy.observe.backoff import STARTING, Backoff, Relapses, topic_of
from elasticllm.core.policy.reasons import Reason
from elasticllm.core.retry import growing_delays
from elasticllm.core.sizes import format_size
from elasticllm.core.spec import Problem
from elasticllm.core.stats import ReshapeReport

logger = logging.getLogger(__name__)

STOP_RETRY_S = 1.0, 8.0  # the first delay, and the longest
_LOAD_REASONS: dict[type[Exception], Reason] = {
    NotFoundError: Reason.MODEL_NOT_FOUND,
    InvalidArgumentError: Reason.MODEL_UNSUPPORTED,
    DoesNotFitError: Reason.WEIGHTS_DO_NOT_FIT,
}


class Actor:
    def __init__(
        self, fleet: Fleet, observer: Observer, reporter: Reporter, on_done: Callable[[], None]
    ) -> None:
        self.pending: dict[asyncio.Task[None], Action] = {}
        self.backoff = Backoff()
        self._relapses = Relapses()
        self.last_report: ReshapeReport | None = None
        self.requests_recomputed = 0  # by all reshapes and unloads so far
        self.overlays: tuple[Overlay, ...] = ()  # the weight updates that every load must have
        self._fleet, self._observer, self._reporter = fleet, observer, reporter
        self._on_done = on_done
        self._stop_delays = growing_delays(*STOP_RETRY_S)
        self._refusers: set[str] = set()  # the workers whose state did not allow their last action

    def begin(self, action: Action) -> None:
        task = asyncio.create_task(self._run(action))
        self.pending[task] = action
        task.add_done_callback(self._end)

    def abandon_loads(self, addresses: set[str | None]) -> None:
        """These workers are being stopped, which is no failure to load the model."""
        for task, action in self.pending.items():
            if isinstance(action, Warm) and action.address in addresses:
                task.cancel()

    async def close(self) -> None:
        for task in self.pending:
            task.cancel()
        await asyncio.gather(*self.pending, return_exceptions=True)

    def _end(self, task: asyncio.Task[None]) -> None:
        del self.pending[task]
        self._on_done()

    async def _run(self, action: Action) -> None:
        addresses = addresses_of(action)
        try:
            await self._perform(action)
            self._refusers -= addresses
        except Exception as error:
            if not isinstance(error, ElasticLLMError):
                logger.exception("%s failed", type(action).__name__)
            if self._may_be_outdated(addresses, error):
                logger.info("%s was refused, and is planned anew: %s", type(action).__name__, error)
                self._refusers |= addresses
            else:
                self._fail(topic_of(action), _explain(action, error))
            if isinstance(action, Stop):
                # No timer holds back the stopping of workers, so the action itself waits.
                await asyncio.sleep(next(self._stop_delays))
        await self._observer.refresh(addresses)

    def _may_be_outdated(self, addresses: set[str], error: Exception) -> bool:
        """An earlier controller's call can land after our look, so only a second refusal counts."""
        is_refusal = isinstance(error, ConflictError | FailedPreconditionError)
        return is_refusal and not addresses <= self._refusers

    def _fail(self, topic: str, problem: Problem) -> None:
        if self.backoff.fail(topic, problem, time.time()):
            self._reporter.event(problem, warning=True)

    async def _perform(self, action: Action) -> None:
        worker, tell = self._observer.connection, self._reporter.event
        match action:
            case Start():
                await self._fleet.start(action.units, near=action.near)
                count = action.units * self._fleet.unit_size
                tell(Reason.WORKERS_REQUESTED.because(f"{count} more: {action.reason}"))
            case Stop():
                if action.problem:
                    self._fail(STARTING, action.problem)
                await self._fleet.stop(action.units)
                self._stop_delays = growing_delays(*STOP_RETRY_S)
                tell(Reason.WORKERS_STOPPED.because(f"{', '.join(action.units)}: {action.reason}"))
            case Warm():
                await worker(action.address).load_model(action.options, overlays=self.overlays)
            case SetMaxWidth():
                await worker(action.address).set_max_width(action.max_width)
            case Unload():
                await self._unload(action)
            case Form():
                await _all(
                    worker(member.address).load_model(
                        action.options, member.shards, action.peers, self.overlays
                    )
                    for member in action.layout.members
                )
                # Told first, or it would refuse long requests in its first moments.
                await worker(action.layout.leader.address).set_max_width(action.max_width)
                await self._switch(action)
            case Reshape() | Regroup():
                await self._switch(action)

    async def _unload(self, action: Unload) -> None:
        workers = [self._observer.connection(address) for address in action.addresses]
        group = (await workers[0].stats()).group
        lost = group.running + group.swapped if group else 0
        await _all(worker.unload() for worker in workers)
        self.requests_recomputed += lost
        cost = f", recomputing {lost} requests" if lost else ""
        message = f"{', '.join(action.addresses)}{cost}: {action.reason}"
        self._reporter.event(Reason.UNLOADED.because(message))

    async def _switch(self, action: Form | Reshape | Regroup) -> None:
        if isinstance(action, Form):
            leader = self._observer.connection(action.layout.leader.address)
            report = await leader.reshape(action.layout, expected_epoch=0, reason=action.reason)
            event = Reason.FORMED.because(f"a group of width {report.to_width}: {action.reason}")
            if problem := self._relapses.after_forming(action.layout, time.time()):
                self._fail(topic_of(action), problem)  # this group serves, but the next one waits
                return
        else:
            report = await self._move(action)
            lost = report.requests_recomputed
            self.requests_recomputed += lost
            event = Reason.RESHAPED.because(
                f"{describe_change(*report.shapes)} with a pause of "
                f"{report.pause_s * 1000:.1f} ms, moving {format_size(report.bytes_moved)} in "
                f"{report.duration_s:.1f} s{f' and recomputing {lost} requests' if lost else ''}: "
                f"{action.reason}"
            )
        self.last_report = report
        self.backoff.succeed(topic_of(action))
        self._reporter.event(event)

    async def _move(self, action: Reshape | Regroup) -> ReshapeReport:
        if isinstance(action, Regroup):
            return await self._observer.connection(action.sources[0].leader.address).regroup(
                action.sources,
                action.targets,
                reason=action.reason,
                allow_preemption=action.allow_preemption,
            )
        return await self._observer.connection(action.old.leader.address).reshape(
            action.layout,
            expected_epoch=action.old.epoch,
            reason=action.reason,
            allow_preemption=action.allow_preemption,
        )


async def _all(calls: Iterable[Awaitable[object]]) -> None:
    """Raise only once every call has ended, so that none outlasts its action."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


def _explain(action: Action, error: Exception) -> Problem:
    match action:
        case Start() | Stop():
            reason = Reason.FLEET_FAILED
        case Warm() | Form():
            reason = _LOAD_REASONS.get(type(error), Reason.LOAD_FAILED)
        case _ if isinstance(error, DoesNotFitError):
            reason = Reason.REQUESTS_DO_NOT_FIT
        case _:
            reason = Reason.RESHAPE_FAILED
    return reason.because(str(error) or type(error).__name__)
