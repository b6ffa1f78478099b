"""Transfers as gRPC streams of checked chunks, which work between any two processes."""

import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from elasticllm.core.errors import InvalidArgumentError
from elasticllm.rpc.channel import translated
from elasticllm.rpc.chunks import CHUNK_BYTES, Arrivals
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.peers import Peers
from elasticllm_worker.transfer.items import Cargo, Item, check_held, check_model, items_of, pieces

STREAMS = 4
MAX_PARTS = 256
# Chunks are wrapped as tensors only to be read.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def export_chunks(model: LoadedModel, request: pb.ExportShardsRequest) -> Iterator[pb.TensorChunk]:
    if (cargo := Cargo.of(request)).kv_slots is None:
        check_held(model.store.shards, cargo.shards)
    if not request.part < (request.parts or 1) <= MAX_PARTS:
        raise InvalidArgumentError(f"part must be below parts, and parts at most {MAX_PARTS}")
    loads = [0] * (request.parts or 1)
    for item in items_of(model, cargo):
        part = loads.index(min(loads))
        loads[part] += item.info.size
        if part == request.part:
            yield from _chunks_of(model, item)


def _chunks_of(model: LoadedModel, item: Item) -> Iterator[pb.TensorChunk]:
    step = CHUNK_BYTES // item.unit * item.unit
    for offset, size in pieces(item, step * model.device.chunks_per_wait):
        with model.store.pinned(item.shard, item.kv_blocks):
            data = model.device.download(item.read(offset, size))
        for at in range(0, size, step):
            yield item.info.chunk(offset + at, bytes(data[at : at + step]), model.info.model_id)


class Receiver:
    """Writes chunks straight to their place. The caller has mapped it, and keeps it mapped."""

    def __init__(self, model: LoadedModel, cargo: Cargo) -> None:
        self._model, self._cargo = model, cargo
        self._items = {item.info.name: item for item in items_of(model, cargo)}
        self._arrivals = Arrivals(item.info for item in self._items.values())

    def _write(self, chunks: Iterable[pb.TensorChunk]) -> None:
        device = self._model.device
        device.adopt_transfer_thread()
        for count, chunk in enumerate(chunks, 1):
            check_model(self._model, chunk.model_id)
            if data := self._arrivals.accept(chunk):
                values = device.upload(np.frombuffer(data, dtype=np.uint8))
                self._items[chunk.name].write(chunk.offset, values)
            if count % device.chunks_per_wait == 0:
                device.wait()
        device.wait()

    def take(self, chunks: Iterable[pb.TensorChunk]) -> int:
        self._write(chunks)
        return self._arrivals.finish()

    def pull(self, peers: Peers, source: str) -> int:
        size = sum(item.info.size for item in self._items.values())
        parts = min(STREAMS, len(self._items), 1 + size // CHUNK_BYTES)

        def pull_part(part: int) -> None:
            request = pb.ExportShardsRequest(
                shards=self._cargo.shards, kv_slots=self._cargo.kv_slots, part=part, parts=parts
            )
            call = peers.stream(source, "ExportShards", request, lane=part)
            try:
                with translated(source):
                    self._write(call)
            finally:
                call.cancel()

        with ThreadPoolExecutor(STREAMS, "pull", torch.set_num_threads, (1,)) as threads:
            others = threads.map(pull_part, range(1, parts))
            pull_part(0)
            list(others)
        return self._arrivals.finish()
