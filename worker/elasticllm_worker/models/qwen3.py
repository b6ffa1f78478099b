"""Qwen3: a Qwen2 that normalizes each query and key, and has Llama's optional biases."""

from torch import Tensor

from elasticllm_worker.models.layers import Layers
from elasticllm_worker.models.llama import Llama
from elasticllm_worker.models.qwen2 import Qwen2
from elasticllm_worker.models.sharding import Param, Source


class Qwen3(Qwen2):
    ARCHITECTURES = ("Qwen3ForCausalLM", "Qwen3Model")

    _biased = Llama._biased

    def _layer_params(self, i: int, layer: str) -> list[Param]:
        size = self.dimensions
        q, k = (Source(f"{layer}.self_attn.{x}_norm.weight", size.head_dim) for x in "qk")
        # Laid out as a KV head's queries and key are, so that one product scales them all.
        norm = Param(f"{i}.qk_norm", None, (*[q] * size.queries_per_head, k))
        return [*super()._layer_params(i, layer), norm]

    def _qkv(self, layers: Layers, i: int, x: Tensor) -> Tensor:
        qkv = super()._qkv(layers, i, x)
        return layers.qk_norm(f"{i}.qk_norm", qkv, self.dimensions.head_dim, self._eps)
