"""The kernels in plain PyTorch. A call costs microseconds here, so each makes few."""

import torch
from torch import Tensor
from torch.nn import functional

from elasticllm_worker.kernels.cpu.attention import PagedAttention
from elasticllm_worker.kernels.cpu.sampling import sample
from elasticllm_worker.kernels.interface import SamplingRows


class CpuKernels:
    warm_up_sizes: tuple[int, ...] = ()

    def __init__(self) -> None:
        self.attention = PagedAttention()

    def embed(self, token_ids: Tensor, table: Tensor, first_id: int) -> Tensor:
        rows = token_ids - first_id
        held = rows.clamp(0, len(table) - 1)
        return table.index_select(0, held).masked_fill_((rows != held)[:, None], 0)

    def column_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def row_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(x, weight)

    def gated_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        both = functional.linear(x, weight.flatten(0, 1))
        return functional.silu(both[:, 0::2].contiguous(), inplace=True).mul_(both[:, 1::2])

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else residual.add_(x)
        return torch.rms_norm(total, weight.shape, weight, eps), total

    def greedy(self, logits: Tensor) -> Tensor:
        # NumPy's argmax is vectorized, and PyTorch's is not.
        return torch.from_numpy(logits.float().numpy().argmax(1)).int()

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sample(logits, rows)
