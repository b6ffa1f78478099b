"""Spare rows behind a step's activations, so that the copy engine can read whole tiles of tokens.

It takes several times as long to fill in a row beyond a tensor's end as to copy a real one, which
makes a product up to a quarter slower. What the spare rows hold reaches no token's result.
"""

import torch
from torch import Tensor

from elasticllm.core.sizes import round_up
from elasticllm_worker.kernels.cuda.gpu import power_of_two

TOKEN_TILES = (16, 32, 64, 128)


def token_tile(count: int) -> int:
    return min(max(power_of_two(count), TOKEN_TILES[0]), TOKEN_TILES[-1])


def new_rows(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an empty [count, width], whose memory goes on to the end of its last tile."""
    rows = round_up(count, token_tile(count))
    return torch.empty(rows, width, dtype=dtype, device=device)[:count]


def whole_tiles(x: Tensor, tile: int) -> Tensor:
    """Extends `x` to a multiple of `tile` rows, or as far as its memory goes."""
    (count, width), pitch = x.shape, x.stride(0)
    room = x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset()) - width
    return x.as_strided((min(round_up(count, tile), room // pitch + 1), width), x.stride())
