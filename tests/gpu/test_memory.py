"""GPU memory as the driver reports it. Nothing else may use the GPU meanwhile."""

import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import write_shape
from elasticllm import LLM, SamplingParams
from elasticllm.core.errors import DoesNotFitError, FailedPreconditionError
from elasticllm_worker.pinned import PART_BYTES, THREADS, to_device
from tests.support.reference import assert_greedy, random_prompts
from tests.support.workers import bench_fixtures, greedy, wait_until

pytestmark = pytest.mark.gpu
GIB = 1 << 30
GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
DUMMY_8B = {"load_format": "dummy", "dtype": "bfloat16", "worker_memory": "16GiB"}

_workers, bench = bench_fixtures(1, "module")


def free():
    return torch.cuda.mem_get_info()[0]


def answers(llm, prompts):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], GREEDY)
    return [list(result.outputs[0].token_ids) for result in results]


def timed(name, call):
    began = time.perf_counter()
    call()
    print(f"{name} took {time.perf_counter() - began:.3f} s")


def test_llama_3_8b_hands_the_gpu_over_and_takes_it_back():
    torch.empty(1, device="cuda")  # this process's context is not the model's
    torch.cuda.empty_cache()
    at_first, prompts = free(), random_prompts(0, 1, 4096, 4096)

    def is_all_back():
        return at_first - free() <= 4 << 20  # the driver's own tables may grow by a page or two

    options = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
    with LLM(write_shape("llama-3-8b"), device="cuda", **options) as llm:
        before, worker = answers(llm, prompts), llm.workers[0]
        assert any(before[0])  # weights that were lost would give token 0
        taken, resident = at_first - free(), worker.memory().resident_bytes

        def host_gib():
            return (worker.memory().resident_bytes - resident) / GIB

        def sleep(level):
            timed(f"sleep({level})", lambda: llm.sleep(level))
            returned = 1 - (at_first - free()) / taken
            print(f"it returned {returned:.1%} of {taken / GIB:.1f} GiB")
            print(f"it holds {host_gib():.1f} GiB more of host memory")
            assert returned >= 0.95
            with pytest.raises(FailedPreconditionError, match="asleep"):
                answers(llm, prompts)

        sleep(1)
        pinned_gib = host_gib()
        timed("wake_up()", llm.wake_up)
        assert answers(llm, prompts) == before
        timed("returning the host memory", lambda: wait_until(lambda: host_gib() < 1, timeout=20))

        sleep(2)
        trainers = torch.empty(free() - 8 * GIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(DoesNotFitError):
            llm.wake_up()
        del trainers
        torch.cuda.empty_cache()
        timed("wake_up()", llm.wake_up)
        assert answers(llm, prompts) == before
    timed("returning all after close()", lambda: wait_until(is_all_back, timeout=5))
    assert pinned_gib > 14


def test_weights_on_the_gpu_reach_two_ranks_whose_graphs_are_captured(tiny_llama, tmp_path):
    prompts, weights = random_prompts(0, 4, 20, 60), load_file(tiny_llama / "model.safetensors")
    torch.manual_seed(0)
    new = {name: tensor[torch.randperm(len(tensor))] for name, tensor in weights.items()}
    save_file(new, tmp_path / "model.safetensors")
    shutil.copy(tiny_llama / "config.json", tmp_path)
    options = {"device": "cuda", "worker_memory": "256MiB", "skip_tokenizer_init": True}
    with LLM(tiny_llama, tensor_parallel_size=2, **options) as llm:
        assert_greedy(tiny_llama, prompts, answers(llm, prompts))
        on_gpu = [(name, tensor.cuda()) for name, tensor in new.items()]
        llm.load_weights(on_gpu[::2])
        llm.sleep(1)
        llm.load_weights(on_gpu[1::2])
        llm.wake_up()
        assert_greedy(tmp_path, prompts, answers(llm, prompts))


def test_a_delete_returns_a_llama_3_8b_shard_to_the_driver(bench):
    bench.start(write_shape("llama-3-8b"), enable_prefix_caching=False, **DUMMY_8B)
    worker, prompts = bench.leader, random_prompts(0, 2, 50, 60)

    def answers():
        outputs = bench.begin(prompts, greedy(8, logprobs=3)).result()
        return [(o.tokens, [list(entry.top_token_ids) for entry in o.logprobs]) for o in outputs]

    before, chunks, held = answers(), worker.export([3]), worker.stats().memory
    free = torch.cuda.mem_get_info()[0]
    left = worker.delete([3])
    freed = torch.cuda.mem_get_info()[0] - free
    size = sum(len(chunk.data) for chunk in chunks) + held.kv_bytes - left.kv_bytes
    print(f"the driver got {freed} bytes back for a shard of {size}")
    assert freed >= 0.9 * size
    worker.append([3], chunks)
    assert answers() == before
    assert worker.export([3]) == chunks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_a_tensor_of_many_parts_reaches_the_gpu_whole(dtype):
    stored = torch.randint(256, (2 * THREADS + 1, PART_BYTES + 12), dtype=torch.uint8)
    for source in (stored, stored[1:], stored[:, 4:]):
        with torch.cuda.stream(torch.cuda.Stream()):
            arrived = to_device(source.view(dtype), torch.device("cuda", 0))
            assert torch.equal(arrived.view(torch.uint8).cpu(), source)
