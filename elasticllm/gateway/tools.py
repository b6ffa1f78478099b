"""The tools that a chat offers. A call that must be made is forced by a schema."""

from typing import Literal

from pydantic import Field

from elasticllm.core.checks import refuse
from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.structured import StructuredOutputsParams, schema_text
from elasticllm.gateway.body import Body, Many
from elasticllm.gateway.structure import Structure
from elasticllm.gateway.tool_calls import JSON_LIST, CallFormat, CallReader, Json, NamedCallReader

MAX_TOOLS = 1024


class FunctionName(Body):
    name: str = Field(min_length=1)


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    @property
    def arguments_schema(self) -> Json:
        return {"type": "object"} | (self.parameters or {"additionalProperties": False})

    def call_schema(self, number: int) -> Json:
        # With an id of its own, the schema's $refs still start from it.
        arguments = {"$id": f"urn:tool:{number}"} | self.arguments_schema
        return {
            "type": "object",
            "properties": {"name": {"const": self.name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }


class Tool(Body):
    type: Literal["function"]
    function: Function

    def for_template(self) -> Json:
        given = {
            key: value for key, value in self.function if key != "strict" and value is not None
        }
        return {"type": self.type, "function": given}


class NamedChoice(Body):
    type: Literal["function"]
    function: FunctionName


class CalledFunction(FunctionName):
    arguments: str


class ToolCall(Body):
    """One in the history."""

    id: str | None = None
    index: int | None = None  # left by clients that join a stream's pieces
    type: Literal["function"] = "function"
    function: CalledFunction


class Offer(Body):
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)


class ToolUse(Offer, Structure):
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def may_call(self) -> bool:
        """Whether the model decides, and so writes calls in its own format."""
        return bool(self.tools) and self.tool_choice == "auto"

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def structure_field(self) -> str:
        return "tools" if self.must_call else super().structure_field

    def structure(self) -> StructuredOutputsParams | None:
        of_content = super().structure()
        if self.must_call:  # there will be no content
            return StructuredOutputsParams(json=schema_text(self._forced_schema(), "tools"))
        if self.may_call and of_content:
            raise InvalidArgumentError(
                f"{self.structure_field} would leave the model no way to call a tool: leave it "
                'out, or set tool_choice to "none" or "required"',
                param=self.structure_field,
            )
        if self.may_call and any(tool.function.strict for tool in self.tools):
            raise InvalidArgumentError(
                'strict tools need a tool_choice of "required" or a name: with "auto", nothing '
                "holds the model to their schemas",
                param="tools",
            )
        return of_content

    def _forced_schema(self) -> Json:
        functions = {tool.function.name: tool.function for tool in self.tools}
        if not functions:
            raise InvalidArgumentError("this tool_choice needs tools", param="tool_choice")
        if isinstance(self.tool_choice, NamedChoice):
            if (name := self.tool_choice.function.name) not in functions:
                refuse("tool_choice", "one of the tools", name)
            return functions[name].arguments_schema
        calls = [function.call_schema(n) for n, function in enumerate(functions.values())]
        limit = {} if self.parallel_tool_calls else {"maxItems": 1}
        return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | limit

    def call_reader(self, own_format: CallFormat | None) -> CallReader | NamedCallReader | None:
        if isinstance(self.tool_choice, NamedChoice):
            return NamedCallReader(self.tool_choice.function.name)
        form = JSON_LIST if self.must_call else own_format
        names = {tool.function.name for tool in self.tools}
        return CallReader(form, names, parallel=self.parallel_tool_calls) if form else None
