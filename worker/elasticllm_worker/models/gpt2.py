"""GPT-2. Its checkpoints keep matrices as [in, out], and Q, K and V in one tensor."""

from typing import ClassVar

from torch import Tensor

from elasticllm_worker.kernels.interface import Batch
from elasticllm_worker.models.config import Config
from elasticllm_worker.models.gpt import Gpt
from elasticllm_worker.models.layers import Layers
from elasticllm_worker.models.sharding import Axis, Dimensions, Param, Source, vocabulary, whole


class Gpt2(Gpt):
    ARCHITECTURES: ClassVar[tuple[str, str]] = ("GPT2LMHeadModel", "GPT2Model")

    def __init__(self, config: Config) -> None:
        config.require("add_cross_attention", False)
        dimensions = Dimensions(
            layers=config.size("n_layer"),
            hidden=config.size("n_embd"),
            kv_heads=config.size("n_head"),
            queries_per_head=1,
            head_dim=config.ratio("n_embd", "n_head"),
            mlp=config.size("n_inner", 4 * config.size("n_embd")),
            vocab=config.size("vocab_size"),
            context=config.size("n_positions"),
        )
        eps = config.number("layer_norm_epsilon")
        super().__init__(config, dimensions, eps=eps, norm_first=True)
        self._scale_by_size = config.flag("scale_attn_weights", True)
        self._scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx")

    def params(self) -> list[Param]:
        size = self.dimensions
        row = (size.hidden,)

        def qkv(key: str) -> tuple[Source, ...]:
            return tuple(Source(key, size.head_dim, True, part=n, parts=3) for n in range(3))

        params = [
            *vocabulary("transformer.wte.weight", size.hidden, self.head),
            whole("positions", "transformer.wpe.weight", size.context, size.hidden),
            *self._norm_params("norm", "transformer.ln_f"),
        ]
        for i in range(size.layers):
            layer = f"transformer.h.{i}"
            attention, mlp = f"{layer}.attn", f"{layer}.mlp"
            out = Source(f"{attention}.c_proj.weight", size.head_dim)
            params += [
                *self._norm_params(f"{i}.attention_norm", f"{layer}.ln_1"),
                Param(f"{i}.qkv", Axis.HEADS, qkv(f"{attention}.c_attn.weight"), row),
                Param(f"{i}.qkv.bias", Axis.HEADS, qkv(f"{attention}.c_attn.bias")),
                Param(f"{i}.out", Axis.HEADS, (out,), row),
                whole(f"{i}.out.bias", f"{attention}.c_proj.bias", *row),
                *self._norm_params(f"{i}.mlp_norm", f"{layer}.ln_2"),
                Param(f"{i}.up", Axis.MLP, (Source(f"{mlp}.c_fc.weight", transposed=True),), row),
                Param(f"{i}.up.bias", Axis.MLP, (Source(f"{mlp}.c_fc.bias"),)),
                Param(f"{i}.down", Axis.MLP, (Source(f"{mlp}.c_proj.weight"),), row),
                whole(f"{i}.down.bias", f"{mlp}.c_proj.bias", *row),
            ]
        return params

    def _scale(self, layer: int) -> float:
        scale = super()._scale(layer) if self._scale_by_size else 1.0
        return scale / (layer + 1) if self._scale_by_layer else scale

    def _embed(self, layers: Layers, batch: Batch) -> Tensor:
        return layers.add_positions("positions", layers.embed("embedding", batch.token_ids), batch)
