"""The model's tokenizer, built from files that a worker sends, so it needs no model volume."""

import asyncio
import importlib
import logging
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import xxhash

from elasticllm.client.encoding import Encoder
from elasticllm.client.prompts import Chat
from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError
from elasticllm.rpc.channel import translated
from elasticllm.rpc.connection import WorkerConnection
from elasticllm_proto.v1 import worker_pb2 as pb

FETCH_TIMEOUT_S = 300.0
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a visible byte as itself, and the others in order from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = dict(enumerate(sorted(set(range(0x100)).difference(_VISIBLE)), 0x100))
_BROKEN = "\ufffd"  # what decoding makes of a character that lacks bytes
_SPACED_TEXT = "a b a"
_importing = threading.Lock()

log = logging.getLogger(__name__)


def import_auto_tokenizer() -> Any:
    """Takes seconds, so callers that start workers do it meanwhile."""
    with _importing:  # its lazy module is not safe to enter from two threads
        # A tokenizer is chosen by its model's config, and the first config imports much of PyTorch.
        importlib.import_module("transformers.models.llama.configuration_llama")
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
    try:
        with tempfile.TemporaryDirectory(prefix="elasticllm-tokenizer-") as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            return _build(folder, list(files), trust_remote_code)
    except OSError as error:
        raise FailedPreconditionError(
            f"the tokenizer's files cannot be written to the temporary folder ({error}): make "
            "room there, or name another with TMPDIR"
        ) from error


def _build(folder: str, names: list[str], trust_remote_code: bool) -> "Tokenizer":
    try:
        return Tokenizer(load_pretrained(folder, trust_remote_code=trust_remote_code))
    except Exception as error:  # transformers raises all kinds
        raise FailedPreconditionError(
            f"no tokenizer can be built from the model's files ({', '.join(names)}): name one "
            f"with the tokenizer option, or set skip_tokenizer_init and send token ids. "
            f"The cause: {error}"
        ) from error


def load_pretrained(name: str, **options: Any) -> Any:
    """Load a `transformers` tokenizer, and check that it keeps the spaces of a text.

    Some versions of `transformers` rebuild a tokenizer as its class's name says, even if its
    tokenizer.json is of another kind. The result loses every space, so we take the file as it is.
    """
    pretrained = import_auto_tokenizer().from_pretrained(name, **options)
    if _keeps_spaces(pretrained):
        return pretrained
    from transformers import PreTrainedTokenizerFast

    with suppress(Exception):  # there may be no tokenizer.json
        if _keeps_spaces(as_saved := PreTrainedTokenizerFast.from_pretrained(name, **options)):
            return as_saved
    log.warning(
        "the model's tokenizer does not give back the spaces of %r. If its answers should have "
        "spaces, name another with the tokenizer option",
        _SPACED_TEXT,
    )
    return pretrained


def _keeps_spaces(pretrained: Any) -> bool:
    token_ids = pretrained.encode(_SPACED_TEXT, add_special_tokens=False)
    return bool(pretrained.decode(token_ids).strip() == _SPACED_TEXT)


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
        self._encoder = Encoder(self._backend)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        vocabulary = self._backend.get_vocab()
        if len(vocabulary) <= len(added):  # what transformers builds from config.json alone
            raise ValueError("they hold no vocabulary")
        self.fingerprint = xxhash.xxh3_64_hexdigest(definition.encode())
        self._lead = self._backend.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self._backend.decode(self._lead, False))
        self._raw_bytes: dict[int, bytes] = {}
        self._length_alone: dict[int, int] = {}
        self.template_defaults: Mapping[str, Any] = {}  # a chat's own variables replace these

    async def encode(
        self, text: str, *, add_special_tokens: bool, context: int, cut: str | None, param: str
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"{param} is not valid Unicode: it has a lone surrogate at {error.start}",
                param=param,
            ) from None
        return await self._encoder.encode(
            text, add_special_tokens=add_special_tokens, context=context, cut=cut, param=param
        )

    def special_tokens(self, texts: Collection[str]) -> dict[str, int]:
        """Return the ids of those texts that a grammar must name as tokens, and cannot spell."""
        return {
            token.content: token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            # llguidance counts every added token between angle brackets as special.
            if token.content in texts and (token.special or token.content.startswith("<"))
        }

    def offsets_in(self, text: str, token_ids: Sequence[int]) -> list[int]:
        """Return where each token begins in the text that `encode` made it from."""
        encoding = self._backend.encode(text, add_special_tokens=True)
        if len(encoding) != len(token_ids):
            encoding = self._backend.encode(text, add_special_tokens=False)
        offsets, covered = [], 0
        for start, end in encoding.offsets:
            # A span may leave out its token's leading space, and that of a BOS or EOS is (0, 0).
            offsets.append(min(start, covered) if end else covered)
            covered = max(covered, end)
        return offsets

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._backend.decode(token_ids, False)
        if _BROKEN not in text:
            return text
        # The tokenizer spoils a whole run of byte tokens for one bad byte, so we decode those.
        pieces: list[str] = []
        for is_raw, group in groupby(token_ids, lambda token: bool(self.raw_bytes(token))):
            run = list(group)
            if is_raw:
                pieces.append(b"".join(map(self.raw_bytes, run)).decode(errors="replace"))
            else:
                pieces.append(self._within(*run) if pieces else self._backend.decode(run, False))
        return "".join(pieces)

    def _within(self, *token_ids: int) -> str:
        text: str = self._backend.decode([*self._lead, *token_ids], False)
        return text[self._lead_length :]

    def token_text(self, token: int) -> str:
        """Return the token as it reads within a text. Alone, it might lose its leading space."""
        return self._within(token)

    def text_after(self, previous: int | None, token: int) -> str:
        """Return the text that a token of whole characters adds after the one before it."""
        if previous is None:
            return self.decode([token])
        if previous not in self._length_alone:
            self._length_alone[previous] = len(self._backend.decode([previous], False))
        text: str = self._backend.decode([previous, token], False)
        return text[self._length_alone[previous] :]

    def raw_bytes(self, token: int) -> bytes:
        """Return the bytes of a byte token or of a part of a character. Other tokens have none."""
        if token not in self._raw_bytes:
            self._raw_bytes[token] = self._find_raw_bytes(token)
        return self._raw_bytes[token]

    def _find_raw_bytes(self, token: int) -> bytes:
        spelling: str = self._backend.id_to_token(token) or ""  # a model may have more tokens
        text = self.token_text(token)
        if (byte := _BYTE_TOKEN.fullmatch(spelling)) and len(text) == 1:
            return bytes.fromhex(byte[1])
        if _BROKEN in text:
            with suppress(UnicodeEncodeError):  # the token really holds U+FFFD
                return spelling.translate(_HIDDEN).encode("latin-1")
        return b""

    def token_bytes(self, token: int) -> bytes:
        """Return the token's bytes, which are exact also if it holds part of a character."""
        return self.raw_bytes(token) or self.token_text(token).encode()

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
                **{**self.template_defaults, **(chat.chat_template_kwargs or {})},
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidArgumentError(
                f"the chat template cannot render these messages: {error}", param="messages"
            ) from None
        return text
