"""What every call passes through: the token is checked, and our errors become status codes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from elasticllm.core.errors import ElasticLLMError, UnauthenticatedError
from elasticllm.rpc.channel import TOKEN_VARIABLE, bears

logger = logging.getLogger(__name__)

OPEN_PREFIX = "/grpc.health.v1.Health/"  # probes carry no token


class Guard(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler = continuation(details)
        if handler is None or details.method.startswith(OPEN_PREFIX):
            return handler
        if not bears(details.invocation_metadata, self._token):
            # Takes the request as a stream, so that none of it is read.
            return grpc.stream_stream_rpc_method_handler(_refuse)
        kind = "_".join(
            "stream" if streaming else "unary"
            for streaming in (handler.request_streaming, handler.response_streaming)
        )
        method = getattr(handler, kind)

        def reply(request: Any, context: grpc.ServicerContext) -> Any:
            with _as_status(context):
                return method(request, context)

        def replies(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with _as_status(context):
                yield from method(request, context)

        return handler._replace(**{kind: replies if handler.response_streaming else reply})


def _refuse(_: Any, context: grpc.ServicerContext) -> Any:
    with _as_status(context):
        raise UnauthenticatedError(
            f"send the metadata 'authorization: Bearer TOKEN', with the worker's {TOKEN_VARIABLE}"
        )


@contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except ElasticLLMError as error:
        context.abort(grpc.StatusCode[error.code], str(error))
    except grpc.RpcError:  # the caller went away
        raise
    except Exception as error:
        logger.exception("a call failed")
        context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")
