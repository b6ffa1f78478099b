"""One look at several workers can catch a group both before and after a switch."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from elasticllm.core.layout import Layout


class _Claim(Protocol):
    @property
    def layout(self) -> Layout: ...


C = TypeVar("C", bound=_Claim)


def latest(claims: Iterable[C]) -> list[C]:
    """By name. Of two that share a name or a worker, the one with the later epoch is right."""
    kept: dict[str, C] = {}
    taken: set[tuple[str, str]] = set()
    for claim in sorted(claims, key=lambda claim: -claim.layout.epoch):
        members = {(member.address, member.worker_id) for member in claim.layout.members}
        if claim.layout.group not in kept and taken.isdisjoint(members):
            kept[claim.layout.group] = claim
            taken |= members
    return [kept[name] for name in sorted(kept)]
