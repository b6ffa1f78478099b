"""The listening socket, and a server that finishes its streams before it stops."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import uvicorn

from elasticllm.client.tokenizer import import_auto_tokenizer
from elasticllm.core.errors import FailedPreconditionError
from elasticllm.gateway.app import build_app
from elasticllm.gateway.connections import IDLE_S, Connection, Lobby, make_room_for_connections
from elasticllm.gateway.front import Front
from elasticllm.rpc.channel import join_address

STALLED_READER_S = 120

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            dualstack_ipv6=host == "::",
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]  # the rest repeats the address
        raise FailedPreconditionError(
            f"cannot listen on {join_address(host, port)}: {cause}. Choose another --host or --port"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit it: Linux ends one whose reader has taken nothing for this long.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_S * 1000)
    return listener


class Server(uvicorn.Server):
    def __init__(self, gateway: Front, host: str) -> None:
        lobby = Lobby(make_room_for_connections(gateway.options.max_queued_requests))
        config = uvicorn.Config(
            build_app(gateway, public=not ipaddress.ip_address(host).is_loopback),
            http=partial(Connection, lobby),  # type: ignore[arg-type]
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_S,
            timeout_graceful_shutdown=round(gateway.options.drain_timeout),
        )
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn would raise them again, and end us before the workers


async def _get_ready(gateway: Front, start: Callable[[], Awaitable[object]]) -> None:
    await start()
    if not gateway.options.skip_tokenizer_init:
        await asyncio.to_thread(import_auto_tokenizer)  # No request should wait for it.
    # A full collection over the libraries' objects would stall every stream for 0.3 s.
    gc.freeze()


async def serve_http(
    gateway: Front, listener: socket.socket, start: Callable[[], Awaitable[object]]
) -> None:
    """Answer from the first moment, while `start` runs, until a signal. A second one cuts short."""
    host, port = listener.getsockname()[:2]
    server = Server(gateway, host)
    serving = asyncio.create_task(server.serve([listener]))
    starting = asyncio.create_task(_get_ready(gateway, start))

    def stop() -> None:
        if server.should_exit:
            serving.cancel()
        else:
            log.info("stopping once the open requests have finished")
        server.should_exit = True
        starting.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    url = f"http://{join_address(host, port)}"
    log.info("listening on %s", url)
    await asyncio.wait([starting])
    if starting.cancelled() or starting.exception():
        server.should_exit = True
    else:
        name = (
            ", ".join(filter(None, (each.model_name for each in gateway.gateways))) or "the model"
        )
        log.info("serving %s at %s/v1", name, url)
    await asyncio.wait([serving])
    for task in (starting, serving):
        if not task.cancelled():
            task.result()
