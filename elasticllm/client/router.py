"""Gets each sample to a leader, and to another when that one hands over or is lost."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from math import inf

from elasticllm.client.directory import Directory
from elasticllm.client.groups import Group, choose_group, prefer_cached, prefer_loaded
from elasticllm.client.leader import GapListener, LeaderStream
from elasticllm.client.model import Model
from elasticllm.client.prefixes import Prefixes, marks_of
from elasticllm.client.sample import Sample
from elasticllm.client.suspects import FATAL_LOSSES, Trials, count_loss, is_on_last_chance
from elasticllm.core.errors import (
    ElasticLLMError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnauthenticatedError,
    UnavailableError,
)
from elasticllm.core.identity import Identity

# A stream that ends with one of these was refused by its worker. Any other end is a loss, because
# gRPC makes up other statuses by itself: INTERNAL, for one, when a write races the stream's end.
REFUSALS = (FailedPreconditionError, InvalidArgumentError, UnauthenticatedError)
# After a loss, the requests wait this long for all other groups to show that they are still there.
ROLL_CALL_S = 0.25

log = logging.getLogger(__name__)


class Router:
    def __init__(
        self, directory: Directory, models: Mapping[str, Model], token: str, wait_s: float
    ) -> None:
        self.held: dict[Sample, None] = {}  # those that wait for a group, oldest first
        self.resumes = 0
        self.is_closed = False  # A pool holds the requests of a model that sleeps or makes way.
        self.waits = ""  # why the pool gives the model no group
        self.on_token_gap: GapListener | None = None
        self.on_recalled: Callable[[], None] = lambda: None
        self._directory = directory
        self._models = models
        self._token = token
        self._wait_s = wait_s
        self._streams: dict[str, LeaderStream] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._trials = Trials()
        self._lost_at = -inf  # when a leader was last lost
        self._refusals: dict[Sample, Counter[str]] = {}  # by the leader's address
        self._prefixes = Prefixes()

    @property
    def placed(self) -> list[Sample]:
        return [sample for stream in self._streams.values() for sample in stream.samples.values()]

    def submit(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            sample.on_finish.append(self._forget)
            if self.held or not self._place(sample):
                self.held[sample] = None
                self._directory.hurry()

    def recall(self) -> None:
        """Take all samples back from their leaders. They go on once they can be placed again."""
        for stream in self._streams.values():
            stream.recall()

    def review(self) -> None:
        """Place what can be placed now, and fail what has waited too long."""
        layouts = (stats.layout for stats in self._directory.workers.values())
        self._prefixes.keep_only(layout.group for layout in layouts if layout)
        self._trials.acquit()
        self._place_held()
        overdue = time.monotonic() - self._wait_s
        for group in self._directory.groups:
            stream = self._streams.get(group.layout.leader.address)
            for sample in list(stream.samples.values()) if stream else ():
                if sample.waiting_since < overdue and sample.request.full_length > group.tokens_now:
                    sample.fail(
                        UnavailableError(
                            f"this request needs {sample.request.full_length} tokens of KV cache "
                            f"and the group has {group.tokens_now}. No worker came to widen it "
                            f"within {self._wait_s:g} s: add one, or shorten the request"
                        )
                    )
        if self.held:
            self._directory.hurry()

    def no_group_error(self) -> UnavailableError:
        cause = self.waits or self._directory.last_error
        return UnavailableError(
            f"no group of workers could take this request within {self._wait_s:g} s"
            + (f" ({cause})" if cause else "")
            + ": look at the status and the workers' logs, and try again"
        )

    async def close(self, error: ElasticLLMError) -> None:
        for sample in (*self.held, *self.placed):
            sample.fail(error)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _forget(self, sample: Sample) -> None:
        self.held.pop(sample, None)
        self._refusals.pop(sample, None)
        for stream in self._streams.values():
            stream.discard(sample)

    def _place_held(self) -> None:
        overdue = time.monotonic() - self._wait_s
        for sample in sorted(self.held, key=is_on_last_chance, reverse=True):
            if self._place(sample):
                self.held.pop(sample, None)
            elif sample.waiting_since < overdue:
                sample.fail(self.no_group_error())

    def _place(self, sample: Sample) -> bool:
        """Returns whether the sample needs holding no longer."""
        if self.is_closed:
            return False
        if not self._trials.has_room_for(sample):
            sample.waiting_since = time.monotonic()  # it waits for its turn, and not for a group
            return False
        group = self._choose(sample)
        if group is None:
            return bool(sample.finish_reason)
        self._trials.begin(sample)
        sample.model = self._models[group.model.model_id]
        self._stream_to(group.layout.leader.address, group.model.model_id).add(sample)
        return True

    def _choose(self, sample: Sample) -> Group | None:
        groups, tokens = self._groups_for(sample), sample.request.full_length
        groups = self._willing(sample, groups) or groups
        if adapter := sample.request.adapter:  # In a rollout, only some groups may take adapters.
            groups = [group for group in groups if group.model.max_loras]
        if sample.losses:
            groups = self._still_there(groups)
        if (group := choose_group(groups, tokens)) is None:
            return None
        prompt = sample.request.prompt_token_ids
        origin = Identity.of(sample.request, group.model).digest(prompt)
        marks = marks_of(prompt, group.model.block_size, origin)
        cached = [(each, self._prefixes.cached(each, marks)) for each in groups]
        least_busy, group = group, prefer_cached(group, cached, len(prompt), tokens)
        if adapter:
            if group is least_busy:
                group = prefer_loaded(least_busy, groups, adapter.version, tokens)
            group.adapters.add(adapter.version)
        group.count_sent(tokens)
        self._prefixes.note(group, marks, tokens)
        return group

    def _willing(self, sample: Sample, groups: list[Group]) -> list[Group]:
        """Returns the groups that could hold this sample, and have not refused it."""
        refusals, tokens = self._refusals.get(sample, ()), sample.request.full_length
        return [
            group
            for group in groups
            if group.layout.leader.address not in refusals and tokens <= group.tokens_ever
        ]

    def _still_there(self, groups: list[Group]) -> list[Group]:
        """Returns the groups whose leaders have answered since the last loss.

        Leaders are often lost together. A sample that went from one dead leader to the next would
        be blamed for all of them.
        """
        answered = [group for group in groups if group.as_of > self._lost_at]
        is_over = time.monotonic() > self._lost_at + ROLL_CALL_S
        return answered if is_over or len(answered) == len(groups) else []

    def _groups_for(self, sample: Sample) -> list[Group]:
        """Those of its own model or, once that is gone, of one with the same tokenizer."""
        serving = self._directory.groups
        own = [g for g in serving if g.model.model_id == sample.model.info.model_id]
        if own or self._is_changing_leader(sample.model):
            return own
        known = [g for g in serving if g.model.model_id in self._models]
        alike = [
            g for g in known if self._models[g.model.model_id].shares_tokens_with(sample.model)
        ]
        if known and len(known) == len(serving) and not alike:
            sample.fail(
                FailedPreconditionError(
                    f"{sample.model.info.name} was replaced by a model with another tokenizer "
                    f"before this request could finish: send it again"
                )
            )
        return alike

    def _is_changing_leader(self, model: Model) -> bool:
        """Whether workers still form a group of this model, whose leader we have yet to hear."""
        return any(
            stats.layout and stats.model and stats.model.model_id == model.info.model_id
            for stats in self._directory.workers.values()
        )

    def _stream_to(self, address: str, model_id: str) -> LeaderStream:
        if address not in self._streams:
            self._streams[address] = LeaderStream(
                address,
                self._token,
                model_id,
                on_token_gap=self.on_token_gap,
                on_refusal=self._ask_another_group,
                on_message=self._release_suspects,
            )
            task = asyncio.create_task(self._follow(self._streams[address]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._streams[address].model_id = model_id  # a leader's weights can be updated in place
        return self._streams[address]

    async def _follow(self, stream: LeaderStream) -> None:
        try:
            try:
                last = await stream.run()
            finally:
                del self._streams[stream.address]
                self._directory.distrust(stream.address)
            if last is None:
                self._hold_again(list(stream.samples.values()))
                self.on_recalled()
                return
            for leader in {last.moved_to, *last.moved_elsewhere.values()}:
                self._directory.introduce(leader)
            for request_id, sample in stream.samples.items():
                leader = last.moved_elsewhere.get(request_id, last.moved_to)
                self._stream_to(leader, stream.model_id).add(sample)
        except ElasticLLMError as error:
            if isinstance(error, REFUSALS):
                self._retry_once(stream, error)
            else:
                self._recover(stream, error)
        except Exception as error:  # a fault of ours must not leave callers waiting for ever
            log.exception("the stream to %s failed", stream.address)
            for sample in list(stream.samples.values()):
                sample.fail(ElasticLLMError(f"the stream to {stream.address} failed: {error!r}"))
        finally:
            await stream.close()

    def _release_suspects(self) -> None:
        if self._trials.acquit():
            self._place_held()

    def _ask_another_group(self, address: str, sample: Sample, error: ElasticLLMError) -> None:
        """A leader has refused one sample. If its group's state is why, another may take it."""
        self._refusals.setdefault(sample, Counter())[address] += 1
        self._trials.end(sample)
        self._directory.hurry()
        depends_on_group = isinstance(error, FailedPreconditionError | UnavailableError)
        if not (depends_on_group and self._willing(sample, self._groups_for(sample))):
            sample.fail(error)
        elif not self._place(sample):
            self.held[sample] = None

    def _retry_once(self, stream: LeaderStream, error: ElasticLLMError) -> None:
        """A leader has refused the whole stream. We may only have had old stats of it."""
        samples = list(stream.samples.values())
        for sample in samples:
            refusals = self._refusals.setdefault(sample, Counter())
            refusals[stream.address] += 1
            if refusals[stream.address] > 1:
                sample.fail(error)
        self._resume(samples, error)

    def _recover(self, stream: LeaderStream, error: ElasticLLMError) -> None:
        self._lost_at = time.monotonic()
        samples = list(stream.samples.values())
        count_loss(samples, stream.oldest_begun)
        for sample in samples:
            if sample.losses >= FATAL_LOSSES:
                sample.fail(
                    ElasticLLMError(
                        f"this request was given up: {FATAL_LOSSES} times in a row, its workers "
                        f"were lost before its next token ({error}). See the workers' logs"
                    )
                )
        self._resume(samples, error)

    def _resume(self, samples: list[Sample], cause: ElasticLLMError) -> None:
        if resumed := [sample for sample in samples if not sample.finish_reason]:
            log.warning("resuming requests=%d cause=%r", len(resumed), str(cause))
        self.resumes += len(resumed)
        self._hold_again(resumed)

    def _hold_again(self, samples: list[Sample]) -> None:
        for sample in samples:
            self._trials.end(sample)
            sample.waiting_since = time.monotonic()
        self.held = dict.fromkeys(samples) | self.held
        self.review()
