"""Reshapes and regroups on the virtual clock. Each yields the seconds until its next part."""

from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from elasticllm.core.carry import EXCHANGE_S, MAX_ROUNDS, Carry
from elasticllm.core.errors import DoesNotFitError
from elasticllm.core.layout import Layout
from elasticllm.simulate.batcher import Job
from elasticllm.simulate.leader import Leader
from elasticllm.simulate.setup import Setup
from elasticllm.simulate.stepping import state_of


class Transfer:
    """Each worker sends and receives at the link's rate, so the busiest one sets the time."""

    def __init__(self, setup: Setup) -> None:
        self.received: dict[str, float] = Counter()  # type: ignore[assignment]
        self._sent: dict[str, float] = Counter()  # type: ignore[assignment]
        self._rate = setup.link.copy_bytes_per_s

    def add(self, old: Layout, new: Layout, shard_bytes: float) -> "Transfer":
        for source in old.members:
            for target in new.members:
                if source.address != target.address:
                    size = shard_bytes * len(set(source.shards) & set(target.shards))
                    self.send(source.address, target.address, size)
        return self

    def send(self, source: str, target: str, size: float) -> None:
        self._sent[source] += size
        self.received[target] += size

    @property
    def seconds(self) -> float:
        return max((*self._sent.values(), *self.received.values(), 0)) / self._rate

    @property
    def size(self) -> int:
        return int(sum(self.received.values()))


@dataclass(frozen=True, kw_only=True)
class Moved:
    pause_s: float
    bytes_moved: int
    jobs: Sequence[Sequence[Job]] = ()  # for each target of a regroup


def copying(leaders: Iterable[Leader], seconds: float) -> Generator[float, None, None]:
    leaders = list(leaders)
    for leader in leaders:
        leader.copies += 1
    yield seconds
    for leader in leaders:
        leader.copies -= 1


def reshape(
    setup: Setup, leader: Leader, layout: Layout, *, may_preempt: bool
) -> Generator[float, None, Moved]:
    old, after = leader.layout, setup.blocks(layout.width)
    new = _shards([layout])
    unions = [len({*member.shards, *new.get(member.address, ())}) for member in old.members]
    _make_room([leader], [min(after, setup.blocks_beside(max(unions)))], [after], may_preempt)
    yield setup.link.prepare_s
    weights = Transfer(setup).add(old, layout, setup.shard_bytes)
    yield from copying([leader], weights.seconds)

    token = Transfer(setup).add(old, layout, _token_bytes(setup))
    tokens, moved = leader.batcher.stats().kv_blocks_used * setup.info.block_size, 0
    for _ in range(MAX_ROUNDS):
        before = _written(leader)
        yield from copying([leader], tokens * token.seconds)
        copied, tokens, moved = tokens, _written(leader) - before, moved + tokens
        stalled = 2 * tokens >= copied
        if stalled and leader.holds_prompts:
            break
        leader.holds_prompts |= stalled or tokens <= setup.limits.max_num_batched_tokens
    yield from copying([leader], tokens * token.seconds)
    leader.holds_prompts = False
    leader.switch(layout, setup.link.pause_s)
    return Moved(
        pause_s=setup.link.pause_s, bytes_moved=weights.size + (moved + tokens) * token.size
    )


