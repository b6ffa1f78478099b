"""`status` and `reshape` against a scripted server."""

import pytest
from fastapi.responses import HTMLResponse
from typer.testing import CliRunner

from elasticllm.cli import build_app
from elasticllm.cli.flags import parse_shape
from elasticllm.core.errors import ElasticLLMError
from elasticllm.replay.endpoint import Endpoint
from tests.replay.stand_in import StandIn, error


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("ELASTICLLM_API_KEY", raising=False)
    with StandIn().running() as stand_in:
        stand_in.status["groups"] = []
        yield stand_in


def run(server, command, *flags):
    app, words = build_app(("status", "reshape")), [command, "--url", server.url, *flags]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_a_key_from_a_file_loses_its_line_break(server):
    assert Endpoint(server.url, "sesame\r\n").headers == {"Authorization": "Bearer sesame"}
    assert "No group serves" in run(server, "status", "--api-key", "sesame\n").output


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--api-key", "sesame\nb"),
        ("--api-key", "sesame-é"),
        ("--url", "http://me:sesame@127.0.0.1:port"),
        ("--url", "http://me:sesame@127.0.0.1:99999"),
    ],
)
def test_a_bad_key_or_address_is_refused_and_no_secret_is_shown(server, flag, value):
    for command in (["status"], ["status", "--watch"], ["reshape", "--tp", "2"]):
        with pytest.raises(ElasticLLMError, match=flag) as caught:
            run(server, *command, flag, value)
        assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("url", ["", "a..b", "127.0.0.1/?page=1", "127.0.0.1/#top"])
def test_what_is_no_servers_address_is_refused(url):
    with pytest.raises(ElasticLLMError, match="--url must be"):
        Endpoint(url, None)


@pytest.mark.parametrize("answer", [{"ok": True}, [], {"groups": [1]}, HTMLResponse("<p>")])
def test_another_servers_answer_is_named_as_such(server, answer):
    server.status = answer
    for flags in ([], ["--watch"], ["--json"]):
        with pytest.raises(ElasticLLMError, match=r"does not answer as ElasticLLM does.*--url"):
            run(server, "status", *flags)


def test_watching_outlasts_a_server_that_is_away(server, monkeypatch):
    class Clock:
        def sleep(self, seconds):
            if server.status_calls == 6:
                raise KeyboardInterrupt

    answers = [error(503, "starting"), server.status, HTMLResponse("", 502), {}, error(500, "?")]
    server.statuses_first = answers[::-1]
    monkeypatch.setattr("elasticllm.cli.status.time", Clock())
    assert "No group serves" in run(server, "status", "--watch").output
    assert server.status_calls == 6


@pytest.mark.parametrize("text", ["4,1,1", "[4, 1, 1]", "4+2×1", "4 + 2 x 1", "1x4,1+1"])
def test_a_shape_is_read_in_every_form_that_is_printed(text):
    assert parse_shape(text) == [4, 1, 1]


@pytest.mark.parametrize("text", ["", "4+", "0x2", "2x", "99999999999x1", "1.5"])
def test_what_is_no_shape_is_refused_with_an_example(text):
    with pytest.raises(ElasticLLMError, match="such as 2,1,1"):
        parse_shape(text)
