"""Mistral: a Llama with a sliding window."""

from elasticllm_worker.models.llama import Llama
from elasticllm_worker.models.windows import sliding_windows


class Mistral(Llama):
    ARCHITECTURES = ("MistralForCausalLM", "MistralModel")

    def _read_windows(self) -> list[int | None]:
        return sliding_windows(self.config, self.dimensions.layers, first=0)

    def _biased(self) -> tuple[bool, bool]:
        return False, False
