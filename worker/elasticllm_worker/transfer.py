"""Shards as streams of chunks: their weights, or some slots of their KV cache."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from elasticllm.rpc.channel import translated
from elasticllm.rpc.chunks import CHUNK_BYTES, Arrivals, TensorInfo
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.kernels import BLOCK_SIZE
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.memory.store import ShardStore
from elasticllm_worker.peers import Peers

STREAMS = 4
# Chunks are wrapped as tensors only to be read.
warnings.filterwarnings("ignore", "The given buffer is not writable")


@dataclass(frozen=True)
class _Weights:
    info: TensorInfo
    shard: int
    data: Tensor  # as bytes
    frozen: bool  # in use, so a copy that arrives may only be equal
    chunk_bytes = CHUNK_BYTES
    kv_blocks = 0

    def read(self, offset: int) -> Tensor:
        return self.data[offset : offset + CHUNK_BYTES]

    def write(self, offset: int, values: Tensor) -> None:
        place = self.data[offset : offset + len(values)]
        if not self.frozen:
            place.copy_(values)
        elif not torch.equal(place.cpu(), values):
            raise InvalidArgumentError(
                f"{self.info.name} differs from the one that this worker's other shards use"
            )


@dataclass(frozen=True)
class _Slots:
    info: TensorInfo
    shard: int
    store: ShardStore
    head: int
    slots: Tensor
    kv_blocks: int  # that the slots reach into

    @property
    def _slot_bytes(self) -> int:
        return prod(self.store.slot_shape) * self.store.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_BYTES // self._slot_bytes * self._slot_bytes

    def _slots(self, offset: int, size: int) -> Tensor:
        return self.slots[offset // self._slot_bytes : (offset + size) // self._slot_bytes]

    def read(self, offset: int) -> Tensor:
        values = self.store.read_kv(self.head, self._slots(offset, self.chunk_bytes))
        return values.reshape(-1).view(torch.uint8)

    def write(self, offset: int, values: Tensor) -> None:
        typed = values.to(self.slots.device).view(self.store.dtype).view(-1, *self.store.slot_shape)
        self.store.write_kv(self.head, self._slots(offset, len(values)), typed)


def _items(
    model: LoadedModel, shards: Collection[int], kv_slots: bytes | None
) -> list[_Weights] | list[_Slots]:
    store, dtype = model.store, model.info.dtype
    if kv_slots is None:
        weights = []
        for param in model.params:
            for shard in sorted(shards)[: None if param.axis else 1]:
                tensor = store.weight(param, range(shard, shard + 1)).flatten(0, 1)
                name = f"shards.{shard}.{param.name}" if param.axis else f"common.{param.name}"
                info = TensorInfo(name, dtype, tuple(tensor.shape))
                frozen = not param.axis and bool(store.shards)
                weights.append(_Weights(info, shard, tensor.view(-1).view(torch.uint8), frozen))
        return weights
    slots = np.frombuffer(kv_slots[: len(kv_slots) // 4 * 4], dtype="<i4").astype(np.int64)
    end = store.kv_blocks * BLOCK_SIZE
    if len(kv_slots) % 4 or not len(slots) or slots.min() < 0 or slots.max() >= end:
        raise InvalidArgumentError(f"kv_slots must be one or more int32 values below {end}")
    shape, blocks = (len(slots), *store.slot_shape), int(slots.max()) // BLOCK_SIZE + 1
    on_device = torch.from_numpy(slots).to(model.device.torch)
    return [
        _Slots(TensorInfo(f"shards.{s}.kv.{head}", dtype, shape), s, store, head, on_device, blocks)
        for s in sorted(shards)
        for head in model.sharding.heads(s)
    ]


def check_held(store: ShardStore, shards: Collection[int]) -> None:
    if absent := sorted(set(shards) - store.shards):
        raise NotFoundError(f"this worker holds shards {sorted(store.shards)}, not {absent}")


def export_chunks(model: LoadedModel, request: pb.ExportShardsRequest) -> Iterator[pb.TensorChunk]:
    check_held(model.store, request.shards)
    loads = [0] * min(request.parts or 1, 256)
    if not request.part < len(loads) >= request.parts:
        raise InvalidArgumentError("part must be below parts, and parts at most 256")
    slots = request.kv_slots if request.HasField("kv_slots") else None
    for item in _items(model, request.shards, slots):
        part = loads.index(min(loads))
        loads[part] += item.info.size
        if part == request.part:
            for offset in range(0, item.info.size, item.chunk_bytes):
                with model.store.pinned(item.shard, item.kv_blocks):
                    data = item.read(offset).cpu().numpy().tobytes()
                yield item.info.chunk(offset, data, model.info.model_id)


class Receiver:
    """Writes chunks straight to their place. The caller has mapped it, and keeps it mapped."""

    def __init__(
        self, model: LoadedModel, shards: Collection[int], kv_slots: bytes | None = None
    ) -> None:
        self._model, self._shards, self._kv_slots = model, sorted(shards), kv_slots
        self._items = {item.info.name: item for item in _items(model, shards, kv_slots)}
        self._arrivals = Arrivals(item.info for item in self._items.values())

    def _write(self, chunks: Iterable[pb.TensorChunk]) -> None:
        for chunk in chunks:
            check_model(self._model, chunk.model_id)
            if data := self._arrivals.accept(chunk):
                values = torch.frombuffer(data, dtype=torch.uint8)
                self._items[chunk.name].write(chunk.offset, values)
        self._model.device.wait()

    def take(self, chunks: Iterable[pb.TensorChunk]) -> int:
        self._write(chunks)
        return self._arrivals.finish()

    def pull(self, peers: Peers, source: str) -> int:
        size = sum(item.info.size for item in self._items.values())
        parts = min(STREAMS, len(self._items), 1 + size // CHUNK_BYTES)

        def pull_part(part: int) -> None:
            request = pb.ExportShardsRequest(
                shards=self._shards, kv_slots=self._kv_slots, part=part, parts=parts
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


def check_model(model: LoadedModel, model_id: str) -> None:
    if model_id and model_id != model.info.model_id:
        raise FailedPreconditionError(
            f"this worker has model {model.info.model_id} ({model.info.name}), not "
            f"{model_id:.40}: the weights, dtype and num_shards must all be the same"
        )
