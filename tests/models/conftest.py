import shutil

import pytest

from tests.support.workers import bench_fixtures

_workers, bench = bench_fixtures(3, "package")


@pytest.fixture
def llama_copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "llama")
