"""The gateway and its client: they admit requests, and route them on stats that are a poll old."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import inf

from elasticllm.client.groups import Group, choose_group
from elasticllm.core.pool.lead import Progress
from elasticllm.gateway.options import GatewayOptions
from elasticllm.simulate.demand import Demand
from elasticllm.simulate.job import Job
from elasticllm.simulate.leader import Leader
from elasticllm.simulate.ledger import Ledger
from elasticllm.simulate.setup import Setup

_CHUNK = 512  # So many requests become Python objects before they arrive.


class Traffic:
    def __init__(self, setup: Setup, ledger: Ledger, leaders: Mapping[str, Leader]) -> None:
        self.held: list[Job] = []  # These wait until there is a group.
        self.is_closed = False  # A pool holds all new requests while the model makes way or wakes.
        self._setup, self._ledger, self._leaders = setup, ledger, leaders
        self._limits = GatewayOptions()
        self._groups: list[Group] = []
        self._demand: Demand | None = None
        self._start = 0.0
        self._coming: list[Job] = []
        self._times: list[float] = []
        self._made = self._sent = self._sent_prompt_tokens = 0

    @property
    def idle_until(self) -> float:
        """This is the time of the next arrival, if no request is open."""
        return self._times[0] if self._times and self._sent == self._ledger.ended else -inf

    @property
    def open_requests(self) -> int:
        return self._sent - self._ledger.ended

    @property
    def next_arrival(self) -> float:
        return self._times[0] if self._times or self._make_more() else inf

    def begin(self, demand: Demand, now: float) -> None:
        self._demand, self._start = demand, now

    def poll(self, now: float) -> None:
        self._groups, info = [], self._setup.info
        for name in sorted(self._leaders):
            leader = self._leaders[name]
            stats = leader.batcher.stats()
            if stats.kv_blocks_longest > stats.kv_blocks_total:
                self._give_up(leader, stats.kv_blocks_total, now)
            if info.cache.tokens_fitting(stats.kv_blocks_total) < info.max_model_len:
                stats = replace(stats, max_width=leader.max_width)  # It matters only then.
            group = Group(layout=leader.layout, stats=stats, model=info)
            for job in leader.inbox:  # A real leader has them in its queue already.
                group.count_sent(job.length)
            self._groups.append(group)
        held, self.held = self.held, []
        self.resume(held, now)

    def _give_up(self, leader: Leader, capacity: int, now: float) -> None:
        overdue, needed = now - self._limits.wait_timeout, self._setup.info.cache.blocks_needed
        leader.settle()
        for job in leader.batcher.jobs():
            is_stuck = not job.blocks and needed(job.full_length) > capacity
            if is_stuck and max(job.arrival, job.last_at) < overdue:
                leader.batcher.remove(job)
                self._ledger.refuse(job, 503, "no worker came to widen its group in time")

    def refuse_overdue(self, now: float) -> None:
        overdue = now - self._limits.wait_timeout
        while self.held and max(self.held[0].arrival, self.held[0].last_at) < overdue:
            self._ledger.refuse(self.held.pop(0), 503, "its model got no device in time")

    def recall(self) -> None:
        """Take all jobs back from the leaders, and hold them."""
        self.held[:0] = [job for leader in self._leaders.values() for job in leader.give_back()]

    def progress(self) -> Iterator[Progress]:
        yield from (job.progress(job.last_at) for job in self.held)
        for leader in self._leaders.values():
            yield from leader.progress()

    def resume(self, jobs: Iterable[Job], now: float) -> None:
        """Send again the jobs whose group has ended, and their KV with it."""
        for job in jobs:
            job.queued_at, job.computed, job.blocks = now, 0, 0
            self._place(job)

    def send(self, until: float) -> None:
        """Route the requests that arrive before `until`."""
        ledger, limits = self._ledger, self._limits
        while self._times or self._make_more():
            count = bisect_left(self._times, until)
            for job in self._coming[:count]:
                self._sent += 1
                self._sent_prompt_tokens += job.prompt
                if (
                    self._sent - ledger.ended > limits.max_queued_requests
                    or self._sent_prompt_tokens - ledger.ended_prompt_tokens
                    > limits.max_queued_tokens
                ):
                    ledger.refuse(job, 429, "the queue is full")
                else:
                    self._place(job)
            del self._times[:count], self._coming[:count]
            if self._times:
                return

    def _make_more(self) -> bool:
        if not (demand := self._demand):
            return False
        part = slice(self._made, self._made + _CHUNK)
        arrivals = demand.arrivals[part] + self._start
        self._times = (arrivals + self._setup.gpu.client_s).tolist()
        columns = (arrivals, demand.inputs[part], demand.outputs[part])
        indices = range(self._made, len(demand))
        self._coming = list(map(Job, indices, self._times, *(c.tolist() for c in columns)))
        self._made += len(self._coming)
        return bool(self._coming)

    def _place(self, job: Job) -> None:
        if self.is_closed:
            self.held.append(job)
        elif group := choose_group(self._groups, job.full_length):
            group.count_sent(job.full_length)
            self._leaders[group.layout.group].inbox.append(job)
        elif self._groups:
            self._ledger.refuse(job, 400, "it is longer than any group's cache may become")
        else:
            self.held.append(job)
