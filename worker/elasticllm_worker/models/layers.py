"""Shard-aware layers: what a model's forward pass is written in. All collectives are here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from elasticllm_worker.collectives import Communicator
from elasticllm_worker.kernels.interface import Batch, Kernels
from elasticllm_worker.models.sharding import Dimensions, Param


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

    def column(self, name: str, x: Tensor) -> Tensor:
        """A projection onto this worker's heads, MLP units or tokens."""
        return self.kernels.column_linear(x, self.weights[name], self.weights.get(f"{name}.bias"))

    def gated(self, name: str, x: Tensor) -> Tensor:
        return self.kernels.gated_linear(x, self.weights[name].view(-1, 2, x.shape[1]))

    def row(self, name: str, x: Tensor) -> Tensor:
        """A projection back from them, summed over the group."""
        total = self.communicator.all_reduce(self.kernels.row_linear(x, self.weights[name]))
        bias = self.weights.get(f"{name}.bias")
        return total if bias is None else total.add_(bias)

    def add_rms_norm(
        self, name: str, x: Tensor, residual: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self.kernels.add_rms_norm(x, residual, self.weights[name], eps)

    def attention(self, layer: int, qkv: Tensor, batch: Batch) -> Tensor:
        cache = self.caches[layer]
        heads, head_dim = cache.shape[0], cache.shape[-1]
        qkv = qkv.view(qkv.shape[0], heads, -1, head_dim)
        return self.kernels.attention(qkv, cache, batch, rotary=self.rotary, scale=head_dim**-0.5)


class Model(Protocol):
    """A family of models. It has no tensors of its own."""

    dimensions: Dimensions
    head: str  # the Param that gives the logits

    def params(self) -> list[Param]: ...

    def rotary(self, length: int) -> Tensor | None:
        """The table that Kernels.attention takes, on the CPU."""

    def forward(self, layers: Layers, batch: Batch, keep: Tensor | None) -> Tensor:
        """The final hidden states of the tokens in `keep`, or of all."""
