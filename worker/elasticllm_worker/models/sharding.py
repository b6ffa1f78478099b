"""The sharding plan: which part of each tensor a shard has, and where the checkpoint keeps it.

Every tensor is stored with the dimension that is split first, so a run of shards is one view of it:

    tensor               stored as                    split by
    query, key, value    [KV head, q..|k|v rows, in]  KV head
    attention output     [KV head, q rows, out]       KV head     (transposed)
    MLP in               [unit, gate|up, in]          MLP unit
    MLP out              [unit, 1, out]               MLP unit    (transposed)
    embedding, LM head   [token, 1, channel]          token
    all else             as it is                     not split: all workers hold it
"""

from dataclasses import dataclass
from enum import Enum

from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.layout import split_evenly

HEAD_KEY = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    layers: int
    hidden: int
    kv_heads: int
    queries_per_head: int
    head_dim: int
    mlp: int
    vocab: int
    context: int


class Axis(Enum):
    HEADS = "kv_heads"
    MLP = "mlp"
    VOCAB = "vocab"


@dataclass(frozen=True)
class Source:
    """A checkpoint tensor that gives `rows` rows for each unit of the split axis."""

    key: str
    rows: int = 1
    transposed: bool = False  # the checkpoint has those rows as columns
    part: int = 0  # of a tensor that is `parts` such tensors, one after the other
    parts: int = 1
    twin: str | None = None  # a key that may hold the same values, as well or instead


@dataclass(frozen=True)
class Param:
    """A stored tensor of [units, the sources' rows, *row_shape]. One unit if it is not split."""

    name: str
    axis: Axis | None
    sources: tuple[Source, ...]
    row_shape: tuple[int, ...] = ()

    @property
    def unit_shape(self) -> tuple[int, ...]:
        return (sum(source.rows for source in self.sources), *self.row_shape)


def whole(name: str, key: str, rows: int, *row_shape: int) -> Param:
    return Param(name, None, (Source(key, rows),), row_shape)


def vocabulary(key: str, channels: int, head: str) -> list[Param]:
    """The embedding, and the LM head unless that is the embedding again."""
    if head == "embedding":
        return [Param(head, Axis.VOCAB, (Source(key, twin=HEAD_KEY),), (channels,))]
    keys = {"embedding": key, head: HEAD_KEY}
    return [Param(name, Axis.VOCAB, (Source(key),), (channels,)) for name, key in keys.items()]


class Sharding:
    def __init__(self, dimensions: Dimensions, num_shards: int | None) -> None:
        self.num_shards = num_shards or dimensions.kv_heads
        if self.num_shards > dimensions.kv_heads:
            raise InvalidArgumentError(
                f"num_shards is {num_shards}, but a shard needs a KV head and this model has "
                f"{dimensions.kv_heads}: ask for at most that many"
            )
        self._starts = {
            axis: self._cut(getattr(dimensions, axis.value), aligned=axis is not Axis.HEADS)
            for axis in Axis
        }

    def _cut(self, total: int, *, aligned: bool) -> list[int]:
        # Matrix kernels are fastest on multiples of 64.
        step = 64 if aligned and total >= 256 * self.num_shards else 1
        return [run.start * step for run in split_evenly(total // step, self.num_shards)] + [total]

    @property
    def all_shards(self) -> range:
        return range(self.num_shards)

    def units(self, axis: Axis | None, shards: range) -> range:
        """The part of an axis that a run of shards has."""
        if axis is None:
            return range(1)
        return range(self._starts[axis][shards.start], self._starts[axis][shards.stop])

    def heads(self, shard: int) -> range:
        return self.units(Axis.HEADS, range(shard, shard + 1))
