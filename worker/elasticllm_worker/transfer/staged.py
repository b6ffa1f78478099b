"""A reshape's transfers between GPUs of one host, through a buffer that both processes have open.

The holder fills the receiver's buffer and the receiver empties it, in turns. Both work out the same
list of pieces, so their messages carry no description and the bytes never leave the GPUs.
"""

import logging
import os
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING

from elasticllm.core.errors import ElasticLLMError, FailedPreconditionError
from elasticllm.rpc.channel import translated
from elasticllm_proto.v1 import peer_pb2, worker_pb2
from elasticllm_worker.host import host_id
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.memory.footprint import ALIGNMENT, round_up
from elasticllm_worker.peers import Peers
from elasticllm_worker.transfer.items import Cargo, Item, items_of, pieces

if TYPE_CHECKING:
    from elasticllm_worker.memory.cuda_pages import SharedBuffer

logger = logging.getLogger(__name__)

DISABLE_VARIABLE = "ELASTICLLM_NO_CUDA_IPC"
BUFFER_BYTES = 256 << 20  # outside the budget, for as long as the reshape lasts
PIECE_BYTES = 32 << 20

Batch = list[tuple[Item, int, slice]]  # an item, an offset in it, and that piece's place


def _batches(items: list[Item]) -> list[Batch]:
    batches: list[Batch] = []
    end = BUFFER_BYTES
    for item in items:
        for offset, size in pieces(item, PIECE_BYTES):
            start = round_up(end, ALIGNMENT)
            if start + size > BUFFER_BYTES:
                start = 0
                batches.append([])
            end = start + size
            batches[-1].append((item, offset, slice(start, end)))
    return batches


class Staging:
    """One worker's buffers in one reshape: its own, and those of the workers that pull from it."""

    def __init__(self, model: LoadedModel, peers: Peers, reshape_id: str) -> None:
        self._model, self._peers, self._reshape_id = model, peers, reshape_id
        self._enabled = model.info.device == "cuda" and not os.environ.get(DISABLE_VARIABLE)
        self._buffers: dict[bytes | None, SharedBuffer] = {}
        self._out_of_reach: set[str] = set()
        self._own = threading.Lock()

    def _buffer(self, handle: bytes | None) -> "SharedBuffer":
        from elasticllm_worker.memory.cuda_pages import SharedBuffer

        if handle not in self._buffers:
            try:
                self._buffers[handle] = SharedBuffer(
                    self._model.device.torch.index, BUFFER_BYTES, handle
                )
            except ElasticLLMError as error:  # other containers, or GPUs with no path between them
                raise FailedPreconditionError(f"no shared buffer: {error}") from None
        return self._buffers[handle]

    def pull(self, source: str, cargo: Cargo) -> int | None:
        """Return the bytes copied, or None if this source must send chunks."""
        if not self._enabled or source in self._out_of_reach:
            return None
        expect = worker_pb2.Expect(reshape_id=self._reshape_id)
        export = worker_pb2.ExportShardsRequest(
            shards=cargo.shards, kv_slots=cargo.kv_slots, expect=expect
        )
        requests = SimpleQueue[peer_pb2.StageRequest | None]()
        try:
            with self._own, translated(source):
                buffer = self._buffer(None)
                call = self._peers.stream(source, "Stage", iter(requests.get, None))
                requests.put(
                    peer_pb2.StageRequest(export=export, host_id=host_id(), handle=buffer.handle)
                )
                items = items_of(self._model, cargo)
                for batch in _batches(items):
                    next(call)
                    for item, offset, place in batch:
                        item.write(offset, buffer.data[place])
                    self._model.device.wait()
                    requests.put(peer_pb2.StageRequest())
        except FailedPreconditionError as error:
            logger.info("shards from %s come by gRPC: %s", source, error)
            self._out_of_reach.add(source)
            return None
        finally:
            requests.put(None)
        return sum(item.info.size for item in items)

    def fill(self, request: peer_pb2.StageRequest) -> Iterator[None]:
        """Fill a receiver's buffer once for each turn. The lease keeps the shards mapped."""
        if not self._enabled or request.host_id != host_id():
            raise FailedPreconditionError("the workers do not share a host's GPUs")
        buffer = self._buffer(request.handle)
        for batch in _batches(items_of(self._model, Cargo.of(request.export))):
            for item, offset, place in batch:
                buffer.data[place] = item.read(offset, place.stop - place.start)
            self._model.device.wait()
            yield

    def close(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()
