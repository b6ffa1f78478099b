"""Gives vLLM's dummy 4-bit weights random codes, as ours have. vLLM leaves them unfilled.

A GPU draws less power on zeros, and so keeps a higher clock than any real model would let it.
"""

from typing import Any

OPTIONS = {"worker_extension_cls": f"{__name__}.RandomCodes"}


class RandomCodes:
    """vLLM mixes this class into its worker."""

    def fill_codes(self: Any) -> int:
        import torch  # An engine's start is timed from its own import of PyTorch.

        weights = self.get_model().parameters()
        packed = [each for each in weights if each.dtype == torch.int32 and each.ndim > 1]
        for codes in packed:
            codes.data.random_(-(2**31), None)
        return len(packed)


def fill(llm: Any) -> None:
    if not all(llm.collective_rpc("fill_codes")):
        raise RuntimeError("vLLM's model has no packed codes")
