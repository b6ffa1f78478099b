"""Each family on the GPU kernels, in float32 and with CUDA graphs, against `transformers`."""

import pytest

from tests.support.families import SMALL_STEPS, assert_matches, save_family
from tests.support.memory_as_context import MemoryModel
from tests.support.reference import random_prompts
from tests.support.workers import bench_fixtures, greedy

pytestmark = pytest.mark.gpu
SMALL = {"device": "cuda", "worker_memory": "256MiB"}

_workers, bench = bench_fixtures(1, "module")


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "opt", "opt-350m", "gpt2"])
def test_family(bench, tmp_path, name):
    bench.start(save_family(tmp_path, name), **SMALL, **SMALL_STEPS)
    assert_matches(bench, tmp_path)


def test_memory_as_context(bench, tiny_llama, tmp_path):
    model = MemoryModel(tiny_llama, tmp_path)
    bench.start(model.folder, **SMALL, **SMALL_STEPS)
    model.assert_outputs(bench.begin(random_prompts(0, 3, 1, 60), greedy(8, logprobs=0)).result())
