"""How many tokens a second one gateway core streams, from a mock worker with no model.

    python -m benchmarks.gateway [--streams 256] [--rate 12800 25600]

The mock offers each rate in turn. A gateway that falls behind puts several tokens in one event, so
the figure to read is tokens for each second of its CPU time, beside the tokens in an event.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import psutil
import uvloop

from elasticllm.rpc.channel import TOKEN_VARIABLE
from tests.support.mock_worker import TOKEN

PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs through the café. "


@contextmanager
def running(module: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        env=os.environ | {TOKEN_VARIABLE: TOKEN},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


async def read_stream(port: int, tokens: int) -> int:
    """Return the events of one answer. A bare socket, so that the reader is not the limit."""
    request = {"prompt": PROMPT, "max_tokens": tokens, "stream": True}
    body = json.dumps(request | {"stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nhost: gateway\r\nconnection: close\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )
    answer = await reader.read()
    writer.close()
    if b'"completion_tokens":%d,' % tokens not in answer:
        raise RuntimeError(f"an answer is incomplete: {answer[-300:]!r}")
    return answer.count(b'"text":')


async def read_streams(port: int, streams: int, tokens: int) -> int:
    return sum(await asyncio.gather(*(read_stream(port, tokens) for _ in range(streams))))


def listening_port(process: psutil.Process) -> int:
    while not (ports := [c.laddr.port for c in process.net_connections() if c.status == "LISTEN"]):
        time.sleep(0.1)
    return ports[0]


def measure(streams: int, tokens: int, rate: int) -> dict[str, float]:
    with running("tests.support.mock_worker", str(streams / rate)) as worker:
        flags = f"--workers {worker.stdout.readline()} --port 0 --log-level warning"
        with running("elasticllm", "gateway", *flags.split()) as child:
            gateway = psutil.Process(child.pid)
            gateway.cpu_affinity(gateway.cpu_affinity()[-1:])
            port = listening_port(gateway)
            httpx.post(f"http://127.0.0.1:{port}/tokenize", json={"prompt": PROMPT}, timeout=300)
            began, cpu_before = time.perf_counter(), sum(gateway.cpu_times()[:2])
            events = uvloop.run(read_streams(port, streams, tokens))
            seconds, cpu = time.perf_counter() - began, sum(gateway.cpu_times()[:2]) - cpu_before
    return {
        "offered_tokens_per_s": rate,
        "tokens_per_s": round(streams * tokens / seconds),
        "tokens_per_cpu_s": round(streams * tokens / cpu),
        "tokens_per_event": round(streams * tokens / events, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=500, help="in each stream")
    parser.add_argument("--rate", type=int, nargs="+", default=[12800, 25600], help="tokens/s")
    args = parser.parse_args()
    for rate in args.rate:
        print(json.dumps(measure(args.streams, args.tokens, rate)), flush=True)


if __name__ == "__main__":
    main()
