"""A member's seats, which its own controller takes for a fleet of workers."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from elasticllm.control.pool.stock import Loan, Phase, Stock
from elasticllm.core.fleet import FleetWorker
from elasticllm.core.policy.reasons import Reason
from elasticllm.core.pool.view import Seat
from elasticllm.core.spec import Status
from elasticllm.core.stats import Lodging

_numbers = count()  # A seat's name is unique in the pool, also after its member has come anew.
_OF_PROCESS = ("address", "ended", "problem", "node", "zone", "leaving", "leave_by")


@dataclass(kw_only=True, eq=False)
class SeatState:
    """`device` is where the pool wants the worker, and `loan` is the process as it is now."""

    worker: FleetWorker
    device: str | None = None
    group: str | None = None
    loan: Loan | None = None
    waits: str = ""  # why the pool has given it no device

    @property
    def is_up(self) -> bool:
        return bool(
            self.loan and self.loan.phase is Phase.AWAKE and self.device == self.loan.device
        )

    def view(self) -> Seat:
        return Seat(
            name=self.worker.name,
            device=self.device,
            group=self.group,
            last_device=self.loan.device if self.loan else None,
            leaving=bool(self.worker.reclaimed),
        )


class Seats:
    """A `Fleet`. The controller sees a sleeping worker as one that waits for a device."""

    unit_size = 1

    def __init__(
        self,
        name: str,
        stock: Stock,
        *,
        status: Callable[[], Status],
        on_change: Callable[[], None],
        on_leave: Callable[[str], None],
    ) -> None:
        """`on_leave` gets the address of each process that is no longer this member's."""
        self.template = ""
        self.all: dict[str, SeatState] = {}
        self._name, self._stock, self._status = name, stock, status
        self._on_change, self._on_leave = on_change, on_leave

    @property
    def addresses(self) -> set[str]:
        return {seat.loan.connection.address for seat in self.all.values() if seat.loan}

    @property
    def has_sleepers(self) -> bool:
        return any(seat.group and not seat.is_up for seat in self.all.values())

    @property
    def is_going_to_sleep(self) -> bool:
        """The pool has taken all its devices, and some process has yet to leave one."""
        seats = self.all.values()
        is_parked = not any(seat.device for seat in seats)
        return is_parked and any(seat.loan and seat.loan.charged for seat in seats)

    def fellows(self, seat: SeatState) -> Sequence[SeatState]:
        """Return the seats of this one's group, itself included."""
        return [s for s in self.all.values() if s is seat or (s.group and s.group == seat.group)]

    def note_groups(self) -> None:
        """A seat keeps its group while the controller cannot see its worker."""
        status = self._status()
        by_address = {m.address: g.layout.group for g in status.groups for m in g.layout.members}
        for seat in [seat for seat in self.all.values() if self._shows(seat)]:
            if seat.loan and (address := seat.loan.connection.address) in status.devices:
                seat.group = by_address.get(address)

    def vacate(self, seats: Iterable[SeatState], *, is_sound: bool = True) -> None:
        """Give these seats' processes back. A seat that has a device then gets another."""
        status = self._status()
        for seat in seats:
            loan, seat.loan, seat.group = seat.loan, None, None
            if loan:
                is_suspect = status.degraded or seat.worker.name in status.silent
                self._stock.take_back(loan, is_sound=is_sound and not is_suspect)
                self._on_leave(loan.connection.address)
        self._on_change()

    def remove(self, seats: Sequence[SeatState]) -> None:
        for seat in seats:
            self.vacate([seat] if seat.is_up else self.fellows(seat))
            del self.all[seat.worker.name]

    def adopt(self, loan: Loan, lodging: Lodging) -> None:
        """Seat a worker that an earlier controller has lent to this member."""
        loan.phase, loan.budget, loan.charged = Phase.AWAKE, lodging.budget, lodging.budget
        seat = self._add(lodging.template)
        seat.device, seat.loan = loan.device, loan
        seat.worker = replace(seat.worker, has_served=True)

    def _add(self, template: str) -> SeatState:
        name = f"{self._name}-{next(_numbers)}"
        worker = FleetWorker(name=name, unit=name, created_at=time.time(), template=template)
        self.all[name] = SeatState(worker=worker)
        return self.all[name]

    def describe(self) -> Sequence[FleetWorker]:
        return [self._describe(seat) for seat in self.all.values()]

    def _shows(self, seat: SeatState) -> bool:
        return all(each.is_up for each in self.fellows(seat))

    def _describe(self, seat: SeatState) -> FleetWorker:
        if seat.loan and self._shows(seat):
            process = self._stock.listed[seat.loan.name]
            return replace(seat.worker, **{name: getattr(process, name) for name in _OF_PROCESS})
        if seat.device:
            return replace(seat.worker, problem=None if seat.loan else self._stock.problem)
        problem = Reason.UNSCHEDULABLE.because(seat.waits) if seat.waits else None
        return replace(seat.worker, problem=problem)

    async def start(self, units: int, *, near: Sequence[str] = ()) -> None:
        for _ in range(units):
            self._add(self.template)
        self._on_change()

    async def stop(self, units: Sequence[str]) -> None:
        self.remove([self.all[name] for name in units if name in self.all])

    async def list(self) -> Sequence[FleetWorker]:
        return self.describe()
