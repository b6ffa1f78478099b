"""Shard-aware layers: what a model's forward pass is written in. All collectives are here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from elasticllm_worker.collectives import Communicator
from elasticllm_worker.kernels.interface import Batch, Kernels
from elasticllm_worker.models.config import Config
from elasticllm_worker.models.sharding import Dimensions, Param

MEAN_TOKENS = 4096  # embedded at a time, which bounds the memory that a long prompt takes


@dataclass(frozen=True, kw_only=True)
class Layers:
    """One worker's run of shards, in one epoch."""

    kernels: Kernels
    communicator: Communicator
    weights: Mapping[str, Tensor]  # by Param.name, with units and rows as one dimension
    caches: list[Tensor]  # by layer
    rotary: Tensor | None
    first_token: int  # of this worker's slice of the vocabulary

    def embed(self, name: str, token_ids: Tensor) -> Tensor:
        partial = self.kernels.embed(token_ids, self.weights[name], self.first_token)
        return self.communicator.all_reduce(partial)

    def mean_embeddings(self, name: str, prompts: Iterable[Tensor]) -> Tensor:
        """One float32 row for each prompt."""
        table, means = self.weights[name], []
        for prompt in prompts:
            parts = (
                self.kernels.embed(p, table, self.first_token) for p in prompt.split(MEAN_TOKENS)
            )
            sums = torch.stack([part.sum(0, dtype=torch.float32) for part in parts])
            means.append(sums.sum(0) / len(prompt))
        return self.communicator.all_reduce(torch.stack(means))

    def add_positions(self, name: str, x: Tensor, batch: Batch, first: int = 0) -> Tensor:
        return x.add_(self.weights[name][first:].index_select(0, batch.positions))

    def column(self, name: str, x: Tensor) -> Tensor:
        """A projection onto this worker's heads, MLP units or tokens; or one that is not split."""
        return self.kernels.column_linear(x, self.weights[name], self.weights.get(f"{name}.bias"))

    def column_relu(self, name: str, x: Tensor) -> Tensor:
        return self.kernels.relu_linear(x, self.weights[name], self.weights[f"{name}.bias"])

    def gated(self, name: str, x: Tensor) -> Tensor:
        return self.kernels.gated_linear(x, self.weights[name].view(-1, 2, x.shape[1]))

    def row(self, name: str, x: Tensor) -> Tensor:
        """A projection back from them, summed over the group."""
        total = self.communicator.all_reduce(self.kernels.row_linear(x, self.weights[name]))
        bias = self.weights.get(f"{name}.bias")
        return total if bias is None else total.add_(bias)

    def row_add_layer_norm(
        self, name: str, x: Tensor, residual: Tensor, norm: str, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the normalized sum of `row` and the residual, and that sum."""
        total = self.communicator.all_reduce(self.kernels.row_linear(x, self.weights[name]))
        bias, gain, shift = (self.weights[key] for key in (f"{name}.bias", norm, f"{norm}.bias"))
        return self.kernels.add_layer_norm(total, bias, residual, gain, shift, eps)

    def add_rms_norm(
        self, name: str, x: Tensor, residual: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self.kernels.add_rms_norm(x, residual, self.weights[name], eps)

    def layer_norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        weight, bias = self.weights[name], self.weights[f"{name}.bias"]
        return torch.layer_norm(x, weight.shape, weight, bias, eps)

    def qk_norm(self, name: str, qkv: Tensor, head_dim: int, eps: float) -> Tensor:
        """RMS-normalize each query and key, in place."""
        weight = self.weights[name].view(-1, head_dim)
        qk = qkv.view(-1, len(weight) + 1, head_dim)[:, :-1]
        torch.mul(torch.rms_norm(qk, (head_dim,), None, eps), weight, out=qk)
        return qkv

    def attention(
        self,
        layer: int,
        qkv: Tensor,
        batch: Batch,
        *,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        cache = self.caches[layer]
        heads, head_dim = cache.shape[0], cache.shape[-1]
        qkv = qkv.view(qkv.shape[0], heads, -1, head_dim)
        return self.kernels.attention(
            qkv, cache, batch, rotary=self.rotary, scale=scale or head_dim**-0.5, window=window
        )


def select_rows(keep: Tensor | None, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """After the last attention, tokens whose logits are not wanted have left their KV, and go."""
    return (
        (x, residual) if keep is None else (x.index_select(0, keep), residual.index_select(0, keep))
    )


class Model(Protocol):
    """A family of models. It has no tensors of its own."""

    config: Config
    dimensions: Dimensions
    head: str  # the Param that gives the logits
    memory_rows: int  # positions that it fills itself, before each prompt

    def params(self) -> list[Param]: ...

    def rotary(self, length: int) -> Tensor | None:
        """The table that Kernels.attention takes, on the CPU."""

    def forward(self, layers: Layers, batch: Batch, keep: Tensor | None) -> Tensor:
        """The final hidden states of the tokens in `keep`, or of all."""
