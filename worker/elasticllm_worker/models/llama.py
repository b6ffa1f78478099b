"""The Llama family. Its relatives override what differs: biases, windows, a norm."""

from typing import ClassVar

from torch import Tensor

from elasticllm.core.checks import refuse
from elasticllm_worker.kernels.interface import Batch
from elasticllm_worker.models.config import Config
from elasticllm_worker.models.layers import Layers, select_rows
from elasticllm_worker.models.rotary import Rotary
from elasticllm_worker.models.sharding import Axis, Dimensions, Param, Source, vocabulary, whole


class Llama:
    ARCHITECTURES: ClassVar[tuple[str, str]] = ("LlamaForCausalLM", "LlamaModel")
    memory_rows = 0

    def __init__(self, config: Config) -> None:
        config.require("hidden_act", "silu")
        config.require("mlp_bias", False)
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        head_dim = config.size("head_dim", hidden // heads)
        if head_dim % 2:
            refuse(config.label("head_dim"), "even", head_dim)
        self.config, self._eps = config, config.number("rms_norm_eps")
        self._rotary = Rotary(config, head_dim)
        self.head = "embedding" if config.flag("tie_word_embeddings") else "head"
        self.dimensions = Dimensions(
            layers=config.size("num_hidden_layers"),
            hidden=hidden,
            kv_heads=config.size("num_key_value_heads", heads),
            queries_per_head=config.ratio("num_attention_heads", "num_key_value_heads"),
            head_dim=head_dim,
            mlp=config.size("intermediate_size"),
            vocab=config.size("vocab_size"),
            context=self._rotary.context,
        )
        self._windows = self._read_windows()

    def _read_windows(self) -> list[int | None]:
        """How many positions a token sees, in each layer."""
        return [None] * self.dimensions.layers

    def _biased(self) -> tuple[bool, bool]:
        """Whether attention has a bias on its way in, and on its way out."""
        return self.config.flag("attention_bias"), self.config.flag("attention_bias")

    def params(self) -> list[Param]:
        size = self.dimensions
        params = vocabulary("model.embed_tokens.weight", size.hidden, self.head)
        params.append(whole("norm", "model.norm.weight", size.hidden))
        for i in range(size.layers):
            params += self._layer_params(i, f"model.layers.{i}")
        return params

    def _layer_params(self, i: int, layer: str) -> list[Param]:
        size, attention, mlp = self.dimensions, f"{layer}.self_attn", f"{layer}.mlp"
        row, queries = (size.hidden,), size.queries_per_head * size.head_dim

        def qkv(kind: str) -> tuple[Source, ...]:
            rows = {"q": queries, "k": size.head_dim, "v": size.head_dim}
            return tuple(Source(f"{attention}.{x}_proj.{kind}", n) for x, n in rows.items())

        out = Source(f"{attention}.o_proj.weight", queries, transposed=True)
        gate_up = (Source(f"{mlp}.gate_proj.weight"), Source(f"{mlp}.up_proj.weight"))
        down = Source(f"{mlp}.down_proj.weight", transposed=True)
        params = [
            whole(f"{i}.attention_norm", f"{layer}.input_layernorm.weight", *row),
            Param(f"{i}.qkv", Axis.HEADS, qkv("weight"), row),
            Param(f"{i}.out", Axis.HEADS, (out,), row),
            whole(f"{i}.mlp_norm", f"{layer}.post_attention_layernorm.weight", *row),
            Param(f"{i}.gate_up", Axis.MLP, gate_up, row),
            Param(f"{i}.down", Axis.MLP, (down,), row),
        ]
        qkv_bias, out_bias = self._biased()
        if qkv_bias:
            params.append(Param(f"{i}.qkv.bias", Axis.HEADS, qkv("bias")))
        if out_bias:
            params.append(whole(f"{i}.out.bias", f"{attention}.o_proj.bias", *row))
        return params

    def rotary(self, length: int) -> Tensor:
        return self._rotary.table(length)

    def _embed(self, layers: Layers, batch: Batch) -> Tensor:
        return layers.embed("embedding", batch.token_ids)

    def _qkv(self, layers: Layers, i: int, x: Tensor) -> Tensor:
        return layers.column(f"{i}.qkv", x)

    def forward(self, layers: Layers, batch: Batch, keep: Tensor | None) -> Tensor:
        eps, count = self._eps, self.dimensions.layers
        x, residual = self._embed(layers, batch), None
        for i in range(count):
            x, residual = layers.add_rms_norm(f"{i}.attention_norm", x, residual, eps)
            x = layers.attention(i, self._qkv(layers, i, x), batch, window=self._windows[i])
            if i == count - 1:
                x, residual = select_rows(keep, x, residual)
            x, residual = layers.add_rms_norm(
                f"{i}.mlp_norm", layers.row(f"{i}.out", x), residual, eps
            )
            x = layers.row(f"{i}.down", layers.gated(f"{i}.gate_up", x))
        return layers.add_rms_norm("norm", x, residual, eps)[0]
