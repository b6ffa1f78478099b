"""What every request passes first: the key, the size limit, and a watch for a disconnect."""

import asyncio
import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from elasticllm.core.sizes import format_size
from elasticllm.gateway.errors import error_response

MAX_BODY_BYTES = 8 << 20  # a million token ids
OPEN_PATHS = frozenset({"/health", "/health/live", "/metrics"})


class Guard:
    """Plain ASGI middleware, which adds nothing to the sending of a token."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_key(scope)
            body = await _read_body(receive)
        except HTTPException as error:
            await error_response(error)(scope, receive, send)
            return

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
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            key.encode("latin-1"), self._api_key.encode()
        ):
            raise HTTPException(
                401,
                "the API key is missing or wrong: send it as Authorization: Bearer KEY",
                {"WWW-Authenticate": "Bearer"},
            )


async def _read_body(receive: Receive) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "the body was cut short")
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body must be at most {format_size(MAX_BODY_BYTES)}")
        if not message.get("more_body"):
            return bytes(body)
