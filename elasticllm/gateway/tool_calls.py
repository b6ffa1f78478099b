"""Finds tool calls in a model's text. However the text is cut into pieces, the result is one."""

import json
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*(?=\{)')
_WORD = re.compile(r".\w*", re.DOTALL)
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. Formats differ in what surrounds it."""

    marks: tuple[str, ...]
    opener: str | None = None  # without one, calls come only before any other text
    sign: str = ""  # in a chat template that teaches this format


FORMATS = {
    "hermes": CallFormat(
        marks=("<tool_call>", "</tool_call>"), opener="<tool_call>", sign="<tool_call>"
    ),
    "llama3_json": CallFormat(marks=("<|python_tag|>", ";"), sign="ipython"),
}
JSON_LIST = CallFormat(marks=("[", ",", "]"))


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


class NamedCallReader:
    """The whole text is one call's arguments."""

    finish_reason = "stop"  # as OpenAI and vLLM have it

    def __init__(self, name: str) -> None:
        self._name = name
        self.count = 0

    def read(self, text: str, *, last: bool) -> tuple[str, list[Json]]:
        piece = {"function": {"arguments": text}} if self.count else _call(self._name, text)
        self.count = 1
        return "", [piece]


class CallReader:
    """Gives each call whole, so that what turns out to be none can still be given as text."""

    def __init__(self, form: CallFormat, names: Collection[str], *, parallel: bool) -> None:
        self._form, self._names, self._parallel = form, names, parallel
        self._mark = re.compile("|".join(map(re.escape, form.marks)))
        self._gap = re.compile(rf"(?:\s|{self._mark.pattern})*")
        self._held = ""
        self._had_text = self._after_call = False
        self.count = 0

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if self.count else "stop"

    def read(self, text: str, *, last: bool) -> tuple[str, list[Json]]:
        """Return the text that is surely not part of a call, and the calls that are now whole."""
        held, at, content, calls = self._held + text, 0, [], []
        while True:
            gap = _match(self._gap, held, at)
            start = at + len(gap)
            if start == len(held):
                content.append(gap if last and not self._after_call else "")
                break
            if not last and any(_could_become(held, start, mark) for mark in self._form.marks):
                break
            opened = self._form.opener in gap if self._form.opener else not self._had_text
            if opened and held[start] == "{":
                try:
                    value, end = _decode(held, start)
                    call = self._as_call(value, held[start:end])
                except (ValueError, RecursionError):
                    if not last:
                        break
                    call = None
                if call:
                    if self._parallel or not self.count:
                        calls.append(call)
                        self.count += 1
                    at, self._after_call = end, True
                    continue
            word = _match(_WORD, held, start)
            content += [self._past_last_call(gap) if self._after_call else gap, word]
            at, self._had_text, self._after_call = start + len(word), True, False
        self._held = held[at:]
        return "".join(content), calls

    def _past_last_call(self, gap: str) -> str:
        """Drop the marks that end a call, but not one that opens what follows."""
        opener = self._form.opener
        ending, opening, rest = gap.partition(opener) if opener else (gap, "", "")
        return self._mark.sub("", ending) + opening + rest

    def _as_call(self, value: Json, text: str) -> Json | None:
        name, arguments = value.get("name"), _ARGUMENTS.search(text)
        if not (isinstance(name, str) and name in self._names):
            return None
        if not arguments:  # without an opener, a name alone could be an answer in JSON
            return _call(name, "{}") if self._form.opener and len(value) == 1 else None
        # As written: parsing and writing them again would change large numbers.
        return _call(name, text[arguments.end() : _decode(text, arguments.end())[1]])


def _match(pattern: re.Pattern[str], text: str, start: int) -> str:
    found = pattern.match(text, start)
    return found[0] if found else ""


def _could_become(text: str, start: int, mark: str) -> bool:
    return len(text) - start < len(mark) and mark.startswith(text[start:])
