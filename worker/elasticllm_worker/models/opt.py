"""OPT. The 350m model normalizes after each block, and projects its embeddings in and out."""

from typing import ClassVar

from torch import Tensor

from elasticllm_worker.kernels.interface import Batch
from elasticllm_worker.models.config import Config
from elasticllm_worker.models.gpt import Gpt
from elasticllm_worker.models.layers import Layers
from elasticllm_worker.models.sharding import Axis, Dimensions, Param, Source, vocabulary, whole

DECODER = "model.decoder"
FIRST_POSITION = 2  # the row of the position table that position 0 has


class Opt(Gpt):
    ARCHITECTURES: ClassVar[tuple[str, str]] = ("OPTForCausalLM", "OPTModel")

    def __init__(self, config: Config) -> None:
        config.require("enable_bias", True)
        config.require("layer_norm_elementwise_affine", True)
        dimensions = Dimensions(
            layers=config.size("num_hidden_layers"),
            hidden=config.size("hidden_size"),
            kv_heads=config.size("num_attention_heads"),
            queries_per_head=1,
            head_dim=config.ratio("hidden_size", "num_attention_heads"),
            mlp=config.size("ffn_dim"),
            vocab=config.size("vocab_size"),
            context=config.size("max_position_embeddings"),
        )
        norm_first = config.flag("do_layer_norm_before", True)
        super().__init__(config, dimensions, eps=1e-5, norm_first=norm_first)
        self._final_norm = norm_first and not config.flag("_remove_final_layer_norm")
        self._embedding_size = config.size("word_embed_proj_dim", dimensions.hidden)
        self._projects = self._embedding_size != dimensions.hidden

    def params(self) -> list[Param]:
        size, narrow = self.dimensions, self._embedding_size
        positions = FIRST_POSITION + size.context
        params = [
            *vocabulary(f"{DECODER}.embed_tokens.weight", narrow, self.head),
            whole("positions", f"{DECODER}.embed_positions.weight", positions, size.hidden),
        ]
        if self._final_norm:
            params += self._norm_params("norm", f"{DECODER}.final_layer_norm")
        if self._projects:
            params += [
                whole("project_in", f"{DECODER}.project_in.weight", size.hidden, narrow),
                whole("project_out", f"{DECODER}.project_out.weight", narrow, size.hidden),
            ]
        for i in range(size.layers):
            params += self._layer_params(i, f"{DECODER}.layers.{i}")
        return params

    def _layer_params(self, i: int, layer: str) -> list[Param]:
        row, head_dim = (self.dimensions.hidden,), self.dimensions.head_dim
        attention = f"{layer}.self_attn"

        def qkv(kind: str) -> tuple[Source, ...]:
            return tuple(Source(f"{attention}.{x}_proj.{kind}", head_dim) for x in "qkv")

        out = Source(f"{attention}.out_proj.weight", head_dim, transposed=True)
        return [
            *self._norm_params(f"{i}.attention_norm", f"{layer}.self_attn_layer_norm"),
            Param(f"{i}.qkv", Axis.HEADS, qkv("weight"), row),
            Param(f"{i}.qkv.bias", Axis.HEADS, qkv("bias")),
            Param(f"{i}.out", Axis.HEADS, (out,), row),
            whole(f"{i}.out.bias", f"{attention}.out_proj.bias", *row),
            *self._norm_params(f"{i}.mlp_norm", f"{layer}.final_layer_norm"),
            Param(f"{i}.up", Axis.MLP, (Source(f"{layer}.fc1.weight"),), row),
            Param(f"{i}.up.bias", Axis.MLP, (Source(f"{layer}.fc1.bias"),)),
            Param(f"{i}.down", Axis.MLP, (Source(f"{layer}.fc2.weight", transposed=True),), row),
            whole(f"{i}.down.bias", f"{layer}.fc2.bias", *row),
        ]

    def _embed(self, layers: Layers, batch: Batch) -> Tensor:
        x = layers.embed("embedding", batch.token_ids)
        x = layers.column("project_in", x) if self._projects else x
        return layers.add_positions("positions", x, batch, first=FIRST_POSITION)

    def _finish(self, layers: Layers, x: Tensor) -> Tensor:
        return layers.column("project_out", x) if self._projects else x
