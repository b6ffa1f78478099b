"""The `replay` command, over real sockets, against a scripted server."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.responses import StreamingResponse
from hypothesis import given
from hypothesis import strategies as st

from elasticllm.core.errors import ElasticLLMError
from elasticllm.replay.output import write_whole
from elasticllm.replay.trace import Row
from elasticllm.replay.workload import Workload
from tests.replay import stand_in
from tests.replay.stand_in import answer, error, event, group, stream, wait_for


@pytest.fixture
def replay(cli, server, write_trace):
    def run(rows, *flags):
        result = cli("replay", write_trace(rows), "--url", server.url, "--out", "out.json", *flags)
        return result, json.loads(Path("out.json").read_text())

    return run


def reshape(before, after):
    shapes = {"from": [before], "to": [after]}
    return shapes | {"reason": "why", "pause_s": 0.004, "duration_s": 0.9, "bytes_moved": 1}


def test_a_dry_run_prints_the_totals_and_sends_nothing(cli, server, write_trace):
    trace = write_trace([(5, 9, 0), (10, 100, 1), (16, 30, 20), (30, 1, 1)])
    flags = ("--limit", 3, "--speed", 2, "--length-scale", 0.1, "--url", server.url)
    result = cli("replay", trace, "--dry-run", *flags)
    totals = {"requests": 2, "input_tokens": 13, "output_tokens": 3, "duration_s": 3}
    assert json.loads(result.stdout) == totals
    assert "length of 0: 1" in result.stderr
    assert (server.bodies, server.status_calls, list(Path().glob("*.json"))) == ([], 0, [])


def test_requests_go_at_their_times_with_their_lengths(replay, server):
    server.status = {
        "groups": [group(1, used=10, total=100), group(2, used=90, total=300)],
        "spares": [{}],
        "reshapes": [reshape(1, 2)],
    }
    result, results = replay([(7, 40, 3), (8, 20, 5), (9, 60, 1)], "--speed", 4)

    assert result.exit_code == 0
    assert "3 finished, 0 failed" in result.stdout
    sent = sorted((len(body["prompt"]), body["max_tokens"]) for body in server.bodies)
    assert sent == [(20, 5), (40, 3), (60, 1)]
    assert all(body["ignore_eos"] for body in server.bodies)
    assert (results["input_lengths"], results["output_lengths"]) == ([40, 20, 60], [3, 5, 1])
    for arrival, due in zip(results["arrival_times"], (0, 0.25, 0.5), strict=True):
        assert -1e-3 <= arrival - due <= results["max_send_delay_s"] + 1e-6
    assert results["queueing_latencys"] == [stand_in.QUEUE_TIME_S] * 3
    serving = [total - stand_in.QUEUE_TIME_S for total in results["e2e_latencys"]]
    assert results["serving_latencys"] == pytest.approx(serving)
    assert results["timestamps"][-1] >= results["arrival_times"][-1] + results["e2e_latencys"][-1]
    assert set(results["tp_level_records"]) == {2}
    assert set(results["cache_usage_records"]) == {0.25}
    assert set(results["worker_records"]) == {4}
    assert results["reshapes"] == []  # that one was before the run


def test_no_two_prompts_start_alike_even_across_runs(replay, server):
    for _ in range(2):
        replay([(0, 16, 1)] * 10)
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 20
    assert all(0 <= id < stand_in.VOCAB_SIZE for body in server.bodies for id in body["prompt"])


def test_no_request_waits_for_another(server, write_trace):
    """None is answered until all have come: more than a usual pool or the file limit allows."""
    server.hold_while = lambda body: len(server.bodies) < 200
    command = [sys.executable, "-m", "elasticllm", "replay", write_trace([(0, 4, 1)] * 200)]
    flags = ["--url", server.url, "--timeout", "60"]
    limited = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"]
    subprocess.run([*limited, *command, *flags], check=True)
    (path,) = Path().glob("replay-*.json")
    assert len(json.loads(path.read_text())["arrival_times"]) == 200


@pytest.mark.parametrize(
    ("choice", "lengths", "skipped", "clipped"),
    [("skip", [[90], [10]], 2, 0), ("clip", [[90, 90, 5], [10, 10, 95]], 0, 2)],
)
def test_rows_beyond_the_context_are_counted_apart(replay, choice, lengths, skipped, clipped):
    result, results = replay([(0, 90, 10), (0, 91, 10), (0, 5, 500)], "--too-long", choice)
    assert [results["input_lengths"], results["output_lengths"]] == lengths
    assert (results["skipped_too_long"], results["clipped"]) == (skipped, clipped)
    assert result.exit_code == results["failed"] == 0


def test_the_first_row_that_fits_is_sent_at_once():
    workload = Workload(rows=[Row(0, 99, 9), Row(3600, 1, 1), Row(3602, 1, 1)])
    assert [row.arrival_s for row in workload.fit(100, clip=False).rows] == [0, 2]


@given(st.integers(1, 300), st.integers(1, 300), st.integers(2, 300))
def test_clipping_takes_no_more_than_it_must(tokens_in, tokens_out, context):
    (row,) = Workload(rows=[Row(0, tokens_in, tokens_out)]).fit(context, clip=True).rows
    assert 1 <= row.input_tokens <= tokens_in
    assert 1 <= row.output_tokens <= tokens_out
    assert row.input_tokens + row.output_tokens == min(context, tokens_in + tokens_out)


def test_each_kind_of_failure_is_counted_and_fails_the_command(replay, server):
    def cut_off():
        yield event({"choices": [{"text": "a"}]})
        raise ConnectionError

    script = [
        ("429: queue is full", lambda body: error(429, "queue is full")),
        ("500: broken", lambda body: error(500, "broken")),
        ("the server counted 3 and 4", lambda body: answer(body, missing=1)),
        ("worker lost", lambda body: stream(event({"error": {"message": "worker lost"}}))),
        ("ended before its usage", lambda body: stream(event({"choices": [{"text": "a"}]}))),
        ("does not answer as ElasticLLM does", lambda body: stream("data: [1]\n\n")),
        ("lost the connection", lambda body: StreamingResponse(cut_off())),
        (None, answer),
    ]
    server.respond = lambda body: script[len(body["prompt"]) - 1][1](body)
    result, results = replay([(0, index + 1, 5) for index in range(len(script))])

    assert result.exit_code == 1
    assert (results["failed"], results["refused"], results["input_lengths"]) == (7, 1, [8])
    for failure, (cause, _) in zip(results["failures"], script[:-1], strict=True):
        assert cause in failure["message"]
    assert "queue is full" in result.stdout


def test_a_silent_request_times_out(replay, server):
    server.hold_while = lambda body: True
    _, results = replay([(0, 4, 1)], "--timeout", 0.2)
    assert "silent for too long" in results["failures"][0]["message"]


def test_settling_records_the_way_back(replay, server):
    def widen(body):
        narrow = server.status | {"reshapes": [reshape(1, 3), reshape(3, 1)]}
        wide = server.status | {"groups": [group(3)], "reshapes": [reshape(1, 3)]}
        server.status, server.statuses_first = narrow, [wide] * 4
        return answer(body)

    server.respond = widen
    _, results = replay([(0, 4, 1)], "--settle", 200)
    widths = results["tp_level_records"]
    assert (widths.count(3), widths[-1]) == (4, 1)
    assert [(each["from"], each["to"]) for each in results["reshapes"]] == [([1], [3]), ([3], [1])]
    assert results["reshapes"][1]["time"] == results["timestamps"][widths.index(3) + 4]


def test_a_missed_sample_does_not_end_the_run(replay, server):
    def break_status(body):
        server.status = None
        return answer(body)

    server.respond = break_status
    result, results = replay([(0, 4, 1)])
    assert result.exit_code == 0
    assert results["missed_samples"] >= 1
    assert "/status went unanswered" in result.stdout


@pytest.fixture
def _children_hear_a_hang_up():
    """Also when the tests run under nohup: a child inherits an ignored signal, but no handler."""
    before = signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.usefixtures("_children_hear_a_hang_up")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_keeps_its_results(server, write_trace, number):
    server.hold_while = lambda body: body["max_tokens"] == 2
    trace = write_trace([(0, 4, 1), (0, 4, 2), (3600, 4, 3)])
    command = ["-m", "elasticllm", "replay", trace, "--url", server.url, "--out", "out.json"]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE) as process:
        try:
            wait_for(lambda: len(server.bodies) == 2)
            later = server.status_calls + 4
            wait_for(lambda: server.status_calls > later)
            process.send_signal(number)
            assert process.communicate(timeout=60)[1] == b""
        finally:
            process.kill()
    results = json.loads(Path("out.json").read_text())
    assert process.returncode == 130
    assert (results["interrupted"], results["unfinished"], results["failed"]) == (True, 2, 0)
    assert results["output_lengths"] == [1]
    assert len(results["unanswered_arrival_times"]) == 1


@pytest.mark.usefixtures("_children_hear_a_hang_up")
@pytest.mark.parametrize("nohup", [False, True])
def test_a_run_whose_terminal_closes_keeps_its_results(server, write_trace, nohup):
    server.hold_while = lambda body: True
    command = [sys.executable, "-m", "elasticllm", "replay", write_trace([(0, 4, 1)])]
    command += ["--url", server.url, "--out", "out.json"]
    shell = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh"] * nohup
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*shell, *command], stdout=theirs, stderr=theirs, env=env) as process:
        try:
            os.close(theirs)
            wait_for(lambda: server.bodies)
            os.close(ours)
            later = server.status_calls + 2
            wait_for(lambda: server.status_calls > later or process.poll() is not None)
            process.send_signal(signal.SIGHUP)
            if nohup:
                server.hold_while = lambda body: False
            process.wait(60)
        finally:
            process.kill()
    results = json.loads(Path("out.json").read_text())
    assert (results["interrupted"], results["unfinished"]) == (not nohup, 1 - nohup)


@pytest.mark.parametrize("has_spare_room", [True, False])
def test_results_that_cannot_be_written_go_elsewhere(
    cli, server, write_trace, monkeypatch, tmp_path, has_spare_room
):
    def remove_the_folder(body):
        Path("runs").rmdir()
        return answer(body)

    Path("runs").mkdir()
    server.respond = remove_the_folder
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / ("" if has_spare_room else "missing")))
    result = cli("replay", write_trace([(0, 4, 1)]), "--url", server.url, "--out", "runs/out.json")
    assert result.exit_code == 1
    assert "cannot write runs/out.json" in result.stderr
    if has_spare_room:
        (spare,) = tmp_path.glob("*/out.json")
        assert f"are in {spare}" in result.stderr
    assert json.loads(spare.read_text() if has_spare_room else result.stdout)["requests"] == 1


@pytest.mark.parametrize("models", [[], [{"id": "m", "max_model_len": None, "vocab_size": None}]])
def test_a_gateway_with_no_model_is_named_as_the_cause(replay, server, models):
    server.models = models
    with pytest.raises(ElasticLLMError, match=r"no model loaded yet.*/health"):
        replay([(0, 4, 1)])


def test_the_api_key(replay, server, monkeypatch):
    server.api_key = "sesame"
    with pytest.raises(ElasticLLMError, match=r"401.*--api-key"):
        replay([(0, 4, 1)])
    assert replay([(0, 4, 1)], "--api-key", "sesame")[0].exit_code == 0
    monkeypatch.setenv("ELASTICLLM_API_KEY", "sesame")
    assert replay([(0, 4, 1)])[0].exit_code == 0
    assert "sesame" not in Path("out.json").read_text()


def test_other_spellings_of_the_url(replay, server):
    for url in (f"{server.url}/v1/", server.url.removeprefix("http://")):
        assert replay([(0, 4, 1)], "--url", url)[0].exit_code == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--out", "missing/out.json"), "its folder does not exist"),
        (("--out", "."), "a folder or a device"),
        (("--out", "trace.csv"), "also an input"),
        (("--url", "ftp://127.0.0.1"), "--url must be"),
        (("--url", "127.0.0.1:port"), "--url must be"),
        (("--api-key", "a\nb"), "API key has a line break"),
        (("--speed", "0"), "--speed must be"),
        (("--length-scale", "nan"), "--length-scale must be"),
        (("--length-scale", "100"), "every row is longer than the model's context of 100"),
        (("--limit", "0"), "--limit must be"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_sent(replay, server, flags, message):
    with pytest.raises(ElasticLLMError, match=message):
        replay([(0, 4, 1)], *flags)
    assert server.bodies == []
    assert [path.name for path in Path().iterdir()] == ["trace.csv"]


def test_an_unreachable_server_leaves_earlier_results_alone(replay):
    Path("out.json").write_text("earlier")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(ElasticLLMError, match=r"cannot reach .* correct --url"):
            replay([(0, 4, 1)], "--url", f"127.0.0.1:{silent.getsockname()[1]}")
    assert Path("out.json").read_text() == "earlier"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "out.json"
    path.write_text("earlier")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(ElasticLLMError, match="No space left"):
        write_whole(path, b"later")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
