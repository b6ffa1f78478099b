"""A pool whose members have a scripted load and a plain stand-in for their controllers.

Every round is checked for what must always hold. tests/simulate runs the real controllers.
"""

from dataclasses import dataclass, field, replace
from itertools import count

from elasticllm.core.options import EngineOptions
from elasticllm.core.pool.actions import Drop, Park, Place, Reclaim
from elasticllm.core.pool.share import Sharing, share
from elasticllm.core.pool.spec import Member, PoolSpec
from elasticllm.core.pool.view import Device, PoolView, Seat, Tenant
from elasticllm.core.spec import Spec

MEMORY, REQUEST_S, START_S = 80, 3, 20


@dataclass
class Model:
    """It wants `wants` groups of width `floor`, or one group of that width if it `widens`."""

    name: str
    priority: int = 0
    min_replicas: int = 0
    floor: int = 1
    size: int = 0  # its floor on a shared device. With 0, it shares none.
    wants: int = 1
    widens: bool = False
    is_asked: bool = False  # `rate` requests come every second.
    rate: int = 1
    load: float = 0.0
    cache: int = 0  # what its requests would take beyond its floor
    lead_s: float = 0.0  # how long its streams could stand still, once they run
    refill_s: float = 0.0
    paused_at: float | None = None
    seats: list[Seat] = field(default_factory=list)
    held: list[float] = field(default_factory=list)  # when each came
    running: list[float] = field(default_factory=list)  # when each ends
    cached_on: frozenset[str] = frozenset()
    work_s: float = 0.0
    longest_wait_s: float = 0.0

    @property
    def shape(self):
        if self.widens:
            return (max(self.floor, self.wants),)
        return (self.floor,) * max(self.wants, self.min_replicas, 1)

    @property
    def devices(self):
        return sorted(seat.device for seat in self.seats if seat.device)

    @property
    def serves(self):
        return any(seat.device and seat.group for seat in self.seats)

    def lead(self, now):
        if self.paused_at is not None and not self.is_asked:
            return max(0.0, self.paused_at + self.lead_s - now)
        return self.lead_s if self.running and not self.held else 0.0

    def tenant(self, now):
        spec = Spec(
            engine=EngineOptions(model=self.name), min_replicas=self.min_replicas, max_replicas=8
        )
        return Tenant(
            member=Member(name=self.name, served_name=self.name, spec=spec, priority=self.priority),
            seats=tuple(self.seats),
            requests=len(self.held) + len(self.running),
            held=len(self.held),
            lead_s=self.lead(now),
            refill_s=self.refill_s,
            shape=self.shape,
            floor=self.floor,
            weight_bytes=self.size or 50,
            floor_bytes=self.size,
            wanted_bytes=self.size + self.cache,
            work_s=self.work_s,
            cached_on=self.cached_on,
        )

    def control(self, numbers):
        """Regroup the workers that stay, unless that would leave no group. Then ask for more."""
        if any(seat.group and not seat.device for seat in self.seats) and not self.serves:
            return
        staying = [seat for seat in self.seats if seat.device and not seat.leaving]
        staying = sorted(staying, key=lambda seat: not seat.group)[: sum(self.shape)]
        if len(staying) >= self.floor:
            width = len(staying) if self.widens else self.floor
            whole = len(staying) - len(staying) % width
            groups = [f"g{at // width}" if at < whole else None for at in range(len(staying))]
            staying = [replace(s, group=group) for s, group in zip(staying, groups, strict=True)]
            self.seats = staying + [s for s in self.seats if not (s.device or s.group)]
        self.seats = [seat for seat in self.seats if seat.group or not seat.leaving]
        missing = sum(self.shape) - sum(not seat.leaving for seat in self.seats)
        self.seats += [Seat(name=f"{self.name}-{next(numbers)}") for _ in range(missing)]
        self.seats = self.seats[: len(self.seats) + min(0, missing)]


