"""One member of a running pool: its controller, its seats, its host copy and its requests."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from elasticllm.control.controller import Controller
from elasticllm.control.pool.seats import Seats, SeatState
from elasticllm.control.pool.stock import HostCopy, Stock
from elasticllm.core.errors import ElasticLLMError, UnavailableError
from elasticllm.core.fleet import FleetWorker
from elasticllm.core.policy.reasons import Reason
from elasticllm.core.pool.admission import check_fit
from elasticllm.core.pool.spec import Member, PoolSpec
from elasticllm.core.pool.view import Tenant, tenant_of
from elasticllm.core.spec import Problem, Status
from elasticllm.core.stats import ModelInfo

# Waiting cures none of these, so the requests hear of them at once.
_LASTING = (Reason.MODEL_NOT_FOUND, Reason.MODEL_UNSUPPORTED, Reason.WEIGHTS_DO_NOT_FIT)


class Door(Protocol):
    """What a pool needs from the client through which a member's requests come."""

    used_at: float  # when a request last came, in Unix time
    expected: ModelInfo | None  # what the next group will serve, if that is known
    target_tpot_s: float  # It is 0 if the member has none.

    @property
    def held(self) -> int:
        """So many requests wait for a group."""

    @property
    def sent(self) -> int:
        """So many requests are with a leader."""

    @property
    def lead_s(self) -> float:
        """So long could all requests do without a token, and still keep their target."""

    @property
    def is_shut(self) -> bool:
        """No request that the pool has not counted can be on its way to a leader."""

    def set_open(self, is_open: bool, waits: str) -> None:
        """A closed door holds new requests. `waits` explains a wait that lasts too long."""

    def recall(self) -> None:
        """Hold the requests that are with a leader, too. Call it after closing the door."""

    def refuse_held(self, error: ElasticLLMError) -> None: ...

    def notice(self, address: str | None = None) -> None:
        """The groups may have changed. The worker at `address` has left the member."""


class RunningMember:
    def __init__(
        self,
        member: Member,
        door: Door,
        stock: Stock,
        on_change: Callable[[], None],
        **options: Any,
    ) -> None:
        """The `options` are for its controller."""
        self.member, self.door = member, door
        self.host_copies: dict[str, HostCopy] = {}  # by host
        self.seats = Seats(
            member.name,
            stock,
            status=lambda: self.status,
            on_change=on_change,
            on_leave=door.notice,
        )
        self.seats.template = member.template
        self.controller = Controller(
            member.controller_spec,
            self.seats,
            on_status=self._note_status,
            log_prefix=f"{member.name}: ",
            **options,
        )
        self.task = asyncio.create_task(self.controller.run())
        self._groups: set[tuple[str, int]] = set()
        self._shown: Sequence[FleetWorker] = ()

    @property
    def status(self) -> Status:
        return self.controller.status

    def update(self, member: Member) -> None:
        """New engine options are rolled out, as they are for a resource."""
        self.member, self.seats.template = member, member.template
        self.controller.update(member.controller_spec)

    def problem(self, pool: PoolSpec) -> Problem | None:
        model = self.status.model
        return (check_fit(pool, self.member, model) if model else None) or self.status.degraded

    def tenant(self) -> Tenant:
        self.seats.note_groups()
        seats, model = self.seats.all.values(), self.status.model
        is_calling = any(seat.loan and seat.loan.calls for seat in seats)
        tenant = tenant_of(
            self.member,
            self.status,
            [seat.view() for seat in seats],
            held=self.door.held,
            used_at=self.door.used_at,
            cached_on=frozenset(self.host_copies),
            is_steady=not (is_calling or self.controller.is_acting),
            fixed_bytes=model.fixed_bytes + model.overhead_bytes if model else 0,
            block_bytes=model.block_bytes if model else 0,
        )
        # In a rollout, paused streams would go on with the new model, and so change their answers.
        is_current = all(seat.worker.template == self.seats.template for seat in seats)
        lead_s = self.door.lead_s if is_current else 0.0
        # The door's count is exact, and the leaders' stats are a moment old.
        return replace(tenant, requests=self.door.held + self.door.sent, lead_s=lead_s)

    def place(self, name: str, device: str) -> None:
        seat = self.seats.all[name]
        seat.device, seat.waits = device, ""
        seat.worker = replace(seat.worker, created_at=time.time())  # Its start is timed from now.

    def reclaim(self, name: str, reason: str) -> None:
        seat = self.seats.all[name]
        seat.worker = replace(seat.worker, reclaimed=reason)

    def park(self, floor: int) -> None:
        """One narrowest group goes to sleep, and so keeps its graphs. The other workers go."""
        seats = list(self.seats.all.values())
        groups = (self.seats.fellows(seat) for seat in seats if self._may_sleep(seat))
        kept = next((group for group in groups if len(group) == floor), ())
        self.seats.remove([seat for seat in seats if seat not in kept])
        for seat in kept:
            seat.device, seat.worker = None, replace(seat.worker, reclaimed="")

    def tell(self, pool: PoolSpec, *, is_closed: bool, waits: str, is_serving: bool) -> None:
        """Pass the round's outcome on to the requests and to the controller."""
        for seat in self.seats.all.values():
            if not seat.device:
                seat.waits = waits or ("" if is_serving else "no request waits for it")
        problem = self.problem(pool)
        why = problem.message if problem else waits
        self.door.expected = self.status.model
        self.door.target_tpot_s = self.member.spec.autoscaling.target_tpot_s or 0.0
        self.door.set_open(not (is_closed or self.seats.has_sleepers), why)
        if self.seats.is_going_to_sleep:
            self.door.recall()
        if problem and not self.status.groups:
            is_tried = is_serving and problem.reason in _LASTING
            if is_tried or problem != self.status.degraded:
                name = self.member.served_name
                self.door.refuse_held(UnavailableError(f"{name} cannot be served: {why}"))
        if (shown := self.seats.describe()) != self._shown:
            self._shown = shown
            self.controller.wake()

    async def close(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])

    def _may_sleep(self, seat: SeatState) -> bool:
        has_copy = seat.loan and seat.loan.host in self.host_copies
        return bool(has_copy and seat.group and seat.worker.template == self.seats.template)

    async def _note_status(self, status: Status) -> None:
        groups = {(group.layout.group, group.layout.epoch) for group in status.groups}
        if groups != self._groups:
            self._groups = groups
            self.door.notice()
