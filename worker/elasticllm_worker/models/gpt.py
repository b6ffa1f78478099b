"""What GPT-2 and OPT share: learned positions, layer norms and an MLP without a gate."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from elasticllm_worker.kernels.interface import Batch
from elasticllm_worker.models.config import Config
from elasticllm_worker.models.layers import Layers, select_rows
from elasticllm_worker.models.sharding import Dimensions, Param, whole

_tanh_gelu = partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


class Gpt(ABC):
    memory_rows = 0

    def __init__(
        self, config: Config, dimensions: Dimensions, *, eps: float, norm_first: bool
    ) -> None:
        self.config, self.dimensions = config, dimensions
        self.head = "embedding" if config.flag("tie_word_embeddings", True) else "head"
        self._activation = ACTIVATIONS[config.choice("activation_function", ACTIVATIONS)]
        self._eps, self._norm_first = eps, norm_first

    def _norm_params(self, name: str, module: str) -> list[Param]:
        return [
            whole(name, f"{module}.weight", self.dimensions.hidden),
            whole(f"{name}.bias", f"{module}.bias", self.dimensions.hidden),
        ]

    def rotary(self, length: int) -> None:
        return None

    @abstractmethod
    def _embed(self, layers: Layers, batch: Batch) -> Tensor:
        """The tokens with their positions."""

    def _finish(self, layers: Layers, x: Tensor) -> Tensor:
        """From the output of the last layer, and of the final norm if any, to the head's input."""
        return x

    def _scale(self, layer: int) -> float:
        return float(self.dimensions.head_dim**-0.5)

    def forward(self, layers: Layers, batch: Batch, keep: Tensor | None) -> Tensor:
        def join(
            row: str, part: Tensor, x: Tensor, own: str, following: str
        ) -> tuple[Tensor, Tensor]:
            """Add a sublayer's output to `x`. Return the next sublayer's input, and the new `x`."""
            if self._norm_first and following not in layers.weights:
                x = layers.row(row, part).add_(x)
                return x, x
            name = following if self._norm_first else own
            normed, x = layers.row_add_layer_norm(row, part, x, name, self._eps)
            return normed, x if self._norm_first else normed

        x, count = self._embed(layers, batch), self.dimensions.layers
        normed = layers.layer_norm("0.attention_norm", x, self._eps) if self._norm_first else x
        for i in range(count):
            qkv = layers.column(f"{i}.qkv", normed)
            heads = layers.attention(i, qkv, batch, scale=self._scale(i))
            following = f"{i + 1}.attention_norm"
            if i == count - 1:
                (heads, x), following = select_rows(keep, heads, x), "norm"
            normed, x = join(f"{i}.out", heads, x, f"{i}.attention_norm", f"{i}.mlp_norm")
            if self._activation is functional.relu:
                units = layers.column_relu(f"{i}.up", normed)
            else:
                units = self._activation(layers.column(f"{i}.up", normed))
            normed, x = join(f"{i}.down", units, x, f"{i}.mlp_norm", following)
        return self._finish(layers, normed)
