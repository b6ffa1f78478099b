import pytest

from tests.support.mock_worker import MockFleet


@pytest.fixture
async def fleet():
    async with MockFleet() as fleet:
        yield fleet
