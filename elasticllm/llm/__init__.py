"""The Python interface: a model served by worker processes that live as long as the object."""

from elasticllm.llm.asynchronous import AsyncLLM
from elasticllm.llm.blocking import LLM

__all__ = ["LLM", "AsyncLLM"]
