"""Both ends of the calls from a pool's controller to its hosts and its gateways."""

import hashlib
import hmac
from typing import TYPE_CHECKING, Any, cast

import grpc

from elasticllm.core.pool.orders import DoorsOrder, DoorsState, HostOrder, HostState
from elasticllm.rpc.channel import (
    SERVER_OPTIONS,
    bearer,
    bears,
    bind,
    open_async_channel,
    translated,
)
from elasticllm.rpc.codec import decode, encode
from elasticllm_proto.v1 import pool_pb2 as pb
from elasticllm_proto.v1.pool_pb2_grpc import DoorsStub, HostStub

if TYPE_CHECKING:
    from elasticllm_proto.v1.pool_pb2_grpc import DoorsAsyncStub, HostAsyncStub

DOORS_PORT = 8001


def doors_key(token: str) -> str:
    """A gateway has no certificate, so calls to it must not give the workers' token away."""
    return hmac.new(token.encode(), b"doors", hashlib.sha256).hexdigest()


class HostConnection:
    def __init__(self, address: str, token: str, ca: bytes | None) -> None:
        self.address, self._metadata = address, bearer(token)
        self._channel = open_async_channel(address, ca)
        self._stub = cast("HostAsyncStub", HostStub(self._channel))  # type: ignore[redundant-cast]

    async def sync(self, order: HostOrder, timeout: float) -> HostState:
        request = encode(order, pb.HostOrder)
        with translated(self.address):
            reply = await self._stub.Sync(request, metadata=self._metadata, timeout=timeout)
        return decode(reply, HostState)

    async def close(self) -> None:
        await self._channel.close(None)


class DoorsConnection:
    def __init__(self, address: str, token: str) -> None:
        self.address, self._metadata = address, bearer(doors_key(token))
        self._channel = open_async_channel(address)
        self._stub = cast("DoorsAsyncStub", DoorsStub(self._channel))  # type: ignore[redundant-cast]

    async def exchange(self, order: DoorsOrder, timeout: float) -> DoorsState:
        request = encode(order, pb.DoorsOrder)
        with translated(self.address):
            reply = await self._stub.Exchange(request, metadata=self._metadata, timeout=timeout)
        return decode(reply, DoorsState)

    async def close(self) -> None:
        await self._channel.close(None)


def open_server(
    host: str, port: int, tls: grpc.ServerCredentials | None = None
) -> tuple[grpc.aio.Server, int]:
    """Return a server that has yet to be started, and its port."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    return server, bind(server, host, port, tls)


async def check_caller(context: grpc.aio.ServicerContext[Any, Any], key: str) -> None:
    if not bears(context.invocation_metadata() or (), key):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "this is not the pool's token")
