"""The two runs of a pool file: its members in the pool, and each with devices of its own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf

from elasticllm.client.directory import POLL_S
from elasticllm.core.pool.actions import Drop, Park, Place, PoolAction, Reclaim
from elasticllm.core.pool.history import PoolHistory
from elasticllm.core.pool.share import Sharing, share
from elasticllm.core.pool.view import PoolView
from elasticllm.replay.holdings import Holdings
from elasticllm.replay.results import Holding
from elasticllm.simulate.pool.devices import Devices
from elasticllm.simulate.pool.lodger import Lodger
from elasticllm.simulate.pool.plan import PoolPlan
from elasticllm.simulate.pool.resident import Resident
from elasticllm.simulate.run import MOST_SAMPLES, Sample, take_sample

TICK_S = 0.25  # The pool and the models on one device hear of each other this often.
WAITING_S, CALM_S = 1.0, 5.0  # The pool decides at least this often, if a model waits and if not.

OnProgress = Callable[[float], None]


@dataclass(frozen=True, kw_only=True)
class PoolRun:
    residents: Sequence[Resident]
    gpu_hours: float
    samples: Sequence[Sample]
    holdings: Sequence[Holding] = ()
    actions: Mapping[tuple[str, type[PoolAction]], int] = field(default_factory=dict)  # by model


def run_apart(plan: PoolPlan, on_progress: OnProgress = lambda seconds: None) -> PoolRun:
    """Each member is a resource of its own, and gets every worker that it asks for."""
    residents = [Resident(plan, own, own.member.spec) for own in plan.members]
    fleets, samples, now = [each.fleet for each in residents], list[Sample](), 0.0
    while _goes_on(plan, residents, now):
        if _is_sample_due(plan, samples, now):
            for resident in residents:
                resident.advance(now)
            samples.append(take_sample(fleets, now))
            on_progress(now)
        now += POLL_S
        for resident in residents:
            if resident.next_event <= now or not resident.fleet.leaders or now >= plan.span_s:
                resident.advance(now)
    samples.append(take_sample(fleets, now))
    hours = sum(fleet.worker_s for fleet in fleets) / 3600
    return PoolRun(residents=residents, gpu_hours=hours, samples=samples)


def _goes_on(plan: PoolPlan, residents: Sequence[Resident], now: float) -> bool:
    return now <= plan.span_s or any(r.ledger.ended < len(r.rows) for r in residents)


def _is_sample_due(plan: PoolPlan, samples: Sequence[Sample], now: float) -> bool:
    return not samples or now - samples[-1].time >= max(POLL_S, plan.span_s / MOST_SAMPLES)


class PoolSimulation:
    """Runs the real `share` over the members' real `decide`."""

    def __init__(self, plan: PoolPlan) -> None:
        self.plan, self.now, self.sharing = plan, 0.0, Sharing()
        self.lodgers = {own.member.name: Lodger(plan, own) for own in plan.members}
        self.devices, self._holdings = Devices(plan), Holdings()
        self._actions = Counter[tuple[str, type[PoolAction]]]()
        self._neighbours = set[str]()  # the models that share a device
        self._links_at: dict[str, float] = {}  # when each device can take in more weights
        self._move_in()

    def run(self, on_progress: OnProgress = lambda seconds: None) -> PoolRun:
        plan, lodgers = self.plan, list(self.lodgers.values())
        samples, device_s, round_at, is_stirred = list[Sample](), 0.0, 0.0, True
        for tick in count(1):
            is_round = self.devices.arrive(self.now) or is_stirred or self.now >= round_at
            is_sample = _is_sample_due(plan, samples, self.now)
            if is_round or is_sample or self.now >= plan.span_s:
                for lodger in lodgers:
                    if lodger.is_active(self.now):
                        lodger.step(self.now)
            if is_round:
                self._round()
                is_urgent = any(self.lodgers[name].traffic.held for name in self.sharing.waits)
                wait_s = TICK_S if is_urgent else WAITING_S if self.sharing.waits else CALM_S
                round_at = self.now + min(plan.decide_every_s, wait_s)
            is_over = not _goes_on(plan, lodgers, self.now)
            if is_over or is_sample:
                sample = take_sample([each.fleet for each in lodgers if each.devices], self.now)
                samples.append(sample._replace(workers=len(self.devices.by_name)))
                on_progress(self.now)
            if is_over:
                break
            device_s += TICK_S * len(self.devices.by_name)
            self.now = tick * TICK_S
            is_stirred = self._serve(lodgers)
        self._note_holdings()
        return PoolRun(
            residents=lodgers,
            gpu_hours=device_s / 3600,
            samples=samples,
            holdings=self._holdings.so_far(),
            actions=self._actions,
        )

    def _move_in(self) -> None:
        """Begin with the devices that hold all members, and with every model in host memory."""
        pool, devices = self.plan.pool, self.devices
        tenants = tuple(replace(each.tenant(), requests=1) for each in self.lodgers.values())
        wanted, most = pool.min_devices, pool.max_devices - pool.max_devices % pool.devices_per_unit
        while True:
            devices.grow_to(min(wanted, most), -inf)
            devices.arrive(0)
            seen = PoolView(now=0, devices=tuple(devices.by_name.values()), tenants=tenants)
            sharing = share(pool, seen, PoolHistory())
            if not sharing.waits or (wanted := len(devices.by_name) + 1) > most:
                break
        for lodger in self.lodgers.values():
            lodger.set_cached_on(frozenset(device.node for device in devices.by_name.values()))
        for action in sharing.actions:
            self._apply(action, now=-inf, freed=set())
        for lodger in self.lodgers.values():
            lodger.step(0)

    def _serve(self, lodgers: Sequence[Lodger]) -> bool:
        """Groups on one device take turns. One counts for a whole tick if it has work in it.

        A model that serves alone on its devices affects nobody, so it catches up later.
        """
        now = self.now
        watched = (e for e in lodgers if e.traffic.is_closed or e.name in self._neighbours)
        working = [each for each in watched if each.is_active(now)]
        busy = Counter([at for each in working if each.is_awake for at in each.devices.values()])
        for lodger in working:
            lodger.take_turns(busy)
        stirred = [each.step(now) for each in lodgers if each in working or each.is_due(now)]
        return any(stirred)

    def _round(self) -> None:
        # Leads take long to find, and matter only while some model waits for a device.
        lodgers = self.lodgers.values()
        is_any_held = any(each.traffic.held and not each.devices for each in lodgers)
        tenants = tuple(
            e.tenant_with_lead(self.now) if is_any_held else e.tenant() for e in lodgers
        )
        seen = PoolView(now=self.now, devices=tuple(self.devices.by_name.values()), tenants=tenants)
        self.sharing = sharing = share(self.plan.pool, seen, self.sharing.history)
        freed = set[str]()
        for action in sharing.actions:
            self._apply(action, self.now, freed)
            self._actions[action.model, type(action)] += 1
        for name, lodger in self.lodgers.items():
            if lodger.is_closed or name in sharing.closed or lodger.traffic.is_closed:
                lodger.set_closed(name in sharing.closed)
            if name in sharing.waits:
                lodger.decline(sharing.waits[name])
            for worker in lodger.devices:
                lodger.set_budget(worker, sharing.budgets[lodger.seat_name(worker)])
        self.devices.release(sharing.release)
        self.devices.grow_to(sharing.devices_wanted, self.now)
        self._note_holdings()
        counts = Counter([at for each in self.lodgers.values() for at in each.devices.values()])
        shared = {device for device, models in counts.items() if models > 1}
        neighbours = {e.name for e in self.lodgers.values() if shared & {*e.devices.values()}}
        for name in self._neighbours - neighbours:
            self.lodgers[name].take_turns({})
        self._neighbours = neighbours

    def _apply(self, action: PoolAction, now: float, freed: set[str]) -> None:
        lodger = self.lodgers[action.model]
        match action:
            case Place():
                nodes = {
                    device: self.devices.by_name[device].node for device in action.seats.values()
                }
                for seat, at in action.seats.items():
                    link_at = self._links_at.get(at, -inf)
                    self._links_at[at] = lodger.place(
                        _worker(seat), at, nodes[at], now, link_at, after_park=at in freed
                    )
                lodger.set_cached_on(lodger.cached_on.union(nodes.values()))
            case Reclaim():
                lodger.reclaim(_worker(action.seat), action.reason)
            case Park():
                freed.update(lodger.devices.values())
                lodger.park()
            case Drop():
                lodger.set_cached_on(lodger.cached_on - {action.node})

    def _note_holdings(self) -> None:
        models: dict[str, list[str]] = {name: [] for name in self.devices.by_name}
        for lodger in self.lodgers.values():
            for device in lodger.devices.values():
                models[device].append(lodger.own.member.served_name)
        self._holdings.note(self.now, models)


def _worker(seat: str) -> str:
    return seat.rpartition("/")[2]
