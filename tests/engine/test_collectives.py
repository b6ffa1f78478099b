import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch

from elasticllm.core.errors import UnavailableError
from elasticllm_worker.collectives.tcp import TcpCommunicator


class Board:
    def __init__(self):
        self._values, self._changed = {}, threading.Condition()

    def put(self, key, value):
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key):
        with self._changed:
            self._changed.wait_for(lambda: key in self._values)
            return self._values[key]


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture
def ranks(threads):
    """Three, whose first has turned a stranger away."""
    board, hosts = Board(), ["127.0.0.1"] * 3
    first = threads.submit(TcpCommunicator, board, 0, hosts)
    with socket.create_connection((hosts[0], int(board.get("tcp-0")[16:]))) as stranger:
        stranger.sendall(bytes(16) + (1).to_bytes(2))
        assert stranger.recv(1) == b""
    others = list(threads.map(lambda rank: TcpCommunicator(board, rank, hosts), (1, 2)))
    with ExitStack() as stack:
        yield [stack.enter_context(closing(each)) for each in (first.result(), *others)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 1, 20_000])  # the last is more than the sockets' buffers hold
def test_all_ranks_get_the_same_bits(threads, ranks, dtype, rows):
    parts = torch.randn(3, rows, 128, generator=torch.manual_seed(0)).to(dtype)

    def run(communicator, part):
        communicator.broadcast(first := part.clone())
        return first, communicator.gather(part), communicator.all_reduce(part.clone())

    results = list(threads.map(run, ranks, parts))
    assert torch.equal(results[0][1], parts)
    for first, _, total in results:
        assert torch.equal(first, parts[0])
        assert torch.equal(total, parts.sum(0))


def test_an_abort_ends_a_wait_for_a_silent_peer(threads, ranks):
    waiting = threads.submit(ranks[0].all_reduce, torch.ones(4))
    ranks[0].abort()
    assert isinstance(waiting.exception(), UnavailableError)
