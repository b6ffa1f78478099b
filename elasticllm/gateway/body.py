"""What every part of a request's body has in common: nothing in it is ignored."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from elasticllm.core.errors import InvalidArgumentError

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items make a million errors


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    # What we do not support, with the value that asks for nothing. Clients send those unasked.
    idle: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, data: object) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object, sent as Content-Type: application/json")
        kept = {k: v for k, v in data.items() if v is not None and v not in cls.idle.get(k, ())}
        for name in kept.keys() - {field.alias or n for n, field in cls.model_fields.items()}:
            raise InvalidArgumentError(f"{name!r:.80} is not supported: leave it out", param=name)
        return kept
