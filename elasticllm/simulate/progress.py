"""What `simulate` shows while it works: one line in a terminal, or one now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from elasticllm.simulate.fleet import Shape
from elasticllm.simulate.run import Kind
from elasticllm.simulate.table import name_of

TERMINAL_INTERVAL_S = 0.1
LOG_INTERVAL_S = 10.0


@contextmanager
def progress_line(span_s: float) -> Iterator[Callable[[Kind, Shape, float], None]]:
    console = Console(stderr=True, highlight=False)
    interval_s = TERMINAL_INTERVAL_S if console.is_interactive else LOG_INTERVAL_S
    shown_at = time.monotonic()
    with console.status("") as status:

        def show(kind: Kind, shape: Shape, seconds: float) -> None:
            nonlocal shown_at
            if (now := time.monotonic()) - shown_at >= interval_s:
                shown_at, seconds = now, min(seconds, span_s)
                text = f"Simulating {name_of(kind, shape)}: at {seconds:,.0f} s of {span_s:,.0f}"
                (status.update if console.is_interactive else console.print)(text)

        yield show
