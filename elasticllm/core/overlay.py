"""Weight updates. Each is a folder laid over the checkpoint, and a tensor comes from the latest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Overlay:
    """The fields are described in worker.proto."""

    folder: str
    stamp: str
    base: str
    keys: tuple[str, ...]


def lay_over(earlier: Sequence[Overlay], latest: Overlay) -> tuple[Overlay, ...]:
    """Each key is in one of the overlays returned. Those that are wholly shadowed are left out."""
    shadowed = set(latest.keys)
    rest = (replace(it, keys=tuple(k for k in it.keys if k not in shadowed)) for it in earlier)
    return (*(overlay for overlay in rest if overlay.keys), latest)
