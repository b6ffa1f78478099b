"""The leader's side of a reshape. It reaches every worker, itself too, only by their gRPC calls."""

import logging
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, suppress
from itertools import islice
from typing import Any

from elasticllm.core.errors import DoesNotFitError, ElasticLLMError
from elasticllm.core.layout import Layout, Member
from elasticllm.core.stats import ReshapeReport
from elasticllm.rpc.channel import translated
from elasticllm.rpc.codec import encode
from elasticllm_proto.v1 import peer_pb2 as peer_pb
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.peers import Peers, Request

logger = logging.getLogger(__name__)


class Reshape:
    """As such, it forms a group of workers that hold their shards. LiveReshape adds the moves."""

    def __init__(self, model: LoadedModel, target: Layout, reason: str, token: str) -> None:
        self._model, self._target, self._reason = model, target, reason
        self._id, self._peers = uuid.uuid4().hex, Peers(token)
        self._current: Layout | None = None
        self._workers = {member.worker_id: member for member in target.members}
        self._leases: dict[str, Any] = {}
        self._threads = ThreadPoolExecutor(256, "reshape")
        self._bytes_moved = 0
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
            report = ReshapeReport(
                group=self._target.group,
                epoch=self._target.epoch,
                from_width=self._current.width if self._current else 0,
                to_width=self._target.width,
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
                self._peers.call(self._target.leader.address, "Record", record)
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

    def _tell(self, members: Iterable[Member], name: str, request: Request) -> None:
        self._each(lambda member: self._peers.call(member.address, name, request), members)

    def _lease(self, member: Member) -> peer_pb.LeaseGrant:
        request = peer_pb.LeaseRequest(
            reshape_id=self._id,
            worker_id=member.worker_id,
            model_id=self._model.info.model_id,
            settings=self._model.settings,
            current=encode(self._current, pb.Layout) if self._current else None,
            target=encode(self._target, pb.Layout),
        )
        with translated(member.address):
            call = self._peers.stream(member.address, "Lease", request)
            grant: peer_pb.LeaseGrant = next(call)
        self._leases[member.worker_id] = call
        return grant

    def _take_leases(self) -> dict[str, peer_pb.LeaseGrant]:
        # One by one, this worker first, so that of two reshapes at once one gets them all.
        return {m.worker_id: self._each(self._lease, [m])[0] for m in self._workers.values()}

    def _prepare(self, grants: dict[str, peer_pb.LeaseGrant]) -> None:
        joining = [grants[member.worker_id] for member in self._target.members]
        after = min(grant.kv_blocks_after for grant in joining)
        if not after:
            raise DoesNotFitError(
                f"at width {self._target.width} the weights leave no room for a KV cache; the "
                f"blocks at each width from 1 are {list(self._model.info.kv_blocks_by_width)}"
            )
        during = self._make_room(min(after, *(g.kv_blocks_during for g in grants.values())), after)
        request = peer_pb.PrepareRequest(
            reshape_id=self._id,
            kv_blocks_during=during,
            kv_blocks_after=after,
            host_ids=[grant.host_id for grant in joining],
        )
        self._tell(self._workers.values(), "Prepare", request)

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

    def _finish(self) -> None:
        def finish(worker_id: str) -> None:
            # A worker that cannot be told does the same when its lease breaks.
            with suppress(ElasticLLMError):
                request = peer_pb.FinishRequest(reshape_id=self._id)
                self._peers.call(self._workers[worker_id].address, "Finish", request)

        # Asking one whose lease broke in silence would be a second wait for the same silence.
        self._each(finish, [name for name, call in self._leases.copy().items() if not call.done()])
