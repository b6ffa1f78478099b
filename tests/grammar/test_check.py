from contextlib import closing

import pytest

from elasticllm import StructuredOutputsParams
from elasticllm.core.errors import InvalidArgumentError
from elasticllm.grammar.check import SchemaChecker


def test_a_users_modules_in_the_working_folder_are_not_imported(tmp_path, monkeypatch):
    for name in ("json", "random"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    with closing(SchemaChecker()) as checker, pytest.raises(InvalidArgumentError, match="Invalid"):
        checker.check(StructuredOutputsParams(json={"type": "text"}), "field")
