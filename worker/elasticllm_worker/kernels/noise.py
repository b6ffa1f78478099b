"""The sampler's noise: a hash of (seed, position, token id), which cuda/sampling.py repeats."""

import numpy as np
from numpy.typing import NDArray

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # found by the hash-prospector project
STRIDE = 0x9E3779B9  # 2**32 over the golden ratio
ALMOST_ONE = 1 - 2**-24

Bits = NDArray[np.uint32]


def _mix(x: Bits) -> Bits:
    x = (x ^ (x >> 16)) * np.uint32(MULTIPLIERS[0])
    x = (x ^ (x >> 15)) * np.uint32(MULTIPLIERS[1])
    x ^= x >> np.uint32(15)
    return x


def gumbel(seed: int, position: int, token_ids: Bits) -> NDArray[np.float32]:
    low, high, at = np.array([[seed & 0xFFFFFFFF], [seed >> 32 & 0xFFFFFFFF], [position]], "u4")
    inner = _mix(low + _mix(at + np.uint32(STRIDE)))
    outer = _mix(high + _mix(inner + at))
    bits = _mix(_mix(token_ids + inner) ^ outer)
    # The winners are the draws nearest 0, where a float is finest.
    uniform = ((bits >> 1).astype(np.float32) + np.float32(0.5)) * np.float32(2**-31)
    noise: NDArray[np.float32] = -np.log(-np.log1p(-np.minimum(uniform, np.float32(ALMOST_ONE))))
    return noise
