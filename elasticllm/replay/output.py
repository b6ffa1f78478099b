"""Writes a file whole or not at all, and finds out beforehand whether it can be written."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from elasticllm.core.errors import InvalidArgumentError


def check_writable(path: Path, *, inputs: Iterable[Path]) -> None:
    with _draft_for(path) as draft:
        if path.exists():
            if any(source.exists() and path.samefile(source) for source in inputs):
                raise OSError("it is also an input")
            if not path.is_file():
                raise OSError("it is a folder or a device, not a file")
            if not os.access(path, os.W_OK):
                raise OSError("it is read-only")
        if not draft.parent.is_dir():
            raise OSError("its folder does not exist")
        draft.write_bytes(b"\n")


def write_whole(path: Path, data: bytes) -> None:
    with _draft_for(path) as draft:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path.resolve())


@contextmanager
def _draft_for(path: Path) -> Iterator[Path]:
    draft = path.resolve().parent / f".elasticllm-{os.getpid()}.tmp"
    try:
        yield draft
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write {path}: {error.strerror or error}. Choose another file with --out"
        ) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
