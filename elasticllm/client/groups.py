"""A serving group as a client sees it, and the choice among several."""

from collections.abc import Iterable
from dataclasses import dataclass

from elasticllm.core.layout import Layout
from elasticllm.core.stats import GroupStats, ModelInfo


@dataclass(kw_only=True)
class Group:
    layout: Layout
    stats: GroupStats
    model: ModelInfo
    leaving: bool = False
    # What this client has sent since `stats` were read, so that a burst is spread.
    sent_requests: int = 0
    sent_tokens: int = 0

    @property
    def tokens_now(self) -> int:
        return self.stats.kv_blocks_total * self.model.block_size

    @property
    def tokens_ever(self) -> int:
        return min(self.model.cache_tokens(self.stats), self.model.max_model_len)

    @property
    def free_tokens(self) -> int:
        wanted = max(self.stats.kv_blocks_wanted, self.stats.kv_blocks_used)
        return self.tokens_now - wanted * self.model.block_size - self.sent_tokens


def choose_group(groups: Iterable[Group], tokens: int) -> Group | None:
    """For a request of `tokens`: the least busy group with room, or else the least overfull."""

    def cost(group: Group) -> tuple[bool, bool, bool, int, int]:
        return (
            bool(group.stats.missing_shards),  # it refuses, and says why
            tokens > group.tokens_now,  # it would have to widen first
            group.leaving,
            max(0, tokens - group.free_tokens),
            group.stats.running + group.stats.waiting + group.sent_requests,
        )

    return min((group for group in groups if tokens <= group.tokens_ever), key=cost, default=None)
