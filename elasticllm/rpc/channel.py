"""How to reach a worker: addresses, channel settings, the token, and gRPC's errors as ours."""

import hmac
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from elasticllm.core.errors import (
    ElasticLLMError,
    InvalidArgumentError,
    UnavailableError,
    error_for,
)
from elasticllm.rpc.tls import SERVER_NAME, configured_ca

TOKEN_VARIABLE = "ELASTICLLM_TOKEN"  # never a flag: arguments show in the process list
WORKER_PORT = 50051
MAX_MESSAGE_BYTES = 256 << 20
SILENCE_MS = 6000

# Pings notice a peer that is frozen or cut off. gRPC answers them in its own threads, so a worker
# in a long step is not taken for one. Workers must give up on a peer before the controller does
# (LOST_AFTER_S), or one that it has written off could come back and complete a reshape.
SHARED_OPTIONS: list[tuple[str, int]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", SILENCE_MS),
    ("grpc.http2.ping_timeout_ms", SILENCE_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *SHARED_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.so_reuseport", 0),  # Two servers on one port would each get some of its calls.
]
_CLIENT_OPTIONS = [
    *SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, the time allowed for connecting, in which no ping can notice anything.
    ("grpc.min_reconnect_backoff_ms", SILENCE_MS),
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own for each channel
]
_TLS_OPTIONS = [*_CLIENT_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]

Metadata = tuple[tuple[str, str], ...]


def required_token() -> str:
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        raise InvalidArgumentError(f"set {TOKEN_VARIABLE} to the token of the workers")
    return token


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def bearer(token: str) -> Metadata:
    return (("authorization", f"Bearer {token}"),)


def bears(metadata: Iterable[Any], token: str) -> bool:
    ((name, expected),) = bearer(token)
    return hmac.compare_digest(str(dict(metadata).get(name, "")).encode(), expected.encode())


def bind(
    server: grpc.Server | grpc.aio.Server, host: str, port: int, tls: grpc.ServerCredentials | None
) -> int:
    """Return the port, which the system chooses if it is 0."""
    address = join_address(host, port)
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise UnavailableError(f"cannot listen on {address}: choose another host or port") from None


def open_channel(address: str) -> grpc.Channel:
    if ca := configured_ca():
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca), _TLS_OPTIONS)
    return grpc.insecure_channel(address, options=_CLIENT_OPTIONS)


def open_async_channel(address: str, ca: bytes | None = None) -> grpc.aio.Channel:
    """`ca` is for a process whose deployments differ in it. Others take the configured one."""
    if ca := ca or configured_ca():
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(ca), _TLS_OPTIONS)
    return grpc.aio.insecure_channel(address, options=_CLIENT_OPTIONS)


def translate(error: grpc.RpcError, address: str) -> ElasticLLMError:
    ours = error_for(error.code().name, error.details() or error.code().name)
    return UnavailableError(f"worker {address}: {ours}") if type(ours) is UnavailableError else ours


@contextmanager
def translated(address: str) -> Iterator[None]:
    """Raise a failed call to the worker at `address` as one of our errors."""
    try:
        yield
    except grpc.RpcError as error:
        raise translate(error, address) from None
