"""Reads the slices of a safetensors checkpoint that some shards need, and no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from elasticllm.core.errors import InvalidArgumentError
from elasticllm_worker.loading.repository import Repository
from elasticllm_worker.models.sharding import Param, Sharding, Source

SINGLE_FILE = "model.safetensors"
# Recomputed from the configuration, or the embedding again.
HARMLESS_EXTRAS = ("inv_freq", "lm_head.weight")


class Checkpoint:
    """Opening checks every tensor's name and shape, so no model runs on part of its weights."""

    def __init__(self, repository: Repository, params: list[Param], sharding: Sharding) -> None:
        index = repository.read_json(f"{SINGLE_FILE}.index.json", required=False)
        names = sorted(set(index.get("weight_map", {}).values())) or [SINGLE_FILE]
        self._paths: dict[str, Path] = {}
        shapes = {}
        for path in map(repository.require, names):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    self._paths[key], shapes[key] = path, file.get_slice(key).get_shape()
        for param in params:
            units = len(sharding.units(param.axis, sharding.all_shards))
            for source in param.sources:
                wanted = [units * source.rows, *param.row_shape][:: -1 if source.transposed else 1]
                if (found := shapes.pop(source.key, None)) != wanted:
                    raise InvalidArgumentError(
                        f"config.json asks for {source.key} of shape {wanted}, but the checkpoint "
                        + ("lacks it" if found is None else f"has {found}")
                    )
        if extra := [key for key in shapes if not key.endswith(HARMLESS_EXTRAS)]:
            raise InvalidArgumentError(
                f"the checkpoint has {len(extra)} tensors that config.json does not explain, such "
                f"as {extra[0]}"
            )

    def read(self, param: Param, units: range, into: Tensor) -> None:
        """Fill `into`, of [units, *param.unit_shape]."""
        parts = into.split([source.rows for source in param.sources], dim=1)
        for source, part in zip(param.sources, parts, strict=True):
            rows = self._rows(source, units).to(into.device)
            part.copy_((rows.T if source.transposed else rows).unflatten(0, part.shape[:2]))

    def _rows(self, source: Source, units: range) -> Tensor:
        rows = slice(units.start * source.rows, units.stop * source.rows)
        # Opened anew each time: the pages of a mapped file count as resident until it is closed.
        with _opened(self._paths[source.key]) as file:
            whole = file.get_slice(source.key)
            tensor: Tensor = whole[:, rows] if source.transposed else whole[rows]
            return tensor


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise InvalidArgumentError(
            f"{path} is damaged or cut short ({error}): get it again"
        ) from None
