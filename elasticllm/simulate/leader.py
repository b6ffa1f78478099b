"""One group on the virtual clock: it takes in jobs, prices their steps, and times tokens."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, inf, sqrt

from elasticllm.core.layout import Layout
from elasticllm.core.meter import Meter
from elasticllm.core.pool.lead import Progress
from elasticllm.core.stats import GroupStats, ReshapeReport
from elasticllm.simulate.counting import CountingBatcher
from elasticllm.simulate.job import Job, Work
from elasticllm.simulate.ledger import Ledger
from elasticllm.simulate.setup import Setup
from elasticllm.simulate.stepping import SteppingBatcher

Batcher = SteppingBatcher | CountingBatcher


class Leader:
    """Groups meet only through the client and the controller, so each can run ahead alone."""

    def __init__(
        self, setup: Setup, layout: Layout, batcher: Batcher, ledger: Ledger, now: float
    ) -> None:
        self.layout, self.batcher, self.ledger = layout, batcher, ledger
        self.now = now  # when the step in flight ends, or else the earliest that the next starts
        self.inbox: deque[Job] = deque()  # by `queued_at`
        self.meter = Meter()
        self.max_width = 0
        self.copies = 0  # how many copies are under way, from or to its workers
        self.sharers = 1  # how many groups take turns on its device, itself included
        self._setup, self._costs = setup, setup.costs(layout.width)
        # On a GPU a step is planned while the one before it runs, so a newcomer waits one more.
        self._runs_ahead = setup.gpu.device == "cuda"
        self._flying: Work | None = None
        self._step_s = 0.0
        self._stepped_at = -inf  # the end of the last step
        # These are the gaps between steps that no later gap has exceeded, and when each ended.
        self._peaks: list[float] = [inf]
        self._peak_ends: list[float] = [-inf]

    def advance(self, until: float) -> None:
        """Start the steps that are due before `until`. The inbox has all that arrives by then."""
        batcher, costs, inbox = self.batcher, self._costs, self.inbox
        slowness = self.sharers / (self._setup.link.speed_while_copying if self.copies else 1.0)
        while self.now <= until:
            if self._flying:
                self._retire(self._flying)
            now = self.now
            if now == until:
                return
            is_busy = now == self._stepped_at
            planned_at = now - self._step_s if is_busy and self._runs_ahead else now
            arrival = inbox[0].queued_at if inbox else inf
            while arrival <= planned_at:
                self._take(inbox.popleft())
                arrival = inbox[0].queued_at if inbox else inf
            if is_busy and self._leap(arrival, until, slowness):
                continue
            work = self._flying = batcher.schedule()
            if batcher.preempted:
                self._note_preemptions()
            if work:
                for job in batcher.started:
                    if job.started_at < 0:
                        job.started_at = planned_at
                seconds = costs.seconds(work[0], work[1], work[3], work[4])
                if isinstance(batcher, SteppingBatcher):
                    seconds += costs.seconds_beyond_paged(batcher.step.plan)
                self._step_s = seconds * slowness
                self.now = now + self._step_s
            else:
                self.now, self._step_s = max(now, min(arrival, until)), 0.0

    def _take(self, job: Job) -> None:
        self.batcher.add(job)
        if job.length == job.prompt:
            self.meter.request(job.prompt)

    def _leap(self, arrival: float, until: float, slowness: float) -> bool:
        """Run at once the decoding steps that no arrival joins, and that end in time."""
        batcher, costs, now = self.batcher, self._costs, self.now
        if not (isinstance(batcher, CountingBatcher) and (ahead := batcher.lookahead())[0]):
            return False
        steps, rows, context = ahead
        first = costs.by_tokens[rows] + costs.by_rows[rows] + context * costs.per_context
        first, growth = first * slowness, rows * costs.per_context * slowness
        half, span = growth / 2, steps * (first + (steps - 1) * growth / 2)
        if arrival < now + span:
            before = ceil(_steps_in(arrival - now, first, half)) if arrival > now else 0
            if before + self._runs_ahead < steps:
                steps = before + self._runs_ahead
                span = steps * (first + (steps - 1) * half)
        if now + span > until:
            steps = min(steps - 1, int(_steps_in(until - now, first, half)))
            if not steps:
                return False
            span = steps * (first + (steps - 1) * half)
        self.now = self._stepped_at = now = now + span
        self._step_s = last = first + (steps - 1) * growth
        self.meter.decodes(rows, context + (steps - 1) * rows / 2, span / steps, steps)
        self._note_gap(last, now)
        for job in batcher.leap(steps):
            self._finish(job, now)
        return True

    def _retire(self, work: Work) -> None:
        tokens, _, singles, context, _ = work
        now, meter = self.now, self.meter
        if tokens == singles:
            meter.decodes(singles, context, self._step_s)
        else:
            meter.prompts(singles, context, tokens - singles, self._step_s)
        self._note_gap(now - self._stepped_at, now)
        self._flying, self._stepped_at = None, now
        filled, finished = self.batcher.retire()
        for job in filled:
            if job.first_at < 0:
                job.first_at = now
                meter.first_token(now - job.queued_at)
            else:
                job.longest_gap = max(job.longest_gap, now - job.last_at)
            job.last_at, job.is_decoding = now, True
        for job in finished:
            self._finish(job, now)

    def _finish(self, job: Job, now: float) -> None:
        self._stop_decoding(job)
        if gaps := job.full_length - job.prompt - 1:
            self.meter.token_gap((now - job.first_at) / gaps)
        self.ledger.finish(job, now)

    # ---- The longest gap of each job, without a look at every job in every step

    def _note_gap(self, gap: float, now: float) -> None:
        peaks, ends = self._peaks, self._peak_ends
        while peaks[-1] < gap:
            peaks.pop()
            ends.pop()
        peaks.append(gap)
        ends.append(now)

    def _stop_decoding(self, job: Job) -> None:
        if job.last_at < self._stepped_at:
            gap = self._peaks[bisect_right(self._peak_ends, job.last_at)]
            if gap > job.longest_gap:
                job.longest_gap = gap
        job.last_at, job.is_decoding = self._stepped_at, False

    def _note_preemptions(self) -> None:
        for job in self.batcher.preempted:
            self._stop_decoding(job)
        self.batcher.preempted.clear()

    # ---- Control

    def stats(self, reshapes: tuple[ReshapeReport, ...] = ()) -> GroupStats:
        """Add what only the controller needs to the scheduler's stats."""
        costs, is_wide = self._costs, self.layout.width > 1 and self._stepped_at > -inf
        return replace(
            self.batcher.stats(),
            max_width=self.max_width,
            reshapes=reshapes,
            totals=self.meter.totals(),
            all_reduce_s=is_wide * costs.all_reduce_s,
            all_reduce_token_s=is_wide * costs.all_reduce_token_s,
            all_reduces=is_wide * costs.all_reduces,
        )

    def settle(self) -> float:
        """Let the step in flight end, and return when that is."""
        if self._flying:
            self._retire(self._flying)
        return self.now

    def resize(self, capacity: int) -> None:
        self.settle()
        self.batcher.resize(capacity)
        self._note_preemptions()

    def jobs(self) -> list[Job]:
        self.settle()
        while self.inbox:
            self._take(self.inbox.popleft())
        return self.batcher.jobs()

    def progress(self) -> Iterator[Progress]:
        self.settle()
        for job in (*self.batcher.jobs(), *self.inbox):
            yield job.progress(self._stepped_at if job.is_decoding else job.last_at)

    def give_back(self) -> Sequence[Job]:
        """Give up all jobs, and go on without them."""
        jobs, capacity = self.jobs(), self.batcher.stats().kv_blocks_total
        self.resize(0)
        for job in jobs:
            self.batcher.remove(job)
        self.resize(capacity)
        return jobs

    def close(self) -> Sequence[Job]:
        """Give up all jobs."""
        jobs = self.jobs()
        for job in jobs:
            if job.is_decoding:
                self._stop_decoding(job)
        return jobs


def _steps_in(span: float, first: float, half: float) -> float:
    """Solves n × first + n × (n - 1) × half = span."""
    slope = first - half
    return 2 * span / (slope + sqrt(slope * slope + 4 * half * span))
