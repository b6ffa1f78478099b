"""Tries a schema in a process that has nothing else to lose."""

import signal
import threading
from functools import lru_cache

from elasticllm.core.errors import UnavailableError
from elasticllm.core.structured import StructuredOutputsParams, bad_schema
from elasticllm.grammar.process import GrammarError, GrammarProcess

VERDICTS_KEPT = 256
_OVERFLOW = "it has too many properties, or is nested too deeply through its $refs"
_FATAL_FAULTS: dict[int | None, str] = {
    -signal.SIGPROF: "it takes too long to compile, so make it smaller",
    -signal.SIGSEGV: _OVERFLOW,
    -signal.SIGBUS: _OVERFLOW,  # on macOS
}


class SchemaChecker:
    """Thread-safe. It blocks for a schema that it has not seen lately."""

    def __init__(self) -> None:
        self._process: GrammarProcess | None = None
        self._lock = threading.Lock()
        self._fault = lru_cache(VERDICTS_KEPT)(self._find_fault)

    def check(self, wanted: StructuredOutputsParams, field: str) -> None:
        if fault := self._fault(wanted):
            raise bad_schema(field, fault)

    def _find_fault(self, wanted: StructuredOutputsParams) -> str | None:
        with self._lock:
            if self._process is None or self._process.exit_code is not None:
                self._process = GrammarProcess()
            try:
                self._process.call("check", wanted)
            except GrammarError as error:
                return str(error)
            except UnavailableError:
                if self._process.exit_code not in _FATAL_FAULTS:
                    raise
                return _FATAL_FAULTS[self._process.exit_code]
            return None

    def close(self) -> None:
        if self._process:
            self._process.close()
