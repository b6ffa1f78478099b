"""The tensors of a transfer, read and written as bytes where they lie."""

from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from elasticllm.rpc.chunks import TensorInfo
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker.kernels import BLOCK_SIZE
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.memory.store import COPY_BYTES


@dataclass(frozen=True)
class Weights:
    info: TensorInfo
    shard: int
    data: Tensor
    frozen: bool  # in use, so a copy that arrives may only be equal
    unit = 1
    kv_blocks = 0

    def read(self, offset: int, size: int) -> Tensor:
        return self.data[offset : offset + size]

    def write(self, offset: int, values: Tensor) -> None:
        place = self.read(offset, len(values))
        if not self.frozen:
            place.copy_(values)
        elif not torch.equal(place, values.to(place.device)):
            raise InvalidArgumentError(
                f"{self.info.name} differs from the one that this worker's other shards use"
            )


@dataclass(frozen=True)
class Slots:
    """One head's KV at some slots."""

    info: TensorInfo
    shard: int
    cache: Tensor  # the head's blocks, on the device or in swap space, in any type
    blocks: Tensor
    offsets: Tensor
    kv_blocks: int  # that must stay mapped

    @property
    def unit(self) -> int:
        return self.info.size // len(self.blocks)

    def _places(self, offset: int, size: int) -> tuple[Tensor, slice, slice, Tensor]:
        part = slice(offset // self.unit, (offset + size) // self.unit)
        return self.blocks[part], slice(None), slice(None), self.offsets[part]

    def read(self, offset: int, size: int) -> Tensor:
        return self.cache[self._places(offset, size)].reshape(-1).view(torch.uint8)

    def write(self, offset: int, values: Tensor) -> None:
        typed = values.to(self.cache.device).view(self.cache.dtype)
        _, layers, kinds, _, width = self.cache.shape
        self.cache[self._places(offset, len(values))] = typed.view(-1, layers, kinds, width)


Item = Weights | Slots


def pieces(item: Item, most: int) -> Iterator[tuple[int, int]]:
    """Offsets and sizes that cover the item in whole units."""
    step = most // item.unit * item.unit
    return ((at, min(step, item.info.size - at)) for at in range(0, item.info.size, step))


class Cargo(NamedTuple):
    """What a transfer moves: these shards' weights, or else their KV at some slots."""

    shards: Collection[int]
    kv_slots: bytes | None = None
    into: bytes | None = None  # other slots, in the receiver's other bank

    @classmethod
    def of(cls, request: pb.ExportShardsRequest | pb.AppendShardsHeader) -> "Cargo":
        return cls(list(request.shards), request.kv_slots if request.HasField("kv_slots") else None)


def items_of(model: LoadedModel, cargo: Cargo) -> list[Item]:
    """The calling thread goes on to copy them."""
    model.device.adopt_transfer_thread()
    if (slots := cargo.into or cargo.kv_slots) is None:
        return list(_weights(model, cargo.shards))
    return list(_slots(model, cargo.shards, slots, other=bool(cargo.into)))


def copy_within(model: LoadedModel, cargo: Cargo) -> None:
    sources, targets = items_of(model, cargo._replace(into=None)), items_of(model, cargo)
    for source, target in zip(sources, targets, strict=True):
        for offset, size in pieces(source, COPY_BYTES):
            target.write(offset, source.read(offset, size))
    model.device.wait()


def _weights(model: LoadedModel, shards: Collection[int]) -> Iterator[Item]:
    in_use = bool(model.store.shards)
    for param in model.params:
        for shard in sorted(shards)[: None if param.axis else 1]:
            tensor = model.store.weight(param, range(shard, shard + 1)).flatten(0, 1)
            name = f"shards.{shard}.{param.name}" if param.axis else f"common.{param.name}"
            info = TensorInfo(name, model.info.dtype, tuple(tensor.shape))
            yield Weights(info, shard, tensor.view(-1).view(torch.uint8), in_use and not param.axis)


def _slots(
    model: LoadedModel, shards: Collection[int], packed: bytes, *, other: bool
) -> Iterator[Item]:
    store, slots = model.store, np.frombuffer(packed, dtype="<i4", count=len(packed) // 4)
    mapped = store.other_cache if other else store.cache
    check_held(mapped.shards, shards)
    start, end = -store.host_blocks.count * BLOCK_SIZE, mapped.blocks * BLOCK_SIZE
    if len(packed) % 4 or not len(slots) or not end or slots.min() < start or slots.max() >= end:
        raise InvalidArgumentError(f"kv_slots must be int32 values from {start} to below {end}")
    for kind, own in (("kv", slots[slots >= 0]), ("swap", slots[slots < 0])):
        if not len(own):
            continue
        places = np.array(np.divmod(own, BLOCK_SIZE), dtype=np.int64)
        blocks, offsets = torch.from_numpy(places).to(
            "cpu" if kind == "swap" else store.device.torch
        )
        shape, reach = (len(own), *store.slot_shape), max(0, int(places[0].max())) + 1
        for shard in sorted(shards):
            for head in model.sharding.heads(shard):
                info = TensorInfo(f"shards.{shard}.{kind}.{head}", model.info.dtype, shape)
                cache = store.blocks(head, swapped=kind == "swap", other=other)
                if cache.shape[-1] * cache.itemsize % 8 == 0:  # indexing costs by the element
                    cache = cache.view(torch.int64)
                yield Slots(info, shard, cache, blocks, offsets, reach)


def check_held(held: Set[int], shards: Collection[int]) -> None:
    if absent := sorted(set(shards) - held):
        raise NotFoundError(f"this worker holds shards {sorted(held)}, not {absent}")


def check_model(model: LoadedModel, model_id: str) -> None:
    if model_id and model_id != model.info.model_id:
        raise FailedPreconditionError(
            f"this worker has model {model.info.model_id} ({model.info.name}), not "
            f"{model_id:.40}: the weights, dtype and num_shards must all be the same"
        )
