"""A model whose streams are ahead of their target makes way for another, and then goes on."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from elasticllm.core.pool.file import parse_pool
from tests.chaos.forked_pool import forked_pool
from tests.chaos.load import Load, save_model
from tests.control.support import generate
from tests.pool.remote import remote_pool
from tests.pool.test_remote import ask, status
from tests.pool.test_serve_pool import PROMPT, body
from tests.support.checkpoints import save_tiny_llama
from tests.support.pool_file import pool_file
from tests.support.reference import assert_greedy

# The device holds one model at a time, and the host cache holds both.
POOL = {"device": "cpu", "devices": {"max": 1}, "deviceMemory": "5MiB", "hostCache": "8MiB"}
PATIENT = {"autoscaling": {"targetTpotSeconds": 5}}


def pauses(pool):
    return [event.model for event in pool.controller.events if "can wait" in event.message]


@pytest.fixture
def folders(tmp_path):
    return {
        name: save_tiny_llama(tmp_path / name, intermediate_size=203 + number)
        for number, name in enumerate("ab")
    }


@pytest.fixture
def members(folders):
    return {name: PATIENT | {"model": str(folder)} for name, folder in folders.items()}


@asynccontextmanager
async def a_in_mid_answer(members, tokens):
    """Yield a pool in which b is parked, and the task that has a's answer."""
    async with forked_pool(POOL, members, 0.02, skip_tokenizer_init=True) as (pool, _):
        for name in "ba":
            await generate(pool.clients[name], PROMPT, 2)
        long = asyncio.create_task(generate(pool.clients["a"], PROMPT, tokens))
        await asyncio.sleep(0.5)
        yield pool, long


async def test_a_short_request_does_not_wait_for_another_models_long_one(folders, members):
    async with a_in_mid_answer(members, 250) as (pool, long):
        short = await generate(pool.clients["b"], PROMPT, 8)
        assert not long.done()
        assert pauses(pool)[0] == "a"
        assert_greedy(folders["a"], [PROMPT], [await long])
        assert_greedy(folders["b"], [PROMPT], [short])
        assert not any(client.router.resumes for client in pool.clients.values())


async def test_a_new_request_goes_before_its_models_paused_streams(folders, members):
    members["a"] = members["a"] | {"engine": {"maxNumSeqs": 1}}
    async with a_in_mid_answer(members, 250) as (pool, long):
        is_paused = asyncio.Event()
        other = asyncio.create_task(generate(pool.clients["b"], PROMPT, 100, is_paused.set))
        await is_paused.wait()
        short = await generate(pool.clients["a"], PROMPT, 8)
        assert not long.done()
        assert_greedy(folders["a"], [PROMPT] * 2, [await long, short])
        assert_greedy(folders["b"], [PROMPT], [await other])


async def test_a_model_that_is_being_rolled_out_is_not_paused(folders, members):
    async with a_in_mid_answer(members, 150) as (pool, long):
        await pool.apply(parse_pool(pool_file(POOL, members | {"a": members["b"]}).encode()))
        await generate(pool.clients["b"], PROMPT, 8)
        assert_greedy(folders["a"], [PROMPT], [await long])
        assert not pauses(pool)


async def test_every_kind_of_request_gives_its_own_answer_through_many_pauses(tmp_path):
    engine = {"engine": {"maxModelLen": 256, "maxNumBatchedTokens": 64}}
    members = {
        name: PATIENT | engine | {"model": str(save_model(tmp_path / name, name))}
        for name in ("llama", "qwen3_5_moe")
    }
    async with forked_pool(POOL | {"deviceMemory": "4MiB"}, members, 0.005) as (pool, _):
        loads = [Load(client) for client in pool.clients.values()]
        for load in loads:
            await load.rehearse()
        async with asyncio.timeout(200), asyncio.TaskGroup() as tasks:
            for load in loads:
                tasks.create_task(load.run())
            while min(map(pauses(pool).count, members)) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            for load in loads:
                load.stop()


async def test_gateways_in_other_processes_give_their_streams_back(folders, members):
    async with remote_pool(POOL, members) as cluster, asyncio.timeout(200):
        answer = await ask(cluster, "b")
        await ask(cluster, "a")
        while "a" not in pauses(cluster.pool):  # On a fast machine, they may end too soon.
            asked = body("a", max_tokens=1500)
            posts = (cluster.http.post(f"{url}/v1/completions", json=asked) for url in cluster.urls)
            long = asyncio.gather(*posts)
            await cluster.until(lambda: cluster.pool.doors.all["a"].sent == 2)
            assert await ask(cluster, "b", gateway=1) == answer
            outputs = [each.raise_for_status().json()["choices"][0] for each in await long]
        assert_greedy(folders["a"], [PROMPT] * 2, [each["token_ids"] for each in outputs])
        assert not (await status(cluster))["models"]["a"]["problem"]
