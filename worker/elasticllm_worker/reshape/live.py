"""Moves a serving group to another layout: prepare, copy, switch, release."""

import time
from contextlib import suppress

import numpy as np

from elasticllm.core.errors import DoesNotFitError, ElasticLLMError
from elasticllm.core.layout import Layout, Move, plan_moves
from elasticllm.core.stats import GroupStats
from elasticllm.core.step import Ints, slots_of
from elasticllm.rpc.codec import encode
from elasticllm_proto.v1 import peer_pb2 as peer_pb
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.engine.epoch import Epoch
from elasticllm_worker.engine.leader import Leader
from elasticllm_worker.kernels import BLOCK_SIZE
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.reshape.driver import Reshape

MAX_ROUNDS = 12


class LiveReshape(Reshape):
    def __init__(
        self,
        model: LoadedModel,
        target: Layout,
        reason: str,
        token: str,
        *,
        epoch: Epoch,
        leader: Leader,
        allow_preemption: bool,
    ) -> None:
        super().__init__(model, target, reason, token)
        self._epoch, self._leader, self._allow_preemption = epoch, leader, allow_preemption
        self._current, self._lost = epoch.layout, epoch.lost
        self._workers = {
            member.worker_id: member for member in epoch.layout.members
        } | self._workers
        self._moves = plan_moves(epoch.layout, target)
        self._expect = pb.Expect(reshape_id=self._id)

    def _make_room(self, during: int, after: int) -> int:
        if not during:
            raise DoesNotFitError(
                "a worker cannot hold its old and new shards at once: go through a layout in which "
                "it keeps more of its shards"
            )
        if during >= self._epoch.kv_blocks:
            return self._epoch.kv_blocks
        with self._leader.paused():
            with self._leader.locked() as scheduler:
                self._check_fit(scheduler.stats(), after)
                moves = scheduler.resize(during)
            try:
                request = peer_pb.CompactRequest(
                    reshape_id=self._id, sources=moves.keys(), targets=moves.values()
                )
                self._tell(self._epoch.layout.members if moves else (), "Compact", request)
            except ElasticLLMError as error:  # some members' KV is now out of place
                self._epoch.fail(f"compaction failed: {error}")
                raise
        return during

    def _check_fit(self, stats: GroupStats, after: int) -> None:
        longest, used = stats.kv_blocks_longest, stats.kv_blocks_used
        if longest > after or (used > after and not self._allow_preemption):
            raise DoesNotFitError(
                f"at width {self._target.width} the KV cache holds {after * BLOCK_SIZE} tokens, "
                f"but live requests hold {used * BLOCK_SIZE} and the longest needs "
                f"{longest * BLOCK_SIZE}: try again when they have finished"
            )

    def _append(self, kv_slots: bytes | None) -> None:
        def append(move: Move) -> int:
            header = pb.AppendShardsHeader(
                shards=move.shards,
                expect=self._expect,
                source=move.source.address,
                kv_slots=kv_slots,
            )
            requests = iter([pb.AppendShardsRequest(header=header)])
            return int(
                self._peers.call(move.target.address, "AppendShards", requests).bytes_received
            )

        self._bytes_moved += sum(self._each(append, self._moves))

    def _copy_slots(self, slots: Ints) -> None:
        if len(slots):
            self._append(slots.astype("<i4").tobytes())

    def _take_written(self) -> Ints:
        with self._leader.locked():
            written, self._leader.written_slots = self._leader.written_slots, []
        return np.unique(np.concatenate([np.empty(0, np.int32), *(written or ())]))

    def _copy(self) -> None:
        self._append(None)
        with self._leader.locked() as scheduler:
            self._leader.written_slots = []
            blocks = np.array(sorted(scheduler.written_blocks()), dtype=np.int32)
        slots = slots_of(blocks, BLOCK_SIZE)
        # Each round copies what was written during the one before. Once prefill is held back, that
        # is a token a request for each step, and the rounds stop when they shrink no further.
        for _ in range(MAX_ROUNDS):
            self._copy_slots(slots)
            copied, slots = len(slots), self._take_written()
            stalled = 2 * len(slots) >= copied
            with self._leader.locked() as scheduler:
                was_held = scheduler.hold_prefill
                if stalled or len(slots) <= scheduler.config.max_num_batched_tokens:
                    scheduler.hold_prefill = True
            if was_held and stalled:
                break
        self._copy_slots(slots)

    def _switch(self) -> float:
        successor = self._target.leader
        handing_over = successor.worker_id != self._epoch.layout.leader.worker_id
        request = peer_pb.CommitRequest(reshape_id=self._id)
        moved_to = None
        try:
            with self._leader.paused():
                start = time.monotonic()
                self._copy_slots(self._take_written())
                state = encode(self._leader.state(), peer_pb.LeaderState) if handing_over else None
                with self._leader.locked() as scheduler:
                    # From here on there is no way back: a failure is a lost worker.
                    self._epoch.end()
                    scheduler.hold_prefill, self._leader.written_slots = False, None
                with_state = peer_pb.CommitRequest(reshape_id=self._id, state=state)
                self._each(
                    lambda m: self._peers.call(
                        m.address, "Commit", with_state if m == successor else request
                    ),
                    self._workers.values(),
                )
                moved_to = successor.address
                return time.monotonic() - start
        finally:
            if handing_over and self._epoch.ended:
                self._leader.close("the group has a new leader", moved_to)

    def _release(self) -> None:
        given_up: dict[str, list[int]] = {}
        for move in self._moves:
            given_up.setdefault(move.source.address, []).extend(move.shards)

        def delete(address: str) -> None:
            request = pb.DeleteShardsRequest(shards=given_up[address], expect=self._expect)
            # The new layout stands without a worker that left it, and Finish sees to the rest.
            with suppress(ElasticLLMError):
                self._peers.call(address, "DeleteShards", request)

        self._each(delete, given_up)
