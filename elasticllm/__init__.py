"""An LLM server that changes its tensor-parallel width while tokens keep flowing."""

from elasticllm.version import __version__

__all__ = ["__version__"]
