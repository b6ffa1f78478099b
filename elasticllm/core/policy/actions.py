"""What the policy can ask for. Workers are named by their addresses."""

from collections.abc import Sequence
from dataclasses import dataclass

from elasticllm.core.layout import Layout, widths_of
from elasticllm.core.options import EngineOptions
from elasticllm.core.spec import Problem


@dataclass(frozen=True, kw_only=True)
class Start:
    units: int
    near: tuple[str, ...] = ()
    reason: str


@dataclass(frozen=True, kw_only=True)
class Stop:
    units: tuple[str, ...]
    reason: str
    problem: Problem | None = None  # set if starting others should back off


@dataclass(frozen=True, kw_only=True)
class Warm:
    """Load the model with no shards, which makes a spare."""

    address: str
    options: EngineOptions


@dataclass(frozen=True, kw_only=True)
class Unload:
    """A group whose workers are unloaded ends, and its clients resume on the others."""

    addresses: tuple[str, ...]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Form:
    """Load each member's shards, from `peers` where they hold them, and make the group."""

    layout: Layout
    options: EngineOptions
    peers: tuple[str, ...]
    max_width: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Reshape:
    old: Layout
    layout: Layout
    allow_preemption: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class Regroup:
    """A merge or a split, or one group absorbing another. Requests and their KV come along."""

    sources: tuple[Layout, ...]
    targets: tuple[Layout, ...]
    allow_preemption: bool
    reason: str

    @property
    def change(self) -> str:
        return describe_change(widths_of(self.sources), widths_of(self.targets))


@dataclass(frozen=True, kw_only=True)
class SetMaxWidth:
    address: str
    max_width: int


Action = Start | Stop | Warm | Unload | Form | Reshape | Regroup | SetMaxWidth


def describe_change(old: Sequence[int], new: Sequence[int]) -> str:
    if len(old) == len(new) == 1:
        return f"from width {old[0]} to {new[0]}"
    return f"from {list(old)} to {list(new)}"


def addresses_of(action: Action) -> set[str]:
    """The workers that an action keeps to itself until it ends."""
    match action:
        case Warm() | SetMaxWidth():
            return {action.address}
        case Unload():
            return set(action.addresses)
        case Form():
            return {member.address for member in action.layout.members}
        case Reshape():
            return {member.address for member in action.old.members + action.layout.members}
        case Regroup():
            return {m.address for layout in action.sources + action.targets for m in layout.members}
    return set()
