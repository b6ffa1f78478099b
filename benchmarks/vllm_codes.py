"""Gives vLLM's quantized dummy weights random codes, as ours have.

vLLM leaves 4-bit codes unfilled, and nearly all of its FP8 ones round to zero. A GPU draws less
power on zeros, and so keeps a higher clock than any real model would let it.
"""

from statistics import mean
from typing import Any

OPTIONS = {"worker_extension_cls": f"{__name__}.RandomCodes"}
FINITE_FP8 = 0xF7  # Without the lowest bit of its exponent, no code is NaN.


class RandomCodes:
    """vLLM mixes this class into its worker."""

    def fill_codes(self: Any) -> list[float]:
        """Return the share of zeros that each matrix had."""
        import torch  # An engine's start is timed from its own import of PyTorch.

        matrices = [each.data for each in self.get_model().parameters() if each.ndim > 1]
        packed = [each for each in matrices if each.dtype == torch.int32]
        octets = [each.view(torch.uint8) for each in matrices if each.dtype == torch.float8_e4m3fn]
        # The mask drops the sign, since FP8 has a negative zero too.
        zeros = [(each[:64] & 0x7F == 0).float().mean().item() for each in packed + octets]
        with torch.inference_mode():
            for codes in packed:
                codes.random_(-(2**31), None)
            for codes in octets:
                codes.random_().bitwise_and_(FINITE_FP8)
        return zeros


def fill(llm: Any) -> None:
    (zeros,) = llm.collective_rpc("fill_codes")
    if not zeros:
        raise RuntimeError("vLLM's model has no quantized weights")
    print(f"vllm had zeros in {mean(zeros):.0%} of its codes", flush=True)
