"""The Llama family."""

from typing import Any

import torch
from torch import Tensor

from elasticllm.core.errors import InvalidArgumentError
from elasticllm_worker.kernels.interface import Batch
from elasticllm_worker.models.layers import Layers
from elasticllm_worker.models.rotary import rotary_table
from elasticllm_worker.models.sharding import Axis, Dimensions, Param, Source


class Llama:
    def __init__(self, config: Any) -> None:
        if config.hidden_act != "silu" or config.mlp_bias:
            raise InvalidArgumentError("only Llama models with SiLU and no MLP bias are supported")
        self._config = config
        self.head = "embedding" if config.tie_word_embeddings else "head"
        self.dimensions = Dimensions(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            kv_heads=config.num_key_value_heads,
            queries_per_head=config.num_attention_heads // config.num_key_value_heads,
            head_dim=config.head_dim,
            mlp=config.intermediate_size,
            vocab=config.vocab_size,
            context=config.max_position_embeddings,
        )

    def params(self) -> list[Param]:
        size = self.dimensions
        row, queries = (size.hidden,), size.queries_per_head * size.head_dim

        def whole(name: str, key: str) -> Param:
            return Param(name, None, (Source(key, size.hidden),))

        def qkv(attention: str, kind: str) -> tuple[Source, ...]:
            rows = {"q": queries, "k": size.head_dim, "v": size.head_dim}
            return tuple(Source(f"{attention}.{x}_proj.{kind}", n) for x, n in rows.items())

        params = [
            Param("embedding", Axis.VOCAB, (Source("model.embed_tokens.weight"),), row),
            whole("norm", "model.norm.weight"),
        ]
        if self.head != "embedding":
            params.append(Param(self.head, Axis.VOCAB, (Source("lm_head.weight"),), row))
        for i in range(size.layers):
            layer = f"model.layers.{i}"
            attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
            out = Source(f"{attention}.o_proj.weight", queries, transposed=True)
            gate_up = (Source(f"{mlp}.gate_proj.weight"), Source(f"{mlp}.up_proj.weight"))
            down = Source(f"{mlp}.down_proj.weight", transposed=True)
            params += [
                whole(f"{i}.attention_norm", f"{layer}.input_layernorm.weight"),
                Param(f"{i}.qkv", Axis.HEADS, qkv(attention, "weight"), row),
                Param(f"{i}.out", Axis.HEADS, (out,), row),
                whole(f"{i}.mlp_norm", f"{layer}.post_attention_layernorm.weight"),
                Param(f"{i}.gate_up", Axis.MLP, gate_up, row),
                Param(f"{i}.down", Axis.MLP, (down,), row),
            ]
            if self._config.attention_bias:
                params.append(Param(f"{i}.qkv.bias", Axis.HEADS, qkv(attention, "bias")))
                params.append(whole(f"{i}.out.bias", f"{attention}.o_proj.bias"))
        return params

    def rotary(self, length: int) -> Tensor:
        return rotary_table(self._config, self.dimensions.head_dim, length)

    def forward(self, layers: Layers, batch: Batch, keep: Tensor | None) -> Tensor:
        eps, count = self._config.rms_norm_eps, self.dimensions.layers
        x, residual = layers.embed("embedding", batch.token_ids), None
        for i in range(count):
            x, residual = layers.add_rms_norm(f"{i}.attention_norm", x, residual, eps)
            x = layers.attention(i, layers.column(f"{i}.qkv", x), batch)
            if i == count - 1 and keep is not None:  # the others have left their KV, and are done
                x, residual = torch.index_select(x, 0, keep), torch.index_select(residual, 0, keep)
            x, residual = layers.add_rms_norm(
                f"{i}.mlp_norm", layers.row(f"{i}.out", x), residual, eps
            )
            x = layers.row(f"{i}.down", layers.gated(f"{i}.gate_up", x))
        return layers.add_rms_norm("norm", x, residual, eps)[0]
