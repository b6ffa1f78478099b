"""Which layers attend through a sliding window."""

from elasticllm.core.checks import refuse
from elasticllm_worker.models.config import Config

FULL, SLIDING = "full_attention", "sliding_attention"


def sliding_windows(config: Config, layers: int, *, first: int) -> list[int | None]:
    """Layers slide from `first` on, unless `layer_types` names them."""
    kinds = config.get("layer_types", [FULL if i < first else SLIDING for i in range(layers)])
    if (
        not isinstance(kinds, list)
        or not len(kinds) == sum(map(kinds.count, (FULL, SLIDING))) == layers
    ):
        refuse(
            config.label("layer_types"), f"{FULL} or {SLIDING} for each of {layers} layers", kinds
        )
    window = None if config.get("sliding_window") is None else config.size("sliding_window")
    return [window if kind == SLIDING else None for kind in kinds]
