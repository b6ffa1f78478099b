"""Turns the seats that have no device into claims, in the order in which they are served."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from elasticllm.core.pool.board import Board
from elasticllm.core.pool.view import Seat, Tenant

STARVED_S = 30.0  # After this wait, a model goes before all others, whatever their priority.
# A model waits this long for each request, beyond a few, that it would slow down by coming.
COURTESY_S, FEW = 1.0, 4


class Need(IntEnum):
    MINIMUM = 0  # The member's spec promises these workers.
    REQUESTS = 1  # Requests cannot be answered without them.
    GROWTH = 2  # They would add speed or room.


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A claim's seats get devices together, or not at all, since half a group serves nobody."""

    tenant: Tenant
    seats: tuple[Seat, ...]
    need: Need
    waited_s: float = 0.0

    @property
    def is_starved(self) -> bool:
        return self.waited_s >= STARVED_S

    def may_slow(self, requests: float) -> bool:
        """Tell whether it has waited long enough for a device that would harm fewer requests."""
        is_urgent = self.need is Need.MINIMUM or self.is_starved
        return is_urgent or self.waited_s >= COURTESY_S * (requests - FEW)

    @property
    def why(self) -> str:
        tenant = self.tenant
        if self.need is Need.MINIMUM:
            return f"{tenant.name} has a minimum of {tenant.minimum}"
        if self.need is Need.REQUESTS:
            return f"requests wait for {tenant.name}"
        shape = list(tenant.shape) or "more workers"
        return f"{tenant.name}, of priority {tenant.member.priority}, wants {shape}"


def find_claims(board: Board) -> list[Claim]:
    seen, history = board.seen, board.history

    def rank(claim: Claim) -> tuple[float, ...]:
        priority = 0 if claim.is_starved else claim.tenant.member.priority
        held = len(claim.tenant.placed) if claim.need is Need.GROWTH else 0
        is_idle = not claim.tenant.requests
        urgency = claim.tenant.lead_s if claim.need is Need.REQUESTS else 0.0, -claim.waited_s
        return claim.need, not claim.is_starved, -priority, is_idle, *urgency, held

    settled = {e.seat.name for own in board.present.values() for e in own if e.is_new}
    claims: list[Claim] = []
    for tenant in seen.tenants:
        if tenant.requests or tenant.minimum or tenant.placed:
            since = history.tenancies[tenant.name].waiting_since
            left = [seat for seat in tenant.seats if not seat.device and seat.name not in settled]
            have = len(board.staying(tenant)) + sum(seat.name in settled for seat in tenant.seats)
            claims += _claims_of(tenant, left, have, 0.0 if since is None else seen.now - since)
    return sorted(claims, key=rank)


def _claims_of(tenant: Tenant, left: list[Seat], have: int, waited_s: float) -> Iterator[Claim]:
    left = sorted(left, key=lambda seat: not seat.group)
    groups = len({seat.group for seat in tenant.seats if seat.group})
    while left:
        if left[0].group:
            seats = [seat for seat in left if seat.group == left[0].group]
        elif have < tenant.least:
            seats = left[: tenant.least - have]
        else:
            is_new_group = len(tenant.shape) > groups and len(left) >= tenant.floor
            seats = left[: tenant.floor if is_new_group else 1]
        if have < tenant.minimum:
            need = Need.MINIMUM
        else:
            need = Need.REQUESTS if tenant.requests and have < tenant.least else Need.GROWTH
        waited_s = 0.0 if need is Need.GROWTH else waited_s
        yield Claim(tenant=tenant, seats=tuple(seats), need=need, waited_s=waited_s)
        have, left = have + len(seats), [seat for seat in left if seat not in seats]
