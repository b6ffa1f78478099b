"""Time ElasticLLM and vLLM on one GPU, each in a process of its own, through the API they share.

python -m benchmarks.versus_vllm [--shape llama-3-8b ...] [--workloads W1,W4] [--engines elasticllm]

`--shape table` stands for the quantized models, those with experts or states, and the FP8 cache.
"""

import argparse
import importlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from benchmarks import engines, vllm_codes
from benchmarks.engines import MAX_MODEL_LEN, PROMPT_TOKENS, Figure
from benchmarks.shapes import SHAPES, write_shape

# Between them, these variables place every kernel that either engine compiles and keeps.
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
RANDOM_CODES = "-random-codes"  # Workloads whose names end so change vLLM's weights, and run last.
NO_BIASES = "-no-biases"  # These change ours, and vLLM does not run them.


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # each request's input and output
    repeats: int
    sampling: dict[str, float] = {"temperature": 0}  # noqa: RUF012

    def tiny(self) -> "Workload":
        lengths = [(prompt // 16, max(1, output // 16)) for prompt, output in self.lengths[:4]]
        return self._replace(lengths=lengths, repeats=1)

    def figure(self, seconds: float) -> Figure:
        rate = sum(output for _, output in self.lengths) / seconds
        if len(self.lengths) > 1:
            return Figure(rate, "tokens/s", "higher")
        return Figure(1000 / rate, "ms a token")


_rng = random.Random(0)
_MIXED = [(_rng.randint(100, 1024), _rng.randint(100, 1024)) for _ in range(256)]
WORKLOADS = {
    "W1": Workload([(128, 256)], 5),
    "W2": Workload(_MIXED, 1),
    "W3": Workload([(4096, 256)] * 64, 1),
    "W4": Workload([(4096, 1)], 9),
    "short": Workload([(100, 1)], 25),
    "W2-sampled": Workload(_MIXED, 1, {"temperature": 0.8, "top_p": 0.95}),
}
WORKLOADS |= {name + RANDOM_CODES: WORKLOADS[name] for name in ("W2", "W4")}
WORKLOADS["W2" + NO_BIASES] = WORKLOADS["W2"]


class Row(NamedTuple):
    shape: str
    workloads: str = "W1,W2,W4"
    options: dict[str, Any] = {}  # noqa: RUF012  (These are for both engines.)
    vllm_options: dict[str, Any] = {}  # noqa: RUF012


TABLE = {
    "qwen3-32b-fp8": Row("qwen3-32b-fp8", "W1,W2,W4,W4-random-codes", {}, vllm_codes.OPTIONS),
    "qwen3-32b-awq": Row(
        "qwen3-32b-awq", "W1,W2,W4,W4-random-codes,W2-random-codes", {}, vllm_codes.OPTIONS
    ),
    "qwen3-30b-a3b": Row("qwen3-30b-a3b"),
    "gpt-oss-20b": Row("gpt-oss-20b", "W1,W2,W4,W2-no-biases"),
    # vLLM is told to leave the vision tower out, as we do, and to do without FlashInfer.
    "qwen3.5-27b": Row(
        "qwen3.5-27b",
        options={"max_num_seqs": 128},
        vllm_options={"language_model_only": True, "gdn_prefill_backend": "triton"},
    ),
    "llama-3-8b-fp8-cache": Row("llama-3-8b", "W2,W3", {"kv_cache_dtype": "fp8"}),
}
ROWS = {shape: Row(shape, "W1,W2,W3,W4,short") for shape in SHAPES} | TABLE


class Timer:
    """Every prompt that it sends is new."""

    def __init__(self, engine: str, llm: Any) -> None:
        self._engine, self._llm, self._rng = engine, llm, random.Random(1)

    def seconds(self, workload: Workload, shorten: int = 1, adapters: Sequence[Any] = ()) -> float:
        """The requests take turns with the adapters."""
        prompts = [
            {"prompt_token_ids": self._rng.choices(PROMPT_TOKENS, k=n)} for n, _ in workload.lengths
        ]
        wanted = [max(1, n // shorten) for _, n in workload.lengths]
        fixed = {"ignore_eos": True, "detokenize": False, **workload.sampling}
        package = importlib.import_module(self._engine)
        params = [package.SamplingParams(max_tokens=n, **fixed) for n in wanted]
        each = list(islice(cycle(adapters), len(prompts))) or None
        start = time.perf_counter()
        outputs = self._llm.generate(prompts, params, use_tqdm=False, lora_request=each)
        elapsed = time.perf_counter() - start
        if [len(output.outputs[0].token_ids) for output in outputs] != wanted:
            raise RuntimeError(f"{self._engine} gave outputs of the wrong lengths")
        return elapsed

    def measure(self, name: str, workload: Workload, adapters: Sequence[Any] = ()) -> Figure:
        self.seconds(workload, 8, adapters)  # This is a warm-up.
        runs = [self.seconds(workload, 1, adapters) for _ in range(workload.repeats)]
        figure = workload.figure(statistics.median(runs))
        print(f"{self._engine} {name}: {figure}", flush=True)
        return figure


def measure(
    engine: str, folder: str, options: dict[str, Any], start: str, names: list[str], tiny: bool
) -> dict[str, Figure]:
    """`start` is the name of the time from the import to the first token."""
    began = time.perf_counter()
    timer = Timer(engine, llm := engines.load(engine, folder, **options))
    timer.seconds(Workload([(128, 1)], 1))
    figures = {start: Figure(time.perf_counter() - began, "s")}
    print(f"{engine} {start}: {figures[start]}", flush=True)
    if names and (tokens := cache_tokens(engine, llm)):
        figures["KV cache"] = Figure(tokens, "tokens", "higher")
        print(f"{engine} KV cache: {figures['KV cache']}", flush=True)
    for name in sorted(names, key=lambda name: name.endswith((RANDOM_CODES, NO_BIASES))):
        if name.endswith(NO_BIASES):
            if engine == "vllm":
                continue
            zero_biases(llm)
        elif engine == "vllm" and name.endswith(RANDOM_CODES):
            vllm_codes.fill(llm)
        elif same := figures.get(name.removesuffix(RANDOM_CODES)):  # Ours are always random.
            figures[name] = same
            continue
        figures[name] = timer.measure(name, WORKLOADS[name].tiny() if tiny else WORKLOADS[name])
    return figures


def zero_biases(llm: Any) -> None:
    """Biases outweigh the tiny random weights, and so send all tokens to the same few experts."""
    (worker,), (group,) = llm.workers, llm._engine._client.directory.groups
    shards = range(group.model.num_shards)
    tensors = worker.export_shards(shards)
    for name, tensor in tensors.items():
        if ".bias" in name:
            tensor.zero_()
    worker.delete_shards(shards)
    worker.append_shards(shards, tensors)


def cache_tokens(engine: str, llm: Any) -> int | None:
    """Both count the tokens of the requests of MAX_MODEL_LEN that fit, with windows and states."""
    if engine == "vllm":  # Older releases have this figure only in their log.
        return getattr(llm.llm_engine.vllm_config.cache_config, "kv_cache_size_tokens", None)
    (group,) = llm._engine._client.directory.groups
    blocks = group.model.cache.blocks_needed(MAX_MODEL_LEN)
    return MAX_MODEL_LEN * group.stats.kv_blocks_total // blocks


def run(name: str, engine: str, flags: argparse.Namespace, table: engines.Table) -> None:
    row = ROWS[name]
    ours = (engines.ON_CPU if flags.tiny else {}) | flags.options
    options = row.options | (row.vllm_options if engine == "vllm" else ours)
    listed = row.workloads if flags.workloads is None else flags.workloads
    workloads = list(filter(None, listed.split(",")))
    starts = {"start": workloads} if flags.cached else {"cold start": workloads}
    if engine in flags.warm and not flags.cached:
        starts["warm start"] = []
    python, folder = engines.python_for(engine, flags), write_shape(row.shape, tiny=flags.tiny)
    with tempfile.TemporaryDirectory() as empty:
        caches = {} if flags.cached else {variable: f"{empty}/{variable}" for variable in CACHES}
        for start, names in starts.items():
            call = "benchmarks.versus_vllm:measure", engine, folder, options, start, names
            figures = engines.call_apart(python, *call, flags.tiny, environment=caches)
            table.add(name, engine, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=[*ROWS, "table"], default=["llama-3-8b"])
    parser.add_argument("--workloads", help=f"of {','.join(WORKLOADS)}; by default, the shape's")
    parser.add_argument("--options", type=json.loads, default={}, help="for our LLM, as JSON")
    parser.add_argument(
        "--cached",
        action="store_true",
        help="start once, with whatever kernels this machine has kept, and not cold and then warm",
    )
    parser.add_argument(
        "--warm", nargs="*", default=engines.ENGINES, help="the engines that start a second time"
    )
    engines.add_engine_flags(parser)
    flags = parser.parse_args()
    rows = [row for name in flags.shape for row in (TABLE if name == "table" else [name])]
    if unknown := set((flags.workloads or "").split(",")) - {"", *WORKLOADS}:
        parser.error(f"there is no workload {', '.join(unknown)}")
    table = engines.Table(flags.results)
    for name in rows:
        for engine in flags.engines:
            run(name, engine, flags, table)
        table.show(name)


if __name__ == "__main__":
    main()
