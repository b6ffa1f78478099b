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
    "relu": functional.relu_,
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

    @abstractmethod
    def _finish(self, layers: Layers, x: Tensor) -> Tensor:
        """From the last layer's output to the head's input."""

    def _scale(self, layer: int) -> float:
        return float(self.dimensions.head_dim**-0.5)

    def forward(self, layers: Layers, batch: Batch, keep: Tensor | None) -> Tensor:
        def norm(name: str, x: Tensor, *, before: bool) -> Tensor:
            return layers.layer_norm(name, x, self._eps) if before == self._norm_first else x

        x, count = self._embed(layers, batch), self.dimensions.layers
        for i in range(count):
            qkv = layers.column(f"{i}.qkv", norm(f"{i}.attention_norm", x, before=True))
            heads = layers.attention(i, qkv, batch, scale=self._scale(i))
            if i == count - 1:
                heads, x = select_rows(keep, heads, x)
            x = norm(f"{i}.attention_norm", layers.row(f"{i}.out", heads).add_(x), before=False)
            units = self._activation(
                layers.column(f"{i}.up", norm(f"{i}.mlp_norm", x, before=True))
            )
            x = norm(f"{i}.mlp_norm", layers.row(f"{i}.down", units).add_(x), before=False)
        return self._finish(layers, x)
