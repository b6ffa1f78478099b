"""What every request passes first: the key, the limits on input, and a watch for a disconnect."""

import asyncio
import hmac
from contextlib import AsyncExitStack

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from elasticllm.gateway.admission import Quota
from elasticllm.gateway.connections import make_room_for_connections
from elasticllm.gateway.errors import ErrorWriter
from elasticllm.gateway.intake import Intake
from elasticllm.gateway.options import GatewayOptions

OPEN_PATHS = frozenset({"/health", "/health/live", "/ping", "/metrics"})
REQUESTS_A_TURN = 64  # One turn of the event loop parses at most this many.
_KEPT_FREE = 16  # one connection in this many is kept from requests, for health checks


class Guard:
    """Plain ASGI middleware, which adds nothing to the sending of a token."""

    def __init__(self, app: ASGIApp, options: GatewayOptions, errors: ErrorWriter) -> None:
        self._app = app
        self._errors = errors
        self._api_key = options.api_key
        self._intake = Intake(options.max_queued_tokens)
        connections = make_room_for_connections(options.max_queued_requests)
        self._open = Quota(connections - connections // _KEPT_FREE, "connections", "ulimit -Hn")
        self._turns = asyncio.Semaphore(REQUESTS_A_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as held:
            try:
                self._check_key(scope)
                body = await held.enter_async_context(self._intake.take(scope, receive))
                if scope["path"] not in OPEN_PATHS:
                    held.enter_context(self._open.take(1))
                    await self._take_turn()
            except HTTPException as error:
                await self._errors.response(error, scope)(scope, receive, send)
                return
            await self._answer(scope, body, receive, send)

    async def _take_turn(self) -> None:
        """A burst goes in by batches, so its first requests run while the others are parsed."""
        async with self._turns:
            await asyncio.sleep(0)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def answer() -> None:
            await self._app(scope, replay, send)

        async def watch() -> None:
            await receive()  # after the body, this returns when the caller or the answer is gone
            answering.cancel()

        watching, answering = asyncio.create_task(watch()), asyncio.create_task(answer())
        try:
            await asyncio.wait([answering])
        finally:
            watching.cancel()
            answering.cancel()
        if not answering.cancelled():
            answering.result()

    def _check_key(self, scope: Scope) -> None:
        if not self._api_key or scope["path"] in OPEN_PATHS:
            return
        headers, wanted = Headers(scope=scope), self._api_key.encode()
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode("latin-1"), wanted) for key in keys):
            raise HTTPException(
                401,
                "the API key is missing or wrong: send Authorization: Bearer KEY or X-Api-Key",
                {"WWW-Authenticate": "Bearer"},
            )
