"""`elasticllm reshape`: change a running server's width or shape."""

from typing import Annotated

import typer

from elasticllm.cli.flags import parse_shape
from elasticllm.cli.remote import DEFAULT_URL, ApiKey, Url, call
from elasticllm.cli.status import reshape_line
from elasticllm.replay.endpoint import Endpoint


def reshape(
    tp: Annotated[
        int | None,
        typer.Option("--tp", "-tp", "--tensor-parallel-size", help="A width for every group."),
    ] = None,
    shape: Annotated[str | None, typer.Option(help="The width of each, such as 2,1,1.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Change a running server's width, or merge and split its groups, while it serves."""
    if (tp is None) == (shape is None):
        raise typer.BadParameter("give either --tp or --shape")
    body = {"tensor_parallel_size": tp} if shape is None else {"shape": parse_shape(shape)}
    print(call(Endpoint(url, api_key), "/reshape", reshape_line, body))
