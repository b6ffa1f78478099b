"""The two ways in which a body asks for JSON: OpenAI's and vLLM's."""

# ruff: noqa: RUF012  (Body declares `idle` a class variable)

from typing import Any, Literal

from pydantic import Field

from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.structured import FIELD, StructuredOutputsParams, schema_text
from elasticllm.gateway.body import Body


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # the schema binds either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    idle = {"disable_additional_properties": (False,)}

    json_: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None
    disable_any_whitespace: bool = False


class Structure(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def structure_field(self) -> str:
        """The one to blame for a fault in `structure`."""
        return FIELD if self.structured_outputs else "response_format"

    def structure(self) -> StructuredOutputsParams | None:
        wanted, field = self.response_format, "response_format"
        if wanted and (wanted.type == "json_schema") != bool(wanted.json_schema):
            raise InvalidArgumentError(
                f"{field} has json_schema exactly when that is its type", param=field
            )
        if given := self.structured_outputs:
            if wanted and wanted.type != "text":
                raise InvalidArgumentError(f"give {field} or {FIELD}, not both", param=field)
            return StructuredOutputsParams(
                json=given.json_,
                json_object=given.json_object,
                disable_any_whitespace=given.disable_any_whitespace,
            )
        if wanted is None or wanted.type == "text":
            return None
        if wanted.json_schema is None:
            return StructuredOutputsParams(json_object=True)
        return StructuredOutputsParams(json=schema_text(wanted.json_schema.schema_, field))
