"""Collectives between GPU workers, straight on the NCCL library that PyTorch has loaded.

They run on the caller's stream, with no stream hop and no watchdog thread, as a graph needs.
"""

import ctypes
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

from elasticllm.core.errors import UnavailableError
from elasticllm_worker.collectives import Communicator, Rendezvous

_SUM = 0
_TYPES = {torch.int32: 2, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_ENQUEUE_TIMEOUT_S = 1.0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")
    library.ncclGetLastError.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        cause = _library().ncclGetLastError(None).decode()
        raise UnavailableError(f"{name} failed with status {status}: {cause}")


def load_kernels(device: torch.device) -> None:
    """A process's first communicator does that, even one of a single rank."""
    handle, gpus = ctypes.c_void_p(), (ctypes.c_int * 1)(device.index)
    _call("ncclCommInitAll", ctypes.byref(handle), 1, gpus)
    _call("ncclCommDestroy", handle)


class NcclCommunicator(Communicator):
    def __init__(self, rendezvous: Rendezvous, rank: int, width: int, device: torch.device) -> None:
        torch.cuda.set_device(device)
        if rank == 0:
            unique_id = _UniqueId()
            _call("ncclGetUniqueId", ctypes.byref(unique_id))
            rendezvous.put("nccl", bytes(unique_id))
        unique_id = _UniqueId.from_buffer_copy(rendezvous.get("nccl"))
        self._handle, self._width = ctypes.c_void_p(), width
        self._enqueuing, self._aborted = threading.Lock(), threading.Lock()
        _call("ncclCommInitRank", ctypes.byref(self._handle), width, unique_id, rank)

    def _run(self, name: str, source: Tensor, target: Tensor, *arguments: int) -> Tensor:
        with self._enqueuing:
            if self._aborted.locked():
                raise UnavailableError("the communicator was aborted")
            _call(
                name,
                ctypes.c_void_p(source.data_ptr()),
                ctypes.c_void_p(target.data_ptr()),
                ctypes.c_size_t(source.numel()),
                _TYPES[source.dtype],
                *arguments,
                self._handle,
                ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
            )
        return target

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self._run("ncclAllReduce", tensor, tensor, _SUM)

    def gather(self, tensor: Tensor) -> Tensor:
        return self._run("ncclAllGather", tensor, tensor.new_empty(self._width, *tensor.shape))

    def broadcast(self, tensor: Tensor) -> None:
        self._run("ncclBroadcast", tensor, tensor, 0)

    def abort(self) -> None:
        if self._aborted.acquire(blocking=False):
            # In a thread, because NCCL waits here until the epoch's graphs are destroyed.
            threading.Thread(target=self._abort, name="nccl-abort", daemon=True).start()

    def _abort(self) -> None:
        # A call that holds the lock for longer is stuck on the lost peer, and only this frees it.
        if self._enqueuing.acquire(timeout=_ENQUEUE_TIMEOUT_S):
            self._enqueuing.release()
        _library().ncclCommAbort(self._handle)
