"""What a pool remembers between rounds. A pool that loses it only waits a little longer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import exp, inf
from typing import NamedTuple

from elasticllm.core.pool.view import PoolView, Tenant

LOAD_MEMORY_S = 60.0  # A model's load is averaged over about this time.


class Tenancy(NamedTuple):
    """One member's recent past."""

    used_at: float  # when it last had a request, or came to a device
    work_s: float = 0.0
    load: float = 0.0  # the share of one device's time that its prompts take
    requests: float = 0.0  # how many it has had open, on average
    serving_since: float | None = None
    waiting_since: float | None = None  # It has had requests, and too few workers for them.

    def after(self, tenant: Tenant, now: float, elapsed_s: float) -> "Tenancy":
        is_serving = any(seat.group for seat in tenant.placed)
        is_short = tenant.requests and len(tenant.placed) < tenant.least and not tenant.can_wait
        is_used = tenant.requests or (is_serving and self.serving_since is None)
        # The counter falls when a group ends, and jumps when one comes back.
        worked_s = min(max(0.0, tenant.work_s - self.work_s), elapsed_s * len(tenant.placed))
        kept = exp(-elapsed_s / LOAD_MEMORY_S)
        return Tenancy(
            used_at=now if is_used else max(self.used_at, tenant.used_at),
            work_s=tenant.work_s,
            load=self.load * kept + (worked_s and (1 - kept) * worked_s / elapsed_s),
            requests=self.requests * kept + (1 - kept) * tenant.requests,
            serving_since=_since(self.serving_since, now) if is_serving else None,
            waiting_since=_since(self.waiting_since, now) if is_short else None,
        )


def _since(earlier: float | None, now: float) -> float:
    return now if earlier is None else earlier


class Period(NamedTuple):
    start: float
    seconds: Mapping[int, float]  # for how long the pool needed each number of devices


@dataclass(frozen=True, kw_only=True)
class PoolHistory:
    now: float | None = None
    tenancies: Mapping[str, Tenancy] = field(default_factory=dict)
    placed_at: Mapping[str, float] = field(default_factory=dict)  # by seat
    refuges: Mapping[str, str] = field(default_factory=dict)  # where each moving seat is to go
    closed: frozenset[str] = frozenset()
    budgets: Mapping[str, int] = field(default_factory=dict)  # by seat
    need: int = 0  # in devices, at the last round
    short_since: float | None = None  # It has needed more devices than are ready.
    grown_at: float = -inf  # when it last asked for a device
    periods: tuple[Period, ...] = ()

    def after(self, seen: PoolView) -> "PoolHistory":
        now = seen.now
        elapsed_s = 0.0 if self.now is None else max(0.0, now - self.now)
        tenancies = {
            t.name: (self.tenancies.get(t.name) or Tenancy(now, t.work_s)).after(t, now, elapsed_s)
            for t in seen.tenants
        }
        placed = (seat.name for tenant in seen.tenants for seat in tenant.placed)
        placed_at = {name: self.placed_at.get(name, now) for name in placed}
        return replace(self, now=now, tenancies=tenancies, placed_at=placed_at)