class World:
    def __init__(self, models, devices, *, node_size=2, **spec):
        self.spec = PoolSpec(name="p", **{"min_devices": devices, "max_devices": devices} | spec)
        self.models = {model.name: model for model in models}
        self.now, self.sharing, self.log, self.released = 0.0, Sharing(), [], []
        self.devices, self._ready_at, self._numbers = {}, {}, count()
        self._node_size, self._device_numbers = node_size, count()
        self._add_devices(devices, ready_at=0)

    def done(self, kind, since=0.0):
        return [action for at, action in self.log if isinstance(action, kind) and at >= since]

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for model in self.models.values():
                self._serve(model)
                model.control(self._numbers)
            ready = {name: at <= self.now for name, at in self._ready_at.items()}
            seen = PoolView(
                now=self.now,
                devices=tuple(replace(d, is_ready=ready[name]) for name, d in self.devices.items()),
                tenants=tuple(model.tenant(self.now) for model in self.models.values()),
            )
            self.sharing = share(self.spec, seen, self.sharing.history)
            for action in self.sharing.actions:
                self._apply(action)
            self._supply()
            self._check()
        return self

    def _add_devices(self, devices, ready_at):
        for _ in range(devices):
            number = next(self._device_numbers)
            name, node = f"d{number}", f"n{number // self._node_size}"
            unit = f"u{number // self.spec.devices_per_unit}"
            self.devices[name] = Device(name=name, memory=MEMORY, node=node, unit=unit)
            self._ready_at[name] = ready_at

    def _serve(self, model):
        model.held += [self.now] * model.is_asked * model.rate
        model.running = [end for end in model.running if end > self.now]
        if model.held:
            model.longest_wait_s = max(model.longest_wait_s, self.now - model.held[0])
        if model.serves and model.name not in self.sharing.closed:
            model.running += [self.now + REQUEST_S] * len(model.held)
            model.held, model.paused_at = [], None
        model.work_s += model.load * bool(model.running)

    def _apply(self, action):
        assert action.reason and "\n" not in action.reason and len(action.reason) < 160
        self.log.append((self.now, action))
        model = self.models[action.model]
        seats = model.seats
        match action:
            case Place():
                assert all(self._ready_at[device] <= self.now for device in action.seats.values())
                assert not any(seat.device for seat in seats if seat.name in action.seats)
                model.seats = [replace(s, device=action.seats.get(s.name, s.device)) for s in seats]
                model.cached_on |= {self.devices[device].node for device in action.seats.values()}
            case Reclaim():
                model.seats = [
                    replace(s, leaving=s.leaving or s.name == action.seat) for s in seats
                ]
            case Park():
                if model.running:
                    assert model.lead_s, "a stream would miss its target"
                    model.held += [self.now] * len(model.running)
                    model.running, model.paused_at = [], self.now
                assert not model.min_replicas, "a minimum would be broken"
                model.seats = [
                    replace(seat, device=None, last_device=seat.device, leaving=False)
                    for seat in seats
                ]
            case Drop():
                model.cached_on -= {action.node}

    def _supply(self):
        for name, device in list(self.devices.items()):
            if device.unit in self.sharing.release:
                assert not any(name in model.devices for model in self.models.values())
                self.released.append(self.devices.pop(name))
        self._add_devices(self.sharing.devices_wanted - len(self.devices), self.now + START_S)
        assert self.spec.min_devices <= len(self.devices) <= self.spec.max_devices

    def _check(self):
        models, budgets = self.models.values(), self.sharing.budgets
        for device in self.devices:
            here = [(m, seat) for m in models for seat in m.seats if seat.device == device]
            assert not here or sum(budgets[seat.name] for _, seat in here) == MEMORY
            assert all(budgets[seat.name] >= model.size for model, seat in here)
            for model, seat in here if len(here) > 1 else ():
                width = sum(other.group == seat.group for other in model.seats)
                assert model.size and (width == 1 or not seat.group), "a wide group shares a device"
        for model in models:
            is_unserved = model.held and not model.devices and not self.done(Park, self.now)
            assert model.name in self.sharing.waits or not is_unserved, "it waits for no reason"
            assert (self.sharing.states[model.name] == "serving") == bool(model.devices)
