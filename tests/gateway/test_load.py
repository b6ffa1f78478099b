import asyncio
import json
import logging
import socket
from dataclasses import replace

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from elasticllm.gateway.guard import REQUESTS_A_TURN
from tests.support.mock_worker import BOS, MODEL, until

BODY = {"prompt": "private words", "max_tokens": 20, "temperature": 0}


def post(http, **changes):
    return asyncio.create_task(http.post("/v1/completions", json=BODY | changes))


def raw_post(**changes):
    body = json.dumps(BODY | changes).encode()
    return (
        b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
        b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )


async def metrics(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {sample.name: sample.value for family in families for sample in family.samples}


@pytest.mark.parametrize("limit", [{"max_queued_requests": 2}, {"max_queued_tokens": 30}])
async def test_a_full_queue_refuses_at_once_and_empties_again(worker, start_gateway, limit):
    http = await start_gateway(**limit)
    worker.pause_at = 0
    admitted = [post(http), post(http, stream=True)]
    await until(lambda: worker.running == 2)
    refused = await post(http)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert (await post(http, n=3)).status_code == 400  # it would never be admitted
    assert (await http.get("/health")).status_code == 200
    worker.pause_at = None
    assert [response.status_code for response in await asyncio.gather(*admitted)] == [200, 200]
    assert (await post(http, n=2)).status_code == 200


@pytest.mark.parametrize(("stream", "tokens"), [(False, 5), (True, 0), (True, 5)])
async def test_a_disconnect_frees_the_worker_and_the_queue(worker, start_gateway, stream, tokens):
    http = await start_gateway(max_queued_requests=1)
    worker.pause_at = tokens
    request = post(http, stream=stream)
    await until(lambda: worker.running)
    request.cancel()
    await until(lambda: not worker.running)
    worker.pause_at = None
    assert (await post(http)).status_code == 200


async def test_the_first_of_a_burst_go_to_the_worker_before_the_last_are_parsed(worker, http):
    assert (await post(http)).status_code == 200
    count, before = 4 * REQUESTS_A_TURN, worker.messages
    callers = [await asyncio.open_connection("127.0.0.1", http.base_url.port) for _ in range(count)]
    assert (await http.get("/health")).status_code == 200
    for _, writer in callers:  # The gateway shares this loop, so it finds them all at once.
        writer.write(raw_post())
    for reader, writer in callers:
        assert b'"completion_tokens":20' in await reader.read()
        writer.close()
    assert worker.messages - before > 1


async def test_a_reader_that_stalls_holds_up_nobody_and_misses_nothing(worker, start_gateway):
    http = await start_gateway(served_model_name="in every chunk" * 2000)  # to fill the buffers
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", http.base_url.port))
        stalled.sendall(raw_post(stream=True, max_tokens=200, n=8, logprobs=0))
        await until(lambda: len(worker.added) == 8 and not worker.running)
        assert (await post(http)).status_code == 200
        reader, writer = await asyncio.open_connection(sock=stalled)
        events = [e.partition(b"\n")[0] for e in (await reader.read()).split(b"data: ")[1:]]
        writer.close()
    assert events.pop() == b"[DONE]"
    assert len(events) < 8 * 100  # tokens piled up as tokens, and not as chunks
    assert sum(len(json.loads(e)["choices"][0]["logprobs"]["tokens"]) for e in events) == 8 * 200


async def test_without_a_group_a_request_gets_a_503_or_an_error_in_its_stream(
    worker, start_gateway
):
    http = await start_gateway(wait_timeout=1)
    worker.pause_at = 5
    async with http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
        await worker.stop()
        *_, error, done = [line async for line in response.aiter_lines() if line]
    assert "within 1 s" in json.loads(error.removeprefix("data: "))["error"]["message"]
    assert done == "data: [DONE]"
    assert (await post(http)).status_code == 503
    assert (await http.get("/health")).status_code == 503


async def test_a_request_that_kills_workers_is_not_sent_again_by_the_openai_client(api, worker):
    worker.poison = BOS
    with pytest.raises(openai.InternalServerError, match="given up"):
        await api.with_options(max_retries=2).chat.completions.create(
            model="mock", messages=[{"role": "user", "content": "hi"}]
        )
    assert len({request.request_id for request in worker.added}) == 1


@pytest.mark.parametrize("hold_requests", [False, True])
async def test_a_request_is_held_until_the_first_worker_comes(fleet, start_gateway, hold_requests):
    http = await start_gateway(hold_requests=hold_requests)
    assert (await http.get("/health")).status_code == (200 if hold_requests else 503)
    assert (await http.get("/health/live")).status_code == 200
    request = post(http, model="mock")
    while not (await metrics(http))["elasticllm:requests_held"]:
        assert not request.done()
    await fleet.worker()
    assert (await request).json()["choices"][0]["text"] == "private wordspriva"
    assert (await http.get("/health")).status_code == 200


async def test_the_name_follows_a_rollout(fleet, worker, http):
    await fleet.worker(group="new", model=replace(MODEL, model_id="second", name="newer"))
    await worker.stop()
    await http.get("/status")
    assert (await post(http, model="newer")).status_code == 200
    assert (await http.get("/v1/models")).json()["data"][0]["id"] == "newer"


async def test_metrics_count_and_logs_name_the_request_but_not_its_text(http, caplog):
    with caplog.at_level(logging.DEBUG, "elasticllm"):
        response = await post(http)
    assert f"request_id={response.json()['id']} outcome=200" in caplog.text
    assert "private" not in caplog.text
    expected = {
        "vllm:prompt_tokens_total": 14,
        "vllm:generation_tokens_total": 20,
        "vllm:request_success_total": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 19,
        "vllm:request_queue_time_seconds_count": 1,
        "vllm:kv_cache_usage_perc": 0,
        "elasticllm:tensor_parallel_size": 1,
    }
    assert expected.items() <= (await metrics(http)).items()


async def test_preemptions_never_fall_and_count_once(fleet, worker, http):
    async def preemptions():
        await http.get("/status")
        return (await metrics(http))["vllm:num_preemptions_total"]

    other = await fleet.worker(group="other")
    worker.group_stats = replace(worker.group_stats, preemptions=2)
    other.group_stats = replace(other.group_stats, preemptions=3)
    assert await preemptions() == 5
    other.group = None
    assert await preemptions() == 5
    other.group = "other"
    assert await preemptions() == 5
    worker.epoch, worker.group_stats = 2, replace(worker.group_stats, preemptions=1)
    assert await preemptions() == 6


async def test_the_status_has_a_decision_with_no_controller_too(http):
    assert (await http.get("/status")).json()["decision"] == ""
