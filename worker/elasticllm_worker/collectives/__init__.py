"""Communicators. Each belongs to one epoch: there is no default process group."""

from typing import Protocol

from torch import Tensor


class Rendezvous(Protocol):
    """Where a communicator's ranks leave each other their addresses."""

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes:
        """Waits for the key."""


class Communicator:
    """That of a worker alone. The others override each call. Tensors are contiguous."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum in place."""
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """[rank, *tensor.shape], of which only rank 0 is sure to get the values."""
        return tensor[None]

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0, in place."""

    def abort(self) -> None:
        """Make pending and later collectives end. Safe from any thread, and does not block."""

    def close(self) -> None:
        """Once no thread is in a collective."""
        self.abort()
