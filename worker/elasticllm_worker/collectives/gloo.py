"""Collectives between CPU workers."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch._C import _distributed_c10d as dist  # torch.distributed hides the options

from elasticllm.core.errors import UnavailableError
from elasticllm_worker.collectives import Communicator, Rendezvous

CONNECT_TIMEOUT = timedelta(seconds=60)
# Lost peers are noticed by the epoch's links, so this need only outlast the slowest step.
STEP_TIMEOUT = timedelta(hours=1)
ABORT_POLL = timedelta(seconds=0.1)


class _Store(dist.Store):
    """In place of a TCPStore, which would be a listener that asks for no token."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: Any) -> None:
        self._rendezvous.put(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._rendezvous.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _has_ended(work: Any) -> bool:
    with suppress(RuntimeError):  # a timeout, or a failure that the next wait raises again
        work.wait(ABORT_POLL)
    return bool(work.is_completed())


def _outlast(work: Any, _group: Any) -> None:
    """Keeps the group alive until the peer's socket closes or the collective times out."""
    with suppress(RuntimeError):
        work.wait()


class GlooCommunicator(Communicator):
    def __init__(self, rendezvous: Rendezvous, rank: int, width: int, host: str) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = CONNECT_TIMEOUT, 1
        self._store, self._width = _Store(rendezvous), width
        self._group = gloo(self._store, rank, width, options)

    def _run(self, name: str, *tensors: Any, options: Any) -> None:
        group = self._group
        if group is None:
            raise UnavailableError("the communicator was aborted")
        options.timeout = STEP_TIMEOUT
        work = getattr(group, name)(*tensors, options)
        while not _has_ended(work):
            if self._group is None:
                # gloo cannot interrupt a wait for a silent peer, and dropping the group blocks.
                threading.Thread(target=_outlast, args=(work, group), daemon=True).start()
                raise UnavailableError("the communicator was aborted")
        try:
            work.wait()
        except RuntimeError as error:
            raise UnavailableError(f"a member was lost: {error}") from None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._run("allreduce", [tensor], options=dist.AllreduceOptions())
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(self._width, *tensor.shape)
        options = dist.AllgatherOptions()
        self._run("allgather", [list(gathered)], [tensor], options=options)
        return gathered

    def broadcast(self, tensor: Tensor) -> None:
        self._run("broadcast", [tensor], options=dist.BroadcastOptions())

    def abort(self) -> None:
        self._group = None
