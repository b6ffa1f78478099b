"""What the routes of one gateway share."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from elasticllm.client.client import Client
from elasticllm.client.model import Model
from elasticllm.core.checks import refuse
from elasticllm.core.errors import InvalidArgumentError
from elasticllm.core.stats import ReshapeReport
from elasticllm.core.structured import StructuredOutputsParams
from elasticllm.gateway.admission import Quota
from elasticllm.gateway.metrics import Metrics
from elasticllm.gateway.options import GatewayOptions
from elasticllm.gateway.tool_calls import FORMATS, CallFormat
from elasticllm.grammar.check import SchemaChecker

Reshape = Callable[[int | list[int]], Awaitable[ReshapeReport]]


class Gateway:
    """Without `reshape`, something else decides the shape: on Kubernetes, the resource."""

    def __init__(
        self,
        client: Client,
        options: GatewayOptions,
        *,
        reshape: Reshape | None = None,
        status: Callable[[], Awaitable[dict[str, Any]]] | None = None,
        hold_requests: bool = False,
    ) -> None:
        self.client = client
        self.options = options
        self.reshape = reshape
        self.status = status or client.status
        self.hold_requests = hold_requests
        self.chat_template = _read_template(options.chat_template)
        self.request_quota = Quota(options.max_queued_requests, "samples", "--max-queued-requests")
        self.token_quota = Quota(options.max_queued_tokens, "prompt tokens", "--max-queued-tokens")
        self.metrics = Metrics(client, lambda: self.model_name or "")
        self._schemas = SchemaChecker()
        # Not the loop's own threads, for which chats and long prompts would then wait.
        self._schema_threads = ThreadPoolExecutor(8, "schema")

    @property
    def model_name(self) -> str | None:
        model = self.client.model
        return self.options.served_model_name or (model.info.name if model else None)

    async def model(self, asked_for: str | None) -> Model:
        """Wait until a group serves. In a rollout, the old and the new name are both right."""
        if name := self.options.served_model_name:
            _check_name(asked_for, {name})
        model = await self.client.wait_for_model()
        if not name:
            _check_name(asked_for, {group.model.name for group in self.client.directory.groups})
        return model

    async def check_schema(self, wanted: StructuredOutputsParams, field: str) -> None:
        await asyncio.wrap_future(self._schema_threads.submit(self._schemas.check, wanted, field))

    def call_format(self, model: Model) -> CallFormat:
        """How the model writes the calls that it decides on."""
        if self.options.enable_auto_tool_choice:
            if self.options.tool_call_parser:
                return FORMATS[self.options.tool_call_parser]
            own = model.require_tokenizer("tools").pretrained.chat_template  # may be several
            for form in FORMATS.values():
                if form.sign in str(self.chat_template or own):
                    return form
        raise InvalidArgumentError(
            'tools need a tool_choice of "required", "none" or a name here: for "auto", the server '
            "needs --enable-auto-tool-choice, and a chat template that shows the model's format or "
            f"a --tool-call-parser ({', '.join(FORMATS)})",
            param="tools",
        )


def _check_name(asked_for: str | None, names: set[str]) -> None:
    if asked_for and names and asked_for not in names:
        served = " and ".join(map(repr, sorted(names)))
        raise HTTPException(404, f"there is no model {asked_for!r:.256}: this server has {served}")


def _read_template(text: str | None) -> str | None:
    if text is None or "{" in text:
        return text
    if not os.access(text, os.R_OK) or Path(text).is_dir():
        refuse("--chat-template", "a Jinja template or a readable file", text)
    return Path(text).read_text()
