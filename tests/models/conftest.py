import shutil

import pytest

from tests.support.workers import Bench


@pytest.fixture(scope="package")
def _three_workers():
    bench = Bench(3)
    yield bench
    bench.close()


@pytest.fixture
def bench(_three_workers):
    _three_workers.reset()
    return _three_workers


@pytest.fixture
def llama_copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "llama")
