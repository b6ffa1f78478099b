"""The log of the commands that serve: one line an event, with key=value fields."""

import logging
from typing import Annotated, Literal

import typer

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    typer.Option(help="info has a line for each request, and never its text."),
]


def start_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("elasticllm").setLevel(level.upper())
