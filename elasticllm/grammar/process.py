"""The parent's side of a grammar process."""

import os
import subprocess
import sys
from importlib.util import find_spec
from multiprocessing import Pipe
from typing import Any

from elasticllm.core.errors import FailedPreconditionError, UnavailableError


class GrammarError(Exception):
    """llguidance refuses a schema, a token or a tokenizer."""


class GrammarProcess:
    """Calls the methods of `host.Host`. The child ends when its parent does, by whatever signal.

    A line serves one thread at a time, and a slow call on one line does not delay another line.
    """

    def __init__(self, lines: int = 1) -> None:
        if not find_spec("llguidance"):
            raise FailedPreconditionError("structured outputs need llguidance: pip install it")
        self._lines, far_ends = zip(*(Pipe() for _ in range(lines)), strict=True)
        descriptors = [end.fileno() for end in far_ends]
        self._child = subprocess.Popen(
            # With -P and our own path, it imports what we do, whatever lies in its folder.
            [sys.executable, "-P", "-m", "elasticllm.grammar.host", *map(str, descriptors)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the parent, which may still have requests
        )
        for end in far_ends:
            end.close()

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def call(self, method: str, *arguments: object, line: int = 0, timeout: float = 120) -> Any:
        connection = self._lines[line]
        try:
            connection.send((method, arguments))
            if not connection.poll(timeout):
                raise TimeoutError
            reply = connection.recv()
        except (EOFError, OSError):
            self.close()
            raise UnavailableError("the process that follows grammars was lost: retry") from None
        if isinstance(reply, GrammarError):
            raise reply
        return reply

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
