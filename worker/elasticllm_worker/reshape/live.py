"""Moves a serving group to another layout: prepare, copy, switch, release."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from elasticllm.core.carry import check_fit, check_room
from elasticllm.core.errors import ElasticLLMError
from elasticllm.core.layout import Layout, Member, plan_moves
from elasticllm.core.step import pack_slots
from elasticllm.rpc.codec import encode
from elasticllm_proto.v1 import peer_pb2 as peer_pb
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.engine.epoch import Epoch
from elasticllm_worker.engine.leader import Leader
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.reshape.driver import Reshape
from elasticllm_worker.reshape.source import Source


class LiveReshape(Reshape):
    """The cache stays where it is, so a block has the same id before and after."""

    def __init__(
        self,
        model: LoadedModel,
        targets: Sequence[Layout],
        reason: str,
        token: str,
        *,
        epoch: Epoch,
        leader: Leader,
        commit: Callable[[peer_pb.CommitRequest], None],
        allow_preemption: bool,
    ) -> None:
        """`commit` is this worker's own Commit, without the call that would lengthen the pause."""
        super().__init__(model, targets, reason, token, [epoch.layout])
        self._epoch, self._leader, self._allow_preemption = epoch, leader, allow_preemption
        (self._target,), self._lost = targets, epoch.lost
        self._source, self._commit_here = Source(epoch, leader), commit
        self._moves = plan_moves(epoch.layout, self._target)

    def _make_room(self, during: int, after: int) -> int:
        check_room(during)
        if during >= self._epoch.kv_blocks:
            return self._epoch.kv_blocks
        with self._leader.paused():
            where = f"at width {self._target.width}"
            check_fit(where, [self._leader.stats()], [after], self._allow_preemption)
            self._recomputed = self._source.shrink(during)
        return during

    def _copy_written(self, hold_prefill: bool) -> int:
        if hold_prefill:
            self._source.hold_prefill()
        if len(slots := self._source.take_written()):
            packed = pack_slots(slots)
            self._carry_kv([(move, packed, b"") for move in self._moves])
        return len(slots)

    def _copy(self) -> None:
        try:
            self._append(self._moves)
            self._source.mark_all_written()
            self._copy_in_rounds(self._copy_written)
        except BaseException:
            self._source.close()
            raise

    def _switch(self) -> float:
        successor, source = self._target.leader, self._source
        handing_over = successor.worker_id != self._epoch.layout.leader.worker_id
        moves = None
        try:
            with closing(source):
                source.stop()
                start = time.monotonic()
                self._copy_written(hold_prefill=False)
                state = encode(self._leader.state(), peer_pb.LeaderState) if handing_over else None
                source.end()
                self._commit(state)
                moves = pb.GenerateResponse(moved_to=successor.address)
                return time.monotonic() - start
        finally:
            if handing_over:
                source.hand_over(moves)

    def _commit(self, state: peer_pb.LeaderState | None) -> None:
        def tell(member: Member) -> None:
            leads = member.worker_id == self._target.leader.worker_id
            request = peer_pb.CommitRequest(reshape_id=self._id, state=state if leads else None)
            self._peers.call(member.address, "Commit", request)

        self._commit_here(peer_pb.CommitRequest(reshape_id=self._id))
        own_id = self._epoch.layout.leader.worker_id
        self._each_in_a_hurry(tell, [m for m in self._workers.values() if m.worker_id != own_id])

    def _release(self) -> None:
        given_up: dict[str, list[int]] = {}
        for move in self._moves:
            given_up.setdefault(move.source.address, []).extend(move.shards)

        def delete(address: str) -> None:
            expect = pb.Expect(reshape_id=self._id)
            request = pb.DeleteShardsRequest(shards=given_up[address], expect=expect)
            # The new layout stands without a worker that left it, and Finish sees to the rest.
            with suppress(ElasticLLMError):
                self._peers.call(address, "DeleteShards", request)

        self._each(delete, given_up)
