"""A model in a simulated pool. Its workers are seats, which run only once they have a device."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from weakref import WeakKeyDictionary

from elasticllm.core.policy.reasons import Reason
from elasticllm.core.pool.lead import lead_of
from elasticllm.core.pool.view import Seat, Tenant, tenant_of
from elasticllm.core.spec import Group, Problem, Status
from elasticllm.simulate.leader import Leader
from elasticllm.simulate.pool.plan import MemberPlan, PoolPlan
from elasticllm.simulate.pool.resident import Resident

# These two were measured on an H100, where a model of 16 GB wakes in 0.46 s.
HOST_BYTES_PER_S = 46e9
MAPPING_S = 0.11
# The rest is assumed.
PARK_S = 0.2  # Another model's pages are unmapped first.
PROCESS_S = 1.5  # A started process sets the model up, unless it slept on that device.
DISK_BYTES_PER_S = 4.6e9


class Lodger(Resident):
    def __init__(self, plan: PoolPlan, own: MemberPlan) -> None:
        super().__init__(plan, own, own.member.controller_spec)
        self.name = own.member.name
        self.devices: dict[str, str] = {}  # by worker
        self.cached_on = frozenset[str]()
        self.is_closed, self.is_awake = False, False
        self.traffic.is_closed = True
        self._last_devices: dict[str, str] = {}
        self._workers = set(self.fleet.processes)  # those that have a seat
        self._wakes_at = self._starts_at = inf
        self._capacities = WeakKeyDictionary[Leader, int]()
        self._tenant: Tenant | None = None

    def seat_name(self, worker: str) -> str:
        return f"{self.name}/{worker}"

    def is_due(self, until: float) -> bool:
        """Tell whether more than requests will happen to it by then."""
        return min(self._wakes_at, self._starts_at, self.next_event) <= until

    def step(self, until: float) -> bool:
        """Advance, and tell whether the pool should have a look."""
        was_held = bool(self.traffic.held)
        if self.is_active(until):
            self._tenant = None
        if self._wakes_at <= until:
            self.advance(self._wakes_at)
            self._wakes_at, self.is_awake = inf, True
            self.set_closed(self.is_closed)
        if self._starts_at <= until:
            self.advance(self._starts_at)  # Its controller must find the new worker running.
            self._starts_at = inf
            self.controller.wake()
        was_at_rest = self.controller.is_at_rest
        self.advance(until)
        if not (was_at_rest and self.controller.is_at_rest):
            self._tenant = None
        has_run_dry = self.is_closed and self.traffic.open_requests == len(self.traffic.held)
        return self._note_workers() or has_run_dry or bool(self.traffic.held and not was_held)

    def take_turns(self, busy: Mapping[str, int]) -> None:
        """`busy` counts the groups that have work on each device."""
        for leader in self.fleet.leaders.values():
            leader.sharers = busy.get(self.devices.get(leader.layout.leader.address, ""), 1)

    def _note_workers(self) -> bool:
        processes = self.fleet.processes
        if processes.keys() == self._workers:
            return False
        for name in processes.keys() - self._workers:
            processes[name].runs_at = inf
        self.devices = {name: at for name, at in self.devices.items() if name in processes}
        self._workers, self._tenant = set(processes), None
        return True

    def tenant(self) -> Tenant:
        if self._tenant is None:
            self._tenant = self._describe()
        return self._tenant

    def tenant_with_lead(self, now: float) -> Tenant:
        target = self.own.member.spec.autoscaling.target_tpot_s
        if not (target and self.traffic.open_requests):
            return self.tenant()
        lead_s = lead_of(self.traffic.progress(), target, self.start + now)
        self._tenant = None  # The step in flight has been settled, and may have ended a request.
        return replace(self.tenant(), lead_s=lead_s)

    def _describe(self) -> Tenant:
        fleet, setup = self.fleet, self.own.setup
        seats = [
            Seat(
                name=self.seat_name(name),
                device=self.devices.get(name),
                group=process.stats.layout.group if process.stats.layout else None,
                last_device=self._last_devices.get(name),
                leaving=bool(process.listed.reclaimed),
            )
            for name, process in fleet.processes.items()
        ]
        groups = tuple(Group(layout=e.layout, stats=e.stats()) for e in fleet.leaders.values())
        tenant = tenant_of(
            self.own.member,
            Status(groups=groups, model=setup.info, wanted=self.controller.decision.wanted),
            seats,
            held=len(self.traffic.held),
            used_at=self.ledger.last_end - self.start,
            cached_on=self.cached_on,
            is_steady=self._wakes_at == inf and not self.controller.is_changing_groups,
            fixed_bytes=self.own.fixed_bytes,
            block_bytes=setup.block_bytes,
        )
        return replace(tenant, requests=self.traffic.open_requests)  # Some are on their way.

    def place(
        self, worker: str, device: str, node: str, now: float, link_at: float, *, after_park: bool
    ) -> float:
        """The device's link is busy with other weights until `link_at`. Return the new time."""
        process = self.fleet.processes[worker]
        process.listed = replace(process.listed, node=node, problem=None)
        seconds = after_park * PARK_S + PROCESS_S * (self._last_devices.get(worker) != device)
        if layout := process.stats.layout:
            rate = HOST_BYTES_PER_S if node in self.cached_on else DISK_BYTES_PER_S
            link_at = max(link_at, now + seconds + MAPPING_S)
            link_at += self.own.setup.info.weight_bytes / layout.width / rate
            self._wakes_at = max(link_at, self._wakes_at if self._wakes_at < inf else 0)
        else:  # Its controller loads it.
            process.runs_at = self.start + now + seconds
            self._starts_at = now + seconds
        self.devices[worker], self._tenant = device, None
        return link_at

    def set_cached_on(self, nodes: frozenset[str]) -> None:
        self.cached_on, self._tenant = nodes, None

    def reclaim(self, worker: str, reason: str) -> None:
        process = self.fleet.processes[worker]
        process.listed, self._tenant = replace(process.listed, reclaimed=reason), None
        self.controller.wake()

    def park(self) -> None:
        for name, process in self.fleet.processes.items():
            process.listed = replace(process.listed, reclaimed="")
            if name in self.devices and not process.stats.layout:
                process.runs_at = inf
        if self.traffic.open_requests > len(self.traffic.held):
            self.traffic.recall()
        self._last_devices, self.devices = self.devices, {}
        self.is_awake, self.traffic.is_closed, self._tenant = False, True, None

    def set_closed(self, is_closed: bool) -> None:
        self.is_closed = is_closed
        is_homeless = any(
            member.address not in self.devices
            for leader in self.fleet.leaders.values()
            for member in leader.layout.members
        )
        self.traffic.is_closed = is_closed or not self.is_awake or is_homeless
        if self.traffic.held and not self.traffic.is_closed:
            if target_s := self.own.member.spec.autoscaling.target_tpot_s:
                self.traffic.held.sort(key=lambda job: job.progress(job.last_at).due_at(target_s))
            self.traffic.poll(self.fleet.now)

    def decline(self, wait: Problem) -> None:
        """Tell the controller that its other workers will not come soon."""
        for name, process in self.fleet.processes.items():
            if name not in self.devices and not (process.listed.problem or process.stats.layout):
                problem = Reason.UNSCHEDULABLE.because(wait.message)
                process.listed = replace(process.listed, problem=problem)
                self.controller.wake()

    def set_budget(self, worker: str, budget: int) -> None:
        layout, setup = self.fleet.processes[worker].stats.layout, self.own.setup
        if layout and layout.width == 1:
            leader = self.fleet.leaders[layout.group]
            blocks = min(setup.blocks(1), (budget - self.own.fixed_bytes) // setup.block_bytes)
            if blocks != self._capacities.get(leader, setup.blocks(1)):
                leader.resize(blocks)
                self._capacities[leader] = blocks
