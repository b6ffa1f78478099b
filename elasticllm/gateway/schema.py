"""Request bodies. Types are checked here, and ranges by `SamplingParams`."""

# ruff: noqa: RUF012  (Body declares `idle` a class variable)

from dataclasses import fields
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from elasticllm.client.prompts import Chat, Prompt
from elasticllm.core.checks import check_int, refuse
from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.request import MAX_LISTED_TOKENS, MAX_LOGPROBS, SamplingParams
from elasticllm.gateway.body import Body, Many
from elasticllm.gateway.structure import Structure
from elasticllm.gateway.tools import Offer, ToolCall, ToolUse

MAX_PROMPTS = 2048
MAX_MESSAGES = 8192


class StreamOptions(Body):
    idle = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(Body):
    model: str | None = None


class GenerateBody(ModelBody, Structure):
    """What the two generating routes share. A field that is unset takes SamplingParams' default."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool = False

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=MAX_LISTED_TOKENS)
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def _params(self, **own: Any) -> SamplingParams:
        if self.stream_options and not self.stream:
            raise InvalidArgumentError("stream_options needs stream: true", param="stream_options")
        shared = {field.name for field in fields(SamplingParams)} & GenerateBody.model_fields.keys()
        values = {name: getattr(self, name) for name in shared & self.model_fields_set}
        if self.logit_bias:
            try:
                values["logit_bias"] = {int(token): b for token, b in self.logit_bias.items()}
            except ValueError:
                refuse("logit_bias", "keyed by token ids", list(self.logit_bias))
        values["structured_outputs"] = self.structure()
        return SamplingParams(**values | own)


class CompletionBody(GenerateBody):
    idle = {"best_of": (1,), "suffix": ("",)}

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    echo: bool = False
    logprobs: int | None = None

    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        prompts: Any = self.prompt if several else [self.prompt]
        if len(prompts) > MAX_PROMPTS:
            refuse("prompt", f"at most {MAX_PROMPTS} prompts", len(prompts))
        return [p if isinstance(p, str) else {"prompt_token_ids": p} for p in prompts]

    def params(self) -> SamplingParams:
        scores_prompt = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        return self._params(
            logprobs=self.logprobs, prompt_logprobs=(self.logprobs or 0) if scores_prompt else None
        )


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    idle = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant makes tool_calls")
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        return self


class Conversation(Offer):
    messages: Many[Message] = Field(max_length=MAX_MESSAGES)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self, template: str | None) -> Chat:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        for message in messages:
            if message["role"] == "developer":  # OpenAI's newer name, which few templates know
                message["role"] = "system"
        generate = self.add_generation_prompt
        return Chat(
            messages=messages,
            tools=[tool.for_template() for tool in self.tools] or None,
            chat_template=template,
            add_generation_prompt=not self.continue_final_message if generate is None else generate,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class ChatBody(GenerateBody, Conversation, ToolUse):
    idle = {
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def params(self) -> SamplingParams:
        check_int("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise InvalidArgumentError("top_logprobs needs logprobs: true", param="top_logprobs")
        if self.max_completion_tokens is not None:
            check_int("max_completion_tokens", self.max_completion_tokens, 1)
        # A format's marks may be special tokens.
        skip = not self.may_call if self.skip_special_tokens is None else self.skip_special_tokens
        return self._params(
            skip_special_tokens=skip,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class TokenizeBody(ModelBody, Conversation):
    prompt: str | None = None
    messages: Many[Message] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None

    def content(self, template: str | None) -> Prompt:
        if (self.prompt is None) != bool(self.messages):
            raise InvalidArgumentError("give either prompt or messages", param="prompt")
        return self.chat(template) if self.prompt is None else self.prompt


class DetokenizeBody(ModelBody):
    tokens: Many[int]


class ReshapeBody(Body):
    tensor_parallel_size: int | None = None
    shape: Many[int] | None = None

    def wanted(self) -> int | list[int]:
        if self.shape is not None and self.tensor_parallel_size is None:
            return list(self.shape)
        if self.tensor_parallel_size is not None and self.shape is None:
            return self.tensor_parallel_size
        raise InvalidArgumentError(
            "give either tensor_parallel_size, for every group, or shape, such as [2, 1, 1]",
            param="shape",
        )
