"""Every failure, in OpenAI's shape and with the fitting status."""

import json
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from elasticllm.core import errors

HANDLED = (errors.ElasticLLMError, RequestValidationError, HTTPException)

_STATUS_BY_CODE = {
    errors.InvalidArgumentError.code: 400,
    errors.DoesNotFitError.code: 400,
    errors.NotFoundError.code: 404,
    errors.FailedPreconditionError.code: 409,
    errors.ConflictError.code: 409,
    errors.UnavailableError.code: 503,
}
_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Not from http.HTTPStatus, whose phrases change between versions of Python.
ERROR_CODES = {
    400: "bad_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "content_too_large",
    429: "too_many_requests",
    502: "bad_gateway",
    503: "service_unavailable",
}


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and the body."""
    param = getattr(error, "param", None)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, (message, param) = 400, _explain(error)
    else:  # what is not the caller's fault is a worker's
        status, message = _STATUS_BY_CODE.get(getattr(error, "code", ""), 502), str(error)
    kind = _TYPE_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = ERROR_CODES.get(status)
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status in (429, 503):
        headers["Retry-After"] = "1"
    elif status == 502:  # the request may be what broke the worker. OpenAI's clients read this.
        headers["X-Should-Retry"] = "false"
    # json.dumps escapes lone surrogates, which a message may quote.
    return Response(json.dumps(body), status, headers, "application/json")


async def handle_error(_: Request, error: Exception) -> Response:
    return error_response(error)


def _explain(error: RequestValidationError) -> tuple[str, str | None]:
    # A field with several forms fails once for each. The deepest failure is the one that was meant.
    problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
    cause = problem.get("ctx", {}).get("error")
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {cause} at character {problem['loc'][-1]}", None
    if isinstance(cause, errors.InvalidArgumentError) and len(problem["loc"]) == 1:
        return str(cause), cause.param
    path = [str(part) for part in problem["loc"][1:] if part != "str" and "[" not in str(part)]
    return f"{'.'.join(path) or 'the body'}: {cause or problem['msg']}", next(iter(path), None)
