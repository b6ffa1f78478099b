"""Where vLLM keeps these two, so that a script changes only the package's name."""

from elasticllm.core.request import SamplingParams
from elasticllm.core.structured import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
