"""The leader's side of a reshape. It reaches the workers by their gRPC calls."""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, suppress
from itertools import islice
from typing import Any

import torch

from elasticllm.core.carry import Rounds
from elasticllm.core.errors import DoesNotFitError, ElasticLLMError
from elasticllm.core.layout import Layout, Member, Move, place_of, widths_of
from elasticllm.core.stats import ReshapeReport
from elasticllm.rpc.channel import translated
from elasticllm.rpc.codec import encode
from elasticllm_proto.v1 import peer_pb2 as peer_pb
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.peers import Peers, Request

logger = logging.getLogger(__name__)

Grants = dict[str, peer_pb.LeaseGrant]  # by worker id


class Reshape:
    """As such, it forms a group of workers that hold their shards. Its subclasses add moves."""

    def __init__(
        self,
        model: LoadedModel,
        targets: Sequence[Layout],
        reason: str,
        token: str,
        sources: Sequence[Layout] = (),
    ) -> None:
        self._model, self._sources, self._targets, self._reason = model, sources, targets, reason
        self._id, self._peers = uuid.uuid4().hex, Peers(token)
        self._workers = {m.worker_id: m for layout in (*sources, *targets) for m in layout.members}
        self._leases: dict[str, Any] = {}
        self._threads = ThreadPoolExecutor(256, "reshape", torch.set_num_threads, (1,))
        self._bytes_moved = self._recomputed = 0
        self._lost: Future[None] = Future()  # fails with the group, which ends every wait

    def run(self, leased: Callable[[str], AbstractContextManager[object]]) -> ReshapeReport:
        """Within `leased`, this worker's own rollback waits, and so undoes all that a step did."""
        start = time.monotonic()
        try:
            try:
                grants = self._take_leases()
                with leased(self._id):
                    self._prepare(grants)
                    prepared = time.monotonic()
                    self._copy()
                    copied = time.monotonic()
                    pause_s = self._switch()
                    self._release()
            finally:
                self._finish()
            before, after = widths_of(self._sources), widths_of(self._targets)
            report = ReshapeReport(
                group=self._targets[0].group,
                epoch=self._targets[0].epoch,
                from_width=max(before, default=0),
                to_width=max(after),
                from_shape=before,
                to_shape=after,
                requests_recomputed=self._recomputed,
                reason=self._reason,
                pause_s=pause_s,
                duration_s=time.monotonic() - start,
                prepare_s=prepared - start,
                copy_s=copied - prepared,
                bytes_moved=self._bytes_moved,
                finished_at=time.time(),
            )
            record = encode(report, pb.ReshapeReport)
            with suppress(ElasticLLMError):  # the layout has changed, whatever became of it since
                self._peers.call(self._targets[0].leader.address, "Record", record)
        finally:
            self._peers.close()
            self._threads.shutdown(wait=False)
        logger.info("%s", report)
        return report

    def _each(self, work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """In parallel. The first error is raised at once: the others may be waiting for it."""
        futures = [self._threads.submit(work, item) for item in items]
        for future in islice(as_completed([*futures, self._lost]), len(futures)):
            future.result()
        return [future.result() for future in futures]

    def _each_in_a_hurry(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """For the pause, to which each hop between threads adds a tenth."""
        return [work(*items)] if len(items) == 1 else self._each(work, items)

    def _tell(self, members: Iterable[Member], name: str, request: Request) -> None:
        self._each(lambda member: self._peers.call(member.address, name, request), members)

    def _append(self, moves: Iterable[Move]) -> None:
        def append(move: Move) -> int:
            header = pb.AppendShardsHeader(
                shards=move.shards,
                expect=pb.Expect(reshape_id=self._id),
                source=move.source.address,
            )
            requests = iter([pb.AppendShardsRequest(header=header)])
            reply = self._peers.call(move.target.address, "AppendShards", requests)
            return int(reply.bytes_received)

        self._bytes_moved += sum(self._each(append, moves))

    def _carry_kv(self, loads: Sequence[tuple[Move, peer_pb.CarryRequest]]) -> None:
        """Each request comes with its slots, and gets the rest from its move."""

        def carry(load: tuple[Move, peer_pb.CarryRequest]) -> int:
            move, request = load
            request.reshape_id, request.shards[:] = self._id, move.shards
            request.source = "" if move.stays else move.source.address
            return self._ask_to_carry(move.target, request)

        self._bytes_moved += sum(self._each_in_a_hurry(carry, loads))

    def _ask_to_carry(self, receiver: Member, request: peer_pb.CarryRequest) -> int:
        return int(self._peers.call(receiver.address, "Carry", request).bytes_received)

    def _copy_in_rounds(self, copy_round: Callable[[bool], int]) -> None:
        """A round is told whether to hold prefill back, and returns the slots that it copied."""
        rounds = Rounds(self._model.limits.max_num_batched_tokens)
        while not rounds.are_over:
            rounds.note(copy_round(rounds.hold_prefill))

    def _lease_request(self, member: Member) -> peer_pb.LeaseRequest:
        sources, targets = self._sources, self._targets
        return peer_pb.LeaseRequest(
            reshape_id=self._id,
            worker_id=member.worker_id,
            model_id=self._model.info.model_id,
            settings=self._model.settings,
            current=encode(sources[place_of(member, sources)], pb.Layout) if sources else None,
            target=encode(targets[place_of(member, targets)], pb.Layout),
        )

    def _lease(self, member: Member) -> peer_pb.LeaseGrant:
        with translated(member.address):
            call = self._peers.stream(member.address, "Lease", self._lease_request(member))
            grant: peer_pb.LeaseGrant = next(call)
        self._leases[member.worker_id] = call
        return grant

    def _take_leases(self) -> Grants:
        # One by one, this worker first, so that of two reshapes at once one gets them all.
        return {m.worker_id: self._each(self._lease, [m])[0] for m in self._workers.values()}

    def _capacity(self, target: Layout, grants: Grants) -> int:
        if blocks := min(grants[member.worker_id].kv_blocks_after for member in target.members):
            return blocks
        raise DoesNotFitError(
            f"at width {target.width} the weights leave no room for a KV cache; the "
            f"blocks at each width from 1 are {list(self._model.info.kv_blocks_by_width)}"
        )

    def _prepare_request(
        self, target: Layout, grants: Grants, during: int
    ) -> peer_pb.PrepareRequest:
        return peer_pb.PrepareRequest(
            reshape_id=self._id,
            kv_blocks_during=during,
            kv_blocks_after=self._capacity(target, grants),
            host_ids=[grants[member.worker_id].host_id for member in target.members],
        )

    def _prepare(self, grants: Grants) -> None:
        (target,) = self._targets
        after = self._capacity(target, grants)
        during = self._make_room(min(after, *(g.kv_blocks_during for g in grants.values())), after)
        self._tell(self._workers.values(), "Prepare", self._prepare_request(target, grants, during))

    def _make_room(self, during: int, after: int) -> int:
        """Return the blocks that are in use until the release."""
        return during

    def _copy(self) -> None:
        """A new group has nothing to move."""

    def _switch(self) -> float:
        """Return the pause."""
        self._tell(self._workers.values(), "Commit", peer_pb.CommitRequest(reshape_id=self._id))
        return 0.0

    def _release(self) -> None:
        """A new group has nothing to give up."""

    def _must_undo(self) -> bool:
        """Whether workers may have committed to a layout that will not come."""
        return False

    def _finish(self) -> None:
        def finish(worker_id: str) -> None:
            # A worker that cannot be told does the same when its lease breaks.
            with suppress(ElasticLLMError):
                request = peer_pb.FinishRequest(reshape_id=self._id, undo=self._must_undo())
                self._peers.call(self._workers[worker_id].address, "Finish", request)

        # Asking one whose lease broke in silence would be a second wait for the same silence.
        self._each(finish, [name for name, call in self._leases.copy().items() if not call.done()])
