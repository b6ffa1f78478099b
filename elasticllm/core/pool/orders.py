"""What a pool's controller tells its hosts and its gateways, and what they answer.

`pool.proto` explains the fields.
"""

from dataclasses import dataclass, field

from elasticllm.core.spec import Problem
from elasticllm.core.stats import ModelInfo


@dataclass(frozen=True, kw_only=True)
class HostOrder:
    number: int = 0
    processes: dict[str, int] = field(default_factory=dict)
    copies: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class HostProcess:
    name: str
    device: int
    port: int
    ended: bool
    problem: Problem | None


@dataclass(frozen=True, kw_only=True)
class HostState:
    number: int
    device_memory: int
    gpu_bytes: int
    most_asleep: int
    folder: str
    processes: tuple[HostProcess, ...]
    leaving: bool


@dataclass(frozen=True, kw_only=True)
class DoorOrder:
    name: str
    document: str
    addresses: tuple[str, ...]
    is_open: bool
    is_leaving: bool
    waits: str
    refusal: str
    expected: ModelInfo | None
    changes: int
    is_recalled: bool
    target_tpot_s: float


@dataclass(frozen=True, kw_only=True)
class DoorsOrder:
    version: str = ""
    is_repeat: bool = False
    doors: tuple[DoorOrder, ...] = ()
    status: str = ""


@dataclass(frozen=True, kw_only=True)
class DoorState:
    name: str
    held: int
    sent: int
    used_at: float
    lead_s: float
    problem: Problem | None


@dataclass(frozen=True, kw_only=True)
class DoorsState:
    version: str
    doors: tuple[DoorState, ...]
