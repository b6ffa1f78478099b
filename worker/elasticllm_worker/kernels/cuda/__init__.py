"""The kernels in Triton, with cuBLAS for the products where it is as fast.

A compiled variant depends on the model and on the number of tokens, never on the shards held.
"""

import torch
from torch import Tensor
from torch.nn import functional

from elasticllm_worker.kernels.cuda import decode, rowwise, sampling
from elasticllm_worker.kernels.cuda.gated import gated_product
from elasticllm_worker.kernels.cuda.gpu import Gpu
from elasticllm_worker.kernels.cuda.matmul import TOKEN_TILES, few_token_product
from elasticllm_worker.kernels.cuda.prefill import prefill
from elasticllm_worker.kernels.interface import Batch, SamplingRows

_MANY_TOKENS = 1024  # by then, even a narrow slice of the MLP has enough tiles to fill the GPU
_MOST_CHANNELS = 1 << 16


class CudaKernels:
    """Calls must not run side by side on several streams."""

    def __init__(self, gpu: Gpu) -> None:
        self.warm_up_sizes: tuple[int, ...] = (
            (*TOKEN_TILES, TOKEN_TILES[-1] + 1, _MANY_TOKENS) if gpu.hopper else (2,)
        )
        self._gpu = gpu
        self._counters = gpu.new_counters()
        self._zeros = torch.zeros(_MOST_CHANNELS, device=gpu.device)

    def embed(self, token_ids: Tensor, table: Tensor, first_id: int) -> Tensor:
        return rowwise.embed(token_ids, table, first_id)

    def column_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(x) <= TOKEN_TILES[-1] and self._copy_engine_reads(x, weight):
            return few_token_product(self._gpu, self._counters, "column", x, weight, bias)
        return functional.linear(x, weight, bias)

    def relu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if len(x) <= TOKEN_TILES[-1] and self._copy_engine_reads(x, weight):
            return few_token_product(self._gpu, self._counters, "relu", x, weight, bias)
        return torch._addmm_activation(bias, x, weight.T)

    def row_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if len(x) <= TOKEN_TILES[-1] and self._copy_engine_reads(x, weight):
            return few_token_product(self._gpu, self._counters, "row", x, weight)
        if self._gpu.hopper and len(x) < _MANY_TOKENS:
            # A bias takes PyTorch to cuBLASLt. Plain cuBLAS is 50% slower at some sizes.
            return torch.addmm(self._zeros.view(x.dtype)[: weight.shape[1]], x, weight)
        return torch.mm(x, weight)

    def gated_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if len(x) <= TOKEN_TILES[-1] and self._copy_engine_reads(x, weight):
            return few_token_product(self._gpu, self._counters, "gated", x, weight.flatten(0, 1))
        if len(x) >= _MANY_TOKENS and self._copy_engine_reads(x, weight):
            return gated_product(self._gpu, x, weight.flatten(0, 1))
        return rowwise.gate(self._gpu, functional.linear(x, weight.flatten(0, 1)))

    def _copy_engine_reads(self, x: Tensor, weight: Tensor) -> bool:
        aligned = (x.data_ptr() | weight.data_ptr() | 2 * weight.shape[-1]) % 16 == 0
        return self._gpu.hopper and x.itemsize == 2 and aligned and len(x) * len(weight) > 0

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return rowwise.add_rms_norm(self._gpu, x, residual, weight, eps)

    def add_layer_norm(
        self, x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return rowwise.add_layer_norm(self._gpu, x, bias, residual, gain, shift, eps)

    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        *,
        rotary: Tensor | None,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        count, heads, width, dim = qkv.shape
        out = qkv.new_empty(count, heads * (width - 2) * dim)
        decode.decode(self._gpu, self._counters, qkv, cache, batch, out, rotary, scale, window)
        if len(batch.tiles):
            prefill(self._gpu, qkv, cache, batch, out, rotary, scale, window)
        return out

    def greedy(self, logits: Tensor) -> Tensor:
        return sampling.greedy(logits)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sampling.sample(logits, rows)
