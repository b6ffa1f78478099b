"""Collectives between CPU workers: each sends its tensor straight to all the others.

A step makes dozens of small ones. gloo passes each through two more threads, which costs a
millisecond when the steps have all the cores, and it cannot be interrupted while a peer is silent.
"""

import hmac
import os
import secrets
import select
import socket
import time
from collections.abc import Collection
from contextlib import suppress

import torch
from torch import Tensor

from elasticllm.core.errors import UnavailableError
from elasticllm_worker.collectives import Communicator, Rendezvous

CONNECT_TIMEOUT_S = 60.0
GREETING_TIMEOUT_S = 5.0
SPIN_S = 0.002  # a thread that sleeps is often woken on its waker's core, and then they take turns
_KEY_BYTES = 16

Transfers = dict[socket.socket, memoryview]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


class TcpCommunicator(Communicator):
    """Lost peers are noticed by the epoch's links, which abort it."""

    def __init__(self, rendezvous: Rendezvous, rank: int, hosts: list[str]) -> None:
        self._rank, self._width = rank, len(hosts)
        self._peers: dict[int, socket.socket] = {}
        key = secrets.token_bytes(_KEY_BYTES)  # only callers with the token can read it
        family, *_, address = socket.getaddrinfo(hosts[rank], 0, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as listener:
            rendezvous.put(f"tcp-{rank}", key + str(listener.getsockname()[1]).encode())
            for other in range(rank):
                entry = rendezvous.get(f"tcp-{other}")
                place = hosts[other], int(entry[_KEY_BYTES:])
                self._peers[other] = socket.create_connection(place, CONNECT_TIMEOUT_S)
                self._peers[other].sendall(entry[:_KEY_BYTES] + rank.to_bytes(2))
            listener.settimeout(CONNECT_TIMEOUT_S)
            while len(self._peers) < self._width - 1:
                self._admit(listener.accept()[0], key)
        for peer in self._peers.values():
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.setblocking(False)

    def _admit(self, caller: socket.socket, key: bytes) -> None:
        caller.settimeout(GREETING_TIMEOUT_S)
        with suppress(OSError):
            greeting = caller.recv(_KEY_BYTES + 2)
            if len(greeting) == _KEY_BYTES + 2 and hmac.compare_digest(greeting[:-2], key):
                self._peers[int.from_bytes(greeting[-2:])] = caller
                return
        caller.close()

    def _exchange(self, outgoing: Transfers, incoming: Transfers) -> None:
        spin_until = time.monotonic() + SPIN_S
        try:
            while True:
                _advance(outgoing, sending=True)
                _advance(incoming, sending=False)
                if not (outgoing or incoming):
                    return
                if time.monotonic() < spin_until:
                    os.sched_yield()
                    continue
                poller = select.poll()
                for peer in outgoing.keys() | incoming.keys():
                    events = select.POLLOUT * (peer in outgoing) | select.POLLIN * (
                        peer in incoming
                    )
                    poller.register(peer, events)
                poller.poll()
        except OSError as error:
            raise UnavailableError(f"a member was lost: {error}") from None

    def _collect(self, tensor: Tensor, receivers: Collection[int]) -> Tensor:
        gathered = tensor.new_empty(self._width, *tensor.shape)
        gathered[self._rank] = tensor
        whole, size = _bytes_of(gathered), tensor.nbytes
        parts = [whole[rank * size : (rank + 1) * size] for rank in range(self._width)]
        self._exchange(
            {peer: parts[self._rank] for rank, peer in self._peers.items() if rank in receivers},
            {peer: parts[rank] for rank, peer in self._peers.items() if self._rank in receivers},
        )
        return gathered

    def all_reduce(self, tensor: Tensor) -> Tensor:
        parts = self._collect(tensor, range(self._width))
        return torch.sum(parts, 0, out=tensor)  # in one order on every member

    def gather(self, tensor: Tensor) -> Tensor:
        return self._collect(tensor, [0])

    def broadcast(self, tensor: Tensor) -> None:
        if self._rank:
            self._exchange({}, {self._peers[0]: _bytes_of(tensor)})
        else:
            self._exchange(dict.fromkeys(self._peers.values(), _bytes_of(tensor)), {})

    def abort(self) -> None:
        for peer in self._peers.values():
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()


def _advance(transfers: Transfers, *, sending: bool) -> None:
    for peer, rest in list(transfers.items()):
        try:
            count = (peer.send if sending else peer.recv_into)(rest) if rest else 0
        except BlockingIOError:
            continue
        if count == len(rest):
            del transfers[peer]
        elif count:
            transfers[peer] = rest[count:]
        else:
            raise ConnectionError("its connection has ended")
