"""A pool on one GPU, through HTTP: how soon models wake, and how many it serves side by side.

python -m benchmarks.pool wake              # the first token of a parked model
python -m benchmarks.pool cold              # the first token of a model that is read from the disk
python -m benchmarks.pool alone             # W2 for a model alone in a pool, and with no pool
python -m benchmarks.pool many TRACE.csv    # ten models, against swapping one at a time

The rates are tried from the highest down. An empty --rates leaves the pool out, and an empty
--swap-rates the swapping. With --tiny, each runs small models on the CPU. That only shows that the
benchmark works.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from math import nan
from pathlib import Path
from typing import Any

import httpx
import yaml

from benchmarks.engines import MAX_MODEL_LEN, PROMPT_TOKENS
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.versus_vllm import WORKLOADS
from elasticllm.core.document import API_VERSION, KIND, POOL_KIND
from elasticllm.gateway.server import listen
from elasticllm.replay.trace import Row, read_trace

Json = dict[str, Any]

SHAPES["tiny"] = SHAPES["llama-3.2-1b"] | {"hidden_size": 32, "intermediate_size": 64}
SHAPES["tiny"] |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
TEN = ["llama-3-8b"] * 4 + ["llama-3.2-3b"] * 2 + ["llama-3.2-1b"] * 4  # They take 81 GiB.
ZIPF, TARGET_SHARE, TARGET_TTFT_S, TARGET_TPOT_S = 1.2, 0.95, 2.0, 0.1
CONTEXT = 8192  # It holds the longest request that the highest rate takes from the trace.
# Smaller steps need fewer activations, and so leave room for other models.
SMALL_STEPS = {"maxNumBatchedTokens": 2048, "maxNumSeqs": 64}
# One request of this length needs most of a device, so that no two models share one.
ENDLESS_CONTEXT = 1 << 20

_rng = random.Random(0)


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self._folder = options, folder
        self.device, self.dtype = ("cpu", "float32") if options.tiny else ("cuda", "bfloat16")

    def model(self, shape: str) -> str:
        return write_shape("tiny" if self.options.tiny else shape)

    def member(self, model: str, context: int, park_after_s: float = 30, **engine: Any) -> Json:
        usual = {"dtype": self.dtype, "loadFormat": "dummy", "enablePrefixCaching": False}
        usual |= {"hfOverrides": json.dumps({"max_position_embeddings": context})}
        rules = {"narrowAfterSeconds": park_after_s}
        return {"model": model, "engine": usual | engine, "autoscaling": rules}

    def pool(self, members: dict[str, Json], **spec: Any) -> Any:
        def resource(kind: str, name: str, spec: Json) -> Json:
            return {
                "apiVersion": API_VERSION,
                "kind": kind,
                "metadata": {"name": name},
                "spec": spec,
            }

        spec |= {"device": self.device} | ({"deviceMemory": "96MiB"} if self.options.tiny else {})
        documents = [resource(POOL_KIND, "pool", spec)] + [
            resource(KIND, n, own | {"pool": "pool", "servedModelName": n, "replicas": {"min": 0}})
            for n, own in members.items()
        ]
        (file := self._folder / "pool.yaml").write_text(yaml.safe_dump_all(documents))
        return serving("--pool", str(file))

    def checkpoint(self, shape: str) -> str:
        """Write random weights, which leaves them in the page cache."""
        import torch
        from safetensors.torch import save_file
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(self.model(shape))
        config.save_pretrained(folder := self._folder / shape)
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config).named_parameters()
        rows = torch.randn(config.intermediate_size, dtype=torch.bfloat16) / 50
        # Every row is the same, because a CPU takes minutes to draw all the values.
        tensors = {n: rows[: p.shape[-1]].expand(p.shape).clone() for n, p in parameters}
        save_file(tensors, folder / "model.safetensors")
        return str(folder)


@asynccontextmanager
async def serving(*flags: str) -> AsyncIterator[httpx.AsyncClient]:
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    flags = (*flags, f"--port={port}", "--skip-tokenizer-init", "--log-level=warning")
    server = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "elasticllm", "serve", *flags
    )
    url, limits = f"http://127.0.0.1:{port}", httpx.Limits(max_connections=None)
    try:
        async with httpx.AsyncClient(
            base_url=url, timeout=900, limits=limits, trust_env=False
        ) as http:
            while server.returncode is None:
                with suppress(httpx.TransportError):
                    if (await http.get("/health")).is_success:
                        break
                await asyncio.sleep(0.2)
            else:
                raise subprocess.CalledProcessError(server.returncode, flags)
            yield http
    finally:
        with suppress(ProcessLookupError):
            server.terminate()
        await server.wait()


def body(model: str | None, prompt: int, output: int) -> Json:
    fixed = {"model": model, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return fixed | {"prompt": _rng.choices(PROMPT_TOKENS, k=prompt), "max_tokens": output}


async def ask(http: httpx.AsyncClient, model: str, prompt: int, output: int) -> tuple[float, float]:
    """Return the times of the first token and of the last."""
    times, count = [], 0
    asked = body(model, prompt, output) | {"stream": True}
    async with http.stream("POST", "/v1/completions", json=asked) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {") and (choices := json.loads(line[6:]).get("choices")):
                times.append(time.perf_counter())
                count += len(choices[0]["token_ids"])
    if count != output:
        raise httpx.DecodingError(f"{model} gave {count} tokens of {output}")
    return times[0], times[-1]


async def come_to_rest(http: httpx.AsyncClient, states: dict[str, str]) -> None:
    """Wait for these states, and a little longer, since a state is shown as its change begins."""
    while True:
        status = (await http.get("/status")).json()
        is_there = all(status["models"][name]["state"] == state for name, state in states.items())
        await asyncio.sleep(2 if is_there else 0.2)
        if is_there and status["ready_processes"]:
            return


async def first_token_s(http: httpx.AsyncClient, model: str) -> float:
    began = time.perf_counter()
    return (await ask(http, model, 100, 2))[0] - began


def gpu_used_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


def show(what: str, seconds: list[float]) -> None:
    """The first one includes what happens only once, such as compiling the kernels."""
    first, *rest = seconds
    usual = f"{statistics.median(rest):.2f} s, and at most {max(rest):.2f} s"
    print(f"{what}: {usual}, after a first time of {first:.2f} s", flush=True)


async def wake(bench: Bench) -> None:
    model, repeats = bench.model("llama-3-8b"), range(1 + bench.options.repeats)
    # The endless context is b's alone, since its rotary table would add to what a holds.
    members = {"a": bench.member(model, CONTEXT, 5), "b": bench.member(model, ENDLESS_CONTEXT, 5)}
    before = 0 if bench.options.tiny else gpu_used_mib()
    async with bench.pool(members, hostCache="40GiB") as http:
        seconds = []
        for _ in repeats:
            seconds.append(await first_token_s(http, "a"))
            await come_to_rest(http, {"a": "parked"})
        show("parked", seconds)
        if not bench.options.tiny:
            held = (gpu_used_mib() - before) * 2**20
            print(f"a parked model holds {held / 1e9:.2f} GB of the GPU", flush=True)
        await first_token_s(http, "b")
        await come_to_rest(http, {"b": "parked"})
        seconds = []
        for number in repeats:
            seconds.append(await first_token_s(http, "ab"[number % 2]))
            await come_to_rest(http, {"ab"[number % 2]: "serving", "ba"[number % 2]: "parked"})
        show("parked, when an idle model must be parked for it", seconds)


async def cold(bench: Bench) -> None:
    member = bench.member(bench.checkpoint("llama-3-8b"), CONTEXT, 1, loadFormat="auto")
    async with bench.pool({"a": member}, hostCache=0) as http:
        seconds = []
        for _ in range(1 + bench.options.repeats):
            await come_to_rest(http, {"a": "cold"})
            seconds.append(await first_token_s(http, "a"))
        show("cold, with its checkpoint in the page cache", seconds)


async def alone(bench: Bench) -> None:
    model, lengths = bench.model("llama-3-8b"), WORKLOADS["W2"].lengths
    lengths = lengths[:2] if bench.options.tiny else lengths
    flags = f"--device={bench.device} --dtype={bench.dtype} --max-model-len={MAX_MODEL_LEN}"
    flags += " --load-format=dummy --no-enable-prefix-caching --max-tp=1"
    rates = []
    for in_pool in (False, True):
        members = {"a": bench.member(model, MAX_MODEL_LEN, 3)}
        async with bench.pool(members) if in_pool else serving(model, *flags.split()) as http:
            if in_pool:  # Once it has been parked, its host copy is whole and costs no more time.
                await first_token_s(http, "a")
                await come_to_rest(http, {"a": "parked"})
            for shorten in (8, 1):  # The first round is a warm-up.
                bodies = [body(None, prompt, output // shorten) for prompt, output in lengths]
                began = time.perf_counter()
                answers = await asyncio.gather(
                    *(http.post("/v1/completions", json=b) for b in bodies)
                )
                seconds = time.perf_counter() - began
            usage = (answer.raise_for_status().json()["usage"] for answer in answers)
            rates.append(sum(each["completion_tokens"] for each in usage) / seconds)
    usual, pooled = rates
    print(f"W2: {pooled:,.0f} tokens/s in a pool, and {usual:,.0f} with none: {pooled / usual:.1%}")


class OneAtATime:
    """Lets requests through in order, and those for another model once the earlier ones end."""

    def __init__(self) -> None:
        self._model, self._open = "", 0
        self._line, self._emptied = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def turn(self, model: str) -> AsyncIterator[None]:
        async with self._line:
            if model != self._model and self._open:
                await self._emptied.wait()
            self._model, self._open = model, self._open + 1
            self._emptied.clear()
        try:
            yield
        finally:
            self._open -= 1
            if not self._open:
                self._emptied.set()


async def replay(
    http: httpx.AsyncClient, rows: list[Row], names: list[str], seconds: float, *, swaps: bool
) -> bool:
    """Spread the rows over `seconds`. Tell whether none failed, and enough met the targets.

    It sends no more once that cannot be.
    """
    gate, start = OneAtATime(), time.perf_counter()
    weights = [rank**-ZIPF for rank in range(1, len(names) + 1)]
    models = random.Random(1).choices(names, weights, k=len(rows))
    outcomes, firsts, running = Counter[str](), [], set[asyncio.Task[None]]()

    async def send(row: Row, model: str, due: float) -> None:
        try:
            async with gate.turn(model) if swaps else nullcontext():
                first, last = await ask(http, model, row.input_tokens, row.output_tokens)
        except httpx.HTTPError:
            outcomes["failed"] += 1
            return
        firsts.append(first - due)
        is_slow = last - first > TARGET_TPOT_S * (row.output_tokens - 1)
        outcomes["late" if first - due > TARGET_TTFT_S else "slow" if is_slow else "in time"] += 1

    def is_lost() -> bool:
        misses = outcomes["late"] + outcomes["slow"]
        return bool(outcomes["failed"]) or 1 - misses / len(rows) < TARGET_SHARE

    for row, model in zip(rows, models, strict=True):
        due = start + seconds * row.arrival_s / rows[-1].arrival_s
        if not swaps:
            await asyncio.sleep(due - time.perf_counter())
        else:  # An idle swapper only keeps its last model, so that time is skipped.
            if running:
                _, running = await asyncio.wait(running, timeout=due - time.perf_counter())
            if (idle_s := due - time.perf_counter()) > 0:
                start, due = start - idle_s, due - idle_s
        if is_lost():
            break
        running.add(asyncio.create_task(send(row, model, due)))
    await asyncio.gather(*running)
    print(
        f"  {len(rows) / seconds:g}/s: {dict(outcomes)} of {len(rows)} requests, with a median of "
        f"{statistics.median(firsts or [nan]):.2f} s to the first token",
        flush=True,
    )
    return not is_lost()


async def many(bench: Bench) -> None:
    options, shapes = bench.options, TEN[::4] if bench.options.tiny else TEN
    by_name = {f"{shape}-{number}": shape for number, shape in enumerate(shapes)}
    names = random.Random(options.seed).sample(list(by_name), len(by_name))
    print(f"the most popular first: {', '.join(names)}")
    for swaps, rates in ((False, options.rates), (True, options.swap_rates)):
        if not rates:
            continue
        context, highest = ENDLESS_CONTEXT if swaps else CONTEXT, 0.0
        members = {name: bench.member(bench.model(by_name[name]), context, 10) for name in names}
        for member in () if swaps else members.values():
            member["engine"] |= SMALL_STEPS
            member["autoscaling"]["targetTpotSeconds"] = TARGET_TPOT_S
        async with bench.pool(members, deviceMemory="40GiB", hostCache="84GiB", spares=3) as http:
            for name in names:
                print(f"  {name} loaded in {await first_token_s(http, name):.1f} s", flush=True)
            for rate in sorted(rates, reverse=True):
                await come_to_rest(http, dict.fromkeys(names, "parked"))
                rows = read_trace(options.trace, limit=round(rate * options.seconds))
                if await replay(http, rows, names, options.seconds, swaps=swaps):
                    highest = rate
                    break
        print(
            f"{'one at a time' if swaps else 'the pool'}: {highest:g} requests a second", flush=True
        )


def main() -> None:
    runs = {"wake": wake, "cold": cold, "alone": alone, "many": many}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("trace", type=Path, nargs="?", help="Azure's conversation trace")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=180, help="of the trace, at each rate")
    parser.add_argument("--rates", type=float, nargs="*", default=[1, 3, 4, 6, 8, 12])
    parser.add_argument("--swap-rates", type=float, nargs="*", default=[0.05, 0.1, 0.2, 0.5, 1, 3])
    parser.add_argument("--seed", type=int, default=0, help="of the order of popularity")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.run == "many" and not options.trace:
        parser.error("many needs a trace")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(runs[options.run](Bench(options, Path(folder))))


if __name__ == "__main__":
    main()
