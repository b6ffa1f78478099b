"""The tensors of a transfer, read and written as bytes where they lie."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from elasticllm.rpc.chunks import TensorInfo
from elasticllm_worker.kernels import BLOCK_SIZE
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.memory.store import ShardStore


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
    store: ShardStore
    head: int
    blocks: Tensor
    offsets: Tensor
    kv_blocks: int  # that the slots reach into

    @property
    def unit(self) -> int:
        return prod(self.store.slot_shape) * self.store.dtype.itemsize

    def _places(self, offset: int, size: int) -> tuple[int, Tensor, Tensor]:
        part = slice(offset // self.unit, (offset + size) // self.unit)
        return self.head, self.blocks[part], self.offsets[part]

    def read(self, offset: int, size: int) -> Tensor:
        return self.store.read_kv(*self._places(offset, size)).reshape(-1).view(torch.uint8)

    def write(self, offset: int, values: Tensor) -> None:
        typed = (
            values.to(self.blocks.device).view(self.store.dtype).view(-1, *self.store.slot_shape)
        )
        self.store.write_kv(*self._places(offset, len(values)), typed)


Item = Weights | Slots


def pieces(item: Item, most: int) -> Iterator[tuple[int, int]]:
    """Offsets and sizes that cover the item in whole units."""
    step = most // item.unit * item.unit
    return ((at, min(step, item.info.size - at)) for at in range(0, item.info.size, step))


def items_of(model: LoadedModel, shards: Collection[int], kv_slots: bytes | None) -> list[Item]:
    return list(_weights(model, shards) if kv_slots is None else _slots(model, shards, kv_slots))


def _weights(model: LoadedModel, shards: Collection[int]) -> Iterator[Item]:
    in_use = bool(model.store.shards)
    for param in model.params:
        for shard in sorted(shards)[: None if param.axis else 1]:
            tensor = model.store.weight(param, range(shard, shard + 1)).flatten(0, 1)
            name = f"shards.{shard}.{param.name}" if param.axis else f"common.{param.name}"
            info = TensorInfo(name, model.info.dtype, tuple(tensor.shape))
            yield Weights(info, shard, tensor.view(-1).view(torch.uint8), in_use and not param.axis)


def _slots(model: LoadedModel, shards: Collection[int], packed: bytes) -> Iterator[Item]:
    store, end = model.store, model.store.kv_blocks * BLOCK_SIZE
    slots = np.frombuffer(packed, dtype="<i4", count=len(packed) // 4)
    if len(packed) % 4 or not len(slots) or slots.min() < 0 or slots.max() >= end:
        raise InvalidArgumentError(f"kv_slots must be one or more int32 values below {end}")
    places = np.array(np.divmod(slots, BLOCK_SIZE), dtype=np.int64)
    blocks, offsets = torch.from_numpy(places).to(model.device.torch)
    shape, reach = (len(slots), *store.slot_shape), int(places[0].max()) + 1
    for shard in sorted(shards):
        for head in model.sharding.heads(shard):
            info = TensorInfo(f"shards.{shard}.kv.{head}", model.info.dtype, shape)
            yield Slots(info, shard, store, head, blocks, offsets, reach)


def check_held(store: ShardStore, shards: Collection[int]) -> None:
    if absent := sorted(set(shards) - store.shards):
        raise NotFoundError(f"this worker holds shards {sorted(store.shards)}, not {absent}")


def check_model(model: LoadedModel, model_id: str) -> None:
    if model_id and model_id != model.info.model_id:
        raise FailedPreconditionError(
            f"this worker has model {model.info.model_id} ({model.info.name}), not "
            f"{model_id:.40}: the weights, dtype and num_shards must all be the same"
        )
