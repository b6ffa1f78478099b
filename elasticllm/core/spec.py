"""What a user asks of the controller, and what the controller says back."""

from dataclasses import dataclass, field

from elasticllm.core.layout import Layout
from elasticllm.core.options import EngineOptions
from elasticllm.core.stats import GroupStats, ModelInfo, ReshapeReport


@dataclass(frozen=True, kw_only=True)
class Autoscaling:
    """Thresholds of cache usage, from 0 to 1, and how long usage must stay beyond them."""

    enabled: bool = True
    widen_above: float = 0.85
    widen_after_s: float = 2.0
    narrow_below: float = 0.5  # of the narrower group's cache, so that narrowing causes no pressure
    narrow_after_s: float = 30.0


@dataclass(frozen=True, kw_only=True)
class Spec:
    engine: EngineOptions
    min_width: int = 1
    max_width: int = 1
    min_replicas: int = 1
    max_replicas: int = 1
    max_workers: int | None = None
    workers: int | None = None  # a fixed total, of which the policy picks only the shape
    spares: int = 0
    autoscaling: Autoscaling = field(default_factory=Autoscaling)
    paused: bool = False  # observe and report, but change nothing


@dataclass(frozen=True, kw_only=True)
class Problem:
    reason: str  # CamelCase, as in a Kubernetes condition
    message: str


@dataclass(frozen=True, kw_only=True)
class Group:
    layout: Layout
    stats: GroupStats


@dataclass(frozen=True, kw_only=True)
class Status:
    """`groups` are those that serve now, so the model is ready if there is one."""

    groups: tuple[Group, ...] = ()
    spares: int = 0
    workers: int = 0
    model: ModelInfo | None = None
    progressing: Problem | None = None  # what is being done or waited for
    degraded: Problem | None = None  # why the spec cannot be met
    last_reshape: ReshapeReport | None = None