def regroup(
    setup: Setup, leaders: Sequence[Leader], targets: Sequence[Layout], *, may_preempt: bool
) -> Generator[float, None, Moved]:
    """It ends at the start of the pause, with the sources closed."""
    sources = [leader.layout for leader in leaders]
    old, new = _shards(sources), _shards(targets)
    rooms = {
        at: setup.blocks_beside(len({*own, *new.get(at, ())}), len(own)) for at, own in old.items()
    }
    capacities = [setup.blocks(target.width) for target in targets]
    during = [min(rooms[member.address] for member in source.members) for source in sources]
    _make_room(leaders, during, capacities, may_preempt)
    yield setup.link.prepare_s

    weights = Transfer(setup)
    for turn, (address, shards) in enumerate(new.items()):
        for shard in set(shards).difference(old.get(address, ())):
            holders = [at for at, own in old.items() if shard in own]
            weights.send(holders[turn % len(holders)], address, setup.shard_bytes)
    yield from copying(leaders, weights.seconds)

    carry = Carry(setup.info.block_size, capacities)
    kv = _follow(setup, carry, leaders, [leader.jobs() for leader in leaders], targets)
    early = 1.0  # the share of the KV that has room while the sources serve
    for leader in leaders:
        used = leader.batcher.stats().kv_blocks_used
        for member in leader.layout.members:
            free = (rooms[member.address] - used) * setup.block_bytes / setup.num_shards
            if incoming := kv.received.get(member.address):
                early = min(early, max(0, free * len(member.shards) / incoming))
    yield from copying(leaders, early * kv.seconds)

    held = [leader.close() for leader in leaders]
    kv = _follow(setup, carry, leaders, held, targets)
    late_s = min(EXCHANGE_S, (1 - early) * kv.seconds)
    share = early + late_s / kv.seconds if late_s == EXCHANGE_S else 1.0
    carry.cut_to(int(share * carry.left))
    carry.advance(capacities)
    by_name = {str(job.index): job for jobs in held for job in jobs}
    shares = []
    for state in carry.states(capacities):
        shares.append([by_name[each.request_id] for each in state.sequences])
        for job, each in zip(shares[-1], state.sequences, strict=True):
            job.computed, job.blocks = each.computed, job.blocks if each.blocks else 0
    return Moved(
        pause_s=setup.link.pause_s + late_s,
        bytes_moved=weights.size + int(share * kv.size),
        jobs=shares,
    )


def _follow(
    setup: Setup,
    carry: Carry,
    leaders: Sequence[Leader],
    held: Sequence[Sequence[Job]],
    targets: Sequence[Layout],
) -> Transfer:
    """Let the real Carry place the jobs, and return the KV that must then change workers."""
    now = max(leader.now for leader in leaders)
    states = [
        state_of(jobs, leader.batcher.stats().kv_blocks_total, now)
        for leader, jobs in zip(leaders, held, strict=True)
    ]
    carry.follow(states, [np.empty(0, np.int32)] * len(states))
    homes, transfer = carry.homes, Transfer(setup)
    for leader, jobs in zip(leaders, held, strict=True):
        for place, target in enumerate(targets):
            tokens = sum(job.computed for job in jobs if homes[str(job.index)] == place)
            transfer.add(leader.layout, target, tokens * _token_bytes(setup))
    return transfer


def _make_room(
    leaders: Sequence[Leader], during: Sequence[int], after: Sequence[int], may_preempt: bool
) -> None:
    """Refuse as a leader would, or shrink the caches so that new weights fit beside them."""
    if not all(during) or not all(after):
        raise DoesNotFitError("a worker cannot hold its old and new shards at once")
    stats = [leader.batcher.stats() for leader in leaders]
    longest, used = max(s.kv_blocks_longest for s in stats), sum(s.kv_blocks_used for s in stats)
    shrinks = sum(after) < sum(s.kv_blocks_total for s in stats)
    if shrinks and (longest > max(after) or (used > sum(after) and not may_preempt)):
        raise DoesNotFitError(
            f"the new caches hold {sum(after)} blocks, but live requests hold {used} and the "
            f"longest needs {longest}"
        )
    for leader, own, blocks in zip(leaders, stats, during, strict=True):
        if blocks < own.kv_blocks_total:
            leader.resize(blocks)


def _shards(layouts: Iterable[Layout]) -> Mapping[str, tuple[int, ...]]:
    return {member.address: member.shards for layout in layouts for member in layout.members}


def _token_bytes(setup: Setup) -> float:
    """Of one shard's KV."""
    return setup.block_bytes / setup.info.block_size / setup.num_shards


def _written(leader: Leader) -> int:
    totals = leader.meter.totals()
    return totals.computed_tokens + totals.output_tokens
