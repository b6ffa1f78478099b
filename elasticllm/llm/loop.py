"""One background event loop for all blocking calls, so that callers need none and may have one."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id: a thread does not survive a fork


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Wait for `work`. If the wait is interrupted, as by Ctrl-C, the work is cancelled."""
    future = asyncio.run_coroutine_threadsafe(work, _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()
        del future  # or an error's traceback and the future would keep each other alive


def _background_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            loop.set_exception_handler(_report)
            threading.Thread(target=loop.run_forever, name="elasticllm", daemon=True).start()
        return _loops[os.getpid()]


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # gRPC wakes all its loops through one socket, and those that read it second find it empty.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
