"""A checkpoint's tensors, under whatever prefixes its trainer left on their keys."""

import math
import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.model.params import ExpertSource, Param, Source
from elasticllm_worker.loading.formats import Index, WeightFile, open_weights
from elasticllm_worker.loading.repository import Repository
from elasticllm_worker.pinned import to_device
from elasticllm_worker.quant.layouts import SCALAR_SHAPES, Expected
from elasticllm_worker.quant.repacking import expected_tensors, has_matrix

# Modules around the model, and those that torch.compile, FSDP and checkpointing put inside it too.
_WRAPPERS = re.compile(
    r"^((model|language_model|llama|transformer|module|_orig_mod|_\w+_wrapped_module)\.)+"
    r"|(?<=\.)(_orig_mod|_\w+_wrapped_module)\."
)
# Buffers that older versions of `transformers` saved, and that follow from the configuration.
_STALE = re.compile(
    r"(^|\.)(inv_freq|(cos|sin)_cached|att(n|ention)\.(masked_)?bias|decoder\.version)$"
)
# Some tools keep the cache's scales with the projections. We name them after the attention.
_KV_SCALE = re.compile(r"([qkv])_proj\.(?:[qkv]|output)_scale$")
# Only an FP8 cache reads any of these.
_ATTENTION_SCALES = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$")


def bare_key(key: str) -> str:
    return _KV_SCALE.sub(r"\1_scale", _WRAPPERS.sub("", key))


class _Stored(NamedTuple):
    file: WeightFile
    key: str


class Checkpoint:
    """Keep it only while reading: it may hold files mapped."""

    def __init__(self, repository: Repository, unused_keys: str | None = None) -> None:
        """Tensors whose keys match `unused_keys`, such as a vision tower's, are left out."""
        self._tensors: dict[str, _Stored] = {}
        for file in map(open_weights, repository.weight_files()):
            for key in file.headers:
                if unused_keys and re.match(unused_keys, bare_key(key)):
                    continue
                if other := self._tensors.get(bare_key(key)):
                    raise InvalidArgumentError(
                        f"the checkpoint has both {other.key} and {key}: remove one"
                    )
                if not _STALE.search(bare_key(key)):
                    self._tensors[bare_key(key)] = _Stored(file, key)

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        stored = self._tensors.get(bare_key(key))
        return stored.file.headers[stored.key].shape if stored else None

    def read_slice(self, key: str, index: Index) -> Tensor:
        file, name = self._stored(key)
        return file.read(name, index)

    def has(self, param: Param, source: Source | ExpertSource) -> bool:
        if param.packing:
            return has_matrix(param, source, self)
        return bool(self._copies(source)) or self._is_one_by_one(source)

    def _copies(self, source: Source | ExpertSource) -> list[_Stored]:
        keys = (bare_key(key) for key in (source.key, source.twin) if key)
        return [self._tensors[key] for key in keys if key in self._tensors]

    def _is_one_by_one(self, source: Source | ExpertSource) -> bool:
        each = source.each if isinstance(source, ExpertSource) else ()
        return any(bare_key(key.format(0)) in self._tensors for key in each)

    def _stored(self, key: str) -> _Stored:
        if not (stored := self._tensors.get(bare_key(key))):
            raise InvalidArgumentError(f"the checkpoint lacks {key}, which config.json asks for")
        return stored

    def _expected(self, param: Param) -> Iterator[Expected]:
        """Yield each of the checkpoint's tensors that a param reads."""
        if param.packing:
            yield from expected_tensors(param, self)
            return
        for source in param.sources:
            if isinstance(source, ExpertSource) and self._is_one_by_one(source):
                for expert, key in product(range(param.units), source.each):
                    yield Expected(key.format(expert), ((source.rows, param.row_shape[-1]),))
            elif source.default is not None:
                yield from (Expected(stored.key, SCALAR_SHAPES) for stored in self._copies(source))
            else:
                for key in [stored.key for stored in self._copies(source)] or [source.key]:
                    yield Expected(key, (_stored_shape(param, source),))

    def check(self, params: list[Param]) -> None:
        """Account for every tensor, so that no model runs on part of its weights."""
        unexplained = {
            key: it for key, it in self._tensors.items() if not _ATTENTION_SCALES.search(key)
        }
        for param in params:
            for expected in self._expected(param):
                if expected.shapes:
                    _check_header(self._stored(expected.key), expected, param)
                unexplained.pop(bare_key(expected.key), None)
        for key, stored in list(unexplained.items()):
            if self._is_empty_bias(key, stored):
                del unexplained[key]
        if keys := [stored.key for stored in unexplained.values()]:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise InvalidArgumentError(
                f"the checkpoint has {', '.join(keys[:3])}{more}, which config.json does not "
                "explain: use the config.json that was saved with it, or remove them"
            )

    def _is_empty_bias(self, key: str, stored: _Stored) -> bool:
        """AutoGPTQ gives every matrix a bias, which is all zeros if the model has none."""
        has_codes = key.endswith(".bias") and key.removesuffix("bias") + "qweight" in self._tensors
        return has_codes and not stored.file.read(stored.key, ()).any()

    def read(self, param: Param, units: range, into: Tensor) -> None:
        """Fill `into`, of [units, *param.unit_shape]."""
        parts = into.split([source.rows for source in param.sources], dim=1)
        for source, part in zip(param.sources, parts, strict=True):
            if isinstance(source, ExpertSource):
                self._read_experts(source, units, part)
                continue
            if source.default is not None:
                part.fill_(self._scale(source) or source.default)
                continue
            rows, *twins = (_rows(stored, source, units) for stored in self._copies(source))
            if not all(torch.equal(rows, twin) for twin in twins):
                raise InvalidArgumentError(
                    f"config.json ties {source.twin} to {source.key}, but they differ in the "
                    "checkpoint: set tie_word_embeddings to false"
                )
            rows = to_device(rows, into.device)
            part.copy_((rows.t() if source.transposed else rows).unflatten(0, part.shape[:2]))

    def _scale(self, source: Source) -> float | None:
        for file, key in self._copies(source):
            if not 0 < (scale := float(file.read(key, ()).float())) < math.inf:
                raise InvalidArgumentError(
                    f"{key} is {scale}, but a cache's scale must be above zero and finite: "
                    "calibrate the checkpoint again, or leave kv_cache_dtype out"
                )
            return scale
        return None

    def _read_experts(self, source: ExpertSource, experts: range, into: Tensor) -> None:
        for expert, place in zip(experts, into, strict=True):
            if source.keeps_halves and source.is_gated:
                place = place.view(2, source.rows, -1).transpose(0, 1)
            if self._is_one_by_one(source):
                halves = place.unbind(1) if len(source.each) == 2 else [place]
                for key, half in zip(source.each, halves, strict=True):
                    file, name = self._stored(key.format(expert))
                    half.copy_(to_device(file.read(name, (slice(None),)), into.device))
                continue
            file, name = self._copies(source)[0]
            matrix = to_device(file.read(name, (slice(expert, expert + 1),))[0], into.device)
            matrix = matrix.t() if source.transposed else matrix
            if source.halves:
                matrix = matrix.unflatten(0, (2, -1)).transpose(0, 1)
            place.copy_(matrix.reshape(place.shape))


