"""The `serve` process with real workers, and the commands that talk to it."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import openai
import psutil
import pytest
from typer.testing import CliRunner

from elasticllm.cli import build_app
from elasticllm.core.errors import ElasticLLMError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired completions

KEY = "key-of-this-test"
REQUEST = {"model": "tiny", "prompt": "Once upon a time", "seed": 3, "max_tokens": 150}
REQUEST["extra_body"] = {"ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_chat_llama):
    flags = "--port 0 --served-model-name tiny --tensor-parallel-size 1 --max_tp 2 --no-autoscale"
    flags += f" --spares 1 --worker-memory 128MiB --no-enable-prefix-caching --api-key {KEY}"
    command = [sys.executable, "-m", "elasticllm", "serve", tiny_chat_llama, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if " serving tiny at " in line).split()[-1]
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as api:
                yield SimpleNamespace(process=process, url=url, api=api)
        finally:
            process.kill()


def run(server, *arguments):
    app = build_app(("status", "reshape"))
    arguments = [*arguments, "--url", server.url]
    environment = {"ELASTICLLM_API_KEY": KEY}
    return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False).output


def test_chat_streams_what_it_answers_whole(server):
    request = {"model": "tiny", "seed": 1, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    request["messages"] = [{"role": "user", "content": "Hello"}]
    (whole,) = server.api.chat.completions.create(**request).choices
    chunks = [c.choices[0] for c in server.api.chat.completions.create(stream=True, **request)]
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content != ""
    assert [len(entry.top_logprobs) for entry in whole.logprobs.content] == [2] * 20


def test_scoring_a_text_agrees_with_generating_it(server):
    request = {"model": "tiny", "logprobs": 1, "extra_body": {"return_token_ids": True}}
    (made,) = server.api.completions.create(prompt=[5, 6], max_tokens=4, **request).choices
    (scored,) = server.api.completions.create(
        prompt=[5, 6, *made.token_ids], echo=True, max_tokens=0, **request
    ).choices
    expected = pytest.approx(made.logprobs.token_logprobs, abs=1e-3)
    assert scored.logprobs.token_logprobs[2:] == expected


def test_a_stream_outlives_reshapes_a_split_a_merge_and_a_killed_leader(server):
    expected = server.api.completions.create(**REQUEST).choices[0].text
    assert "[1] -> [2]" in run(server, "reshape", "--tp", "2")
    (group,) = json.loads(run(server, "status", "--json"))["groups"]
    assert all(worker["address"] in run(server, "status") for worker in group["workers"])
    with pytest.raises(ElasticLLMError, match="2"):
        run(server, "reshape", "--tp", "3")
    for shape, words in [("2;1", "such as 2,1,1"), ("2,2", "takes 4 workers"), ("1,0", "whole")]:
        with pytest.raises(ElasticLLMError, match=words):
            run(server, "reshape", "--shape", shape)
    assert "either --tp or --shape" in run(server, "reshape")

    long = REQUEST | {"max_tokens": 400}
    for shape, change in [("1,1", "[2] -> [1, 1]"), ("[2]", "[1, 1] -> [2]")]:
        stream = server.api.completions.create(stream=True, **long)
        first = next(stream)
        assert change in run(server, "reshape", "--shape", shape)
        assert "".join(chunk.choices[0].text for chunk in (first, *stream)).startswith(
            expected[:-4]
        )
        if shape == "1,1":  # the width that all groups have already retires none of them
            run(server, "reshape", "--tp", "1")
            assert len(json.loads(run(server, "status", "--json"))["groups"]) == 2
    state = json.loads(run(server, "status", "--json"))
    assert [(r["from"], r["to"]) for r in state["reshapes"][-2:]] == [([2], [1, 1]), ([1, 1], [2])]
    assert state["decision"] == "[2] was asked for"
    (group,) = state["groups"]

    stream = server.api.completions.create(stream=True, **REQUEST)
    first = next(stream)
    psutil.Process(group["workers"][0]["pid"]).kill()
    assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == expected


def test_sigterm_finishes_the_streams_and_leaves_nothing(server):
    workers = psutil.Process(server.process.pid).children()
    stream = server.api.completions.create(stream=True, **REQUEST)
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    log = server.process.communicate(timeout=60)[1]
    assert server.process.returncode == 0
    assert workers
    assert not any(worker.is_running() for worker in workers)
    assert not any(secret in log for secret in (KEY, REQUEST["prompt"], "Traceback"))
