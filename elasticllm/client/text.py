"""Turns tokens into text as they come. Text that was given out is never taken back."""

from collections.abc import Sequence

from elasticllm.client.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what decoding makes of a character that lacks bytes
_MOST_PENDING = 64  # tokens; only a run of invalid bytes gets this far, and it must not cost n²


class Detokenizer:
    """Gives whole characters only.

    A token's text depends on the one before it (a first token loses its leading space), so new
    tokens are decoded behind the previous ones, whose text is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._pending: list[int] = []
        tails = (list(prompt[-size:]) for size in range(1, 5))
        self._follow(next((tail for tail in tails if _BROKEN not in self._decode(tail)), []))

    def _follow(self, context: list[int]) -> None:
        self._context = context
        self._context_length = len(self._decode(context))

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        if text.endswith(_BROKEN) and len(self._pending) < _MOST_PENDING:
            return ""
        text = text[self._context_length :]
        self._follow(self._pending)
        self._pending = []
        return text

    def flush(self) -> str:
        return self._decode(self._context + self._pending)[self._context_length :]


class StopScanner:
    """Holds back the text that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._keep = max(map(len, stops)) - 1
        self.held = ""
        self.found: str | None = None

    def add(self, new: str, *, may_stop: bool) -> str:
        """Return the text that is now safe to show. Once `found` is set, that was the last."""
        text = self.held + new
        matches = [
            (start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(0, len(self.held) - len(stop) + 1))) >= 0
        ]
        if matches:
            start, self.found = min(matches)
            self.held = ""
            return text[:start] + (self.found if self._include_stop else "")
        safe = max(0, len(text) - self._keep)
        self.held = text[safe:]
        return text[:safe]
