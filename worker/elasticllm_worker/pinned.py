"""Brings a checkpoint's tensors to a GPU, on several threads and through pinned memory.

PyTorch's own copy maps and reads the file's pages on one thread, which is far slower than the link.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

THREADS = 8
PART_BYTES = 8 << 20  # Each thread keeps this much pinned memory.

_threads = ThreadPoolExecutor(THREADS, "pinned", torch.set_num_threads, (1,))


def to_device(source: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or source.nbytes <= PART_BYTES or not source.is_contiguous():
        return source.to(device)
    target, stream = torch.empty_like(source, device=device), torch.cuda.current_stream(device)

    def copy(part: Tensor, place: Tensor) -> None:
        torch.cuda.set_stream(stream)  # Earlier work on it may still use the target's memory.
        place.copy_(part.pin_memory())

    count = PART_BYTES // source.itemsize
    list(_threads.map(copy, source.view(-1).split(count), target.view(-1).split(count)))
    return target
