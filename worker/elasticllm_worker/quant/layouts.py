"""Reads one matrix of a checkpoint, in each of the layouts that libraries write.

Every reader gives codes of [output, input] with one byte for each, and scales with one for each
output and group. It reads only the part of the files that it is asked for.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.model.quant.scheme import Layout, Scheme
from elasticllm.core.model.quant.tiling import Form
from elasticllm_worker.pinned import to_device
from elasticllm_worker.quant.matrix import FP8_MAX, reinterpret

Shape = tuple[int, ...]
FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
SCALAR_SHAPES: tuple[Shape, ...] = ((), (1,), (1, 1))
_SCALE_TYPES = (*FLOAT_TYPES, "float8_e4m3fn", "float8_e8m0fnu")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs is in its word
# Activations are quantized by their own size at run time, or not at all, so these go unused.
_UNUSED = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")


class Tensors(Protocol):
    """What a reader needs of a checkpoint."""

    def shape_of(self, key: str) -> Shape | None: ...

    def read_slice(self, key: str, index: tuple[slice, ...]) -> Tensor: ...


class Expected(NamedTuple):
    """A tensor that a checkpoint must have. Without shapes, it is one that it may have."""

    key: str
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = FLOAT_TYPES


@dataclass(frozen=True, kw_only=True)
class MatrixReader:
    CODES: ClassVar[str] = "weight"  # This is the name of the tensor that has the codes.

    tensors: Tensors
    scheme: Scheme
    key: str  # The matrix would have this key if it were not quantized.
    outputs: int
    inputs: int
    device: torch.device
    transposed: bool = False  # Floats and FP8 codes are saved as [input, output].
    stack: tuple[int, int] | None = None  # The tensors stack so many experts, and we read this one.

    def expected(self) -> Iterator[Expected]:
        yield from (Expected(self.name(it)) for it in (*_UNUSED, "weight_shape"))
        lead = self.stack[:1] if self.stack else ()
        for name, shapes, dtypes in self._tensors():
            yield Expected(self.name(name), tuple((*lead, *shape) for shape in shapes), dtypes)

    def name(self, tensor: str) -> str:
        """A stack of experts is a parameter and no module, so its tensors' names extend its own."""
        if self.key.endswith(".weight"):
            return self.key.removesuffix("weight") + tensor
        return f"{self.key}_{tensor.removeprefix('weight').lstrip('_')}".rstrip("_")

    def codes(self, rows: range, columns: range) -> Tensor:
        raise NotImplementedError

    def scales(self, rows: range, groups: Tensor) -> Tensor:
        """`groups` has the first input of each group that is wanted."""
        raise NotImplementedError

    def zeros(self, rows: range, groups: Tensor) -> Tensor:
        """Return the code that stands for zero in each group. Only INT4 has these."""
        return torch.full((len(rows), len(groups)), 8, device=self.device)

    def factors(self, rows: range) -> Tensor:
        raise NotImplementedError

    def _tensors(self) -> Iterator[Expected]:
        """Yield the tensors by their short names, with the shapes that they have for one matrix."""
        raise NotImplementedError

    @property
    def _block(self) -> tuple[int, int]:
        return self.scheme.block[0] or self.outputs, self.scheme.block[1] or self.inputs

    @property
    def _grid(self) -> tuple[int, int]:
        return -(-self.outputs // self._block[0]), -(-self.inputs // self._block[1])

    def _read(self, tensor: str, *spans: range) -> Tensor:
        index = tuple(slice(span.start, span.stop) for span in spans)
        if self.stack:
            expert = slice(self.stack[1], self.stack[1] + 1)
            stored = self.tensors.read_slice(self.name(tensor), (expert, *index))[0]
        else:
            stored = self.tensors.read_slice(self.name(tensor), index)
        return to_device(stored, self.device)

    def _read_matrix(self, tensor: str, rows: range, columns: range) -> Tensor:
        if self.transposed:
            return self._read(tensor, columns, rows).T
        return self._read(tensor, rows, columns)

    def _turned(self, shape: Shape) -> Shape:
        return shape[::-1] if self.transposed else shape

    def _by_group(self, scales: Tensor, groups: Tensor) -> Tensor:
        """Pick, from the checkpoint's scales of [row, group], the one for each of our groups."""
        return scales[:, groups // self._block[1]]

    def _for_rows(self, blocks: Tensor, rows: range) -> Tensor:
        """Repeat what the checkpoint has for each block of rows, for each of these rows."""
        return blocks[torch.arange(rows.start, rows.stop, device=self.device) // self._block[0]]

    def _finite(self, tensor: str, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise InvalidArgumentError(
                f"{self.name(tensor)} has a scale that is infinite or not a number: quantize the "
                "model again"
            )
        return values


def _covering(span: range, size: int) -> tuple[range, slice]:
    """Return the runs of `size` that cover a span, and where the span is within them."""
    first = span.start // size
    return range(first, -(-span.stop // size)), slice(
        span.start - first * size, span.stop - first * size
    )


def _nibbles(packed: Tensor) -> Tensor:
    """Unpack the last dimension, with the lowest four bits first."""
    octets = reinterpret(packed, torch.uint8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


class _Float(MatrixReader):
    """Quantizes whole blocks of the checkpoint's matrix, so no cut changes a value."""

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("weight", (self._turned((self.outputs, self.inputs)),))

    def _quantize(self, rows: range, columns: range) -> tuple[Tensor, Tensor]:
        """Return the blocks that cover these rows and columns, and their scales."""
        (height, width), spans = self._block, []
        for span, size, total in ((rows, height, self.outputs), (columns, width, self.inputs)):
            spans.append(range(span.start // size * size, min(-(-span.stop // size) * size, total)))
        values = self._read_matrix("weight", *spans).float()
        values = functional.pad(values, (0, -len(spans[1]) % width, 0, -len(spans[0]) % height))
        blocks = values.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        largest = blocks.abs().amax((1, 3))
        return blocks, torch.where(largest > 0, largest / FP8_MAX, 1.0)

    def codes(self, rows: range, columns: range) -> Tensor:
        blocks, scales = self._quantize(rows, columns)
        scaled = (blocks / scales[:, None, :, None]).clamp_(-FP8_MAX, FP8_MAX)
        codes = scaled.to(torch.float8_e4m3fn).view(torch.uint8).flatten(2).flatten(0, 1)
        return codes[_covering(rows, self._block[0])[1], _covering(columns, self._block[1])[1]]

    def scales(self, rows: range, groups: Tensor) -> Tensor:
        (height, width), first, last = self._block, int(groups[0]), int(groups[-1])
        scales = self._quantize(rows, range(first, last + 1))[1]
        by_row = scales.repeat_interleave(height, 0)[_covering(rows, height)[1]]
        return self._by_group(by_row, groups - first // width * width)


class _Fp8(MatrixReader):
    """`weight_scale_inv` is multiplied with the codes too, despite its name."""

    @property
    def _scale(self) -> str:
        names = ["weight_scale", "weight_scale_inv"]
        names = names[::-1] if self.scheme.form is Form.FP8_BLOCK else names
        found = (it for it in names if self.tensors.shape_of(self.name(it)) is not None)
        return next(found, names[0])

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("weight", (self._turned((self.outputs, self.inputs)),), ("float8_e4m3fn",))
        shapes = {(0, 0): SCALAR_SHAPES, (1, 0): (self._turned(self._grid), (self.outputs,))}
        grid = (self._turned(self._grid),)
        yield Expected(self._scale, shapes.get(self.scheme.block, grid), _SCALE_TYPES)

    def codes(self, rows: range, columns: range) -> Tensor:
        return self._read_matrix("weight", rows, columns).view(torch.uint8)

    def _all_scales(self) -> Tensor:
        scales = self._finite(self._scale, self._read(self._scale).float())
        return scales.reshape(self._grid[::-1]).T if self.transposed else scales.reshape(self._grid)

    def scales(self, rows: range, groups: Tensor) -> Tensor:
        return self._for_rows(self._by_group(self._all_scales(), groups), rows)

    def factors(self, rows: range) -> Tensor:
        return self._for_rows(self._all_scales(), rows)[:, 0]


class _PackedInt4(MatrixReader):
    """compressed-tensors packs codes along the inputs, and zero points along the outputs."""

    CODES = "weight_packed"

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("weight_packed", ((self.outputs, -(-self.inputs // 8)),), ("int32",))
        yield Expected("weight_scale", (self._grid,), _SCALE_TYPES)
        if self.scheme.has_zero_points:
            shape = -(-self.outputs // 8), self._grid[1]
            yield Expected("weight_zero_point", (shape,), ("int32",))

    def codes(self, rows: range, columns: range) -> Tensor:
        words, within = _covering(columns, 8)
        return _nibbles(self._read("weight_packed", rows, words))[:, within]

    def scales(self, rows: range, groups: Tensor) -> Tensor:
        scales = self._finite("weight_scale", self._read("weight_scale", rows).float())
        return self._by_group(scales, groups)

    def zeros(self, rows: range, groups: Tensor) -> Tensor:
        if not self.scheme.has_zero_points:
            return super().zeros(rows, groups)
        words, within = _covering(rows, 8)
        return self._by_group(_nibbles(self._read("weight_zero_point", words).T).T[within], groups)


class _InputsFirst(MatrixReader):
    """AWQ and GPTQ both save their scales and their zero points as [group, output]."""

    CODES = "qweight"

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("scales", (self._grid[::-1],), _SCALE_TYPES)
        if self.scheme.has_zero_points:
            yield Expected("qzeros", ((self._grid[1], -(-self.outputs // 8)),), ("int32",))

    def scales(self, rows: range, groups: Tensor) -> Tensor:
        scales = self._read("scales", range(self._grid[1]), rows).float()
        return self._by_group(self._finite("scales", scales).T, groups)

    def zeros(self, rows: range, groups: Tensor) -> Tensor:
        if not self.scheme.has_zero_points:
            return super().zeros(rows, groups)
        words, within = _covering(rows, 8)
        zeros = self._unpack_outputs(self._read("qzeros", range(self._grid[1]), words))
        return self._by_group(zeros[:, within].T, groups)

    def _unpack_outputs(self, words: Tensor) -> Tensor:
        raise NotImplementedError


class _Awq(_InputsFirst):
    def _tensors(self) -> Iterator[Expected]:
        yield Expected("qweight", ((self.inputs, -(-self.outputs // 8)),), ("int32",))
        yield from super()._tensors()

    def _unpack_outputs(self, words: Tensor) -> Tensor:
        return _nibbles(words).view(len(words), -1, 8)[:, :, _AWQ_NIBBLES].flatten(1)

    def codes(self, rows: range, columns: range) -> Tensor:
        words, within = _covering(rows, 8)
        return self._unpack_outputs(self._read("qweight", columns, words))[:, within].T


class _Gptq(_InputsFirst):
    def expected(self) -> Iterator[Expected]:
        yield from super().expected()
        yield Expected(self.name("g_idx"))

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("qweight", ((-(-self.inputs // 8), self.outputs),), ("int32",))
        yield from super()._tensors()

    def _unpack_outputs(self, words: Tensor) -> Tensor:
        """The first version of the format takes one from every zero point, with borrows."""
        return _nibbles(words + 0x11111111 if self.scheme.layout is Layout.GPTQ else words)

    def codes(self, rows: range, columns: range) -> Tensor:
        words, within = _covering(columns, 8)
        return _nibbles(self._read("qweight", words, rows).T)[:, within]

    def scales(self, rows: range, groups: Tensor) -> Tensor:
        if self.tensors.shape_of(self.name("g_idx")) is not None:
            in_order = torch.arange(self.inputs, device=self.device) // self._block[1]
            if not torch.equal(self._read("g_idx").long(), in_order):
                raise InvalidArgumentError(
                    f"{self.name('g_idx')} reorders the inputs, as desc_act does, which is not "
                    "supported: use a GPTQ checkpoint made with desc_act false, or AWQ"
                )
        return super().scales(rows, groups)


class _Fp4(MatrixReader):
    """ModelOpt's layout. It packs two codes into a byte, with the first in the lower half."""

    SCALES: ClassVar[str] = "weight_scale"
    FACTOR: ClassVar[str] = "weight_scale_2"

    def _code_shape(self) -> Shape:
        return self.outputs, -(-self.inputs // 2)

    def _tensors(self) -> Iterator[Expected]:
        yield Expected(self.CODES, (self._code_shape(),), ("uint8",))
        if self.scheme.form is Form.MXFP4:
            yield Expected(self.SCALES, (self._grid,), ("uint8", *_SCALE_TYPES))
        else:
            yield Expected(self.SCALES, (self._grid,), _SCALE_TYPES)
            yield Expected(self.FACTOR, SCALAR_SHAPES, _SCALE_TYPES)

    def codes(self, rows: range, columns: range) -> Tensor:
        octets, within = _covering(columns, 2)
        return _nibbles(self._read(self.CODES, rows, octets))[:, within]

    def scales(self, rows: range, groups: Tensor) -> Tensor:
        """Return the bytes of the scales, which some tools save in a wider type."""
        saved = self._read(self.SCALES, rows)
        dtype = torch.float8_e8m0fnu if self.scheme.form is Form.MXFP4 else torch.float8_e4m3fn
        values = self._finite(
            self.SCALES, (saved if saved.is_floating_point() else saved.view(dtype)).float()
        )
        narrow = values.abs().to(dtype)
        if not torch.equal(narrow.float(), values):
            raise InvalidArgumentError(
                f"{self.name(self.SCALES)} has a scale that {self.scheme.form.name} cannot hold: "
                "use the config.json that was saved with the checkpoint"
            )
        return self._by_group(narrow.view(torch.uint8), groups)

    def factors(self, rows: range) -> Tensor:
        return self._finite(self.FACTOR, self._factor()).expand(len(rows))

    def _factor(self) -> Tensor:
        return self._read(self.FACTOR).float().flatten()


class _PackedFp4(_Fp4):
    """compressed-tensors saves the reciprocal of the factor."""

    CODES, FACTOR = "weight_packed", "weight_global_scale"

    def _factor(self) -> Tensor:
        return 1 / super()._factor()


class _Fp4Blocks(_Fp4):
    """gpt-oss's layout, which has a dimension for the groups."""

    CODES, SCALES = "blocks", "scales"

    def _code_shape(self) -> Shape:
        return *self._grid, 16

    def codes(self, rows: range, columns: range) -> Tensor:
        groups, within = _covering(columns, 32)
        return _nibbles(self._read(self.CODES, rows, groups).flatten(1))[:, within]


READERS: dict[Layout, type[MatrixReader]] = {
    Layout.FLOAT: _Float,
    Layout.FP8: _Fp8,
    Layout.PACKED_INT4: _PackedInt4,
    Layout.AWQ: _Awq,
    Layout.GPTQ: _Gptq,
    Layout.GPTQ_V2: _Gptq,
    Layout.FP4_BLOCKS: _Fp4Blocks,
    Layout.PACKED_FP4: _PackedFp4,
    Layout.MODELOPT_FP4: _Fp4,
}
