"""A checkpoint's tensors, under whatever prefixes its trainer left on their keys."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from elasticllm.core.errors import InvalidArgumentError
from elasticllm_worker.loading.formats import FLOAT_TYPES, WeightFile, open_weights
from elasticllm_worker.loading.repository import Repository
from elasticllm_worker.models.sharding import Axis, Param, Sharding, Source

# Modules around the model, and those that torch.compile, FSDP and checkpointing put inside it too.
_WRAPPERS = re.compile(
    r"^((model|llama|transformer|module|_orig_mod|_\w+_wrapped_module)\.)+"
    r"|(?<=\.)(_orig_mod|_\w+_wrapped_module)\."
)
# Buffers that older versions of `transformers` saved, and that follow from the configuration.
_STALE = re.compile(r"(^|\.)(inv_freq|(cos|sin)_cached|attn\.(masked_)?bias|decoder\.version)$")


def _bare(key: str) -> str:
    return _WRAPPERS.sub("", key)


class _Stored(NamedTuple):
    file: WeightFile
    key: str


class Checkpoint:
    """Keep it only while reading: it may hold files mapped."""

    def __init__(self, repository: Repository) -> None:
        self._tensors: dict[str, _Stored] = {}
        for file in map(open_weights, repository.weight_files()):
            for key in file.headers:
                if other := self._tensors.get(_bare(key)):
                    raise InvalidArgumentError(
                        f"the checkpoint has both {other.key} and {key}: remove one"
                    )
                if not _STALE.search(_bare(key)):
                    self._tensors[_bare(key)] = _Stored(file, key)

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        stored = self._tensors.get(_bare(key))
        return stored.file.headers[stored.key].shape if stored else None

    def discard(self, module: str) -> None:
        self._tensors = {key: it for key, it in self._tensors.items() if not key.startswith(module)}

    def _copies(self, source: Source) -> list[_Stored]:
        keys = (_bare(key) for key in (source.key, source.twin) if key)
        return [self._tensors[key] for key in keys if key in self._tensors]

    def check(self, params: list[Param], sharding: Sharding) -> None:
        """Account for every tensor, so that no model runs on part of its weights."""
        unexplained = dict(self._tensors)
        for param in params:
            units = len(sharding.units(param.axis, sharding.all_shards))
            for source in param.sources:
                shape = (source.parts * units * source.rows, *param.row_shape)
                if not (copies := self._copies(source)):
                    raise InvalidArgumentError(
                        f"the checkpoint lacks {source.key}, which config.json asks for"
                    )
                for stored in copies:
                    _check_header(stored, shape[::-1] if source.transposed else shape, param.axis)
                    unexplained.pop(_bare(stored.key), None)
        if keys := [stored.key for stored in unexplained.values()]:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise InvalidArgumentError(
                f"the checkpoint has {', '.join(keys[:3])}{more}, which config.json does not "
                "explain: use the config.json that was saved with it, or remove them"
            )

    def read(self, param: Param, units: range, into: Tensor) -> None:
        """Fill `into`, of [units, *param.unit_shape]."""
        parts = into.split([source.rows for source in param.sources], dim=1)
        for source, part in zip(param.sources, parts, strict=True):
            rows, *twins = (_rows(stored, source, units) for stored in self._copies(source))
            if not all(torch.equal(rows, twin) for twin in twins):
                raise InvalidArgumentError(
                    f"config.json ties {source.twin} to {source.key}, but they differ in the "
                    "checkpoint: set tie_word_embeddings to false"
                )
            rows = rows.to(into.device)
            part.copy_((rows.t() if source.transposed else rows).unflatten(0, part.shape[:2]))


def _check_header(stored: _Stored, wanted: tuple[int, ...], axis: Axis | None) -> None:
    shape, dtype = stored.file.headers[stored.key]
    if dtype not in FLOAT_TYPES:
        raise InvalidArgumentError(
            f"{stored.key} is of type {dtype}, and quantized checkpoints are not supported: use a "
            "float32, float16 or bfloat16 one"
        )
    if shape != wanted:
        resized = axis is Axis.VOCAB and shape[1:] == wanted[1:]
        raise InvalidArgumentError(
            f"config.json asks for {stored.key} of shape {list(wanted)}, but the checkpoint has "
            f"{list(shape)}"
            + (f": if tokens were added, set vocab_size to {shape[0]}" if resized else "")
        )


def _rows(stored: _Stored, source: Source, units: range) -> Tensor:
    shape = stored.file.headers[stored.key].shape
    dimension = len(shape) - 1 if source.transposed else 0
    first = source.part * shape[dimension] // source.parts
    rows = slice(first + units.start * source.rows, first + units.stop * source.rows)
    return stored.file.read(stored.key, (*[slice(None)] * dimension, rows))