def _stored_shape(param: Param, source: Source | ExpertSource) -> tuple[int, ...]:
    if isinstance(source, Source):
        shape = (source.total or param.units * source.rows, *param.row_shape)
    elif source.is_gated:
        shape = (2 * source.rows, *param.row_shape[1:])
    else:
        shape = (source.rows, *param.row_shape)
    shape = shape[::-1] if source.transposed else shape
    return shape if isinstance(source, Source) else (param.units, *shape)


def _check_header(stored: _Stored, expected: Expected, param: Param) -> None:
    (shape, dtype), wanted = stored.file.headers[stored.key], expected.shapes[0]
    if dtype not in expected.dtypes:
        kind = "quantized" if param.packing else "not quantized"
        raise InvalidArgumentError(
            f"{stored.key} is of type {dtype}, but by config.json it is {kind}, and must be "
            f"{' or '.join(expected.dtypes)}: use the config.json that was saved with it"
        )
    if shape not in expected.shapes:
        is_vocabulary = param.axis and param.axis.name == "vocab" and not param.packing
        resized = is_vocabulary and shape[1:] == wanted[1:]
        raise InvalidArgumentError(
            f"config.json asks for {stored.key} of shape {list(wanted)}, but the checkpoint has "
            f"{list(shape)}"
            + (f": if tokens were added, set vocab_size to {shape[0]}" if resized else "")
        )


def _rows(stored: _Stored, source: Source, units: range) -> Tensor:
    shape = stored.file.headers[stored.key].shape
    dimension = len(shape) - 1 if source.transposed else 0
    # Whole pitches are read, so the runs that belong to other sources are dropped afterwards.
    first, end = (
        unit * source.rows // source.run * source.pitch for unit in (units.start, units.stop)
    )
    if source.pitch == source.run:
        rows = slice(source.start + first, source.start + end)
        return stored.file.read(stored.key, (*[slice(None)] * dimension, rows))
    pitches: Tensor = stored.file.read(stored.key, (slice(first, end),)).unflatten(
        0, (-1, source.pitch)
    )
    return pitches[:, source.start : source.start + source.run].flatten(0, 1)
