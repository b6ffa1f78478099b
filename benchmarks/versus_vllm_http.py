"""Time `elasticllm serve` and `vllm serve` on one GPU, as a caller who streams over HTTP sees them.

python -m benchmarks.versus_vllm_http [--workloads flood,long_120k] [--engines elasticllm]

Both servers keep their defaults. Flags that this does not know go to both.
"""

import argparse
import asyncio
import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from tokenizers import Tokenizer, models

from benchmarks import engines
from benchmarks.engines import PROMPT_TOKENS, Figure
from benchmarks.shapes import SHAPES, config_of

MODULES = {"elasticllm": "elasticllm", "vllm": "vllm.entrypoints.cli.main"}

Lengths = list[tuple[int, int]]  # These are each request's input and output. All are sent at once.

WORKLOADS = {
    "flood": [(64, 128)] * 1024,
    "long_32k": [(32_000, 64)],
    "long_120k": [(120_000, 64)],
}
# The batch shrinks through its sizes as these end, one after the other.
WARM_UP = [(1000 - 7 * number, 4 + number // 2) for number in range(128)]

_rng = random.Random(0)


def write_tokenizer(folder: Path) -> None:
    """Every token is a word, so that each one gives the stream some text."""
    model = json.loads((folder / "config.json").read_text())
    words = {
        f"w{number}": number for number in range(model.get("text_config", model)["vocab_size"])
    }
    Tokenizer(models.WordLevel(words, unk_token="w0")).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@contextmanager
def serving(command: list[str]) -> Iterator[tuple[str, subprocess.Popen]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [*command, "--host=127.0.0.1", f"--port={port}"]
    server = subprocess.Popen(command, env=os.environ | engines.NO_TELEMETRY, stdout=sys.stderr)
    root = psutil.Process(server.pid)
    try:
        yield f"http://127.0.0.1:{port}", server
    finally:
        processes = [] if server.poll() is not None else [*root.children(recursive=True), root]
        server.terminate()
        for straggler in psutil.wait_procs(processes, timeout=5)[1]:
            with suppress(psutil.NoSuchProcess):
                straggler.kill()  # vLLM can hang on its way out.


def body_of(prompt: int, output: int) -> bytes:
    body = {"model": "shape", "prompt": _rng.choices(PROMPT_TOKENS, k=prompt), "temperature": 0.8}
    body |= {"max_tokens": output, "ignore_eos": True}
    return json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()


async def ask(http: aiohttp.ClientSession, body: bytes, output: int) -> tuple[float, ...]:
    """Return the seconds to the first token, for each later one, and between two events."""
    began, events = time.perf_counter(), []
    headers = {"Content-Type": "application/json"}
    async with http.post("/v1/completions", data=body, headers=headers) as response:
        if not response.ok:
            raise RuntimeError(f"a request got a {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                events.append((time.perf_counter(), line))
    usage = json.loads((ending := events.pop()[1]).removeprefix(b"data: ")).get("usage") or {}
    if usage.get("completion_tokens") != output:
        raise RuntimeError(f"a stream ended with {ending[:200]!r}")
    times = [at for at, _ in events]
    gap = np.median(np.diff(times) if len(times) > 1 else 0)
    return times[0] - began, (times[-1] - times[0]) / (output - 1), gap


async def run(http: aiohttp.ClientSession, lengths: Lengths) -> dict[str, Figure]:
    requests = [ask(http, body_of(prompt, output), output) for prompt, output in lengths]
    began = time.perf_counter()
    firsts, paces, gaps = 1000 * np.array(await asyncio.gather(*requests)).T
    rate = sum(output for _, output in lengths) / (time.perf_counter() - began)
    figures = {"first token, median": Figure(np.median(firsts), "ms")}
    if len(lengths) > 1:
        figures["first token, p99"] = Figure(np.percentile(firsts, 99), "ms")
        figures["output"] = Figure(rate, "tokens/s", "higher")
    # A first token that comes late makes the later ones look fast, but leaves the usual gap alone.
    figures["between tokens, median"] = Figure(np.median(gaps), "ms")
    return figures | {"each later token, mean": Figure(np.median(paces), "ms")}


async def measure(
    url: str, server: subprocess.Popen, names: list[str], tiny: bool
) -> AsyncIterator[tuple[str, dict[str, Figure]]]:
    def sized(lengths: Lengths) -> Lengths:
        return (
            [(min(prompt, 256), min(output, 8)) for prompt, output in lengths[:8]]
            if tiny
            else lengths
        )

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        while True:
            if server.poll() is not None:
                raise subprocess.CalledProcessError(server.returncode, server.args)
            with suppress(aiohttp.ClientError):
                (await http.get("/health", raise_for_status=True)).release()
                break
            await asyncio.sleep(0.5)
        await run(http, sized(WARM_UP))
        for name in names:
            yield name, await run(http, sized(WORKLOADS[name]))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--workloads", default="flood,long_120k", help=f"of {','.join(WORKLOADS)}")
    engines.add_engine_flags(parser)
    flags, more = parser.parse_known_args()
    if unknown := set(names := flags.workloads.split(",")) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}")
    options = {"load_format": "dummy", "dtype": "bfloat16", "gpu_memory_utilization": 0.9}
    options |= {"served_model_name": "shape"} | (engines.ON_CPU if flags.tiny else {})
    more = [*(f"--{name.replace('_', '-')}={value}" for name, value in options.items()), *more]
    # Each client's connection is an open file, here and in the server, which inherits the limit.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    table = engines.Table(flags.results)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(
            json.dumps(config_of(flags.shape, tiny=flags.tiny))
        )
        write_tokenizer(Path(folder))
        for engine in flags.engines:
            command = [engines.python_for(engine, flags), "-m", MODULES[engine], "serve", folder]
            with serving([*command, *more]) as (url, server):
                async for name, figures in measure(url, server, names, flags.tiny):
                    table.add(row := f"{flags.shape}, {name}", engine, figures)
                    table.show(row)


if __name__ == "__main__":
    asyncio.run(main())
