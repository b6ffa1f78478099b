"""`elasticllm report`: draw results files."""

from pathlib import Path
from typing import Annotated

import typer

from elasticllm.replay.report import write_report


def report(
    results: Annotated[list[Path], typer.Argument(help="Results files, to show side by side.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A page (.html) or a picture (.png).")
    ] = Path("report.html"),
) -> None:
    """Draw width, cache usage, arrivals and latency over time, with the reshapes marked."""
    write_report(results, out)
    print(f"Wrote {out}")
