"""The errors that callers can act on. Each has a gRPC status code, to cross processes whole."""

from typing import ClassVar


class ElasticLLMError(RuntimeError):
    """The base of all our errors. The message names the cause and the way out."""

    code: ClassVar[str] = "INTERNAL"


class InvalidArgumentError(ElasticLLMError, ValueError):
    """The input is wrong whatever the state. `param` names the field, where one is to blame."""

    code = "INVALID_ARGUMENT"

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class NotFoundError(ElasticLLMError):
    code = "NOT_FOUND"


class AlreadyExistsError(ElasticLLMError):
    code = "ALREADY_EXISTS"


class FailedPreconditionError(ElasticLLMError):
    """The input may be right, but not for the present state."""

    code = "FAILED_PRECONDITION"


class ConflictError(ElasticLLMError):
    """The epoch has moved on or a reshape is under way: read the state again, and retry."""

    code = "ABORTED"


class DoesNotFitError(ElasticLLMError):
    code = "RESOURCE_EXHAUSTED"


class DataLossError(ElasticLLMError):
    code = "DATA_LOSS"


class UnavailableError(ElasticLLMError):
    code = "UNAVAILABLE"


class UnauthenticatedError(ElasticLLMError):
    code = "UNAUTHENTICATED"


_BY_CODE = {error.code: error for error in ElasticLLMError.__subclasses__()} | {
    "DEADLINE_EXCEEDED": UnavailableError,
    "CANCELLED": UnavailableError,
}


def error_for(code: str, message: str) -> ElasticLLMError:
    """Rebuild an error from the name of its status code."""
    return _BY_CODE.get(code, ElasticLLMError)(message)
