"""The whole path, as a user runs it: `serve`, `replay` and `report`, each its own process."""

import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.replay.stand_in import wait_for

COMMAND = (sys.executable, "-m", "elasticllm")


@pytest.fixture
def url(tiny_chat_llama):
    """The weights nearly fill a worker, so that width 1 cannot hold the model's whole context."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    flags = f"--port {port} --device cpu --worker-memory 50.5MiB --max-tp 2 --narrow-after 1"

    def ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    with subprocess.Popen([*COMMAND, "serve", tiny_chat_llama, *flags.split()]) as server:
        try:
            wait_for(ready)
            yield url
        finally:
            server.terminate()


def test_the_width_rises_with_a_trace_and_comes_back(url, write_trace):
    (group,) = httpx.get(f"{url}/status", trust_env=False).json()["groups"]
    room = group["kv_blocks_total"] * group["block_size"]
    rows = [(0, 20, 10), (0.2, 150, 40), (0.4, room + 1, 30), (0.6, 60, 100), (0.8, 1, 1)]
    trace = write_trace([*rows, (1, 2048, 1)])

    flags = ("--url", url, "--settle", "120", "--out", "run.json")
    subprocess.run([*COMMAND, "replay", trace, *flags], check=True)
    subprocess.run([*COMMAND, "report", "run.json"], check=True)

    results = json.loads(Path("run.json").read_text())
    assert (results["failed"], results["skipped_too_long"]) == (0, 1)
    assert results["input_lengths"] == [row[1] for row in rows]
    assert results["output_lengths"] == [row[2] for row in rows]
    widths = results["tp_level_records"]
    assert (widths[0], max(widths), widths[-1]) == (1, 2, 1)
    assert [(each["from"], each["to"]) for each in results["reshapes"]] == [([1], [2]), ([2], [1])]
    # The long prompt waited for the second worker, and that counts as queueing.
    assert results["queueing_latencys"][2] > results["queueing_latencys"][0]
    assert min(results["serving_latencys"]) > 0
    assert "1 → 2, pause" in Path("report.html").read_text(encoding="utf-8")
