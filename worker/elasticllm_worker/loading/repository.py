"""A model's files, in a folder or at one commit on the Hugging Face Hub."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from elasticllm.core.errors import InvalidArgumentError, NotFoundError, UnavailableError

TOKENIZER_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
# Needed only without tokenizer.json.
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
FINGERPRINT_SAMPLES = 128


class Repository:
    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name, self._download_dir = name, download_dir
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        self.revision = "" if self._folder else revision or "main"

    def find(self, file_name: str) -> Path | None:
        """Download the file if need be. None if the model has no such file."""
        if self._folder:
            return path if (path := self._folder / file_name).is_file() else None
        with self._hub_errors():
            try:
                found = hf_hub_download(
                    self.name, file_name, revision=self.revision, cache_dir=self._download_dir
                )
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError:
                if self._pinned:  # offline: what is not in the cache beside the others is absent
                    return None
                raise
        path = Path(found)
        # All later files come from the same commit.
        self.revision = path.parents[len(Path(file_name).parts) - 1].name
        return path

    @property
    def _pinned(self) -> bool:
        return len(self.revision) == 40

    def require(self, file_name: str) -> Path:
        if path := self.find(file_name):
            return path
        raise NotFoundError(
            f"{self.name} has no {file_name}: name a model in Hugging Face's format"
        )

    def read_json(self, file_name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.require(file_name) if required else self.find(file_name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise InvalidArgumentError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise InvalidArgumentError(f"{path} must hold a JSON object")
        return content

    def fingerprint(self) -> str:
        """Tells revisions apart. A folder has no commit, so its weight files are sampled."""
        if not self._folder:
            return f"{self.name}@{self.revision}"
        hasher = hashlib.sha256()
        for path in sorted(self._folder.glob("*.safetensors")):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for offset in range(0, size, size // FINGERPRINT_SAMPLES + 1):
                    file.seek(offset)
                    hasher.update(file.read(1024))
        return hasher.hexdigest()

    def tokenizer_files(self) -> list[Path]:
        names = TOKENIZER_FILES + (() if self.find("tokenizer.json") else VOCABULARY_FILES)
        return [path for name in names if (path := self.find(name))]

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise NotFoundError(
                f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise NotFoundError(f"{self.name} has no revision {self.revision!r}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise NotFoundError(
                f"{self.name} is neither a folder nor a model on the hub: check the name, and for "
                "a private model set HF_TOKEN"
            ) from None
        except OSError as error:
            raise UnavailableError(
                f"{self.name} is not a folder, and could not be fetched from the hub: {error}"
            ) from None
