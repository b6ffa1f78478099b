"""Calls to a running server, for the commands that take --url."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import httpx
import typer

from elasticllm.replay.endpoint import Endpoint, refusal

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(help="The server.")]
ApiKey = Annotated[str | None, typer.Option(envvar="ELASTICLLM_API_KEY", help="The server's key.")]

T = TypeVar("T")


def call(
    server: Endpoint, route: str, read: Callable[[Any], T], body: dict[str, Any] | None = None
) -> T:
    """GET the route or, with a body, POST to it and wait however long that takes.

    `read` takes the JSON. If it stumbles, the answer is some other server's.
    """
    with server.explained(route):
        response = httpx.request(
            "POST" if body else "GET",
            f"{server.url}{route}",
            json=body,
            headers=server.headers,
            timeout=httpx.Timeout(30, read=None) if body else 30,
            trust_env=False,  # as replay: a proxy is for the outside world
        )
        if not response.is_success:
            raise refusal(response)
        return read(response.json())
