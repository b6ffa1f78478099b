"""What sharing out can ask for. Actions are to be carried out in the order that they come in."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Place:
    """Start or wake these workers, each on its device."""

    model: str
    seats: Mapping[str, str]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Reclaim:
    """Tell the model's controller to leave this worker. It narrows, merges or moves, live."""

    model: str
    seat: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Park:
    """Take all the model's workers off their devices. Any open request is held until it is back."""

    model: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Drop:
    """Free this node's host copy of the model's weights."""

    model: str
    node: str
    reason: str


PoolAction = Place | Reclaim | Park | Drop
