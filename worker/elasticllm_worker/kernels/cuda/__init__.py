"""The kernels in Triton, with cuBLAS for the products where it is as fast.

A compiled variant depends on the model and on the number of tokens, never on the shards held.
"""

import torch
from torch import Tensor
from torch.nn import functional

from elasticllm_worker.kernels.cuda import decode, delta_net, delta_net_prefill, rowwise, sampling
from elasticllm_worker.kernels.cuda.experts import sum_experts
from elasticllm_worker.kernels.cuda.gated import gated_product
from elasticllm_worker.kernels.cuda.gpu import Gpu
from elasticllm_worker.kernels.cuda.matmul import few_token_product
from elasticllm_worker.kernels.cuda.paged import Layer
from elasticllm_worker.kernels.cuda.prefill import prefill
from elasticllm_worker.kernels.cuda.routing import FULL_TILE_TOKENS, route
from elasticllm_worker.kernels.cuda.spare_rows import TOKEN_TILES, new_rows
from elasticllm_worker.kernels.interface import (
    SILU,
    Activation,
    Batch,
    Cells,
    DeltaNet,
    Experts,
    HeadNorm,
    Router,
    Routing,
    SamplingRows,
)

_MANY_TOKENS = 1024  # by then, even a narrow slice of the MLP has enough tiles to fill the GPU
_MOST_CHANNELS = 1 << 16


class CudaKernels:
    """Calls must not run side by side on several streams."""

    def __init__(self, gpu: Gpu) -> None:
        # Every choice of a variant by the number of tokens holds for at least one doubling.
        self.warm_up_sizes = tuple(1 << n for n in range(4, FULL_TILE_TOKENS.bit_length()))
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

    def gated_linear(self, x: Tensor, weight: Tensor, activation: Activation = SILU) -> Tensor:
        rows = weight.flatten(0, 1)
        if len(x) <= TOKEN_TILES[-1] and self._copy_engine_reads(x, weight):
            return few_token_product(self._gpu, self._counters, "gated", x, rows, None, activation)
        if len(x) >= _MANY_TOKENS and self._copy_engine_reads(x, weight):
            return gated_product(self._gpu, x, rows, activation)
        return self.activate(functional.linear(x, rows), activation)

    def activate(self, pairs: Tensor, activation: Activation = SILU) -> Tensor:
        return rowwise.activate(self._gpu, pairs, activation)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return rowwise.sigmoid_gate(self._gpu, x, gate)

    def _copy_engine_reads(self, x: Tensor, weight: Tensor) -> bool:
        aligned = (x.data_ptr() | weight.data_ptr() | 2 * weight.shape[-1]) % 16 == 0
        return self._gpu.hopper and x.itemsize == 2 and aligned and len(x) * len(weight) > 0

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        return rowwise.add_rms_norm(self._gpu, x, residual, weight, eps, offset)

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
        norm: HeadNorm | None = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
        head_offsets: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        count, heads, width, dim = qkv.shape
        out = new_rows(count, heads * (width - 2) * dim, qkv.dtype, qkv.device)
        if cache.dtype == torch.float8_e4m3fn and not self._gpu.converts_fp8:
            cache = cache.view(torch.uint8)
        layer = Layer(
            qkv, gate, out, cache, head_offsets, rotary, norm, sinks, kv_scales,
            scale, window, softcap,
        )  # fmt: skip
        decode.decode(self._gpu, self._counters, layer, batch)
        if len(batch.tiles):
            prefill(self._gpu, layer, batch)
        return out

    def route(self, x: Tensor, router: Router, held: range, slots: Tensor | None = None) -> Routing:
        return route(self._gpu, self._counters, x, router, held, slots)

    def experts(
        self, x: Tensor, routing: Routing, experts: Experts, add: Tensor | None = None
    ) -> Tensor:
        return sum_experts(self._gpu, x, routing, experts, add)

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, net: DeltaNet, batch: Batch, inputs: Cells, states: Cells
    ) -> Tensor:
        out = new_rows(len(qkvz), net.a_log.numel() * len(net.norm), qkvz.dtype, qkvz.device)
        if batch.num_decodes:
            delta_net.decode(self._gpu, qkvz, ba, net, batch, inputs, states, out)
        if len(batch.tiles):
            delta_net_prefill.prefill(self._gpu, qkvz, ba, net, batch, inputs, states, out)
        return out

    def greedy(self, logits: Tensor) -> Tensor:
        return sampling.greedy(logits)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sampling.sample(logits, rows)
