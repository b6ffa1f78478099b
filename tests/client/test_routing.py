import asyncio
from dataclasses import replace

import numpy as np
import pytest

from elasticllm import SamplingParams
from elasticllm.client import suspects
from elasticllm.core.errors import (
    ElasticLLMError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from elasticllm.core.stats import GroupStats, ReshapeReport
from tests.support.mock_worker import EOS, MODEL, byte_tokenizer_files, repeated, until

PROMPT = list(range(40, 57))


async def submit(client, prompts=(PROMPT,), **params):
    """Start the prompts, and return their jobs and a task that ends when they have."""
    params = SamplingParams(**{"temperature": 0, "max_tokens": 30} | params)
    jobs = [await client.prepare({"prompt_token_ids": p}, params, "id") for p in prompts]
    generation = client.run(jobs, stream=False)

    async def finish():
        with generation:
            async for _ in generation:
                pass
        return [job.output().outputs[0].token_ids for job in jobs]

    return jobs, asyncio.create_task(finish())


async def generate(client, prompts=(PROMPT,), **params):
    return await (await submit(client, prompts, **params))[1]


async def begin(client, worker, **params):
    """Start a request, and leave it with ten tokens."""
    worker.pause_at = 10
    (job,), task = await submit(client, **params)
    await until(lambda: len(job.samples[0].tokens) == 10)
    return task


async def test_a_batch_goes_out_in_one_message_and_comes_back_in_order(fleet):
    worker = await fleet.worker()
    client = await fleet.client(skip_tokenizer_init=True)
    prompts = [[i, i + 1] for i in range(100)]
    assert await generate(client, prompts) == [repeated(p, 30) for p in prompts]
    assert worker.messages == 1


async def test_a_batch_too_large_for_one_message_arrives_whole(fleet):
    worker = await fleet.worker()
    client = await fleet.client(skip_tokenizer_init=True)
    prompts = [[i] * 3000 for i in range(50)]
    assert await generate(client, prompts, max_tokens=1) == [[i] for i in range(50)]
    assert worker.messages > 1


async def test_an_unstreamed_request_gives_news_only_at_its_end(fleet):
    await fleet.worker()
    client = await fleet.client()
    job = await client.prepare("hello", SamplingParams(n=3, max_tokens=50), "id")
    with client.run([job], stream=False) as generation:
        assert [len(sample.tokens) async for sample in generation] == [50] * 3


async def test_every_sample_has_a_seed_of_its_own_that_the_clients_seed_decides(fleet):
    worker = await fleet.worker()
    for _ in range(2):
        client = await fleet.client(skip_tokenizer_init=True, seed=7)
        await generate(client, [PROMPT] * 2, n=3, max_tokens=1)
    await generate(client, n=2, seed=-1, max_tokens=1)
    seeds = [request.params.seed for request in worker.added]
    assert len(set(seeds[:6])) == 6
    assert seeds[6:] == [*seeds[:6], 2**63 - 1, 0]


async def test_a_handover_is_followed_to_a_worker_that_no_source_lists(fleet):
    old, new = await fleet.worker(), await fleet.worker(group=None, listed=False)
    client = await fleet.client(skip_tokenizer_init=True)
    task = await begin(client, old)
    new.resend = 4
    old.hand_over(new)
    assert await task == [repeated(PROMPT, 30)]
    assert client.router.resumes == 0
    assert await generate(client) == [repeated(PROMPT, 30)]


async def test_a_request_with_tokens_is_sent_before_a_long_queue_which_goes_in_parts(fleet):
    worker = await fleet.worker()
    client = await fleet.client(skip_tokenizer_init=True)
    params = SamplingParams(temperature=0, max_tokens=2)
    jobs = [await client.prepare({"prompt_token_ids": PROMPT}, params, "id") for _ in range(600)]
    jobs[-1].samples[0].add_token(PROMPT[0], now=0)  # It stands for one that a merge has moved.
    with client.run(jobs, stream=False) as generation:
        async for _ in generation:
            pass
    assert [job.output().outputs[0].token_ids for job in jobs] == [PROMPT[:2]] * 600
    assert (worker.added[0].output_token_ids, worker.messages) == (PROMPT[:1], 3)


async def test_a_request_outlives_its_leader_with_the_same_sampled_tokens(fleet):
    first = await fleet.worker()
    client = await fleet.client(skip_tokenizer_init=True)
    task = await begin(client, first, temperature=1)
    await first.stop()
    await until(lambda: client.held == 1)
    second = await fleet.worker(group="re-formed")
    assert await task == [repeated(PROMPT, 30, first.added[0].params.seed)]
    assert second.added[0].output_token_ids == (await task)[0][:10]
    assert client.router.resumes == 1


async def test_a_begun_answer_stays_with_its_model_while_that_serves(fleet):
    first = await fleet.worker()
    client = await fleet.client()
    task = await begin(client, first)
    newer = await fleet.worker(group="a", model=replace(MODEL, model_id="second"))
    same = await fleet.worker(group="b")
    same.leaving, newer.epoch = True, 2
    await client.directory.refresh()
    await until(lambda: client.model.info.model_id == "second")
    await first.stop()
    assert await task == [repeated(PROMPT, 30)]
    assert (len(same.added), len(newer.added)) == (1, 0)
    await generate(client, [PROMPT] * 4)
    assert (len(same.added), len(newer.added)) == (1, 4)


@pytest.mark.parametrize("same_tokenizer", [True, False])
async def test_once_its_model_is_gone_an_answer_goes_on_only_with_the_same_tokenizer(
    fleet, same_tokenizer
):
    first = await fleet.worker()
    client = await fleet.client()
    task = await begin(client, first)
    await first.stop()
    files = byte_tokenizer_files(reverse=not same_tokenizer)
    await fleet.worker(model=replace(MODEL, model_id="second"), files=files)
    if same_tokenizer:
        assert await task == [repeated(PROMPT, 30)]
    else:
        with pytest.raises(FailedPreconditionError, match="another tokenizer"):
            await task


async def test_a_request_that_keeps_killing_workers_fails_alone(fleet):
    worker = await fleet.worker()
    worker.poison = 200
    client = await fleet.client(skip_tokenizer_init=True)
    _, before = await submit(client, [PROMPT] * 3)
    _, poisoned = await submit(client, [[200]])
    _, after = await submit(client, [PROMPT] * 3)
    with pytest.raises(ElasticLLMError, match="given up"):
        await poisoned
    assert await before == await after == [repeated(PROMPT, 30)] * 3


async def test_a_burst_is_spread_and_avoids_full_and_leaving_groups(fleet):
    a, b, full, leaving = [await fleet.worker(group=name) for name in "abcd"]
    full.group_stats = GroupStats(kv_blocks_total=64, kv_blocks_used=64)
    leaving.followers = [await fleet.worker(group=None, listed=False)]
    leaving.followers[0].leaving = True
    client = await fleet.client(skip_tokenizer_init=True)
    await client.directory.refresh()
    await generate(client, [PROMPT] * 10)
    assert [len(worker.added) for worker in (a, b, full, leaving)] == [5, 5, 0, 0]


async def test_a_long_request_goes_to_the_group_that_holds_it_now(fleet):
    narrow, wide = await fleet.worker(group="a"), await fleet.worker(group="b")
    wide.group_stats = GroupStats(kv_blocks_total=192, kv_blocks_used=190)
    client = await fleet.client(skip_tokenizer_init=True)
    await client.directory.refresh()
    await generate(client, [[1] * 2000])
    assert (len(narrow.added), len(wide.added)) == (0, 1)


async def test_what_can_never_fit_is_refused_with_the_numbers_before_it_is_sent(fleet):
    worker = await fleet.worker()
    client = await fleet.client(skip_tokenizer_init=True)
    with pytest.raises(InvalidArgumentError, match=r"needs 3130 tokens.*holds 3072"):
        await generate(client, [PROMPT, [1] * 3100])
    assert not worker.added


async def test_waiting_for_a_group_ends_after_the_stated_time_with_the_cause(fleet):
    await fleet.worker()
    client = await fleet.client("wrong", wait_s=0.2)
    await client.directory.refresh()
    with pytest.raises(UnavailableError, match=r"within 0\.2 s.*token is wrong"):
        await generate(client)


@pytest.mark.parametrize("awaited", ["No worker came to widen", "no group of workers"])
async def test_a_sent_request_does_not_wait_for_ever_either(fleet, awaited):
    worker = await fleet.worker()
    worker.pause_at = 0
    client = await fleet.client(skip_tokenizer_init=True, wait_s=0.5)
    await until(lambda: client.ready)
    _, task = await submit(client, [[1] * 2000 if "widen" in awaited else PROMPT])
    if "widen" not in awaited:
        await worker.stop()
    with pytest.raises(UnavailableError, match=awaited):
        await task
    await until(lambda: not worker.running and not client.held)


async def test_cancelling_aborts_at_the_worker_and_closing_fails_the_rest(fleet):
    worker = await fleet.worker()
    client = await fleet.client(skip_tokenizer_init=True)
    cancelled, left = await begin(client, worker), await begin(client, worker)
    cancelled.cancel()
    await until(lambda: worker.running == 1)
    await client.close()
    for work in (left, generate(client)):
        with pytest.raises(FailedPreconditionError, match="closed"):
            await work


async def test_groups_are_kept_when_the_source_of_addresses_fails(fleet):
    worker = await fleet.worker()

    async def addresses():
        if not fleet.listed:
            raise OSError("no such name")
        return fleet.listed

    fleet.addresses = addresses
    client = await fleet.client(skip_tokenizer_init=True)
    await client.wait_for_model()
    fleet.listed.clear()
    assert (await client.status())["groups"][0]["workers"][0]["address"] == worker.address


async def test_status_is_fresh_and_keeps_the_reshapes_of_lost_groups(fleet):
    leader, spare = await fleet.worker(), await fleet.worker(group=None)
    leader.followers = [await fleet.worker(group=None, listed=False)]
    client = await fleet.client(skip_tokenizer_init=True)
    formed = ReshapeReport(
        group="group",
        epoch=1,
        from_width=0,
        to_width=1,
        reason="asked",
        pause_s=0.5,
        duration_s=2,
        prepare_s=1,
        bytes_moved=9,
        finished_at=1,
    )
    widened = replace(formed, epoch=2, from_width=1, to_width=2, finished_at=2)
    await client.wait_for_model()
    leader.group_stats = GroupStats(kv_blocks_total=9, kv_blocks_used=3, reshapes=(formed, widened))
    status = await client.status()
    (group,) = status["groups"]
    assert (group["tensor_parallel_size"], group["kv_blocks_used"]) == (2, 3)
    assert [(w["shards"], bool(w["pid"])) for w in group["workers"]] == [([0], True), ([1], True)]
    assert [worker["address"] for worker in status["spares"]] == [spare.address]

    await leader.stop()
    spare.group = "re-formed"
    status = await client.status()
    assert [group["name"] for group in status["groups"]] == ["re-formed"]
    assert [(r["from"], r["to"], r["pause_s"]) for r in status["reshapes"]] == [([1], [2], 0.5)]


async def test_requests_deep_in_the_queue_are_no_suspects(fleet, monkeypatch):
    monkeypatch.setattr(suspects, "SUSPECTS_PER_LOSS", 2)
    worker = await fleet.worker()
    worker.poison = 200
    client = await fleet.client(skip_tokenizer_init=True)
    _, poisoned = await submit(client, [[200]])
    jobs, queued = await submit(client, [PROMPT] * 6)
    await until(lambda: client.router.resumes >= 7)
    assert [job.samples[0].losses for job in jobs[1:]] == [0] * 5
    with pytest.raises(ElasticLLMError, match="given up"):
        await poisoned
    assert await queued == [repeated(PROMPT, 30)] * 6


async def test_the_tokenizers_end_token_stops_where_the_config_names_none(fleet):
    await fleet.worker(model=replace(MODEL, eos_token_ids=()))
    client = await fleet.client()
    for ignore_eos, wanted in ((False, [EOS]), (True, None)):
        (job,), task = await submit(client, ignore_eos=ignore_eos)
        await task
        assert job.samples[0].request.params.stop_token_ids == wanted


async def test_numpy_numbers_are_numbers(fleet):
    await fleet.worker()
    client = await fleet.client(skip_tokenizer_init=True, seed=np.int64(1))
    numbers = {"seed": np.int64(3), "top_p": np.float16(0.5), "max_tokens": np.int32(4)}
    assert await generate(client, **numbers) == [repeated(PROMPT, 4)]
