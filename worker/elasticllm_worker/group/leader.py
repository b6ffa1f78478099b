"""The leader's loop: schedule, launch, retire. It outlasts epochs, and can change workers."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from elasticllm.core.adapter import Adapter
from elasticllm.core.errors import ElasticLLMError, FailedPreconditionError, UnavailableError
from elasticllm.core.meter import Meter
from elasticllm.core.request import Request
from elasticllm.core.scheduling.scheduler import Scheduler, SchedulerState, Step
from elasticllm.core.scheduling.sequence import Hold, Sequence
from elasticllm.core.stats import GroupStats, ReshapeReport
from elasticllm.rpc.codec import decode
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.engine.grammars import Grammars
from elasticllm_worker.engine.requests import REATTACH_S, Requests
from elasticllm_worker.engine.sampler import Masks, Sampler, Samples
from elasticllm_worker.engine.streams import Stream, post_step
from elasticllm_worker.group.adapters import AdapterLoader
from elasticllm_worker.group.epoch import Epoch
from elasticllm_worker.group.journal import Journal
from elasticllm_worker.group.launch import launch
from elasticllm_worker.group.queue import ExpectedRequests, Queued
from elasticllm_worker.loading.model import LoadedModel

REPORTS_KEPT = 64
ABORTS_S = 0.5
SORT_DELAY_S = 0.2  # Requests that come back after a reshape are put in order at most this often.


class Leader:
    """The lock is never held while the model runs, so calls are answered during a long step."""

    def __init__(
        self,
        model: LoadedModel,
        state: SchedulerState,
        reports: Iterable[ReshapeReport],
        queue: dict[str, Queued],
    ) -> None:
        """`queue` has the requests that waited at the old leaders. Call `limit_requests` next."""
        now = time.monotonic()
        self._scheduler = Scheduler(model.limits, state, now)
        self._meter = Meter()
        self._requests = Requests(model.info, self._scheduler, self._meter, now)
        self._expected = ExpectedRequests(queue, now)
        self._sampler = Sampler(model)
        self._grammars = Grammars(model, self._release)
        self._adapters = AdapterLoader(model, self._end_load)
        self._scheduler.is_loaded = self._adapters.is_loaded
        self._reports = deque(reports, REPORTS_KEPT)
        self._journal: Journal | None = None  # There is one while a reshape copies the group.
        self._sorting: threading.Timer | None = None
        self._open: set[Stream] = set()
        self._unwoken: list[Stream] = []  # These have news, and only the engine thread knows it.
        self._changed = threading.Condition()
        self._pauses = 0
        self._stepping = False
        self._busy_since = now  # when the device took up the oldest step in flight
        self._retired_at = now
        self._closed: str | None = None  # the cause

    # ---- The engine thread

    def serve(self, epoch: Epoch) -> None:
        """Run steps until the epoch ends, one ahead of the device."""
        if speculator := self._scheduler.speculator:
            speculator.drafter.forget_last_step()
        flying: tuple[Step, Samples] | None = None
        while not epoch.ended:
            step = self._next_step(epoch, wait=flying is None)
            previous = flying
            flying = (step, self._launch(epoch, step, previous and previous[1])) if step else None
            self._wake_readers()
            if previous:
                self._retire(epoch, *previous)
            if flying and flying[1].ready is None:  # a CPU has nothing to run ahead of
                self._retire(epoch, *flying)
                flying = None

    def _next_step(self, epoch: Epoch, *, wait: bool) -> Step | None:
        with self._changed:
            while not epoch.ended:
                now = time.monotonic()
                self._requests.drop_unclaimed(now)
                self._adapters.begin_step(epoch)
                step = self._scheduler.replay() if self._pauses else self._scheduler.schedule(now)
                self._stepping = bool(step) or not wait
                if wait:
                    self._busy_since = now
                if self._stepping:
                    return step
                self._wake_readers()
                self._changed.notify_all()
                self._changed.wait(REATTACH_S if self._requests.reattach_by else None)
            return None

    def _launch(self, epoch: Epoch, step: Step, previous: Samples | None) -> Samples:
        return launch(epoch, self._sampler, step, previous, partial(self._masks, epoch))

    def _masks(self, epoch: Epoch, step: Step, previous: Samples | None) -> Masks:
        masks, failures = self._grammars.masks(step, previous)
        if not epoch.failure:  # or garbage is to blame, and the request will resume
            for sequence, error in failures.items():
                self._release(sequence, error)
        return masks

    def _retire(self, epoch: Epoch, step: Step, samples: Samples) -> None:
        if samples.ready:
            samples.ready.synchronize()
        tokens, logprobs = samples.tokens.tolist(), samples.logprobs(step.rows)
        drafts = None if samples.drafts is None else samples.drafts.tolist()
        with self._changed:
            if epoch.failure:  # an aborted collective gives garbage, not an error
                return
            now = time.monotonic()
            outcome = self._scheduler.retire(
                step, tokens, seconds := now - self._busy_since, drafts
            )
            if step.drafts:
                self._meter.drafted(step, outcome, seconds)
            else:
                self._meter.step(step.plan, seconds)
            self._meter.outcome(outcome, now)
            self._busy_since = self._retired_at = now
            self._unwoken += post_step(step, outcome, tokens, logprobs, self._requests.streams)
            # After drafts a GPU waits for its next step, which a reader would hold up with the GIL.
            if not (step.drafts and samples.ready):
                self._wake_readers()
            for sequence, _ in outcome.finished:
                self._requests.forget(sequence.request_id)
            if self._journal:
                self._journal.note_step(step)

    def _wake_readers(self) -> None:
        while self._unwoken:
            self._unwoken.pop().wake_reader()

    # ---- Generate calls

    def open(self) -> Stream:
        with self.locked():
            self._open.add(stream := Stream())
            return stream

    def receive(self, stream: Stream, message: pb.GenerateRequest) -> None:
        requests = []
        for added in message.add:
            try:
                requests.append(decode(added, Request))
            except ElasticLLMError as error:
                stream.refuse(added.request_id, error)
        with self._changed:
            if stream in self._open:
                now = time.monotonic()
                for request in requests:
                    self._add(stream, request, now)
                for request_id in stream.request_ids.intersection(message.abort):
                    self._requests.drop(request_id)
                self._changed.notify_all()

    def _add(self, stream: Stream, request: Request, now: float) -> None:
        first_arrival = self._expected.claim(request.request_id, now)
        self._requests.add(stream, request, now, first_arrival)
        if request.request_id not in stream.request_ids:  # It was refused.
            return
        self._grammars.hold(sequence := self._scheduler.sequences[request.request_id])
        if first_arrival is None:
            if self._journal:
                self._journal.arrivals.append(sequence)
        elif not self._sorting:  # Clients come back in any order.
            self._sorting = threading.Timer(SORT_DELAY_S, self._sort_queue)
            self._sorting.start()

    def _sort_queue(self) -> None:
        with self._changed:
            self._sorting = None
            self._scheduler.sort_waiting()

    def _release(self, sequence: Sequence, error: ElasticLLMError | None) -> None:
        """Let a request run now that its grammar is ready, or end it with the grammar's error."""
        with self._changed:
            sequence.holds.discard(Hold.GRAMMAR)
            if error and not sequence.ended:
                self._requests.streams[sequence.request_id].refuse(sequence.request_id, error)
                self._requests.drop(sequence.request_id)
            self._changed.notify_all()

    def _end_load(self, adapter: Adapter, error: ElasticLLMError | None) -> None:
        with self._changed:
            self._adapters.end_load(adapter)
            if error:
                self._requests.refuse_adapter(adapter, error)
            self._changed.notify_all()

    def receive_last(self, stream: Stream) -> None:
        """The caller will add no more, so the call ends with its last request."""
        with self._changed:
            stream.accepting = False
            if not stream.request_ids:
                stream.end()

    def drop(self, stream: Stream) -> None:
        with self._changed:
            self._open.discard(stream)
            # A closed leader's queue may be long, and its successor needs this process's time.
            for request_id in () if self._closed else list(stream.request_ids):
                self._requests.drop(request_id)
            stream.end()
            self._changed.notify_all()

    def close(self, cause: str, moves: pb.GenerateResponse | None = None) -> None:
        with self._changed:
            self._closed = self._closed or cause
            self._grammars.close()
            while self._open:
                stream = self._open.pop()
                if moves:
                    stream.send(moves)
                stream.end(UnavailableError(cause))
            self._changed.notify_all()

    # ---- Control

    def step_age_s(self) -> float:
        """For how long the oldest step in flight has run."""
        with self._changed:
            return time.monotonic() - self._busy_since if self._stepping else 0.0

    def stats(self) -> GroupStats:
        with self._changed:
            return replace(
                self._scheduler.stats(),
                missing_shards=tuple(sorted(self._requests.missing_shards)),
                reshapes=tuple(self._reports),
                adapters=self._adapters.in_slots,
                totals=self._meter.totals(),
            )

    def limit_requests(self, cache_tokens: int) -> None:
        """Refuse, from now on, the requests that need more tokens of cache than this."""
        with self._changed:
            self._requests.set_limit(cache_tokens)

    def set_missing(self, shards: Collection[int], *, missing: bool) -> None:
        with self._changed:  # the aborts of requests that have just ended may be on their way
            self._changed.wait_for(lambda: not (missing and self._scheduler.sequences), ABORTS_S)
        with self.paused(), self.locked() as scheduler:
            if not missing:
                self._requests.missing_shards.difference_update(shards)
                return
            if scheduler.sequences:
                raise FailedPreconditionError(
                    f"the group has {len(scheduler.sequences)} live requests, whose KV would be "
                    "lost: let them finish, or reshape to move the shards"
                )
            self._requests.missing_shards.update(shards)
            scheduler.reset_prefix_cache()

    @contextmanager
    def locked(self) -> Iterator[Scheduler]:
        with self._changed:
            if self._closed:
                raise UnavailableError(self._closed)
            yield self._scheduler
            self._changed.notify_all()

    @contextmanager
    def paused(self) -> Iterator[float]:
        """No step is in flight on any member within the block. Requests still come and go.

        It gives the time from which steps were held up.
        """
        with self._changed:
            self._pauses += 1
            asked_at = time.monotonic()
            self._changed.wait_for(lambda: not self._stepping or self._closed)
        try:
            if self._closed:
                raise UnavailableError(self._closed)
            yield max(asked_at, self._retired_at)
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    # ---- Reshapes

    def open_journal(self) -> tuple[Journal, list[Queued]]:
        """Start a journal. The list has the requests that an earlier reshape is still bringing."""
        with self.locked() as scheduler:
            self._journal = Journal(scheduler.sequences.values())
            return self._journal, list(self._expected.remaining(time.monotonic()))

    def close_journal(self) -> None:
        with self._changed:
            self._journal = None

    def record(self, report: ReshapeReport) -> None:
        with self.locked():
            self._reports.append(report)

    def reports(self) -> list[ReshapeReport]:
        with self._changed:
            return list(self._reports)
