"""Calls to a running server, for the commands that take --url."""

from typing import Annotated, Any

import httpx
import typer

from elasticllm.core.errors import ElasticLLMError, UnavailableError

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(help="The server.")]
ApiKey = Annotated[str | None, typer.Option(envvar="ELASTICLLM_API_KEY", help="The server's key.")]


def call(url: str, api_key: str | None, route: str, body: dict[str, Any] | None = None) -> Any:
    """GET the route or, with a body, POST to it and wait however long that takes."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        response = httpx.request(
            "POST" if body else "GET",
            base + route,
            json=body,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(30, read=None) if body else 30,
            trust_env=False,  # as replay: a proxy is for the outside world
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnavailableError(
            f"no server answers at {base} ({error}): run `elasticllm serve`, or set --url"
        ) from None
    try:
        if response.is_success:
            return response.json()
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{base} is not an ElasticLLM server: {route} gave HTTP {response.status_code}"
    raise ElasticLLMError(message)
