"""SmolLM2-135M in float32 under 640 MiB a worker: its output, and its memory as the OS sees it."""

import psutil
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import smol_folder
from tests.support.reference import assert_greedy
from tests.support.workers import Bench, greedy

TEXTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village,"]


@pytest.fixture(scope="module")
def smol():
    bench = Bench(3)
    try:
        bench.start(smol_folder(), worker_memory="640MiB")
        yield bench
    finally:
        bench.close()


@pytest.fixture(scope="module")
def prompts():
    return AutoTokenizer.from_pretrained(smol_folder())(TEXTS).input_ids


def resident(*workers):
    return sum(psutil.Process(worker.process.pid).memory_info().rss for worker in workers)


def test_a_delete_returns_the_shards_bytes_to_the_os(smol, prompts):
    worker, before = smol.leader, smol.generate(prompts, greedy(8))
    chunks = worker.export([1])
    assert max(len(chunk.data) for chunk in chunks) == 2 << 20
    held = resident(worker)
    worker.delete([1])
    assert held - resident(worker) >= 0.9 * sum(len(chunk.data) for chunk in chunks)
    worker.append([1], chunks)
    assert smol.generate(prompts, greedy(8)) == before


def test_tokens_equal_the_reference_through_every_width_and_a_new_leader(smol, prompts):
    generation = smol.begin(prompts, greedy(700))
    for target in (3, smol.workers[2:0:-1], 1):
        generation.wait_for_tokens(generation.tokens + 12)
        smol.reshape(target)
    generation.wait_for_tokens(generation.tokens + 12)
    assert not generation.done
    generation.call.cancel()
    assert_greedy(smol_folder(), prompts, [o.tokens[:] for o in generation.outputs.values()])
    assert smol.group().preemptions == 0


def test_round_trips_lose_no_block_and_leak_no_memory(smol, prompts):
    def round_trip():
        blocks = []
        for width in (3, 1):
            smol.reshape(width)
            smol.generate(prompts[:1], greedy(1))
            blocks.append(smol.group().kv_blocks_total)
        return blocks

    narrow = smol.group().kv_blocks_total
    first = round_trip()
    assert first[0] >= 8 * narrow == 8 * first[1]
    start = resident(*smol.workers)
    assert [round_trip() for _ in range(20)] == [first] * 20
    assert resident(*smol.workers) < 1.05 * start
