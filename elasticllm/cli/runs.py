"""Picks a checkpoint from a folder of training runs."""

import json
from pathlib import Path

from elasticllm.core.errors import InvalidArgumentError

# A run is a checkpoint, or has checkpoints one or two levels down.
CONFIGS = ("*/config.json", "*/*/config.json", "*/*/*/config.json")
WEIGHTS = ("model.safetensors*", "pytorch_model.bin*")


def newest_checkpoint(runs: Path, *, use_mac: bool) -> Path | None:
    """None if `runs` is a model itself, or holds none."""
    folders = (config.parent for pattern in CONFIGS for config in runs.glob(pattern))
    saved = sorted((at, folder) for folder in folders if (at := _saved_at(folder)) is not None)
    if not saved or _saved_at(runs) is not None:
        return None
    newest_first = [folder for _, folder in reversed(saved)]
    run = runs / newest_first[0].relative_to(runs).parts[0]
    in_run = [folder for folder in newest_first if folder.is_relative_to(run)]
    return next((folder for folder in in_run if _has_memory(folder) == use_mac), in_run[0])


def _saved_at(folder: Path) -> float | None:
    times = (
        path.stat().st_mtime for name in WEIGHTS for path in folder.glob(name) if path.exists()
    )
    return max(times, default=None)


def _has_memory(checkpoint: Path) -> bool:
    path = checkpoint / "config.json"
    try:
        return json.loads(path.read_bytes()).get("mac_module_config") is not None
    except (OSError, ValueError, AttributeError) as error:
        raise InvalidArgumentError(f"{path} is not a model's configuration: {error}") from None
