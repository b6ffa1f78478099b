"""One round's working copy of who is on which device, and of what has been decided so far."""

from collections.abc import Mapping, Sequence
from copy import copy
from math import inf
from typing import NamedTuple

from elasticllm.core.pool.actions import Park, Place, PoolAction, Reclaim
from elasticllm.core.pool.history import PoolHistory
from elasticllm.core.pool.view import Device, PoolView, Seat, Tenant

FULL_LOAD = 0.5  # No model joins a device if their prompts would take more of its time than this.


class Occupant(NamedTuple):
    tenant: Tenant
    seat: Seat
    load: float
    is_new: bool = False  # It was placed or promised in this round, so it stays.


def fits(occupants: Sequence[Occupant], memory: int, most_load: float = FULL_LOAD) -> bool:
    """Tell whether these can serve side by side. Two replicas on one device would gain nothing.

    With no limit to the load, only their floors must fit, and not all that their requests want.
    """
    if len(occupants) < 2:
        return True
    tenants = [each.tenant for each in occupants]
    sizes = (t.floor_bytes if most_load == inf else t.enough_bytes for t in tenants)
    return (
        all(tenant.shares for tenant in tenants)
        and sum(sizes) <= memory
        and sum(each.load for each in occupants) <= most_load
        and len({tenant.name for tenant in tenants}) == len(tenants)
    )


class Board:
    """`present` is who holds a device now, and `future` is who will once the leavers have gone."""

    def __init__(self, seen: PoolView, history: PoolHistory) -> None:
        self.seen, self.history = seen, history
        self.devices = {d.name: d for d in seen.devices if d.is_ready and not d.leaving}
        self.present: dict[str, tuple[Occupant, ...]] = {d.name: () for d in seen.devices}
        for tenant in seen.tenants:
            for seat in tenant.placed:
                if seat.device in self.present:
                    self.present[seat.device] += (self.occupant(tenant, seat),)
        self.future = dict(self.present)
        self.actions: tuple[PoolAction, ...] = ()
        self.reclaimed: frozenset[str] = frozenset()  # the seats that were told to go in this round
        self.parked: frozenset[str] = frozenset()
        self.has_paused = False
        self.closed: dict[str, str] = {}
        self.refuges: dict[str, str] = {}  # where each moving seat is to go

    def trial(self) -> "Board":
        """Return a copy that may be thrown away."""
        other = copy(self)
        other.present, other.future = dict(self.present), dict(self.future)
        return other

    def occupant(self, tenant: Tenant, seat: Seat, *, is_new: bool = False) -> Occupant:
        load = self.history.tenancies[tenant.name].load / max(1, len(tenant.shape))
        return Occupant(tenant, seat, load, is_new)

    def idle_s(self, tenant: Tenant) -> float:
        return self.seen.now - self.history.tenancies[tenant.name].used_at

    def popularity(self, tenant: Tenant) -> float:
        """Count the requests that it has lately had open, on average, for each of its devices."""
        return self.history.tenancies[tenant.name].requests / max(1, len(tenant.placed))

    def placed_s(self, seat: Seat) -> float:
        return self.seen.now - self.history.placed_at[seat.name]

    def staying(self, tenant: Tenant) -> list[Seat]:
        return [
            seat
            for seat in tenant.placed
            if not seat.leaving and seat.name not in self.reclaimed and seat.device in self.devices
        ]

    def has_room(self, device: Device, comer: Occupant, most_load: float = FULL_LOAD) -> bool:
        return all(
            fits((*occupants[device.name], comer), device.memory, most_load)
            for occupants in (self.present, self.future)
        )

    def expect_gone(self, occupant: Occupant) -> None:
        device = occupant.seat.device
        assert device
        self.future[device] = tuple(each for each in self.future[device] if each is not occupant)

    def reclaim(self, occupant: Occupant, reason: str) -> None:
        name = occupant.seat.name
        self.actions += (Reclaim(model=occupant.tenant.name, seat=name, reason=reason),)
        self.reclaimed |= {name}
        self.expect_gone(occupant)

    def reserve(self, refuge: str, mover: Occupant) -> None:
        self.future[refuge] += (mover._replace(is_new=True),)
        self.refuges = self.refuges | {mover.seat.name: refuge}

    def place(self, comers: Mapping[str, Occupant], why: str) -> None:
        """`comers` are the seats of one model, by device. They are in `future` already."""
        seats = {comer.seat.name: device for device, comer in comers.items()}
        for device, comer in comers.items():
            self.present[device] += (comer,)
        reason = f"it gets {', '.join(comers)}, because {why}"
        self.actions += (Place(model=comer.tenant.name, seats=seats, reason=reason),)

    def close(self, tenant: Tenant, reason: str) -> None:
        self.closed = self.closed | {tenant.name: reason}
        _remove(self.future, tenant)

    def pause(self, tenant: Tenant, reason: str) -> None:
        self.park(tenant, reason)
        self.has_paused = True

    def park(self, tenant: Tenant, reason: str) -> None:
        others = (action for action in self.actions if action.model != tenant.name)
        self.actions = (*others, Park(model=tenant.name, reason=reason))
        self.parked |= {tenant.name}
        _remove(self.present, tenant)
        _remove(self.future, tenant)


def _remove(occupants: dict[str, tuple[Occupant, ...]], tenant: Tenant) -> None:
    for device, own in occupants.items():
        if any(each.tenant is tenant for each in own):
            occupants[device] = tuple(each for each in own if each.tenant is not tenant)
