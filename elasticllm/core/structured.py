"""What a request asks of its output's form. It is part of the request's value."""

import json
from dataclasses import dataclass
from typing import Any

from elasticllm.core.checks import check_bool, refuse
from elasticllm.core.errors import InvalidArgumentError

FIELD = "structured_outputs"
MAX_SCHEMA_BYTES = 256 << 10


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give `json`, a JSON schema, or `json_object=True`. Names are vLLM's."""

    json: str | dict[str, Any] | None = None  # kept as text
    json_object: bool | None = None
    disable_any_whitespace: bool = False

    def __post_init__(self) -> None:
        check_bool(f"{FIELD}.disable_any_whitespace", self.disable_any_whitespace)
        if self.json_object is not None:
            check_bool(f"{FIELD}.json_object", self.json_object)
        if (self.json is not None) == bool(self.json_object):
            raise InvalidArgumentError(f"{FIELD} needs either json or json_object", param=FIELD)
        if self.json is not None:
            object.__setattr__(self, "json", schema_text(self.json, FIELD))

    @property
    def schema(self) -> str:
        return self.json if isinstance(self.json, str) else '{"type": "object"}'


def schema_text(schema: object, field: str) -> str:
    if not isinstance(schema, str | dict):
        refuse(field, "a JSON schema, as a dict or as text", schema)
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_schema(field, f"it cannot be written as JSON ({error})") from None
    if size > MAX_SCHEMA_BYTES:
        raise bad_schema(field, f"it has {size} bytes, and the most is {MAX_SCHEMA_BYTES}")
    return text


def bad_schema(field: str, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the schema in {field} cannot be used: {cause}", param=field)
