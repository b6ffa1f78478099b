"""`elasticllm reshape`: change a running server's width."""

from typing import Annotated

import typer

from elasticllm.cli.remote import DEFAULT_URL, ApiKey, Url, call
from elasticllm.cli.status import reshape_line


def reshape(
    tp: Annotated[int, typer.Option("--tp", "--tensor-parallel-size", help="The new width.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Change a running server's width, while it serves."""
    print(reshape_line(call(url, api_key, "/reshape", {"tensor_parallel_size": tp})))
