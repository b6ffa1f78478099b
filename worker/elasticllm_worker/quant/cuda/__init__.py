"""The products of quantized matrices on a GPU, and the choice among their kernels."""

import torch
from torch import Tensor

from elasticllm.core.model.quant.tiling import BAND, DEPTH, STRIPE, Form
from elasticllm_worker.kernels.cuda.gpu import Gpu, ceil_div
from elasticllm_worker.kernels.interface import Activation, ExpertTiles, Kernels
from elasticllm_worker.quant.cuda import activations, launch, product
from elasticllm_worker.quant.matrix import QuantizedMatrix
from elasticllm_worker.quant.products import Fp8Rows, Products, Rows, unquantized

_FLOAT_GROUPS = {Form.MXFP4: 32, Form.NVFP4: 16}


class CudaProducts(Products):
    """Calls must not run side by side on several streams.

    Only Hopper quantizes activations, only for FP8 weights, and only where there are so many tokens
    that the product would otherwise take longer than reading the weights.
    """

    warm_up_sizes = launch.WARM_UP_SIZES

    def __init__(self, kernels: Kernels, gpu: Gpu) -> None:
        super().__init__(kernels)
        self._gpu, self._counters = gpu, gpu.new_counters()

    def add_rms_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        offset: float,
        consumer: QuantizedMatrix,
    ) -> tuple[Rows, Tensor]:
        if self._takes_fp8(consumer, len(x), x.dtype):
            return activations.add_rms_norm(self._gpu, x, residual, weight, eps, offset)
        return super().add_rms_norm(x, residual, weight, eps, offset, consumer)

    def linear(self, x: Rows, matrix: QuantizedMatrix, bias: Tensor | None = None) -> Tensor:
        if not _has_kernels(matrix, x.dtype):
            return super().linear(x, matrix, bias)
        return unquantized(self._product(x, matrix, bias))

    def gated(
        self,
        x: Rows,
        matrix: QuantizedMatrix,
        bias: Tensor | None,
        activation: Activation,
        consumer: QuantizedMatrix | None = None,
    ) -> Rows:
        if not _has_kernels(matrix, x.dtype):
            return super().gated(x, matrix, bias, activation)
        return self._product(x, matrix, bias, activation, consumer=consumer)

    def experts(
        self,
        x: Tensor,
        matrix: QuantizedMatrix,
        tiles: ExpertTiles,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Tensor:
        if not _has_kernels(matrix, x.dtype):
            return super().experts(x, matrix, tiles, bias, activation)
        return unquantized(self._product(x, matrix, bias, activation, tiles))

    def _takes_fp8(self, matrix: QuantizedMatrix, tokens: int, dtype: torch.dtype) -> bool:
        tiling = matrix.tiling
        fits = tiling.form.is_fp8 and tiling.depth == DEPTH and _has_kernels(matrix, dtype)
        return self._gpu.hopper and fits and tokens > launch.MOST_16_BIT_TOKENS

    def _product(
        self,
        x: Rows,
        matrix: QuantizedMatrix,
        bias: Tensor | None,
        activation: Activation | None = None,
        experts: ExpertTiles | None = None,
        consumer: QuantizedMatrix | None = None,
    ) -> Rows:
        gpu, count = self._gpu, len(x.codes if isinstance(x, Fp8Rows) else x)
        if not count:
            shape = product.result_shape(0, matrix, activation, experts)
            return torch.empty(shape, dtype=x.dtype, device=gpu.device)
        tokens = experts.rows if experts else launch.token_tile(gpu, count)
        token_tiles = len(experts.tiles) if experts else ceil_div(count, tokens)
        if isinstance(x, Tensor) and self._takes_fp8(matrix, tokens, x.dtype):
            x = activations.quantize(gpu, x)
        operands = x, matrix, bias, activation, experts
        if not (gpu.gluon and matrix.tiling.depth == DEPTH):
            plan = launch.for_any_gpu(gpu, matrix, tokens, token_tiles)
            return product.product(gpu, self._counters, plan, *operands)

        # Other releases of Triton may refuse these.
        from elasticllm_worker.quant.cuda import few_tokens, hopper

        # An expert's second product has a row for each of a token's choices.
        choices = experts.top_k if experts and not activation else 1
        if isinstance(x, Tensor) and count <= choices * launch.FEW_TOKENS:
            return few_tokens.product(gpu, x, matrix, bias, activation, experts)
        many = tokens >= 32 if experts else count >= launch.MANY_TOKENS
        fp8_rows = isinstance(x, Fp8Rows)
        plan = launch.for_hopper(gpu, matrix, tokens, token_tiles, many=many, fp8_rows=fp8_rows)
        wanted = consumer is not None and self._takes_fp8(consumer, count, x.dtype)
        quantized = wanted and fp8_rows and plan.outputs == 256
        return hopper.product(gpu, self._counters, plan, *operands, quantized=quantized)


def _has_kernels(matrix: QuantizedMatrix, dtype: torch.dtype) -> bool:
    """Whether the matrix has tiles of the usual sizes, and the activations have 16 bits."""
    tiling = matrix.tiling
    whole = (tiling.band, tiling.stripe) == (BAND, STRIPE) and tiling.depth in (DEPTH // 2, DEPTH)
    grouped = tiling.group == _FLOAT_GROUPS.get(tiling.form, max(tiling.group, 32))
    aligned = (matrix.inputs % 16, matrix.outputs % 32) == (0, 0)
    return whole and grouped and aligned and dtype.itemsize == 2
