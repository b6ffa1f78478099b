"""`make soak`: overloads the real `serve` process while it reshapes, and looks for leaks."""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import aiohttp
import psutil

from tests.support.checkpoints import save_tiny_llama
from tests.support.workers import wait_until

CAPACITY = 6
OVERLOAD = 10
WIDTHS = (2, 1, 3)
# With a cap on workers, the same three processes last for the whole run.
FLAGS = (
    f"--port 0 --device cpu --no-autoscale --max-tp 3 --spares 2 --max-workers 3 "
    f"--worker-memory 128MiB --num-gpu-blocks-override 64 --max-queued-requests {CAPACITY}"
)
ALLOWED_GROWTH = {"MiB": 8, "threads": 4, "files": 4}


@contextmanager
def serve(model, log):
    """Yields the process and its URL."""
    command = [sys.executable, "-m", "elasticllm", "serve", model, *FLAGS.split()]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:

        def urls():
            assert process.poll() is None, log.read_text()
            lines = log.read_text().splitlines()
            return [line.split()[-1] for line in lines if " serving " in line]

        try:
            yield psutil.Process(process.pid), wait_until(urls, 600)[0].removesuffix("/v1")
        finally:
            process.terminate()


async def ask(http, rng):
    """Return the request's fate."""
    count, stream = rng.randint(2, 12), rng.random() < 0.5
    body = {
        "messages": [{"role": "user", "content": f"Tell me about {rng.random()}"}],
        "max_tokens": count,
        "ignore_eos": True,
    }
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with http.post("/v1/chat/completions", json=body) as response:
        text = await response.text()
    if response.status == 429 and "Retry-After" in response.headers:
        return "refused"
    assert response.status == 200, text
    if stream:
        *_, last, done = text.strip().split("\n\n")
        assert done == "data: [DONE]", text
        text = last.removeprefix("data: ")
    assert json.loads(text)["usage"]["completion_tokens"] == count, text
    return "answered"


async def call(http, method, route, body=None):
    async with http.request(method, route, json=body) as response:
        assert response.status == 200, await response.text()
        return await response.text()


def measure(process):
    memory = process.memory_info()
    # Less the libraries' pages, which the kernel may drop, and so hide a leak.
    own = memory.rss - getattr(memory, "shared", 0)
    return {"MiB": own / 2**20, "threads": process.num_threads(), "files": process.num_fds()}


async def overload(server, url, seconds, rest_s):
    """Each wave is ten queues' worth of requests at once, with a reshape in their midst."""
    rng, fates, samples = random.Random(0), Counter(), []
    processes, end = [server, *server.children()], time.monotonic() + seconds
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector) as http:
        while time.monotonic() < end or len(samples) < 4:
            for width in WIDTHS:
                _, _, *wave = await asyncio.gather(
                    call(http, "POST", "/reshape", {"tensor_parallel_size": width}),
                    call(http, "GET", "/health"),
                    *(ask(http, rng) for _ in range(CAPACITY * OVERLOAD)),
                )
                fates.update(wave)
                await asyncio.sleep(rest_s)
            # Workers keep freed heap until a reshape, so only after an idle one is it all in use.
            await call(http, "POST", "/reshape", {"tensor_parallel_size": 1})
            (group,) = json.loads(await call(http, "GET", "/status"))["groups"]
            assert group["kv_blocks_used"] == group["running"] == group["waiting"] == 0, group
            assert set(server.children()) == set(processes[1:]), "a worker was replaced"
            samples.append([measure(process) for process in processes])
            print(dict(fates), _show(samples[-1]), flush=True)
    return fates, samples


def _show(sample):
    return " | ".join(" ".join(f"{n:.0f} {unit}" for unit, n in own.items()) for own in sample)


def find_growth(samples):
    """Compare the last quarter with the second: the first is for pools and caches to fill."""
    quarter = len(samples) // 4
    for number, own in enumerate(zip(*samples, strict=True)):
        for unit, allowed in ALLOWED_GROWTH.items():
            values = [sample[unit] for sample in own]
            early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
            if late > early + allowed:
                yield f"process {number} grew from {early:.0f} to {late:.0f} {unit}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rest", type=float, default=2, help="seconds between two waves")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_llama(Path(folder, "model"), tokenizer=True)
        with serve(model, log := Path(folder, "log")) as (server, url):
            fates, samples = asyncio.run(overload(server, url, options.minutes * 60, options.rest))
        problems = list(find_growth(samples))
        problems += [line for line in log.read_text().splitlines() if " ERROR " in line]
    print(f"{len(samples) * len(WIDTHS)} reshapes under load, {dict(fates)}")
    if not (fates["answered"] and fates["refused"]):
        problems.append("an overload must have both answers and refusals")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
