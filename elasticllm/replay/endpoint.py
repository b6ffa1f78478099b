"""A server's address and key, and failed calls in words, for every command that takes --url."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from elasticllm.core.checks import clean_api_key, refuse
from elasticllm.core.errors import UnavailableError


class CallError(UnavailableError):
    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    """No message shows the key, or a password in the address."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = _base_url(url)
        key = clean_api_key(api_key)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    @contextmanager
    def explained(self, route: str) -> Iterator[None]:
        """Around a call, and the reading of its answer."""
        shown = f"{self.url.copy_with(userinfo=b'')}{route}"
        try:
            yield
        except httpx.TimeoutException:
            raise CallError(f"{shown} was silent for too long") from None
        except httpx.ConnectError as error:
            raise CallError(
                f"cannot reach {shown}: no server answers ({error}). Start `elasticllm serve`, or "
                "correct --url"
            ) from None
        except httpx.HTTPError as error:
            raise CallError(f"lost the connection to {shown}: {error!r}") from None
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise CallError(
                f"{shown} does not answer as ElasticLLM does ({error!r:.200}): check --url"
            ) from None


def refusal(response: httpx.Response) -> CallError:
    """For a response that is no success, and has been read."""
    try:
        message = response.json()["error"]["message"]
    except (LookupError, TypeError, ValueError):
        message = response.reason_phrase
        if not response.is_server_error:  # which a proxy gives while the server is away
            message += ". If this is not an ElasticLLM server, correct --url"
    if response.status_code == httpx.codes.UNAUTHORIZED:
        message = "give the server's API key with --api-key or $ELASTICLLM_API_KEY"
    return CallError(
        f"{response.url.path} answered {response.status_code}: {message}",
        status=response.status_code,
    )


def _base_url(text: str) -> httpx.URL:
    """Also take host:port, and the address with /v1 that OpenAI clients are given."""
    full = text.strip() if "://" in text else f"http://{text.strip()}"
    try:
        url = httpx.URL(full.rstrip("/").removesuffix("/v1"))
        url.raw_host.decode().encode("idna")  # as the resolver will, which refuses a..b
        has_host = bool(url.host) and 0 <= (url.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        url, has_host = httpx.URL(), False
    if url.scheme not in ("http", "https") or not has_host or url.query or url.fragment:
        refuse("--url", "an address such as http://127.0.0.1:8000", re.sub("(?s).*@", "…@", text))
    return url
