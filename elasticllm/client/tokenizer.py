"""The model's tokenizer, built from files that a worker sends, so it needs no model volume."""

import asyncio
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from elasticllm.client.prompts import Chat
from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError
from elasticllm.rpc.channel import translated
from elasticllm.rpc.connection import WorkerConnection
from elasticllm_proto.v1 import worker_pb2 as pb

FETCH_TIMEOUT_S = 300.0
_BRIEF_TEXT = 2000  # characters that are encoded faster than a thread is woken
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a visible byte as itself, and the others in order from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = dict(enumerate(sorted(set(range(0x100)).difference(_VISIBLE)), 0x100))
_importing = threading.Lock()


def import_auto_tokenizer() -> Any:
    """Takes seconds, so callers that start workers do it meanwhile."""
    with _importing:  # its lazy module is not safe to enter from two threads
        from transformers import AutoTokenizer

    return AutoTokenizer


async def fetch_tokenizer(connection: WorkerConnection, *, trust_remote_code: bool) -> "Tokenizer":
    files: dict[str, bytearray] = defaultdict(bytearray)
    with translated(connection.address):
        async for chunk in connection.stub.GetTokenizer(
            pb.GetTokenizerRequest(), metadata=connection.metadata, timeout=FETCH_TIMEOUT_S
        ):
            files[Path(chunk.name).name] += chunk.data
    return await asyncio.to_thread(_load, files, trust_remote_code)


def _load(files: Mapping[str, bytearray], trust_remote_code: bool) -> "Tokenizer":
    with tempfile.TemporaryDirectory(prefix="elasticllm-tokenizer-") as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        try:
            return Tokenizer(
                import_auto_tokenizer().from_pretrained(folder, trust_remote_code=trust_remote_code)
            )
        except Exception as error:  # transformers raises all kinds
            raise FailedPreconditionError(
                f"no tokenizer can be built from the model's files ({', '.join(files)}): name one "
                f"with the tokenizer option, or set skip_tokenizer_init and send token ids. "
                f"The cause: {error}"
            ) from error


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        if not hasattr(pretrained, "backend_tokenizer"):
            raise ValueError(f"{type(pretrained).__name__} is not built on the tokenizers library")
        # A copy, because transformers leaves a caller's truncation setting in its own.
        definition = pretrained.backend_tokenizer.to_str()
        self._backend = type(pretrained.backend_tokenizer).from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        vocabulary = self._backend.get_vocab()
        if len(vocabulary) <= len(added):  # what transformers builds from config.json alone
            raise ValueError("they hold no vocabulary")
        self.longest_token = max(map(len, vocabulary))
        self.fingerprint = xxhash.xxh3_64_hexdigest(definition.encode())
        self._lead = self._backend.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self.decode(self._lead))

    async def encode(self, text: str, *, add_special_tokens: bool, param: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"{param} is not valid Unicode: it has a lone surrogate at {error.start}",
                param=param,
            ) from None

        def encode() -> list[int]:
            # Only the batch call releases the GIL.
            batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            ids: list[int] = batch[0].ids
            return ids

        return encode() if len(text) <= _BRIEF_TEXT else await asyncio.to_thread(encode)

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._backend.decode(token_ids, False)
        return text

    def token_text(self, token: int) -> str:
        """As it reads within a text. Decoded alone, it might lose its leading space."""
        return self.decode([*self._lead, token])[self._lead_length :]

    def token_bytes(self, token: int) -> bytes:
        """Exact also for a token that holds part of a character."""
        text = self.token_text(token)
        if "\ufffd" in text:
            spelling: str = self._backend.id_to_token(token)
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            with suppress(UnicodeEncodeError):  # the token really holds U+FFFD
                return spelling.translate(_HIDDEN).encode("latin-1")
        return text.encode()

    async def render_chat(self, chat: Chat) -> str:
        """`transformers` runs the template in Jinja's immutable sandbox."""
        if not (chat.chat_template or self.pretrained.chat_template):
            raise InvalidArgumentError(
                "this model has no chat template: give one with chat_template (--chat-template), "
                "or send a plain prompt",
                param="messages",
            )
        messages = chat.plain_messages()
        try:
            text: str = await asyncio.to_thread(
                self.pretrained.apply_chat_template,
                messages,
                tools=chat.tools,
                chat_template=chat.chat_template,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **(chat.chat_template_kwargs or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidArgumentError(
                f"the chat template cannot render these messages: {error}", param="messages"
            ) from None
        return text
