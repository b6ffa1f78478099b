import pytest

from tests.support.workers import Bench


@pytest.fixture(scope="package")
def _workers():
    bench = Bench(4)
    yield bench
    bench.close()


@pytest.fixture
def bench(_workers):
    """Four running workers with no model."""
    _workers.reset()
    return _workers
