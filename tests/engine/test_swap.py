import pytest

from elasticllm_worker.device import Device
from tests.support import scenarios


@pytest.mark.parametrize("shards", [range(4), range(1, 3), range(3, 4)])
def test_swap_and_block_copy_are_bit_exact(tiny_llama, shards):
    scenarios.assert_block_copies_are_exact(tiny_llama, Device(), "float16", shards)


def test_swapped_requests_survive_reshapes(bench, tiny_llama):
    scenarios.swap_through_reshapes(bench, tiny_llama)
