"""Merges and splits: when some groups give up workers that others want, one step does both."""

from collections.abc import Sequence
from dataclasses import dataclass

from elasticllm.core.policy import placement
from elasticllm.core.policy.observation import Replica, Worker
from elasticllm.core.policy.shape import Target
from elasticllm.core.policy.thresholds import blocks_in_demand


@dataclass(frozen=True, kw_only=True)
class Team:
    """The workers of a group to be, its leader first."""

    workers: list[Worker]
    name: str | None  # a source's, unless the group is new


def find_exchange(targets: Sequence[Target], *, may_form: bool) -> list[Target]:
    """Targets of one kind of worker, of which some shrink and some grow. Those that grow lead."""
    movable = [
        target
        for target in targets
        if target.width != target.present_width
        and (_can_regroup(target.replica) if target.replica else may_form)
    ]
    for giver in movable:
        if giver.replica and giver.width < giver.present_width:
            alike = [t for t in movable if not t.replica or _are_alike(t.replica, giver.replica)]
            if any(target.width > target.present_width for target in alike):
                return sorted(alike, key=lambda t: (t.width < t.present_width, not t.replica))
    return []


def find_heirs(replica: Replica, staying: Sequence[Replica]) -> list[Replica]:
    """As few groups as have room for a retiring group's requests, or all that could take some."""
    able = [r for r in staying if r.is_steady and _can_regroup(r) and _are_alike(r, replica)]
    able.sort(key=lambda r: (r.stats.kv_blocks_total < replica.stats.kv_blocks_longest, -_room(r)))
    if not able or able[0].stats.kv_blocks_total < replica.stats.kv_blocks_longest:
        return []
    need = blocks_in_demand(replica.stats)
    enough = (n for n in range(1, len(able)) if sum(map(_room, able[:n])) >= need)
    return able[: next(enough, len(able))]


def divide(sources: Sequence[Replica], spares: list[Worker], widths: Sequence[int]) -> list[Team]:
    """Share the workers out afresh. A group's name and lead stay with its leader where they can."""
    left = [worker for source in sources for worker in source.workers] + spares
    names = {source.workers[0].name: source.name for source in sources}
    teams = []
    for width in sorted(widths, reverse=True):
        workers = placement.pick(left, width, num_shards=sources[0].model.num_shards)
        left = [worker for worker in left if worker not in workers]
        workers.sort(key=lambda worker: worker.name not in names)
        teams.append(Team(workers=workers, name=names.get(workers[0].name)))
    return teams


def _room(replica: Replica) -> int:
    return replica.stats.kv_blocks_total - blocks_in_demand(replica.stats)


def _can_regroup(replica: Replica) -> bool:
    return not (replica.is_draining or replica.is_outdated or replica.stats.missing_shards)


def _are_alike(one: Replica, other: Replica) -> bool:
    first, second = one.workers[0], other.workers[0]
    return (first.kind, first.template) == (second.kind, second.template)
