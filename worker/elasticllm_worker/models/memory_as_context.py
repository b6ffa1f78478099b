"""A Llama with memory as context (Titans): rows of memory come before every prompt.

They are the persistent rows, and one row that the mean of the prompt's embeddings retrieves from
the long-term memory. That memory is never written, so no request can leave a trace for another.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from elasticllm.core.errors import InvalidArgumentError
from elasticllm_worker.kernels.interface import Batch
from elasticllm_worker.models.config import Config
from elasticllm_worker.models.layers import Layers
from elasticllm_worker.models.llama import Llama
from elasticllm_worker.models.sharding import Param, whole

SETTINGS, MODULE = "mac_module_config", "mac_module."


def has_memory(config: Mapping[str, object]) -> bool:
    return config.get(SETTINGS) is not None


class MemoryAsContext(Llama):
    def __init__(self, config: Config, shape_of: Callable[[str], tuple[int, ...] | None]) -> None:
        """Trainers name the memories' sizes as they like, so those come from the checkpoint."""
        config.require("model_type", "llama")
        super().__init__(config)
        channels = self.dimensions.hidden

        def rows(name: str) -> int:
            if not (shape := shape_of(MODULE + name)):
                raise InvalidArgumentError(
                    f"config.json has {SETTINGS}, but the checkpoint lacks {MODULE}{name}: set "
                    "use_mac to false (--no-mac) to run the plain Llama"
                )
            return shape[0]

        shapes: dict[str, tuple[int, ...]] = {
            "persistent_memory": (rows("persistent_memory"), channels),
            "long_term_memory": (rows("long_term_memory"), channels),
            "mac_query.weight": (channels, channels),
        }
        if shape_of(f"{MODULE}mac_query.bias"):
            shapes["mac_query.bias"] = (channels,)
        self._memory = [whole(name, MODULE + name, *shape) for name, shape in shapes.items()]
        self.memory_rows = rows("persistent_memory") + 1
        config.size("max_position_embeddings", least=self.memory_rows + 2)

    def params(self) -> list[Param]:
        return super().params() + self._memory

    def _embed(self, layers: Layers, batch: Batch) -> Tensor:
        x, plan = super()._embed(layers, batch), batch.plan
        if plan is None or not len(plan.prompts):
            return x
        lists = np.split(plan.prompts, plan.prompt_lens.cumsum()[:-1])
        prompts = (torch.from_numpy(ids).to(x.device) for ids in lists)
        retrieved = self._retrieve(layers, layers.mean_embeddings("embedding", prompts)).to(x.dtype)
        firsts = plan.seq_lens - plan.query_lens
        for sequence, row in zip((firsts < self.memory_rows).nonzero()[0], retrieved, strict=True):
            memory = torch.cat((layers.weights["persistent_memory"], row[None]))
            part = memory[firsts[sequence] : plan.seq_lens[sequence]]
            x[plan.query_starts[sequence] :][: len(part)] = part
        return x

    def _retrieve(self, layers: Layers, means: Tensor) -> Tensor:
        weight, bias = layers.weights["mac_query.weight"], layers.weights.get("mac_query.bias")
        memory = layers.weights["long_term_memory"].float()
        queries = functional.linear(means.to(weight.dtype), weight, bias).float()
        return torch.softmax(queries @ memory.T * self.dimensions.hidden**-0.5, -1) @ memory
