import random
from dataclasses import replace

import pytest

from elasticllm import SamplingParams
from elasticllm.client import prefixes
from elasticllm.client.groups import Group
from elasticllm.client.prefixes import Prefixes, marks_of
from elasticllm.core.layout import Layout
from elasticllm.core.stats import GroupStats
from tests.support.mock_worker import MODEL

ROOMY = GroupStats(kv_blocks_total=192)


def prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


@pytest.fixture
async def send(fleet):
    """Sends prompts at once, on fresh stats, and names the groups that got them."""
    workers = [await fleet.worker(group=name) for name in "abc"]
    for worker in workers:
        worker.group_stats = ROOMY
    client = await fleet.client(skip_tokenizer_init=True)

    async def send(*prompts):
        await client.directory.refresh()
        params = SamplingParams(max_tokens=1)
        jobs = [await client.prepare({"prompt_token_ids": p}, params, "id") for p in prompts]
        with client.run(jobs, stream=False) as generation:
            async for _ in generation:
                pass
        homes = {request.request_id: w.group for w in workers for request in w.added}
        return "".join(homes[job.samples[0].request.request_id] for job in jobs)

    send.b = workers[1]
    assert await send(*(prompt(seed, 200) for seed in range(3))) == "abc"
    return send


async def test_each_conversation_stays_with_its_group(send):
    for length in (260, 340, 500):
        for seed in (2, 1, 0):
            assert await send(prompt(seed, length)) == "abc"[seed]
    assert await send(prompt(9, 200)) == "a"


async def test_a_short_common_start_does_not_count(send):
    assert await send(prompt(1, 40) + prompt(9, 400)) == "a"


@pytest.mark.parametrize(
    ("stats", "leaving", "home"),
    [
        ({"waiting": 2}, False, "b"),
        ({"waiting": 3}, False, "a"),
        ({"kv_blocks_used": 180}, False, "a"),
        ({"missing_shards": (0,)}, False, "a"),
        ({}, True, "a"),
    ],
)
async def test_it_gives_way_if_its_group_is_clearly_busier_or_full(send, stats, leaving, home):
    send.b.group_stats, send.b.leaving = replace(ROOMY, **stats), leaving
    assert await send(prompt(1, 250)) == home


async def test_a_burst_with_one_prefix_is_still_spread(send):
    homes = await send(*(prompt(1, 200) + prompt(seed, 10) for seed in range(30)))
    assert homes.startswith("bbb")
    assert max(map(homes.count, "abc")) <= 13


def group(blocks):
    layout = Layout(group="g", epoch=1, members=())
    return Group(layout=layout, stats=GroupStats(kv_blocks_total=blocks), model=MODEL)


def test_what_the_cache_has_dropped_is_forgotten_and_what_is_in_use_is_not():
    known, small = Prefixes(), group(64)
    once, often = marks_of(prompt(0, 200), 16), marks_of(prompt(1, 200), 16)
    known.note(small, once, 200)
    assert known.cached(small, once) == 192
    for seed in range(2, 8):
        known.note(small, often, 200)
        known.note(small, marks_of(prompt(seed, 200), 16), 200)
    assert (known.cached(small, once), known.cached(small, often)) == (0, 192)
    known.keep_only(["another"])
    assert known.cached(small, often) == 0


def test_memory_and_work_are_bounded(monkeypatch):
    assert len(marks_of([7] * 131072, 16)) == 39
    monkeypatch.setattr(prefixes, "MOST_MARKS", 50)
    known, huge = Prefixes(), group(10**6)
    sent = [marks_of(prompt(seed, 81), 16) for seed in range(30)]
    for marks in sent:
        known.note(huge, marks, 81)
    assert [known.cached(huge, marks) for marks in sent] == [0] * 20 + [80] * 10
