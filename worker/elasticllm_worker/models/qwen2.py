"""Qwen2 and Qwen2.5: a Llama with biases on Q, K and V, whose later layers may have a window."""

from elasticllm_worker.models.llama import Llama
from elasticllm_worker.models.windows import sliding_windows


class Qwen2(Llama):
    ARCHITECTURES = ("Qwen2ForCausalLM", "Qwen2Model")

    def _read_windows(self) -> list[int | None]:
        if not self.config.flag("use_sliding_window"):
            return super()._read_windows()
        first = self.config.size("max_window_layers", least=0)
        return sliding_windows(self.config, self.dimensions.layers, first=first)

    def _biased(self) -> tuple[bool, bool]:
        return True, False
