"""Time ElasticLLM and vLLM on one GPU, each in a process of its own, through the API they share.

python -m benchmarks.versus_vllm [--shape llama-3-8b] [--workloads W1,W4] [--engines elasticllm]
"""

import argparse
import importlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.shapes import SHAPES, write_shape

MAX_MODEL_LEN = 4608
PROMPT_TOKENS = range(50_000)  # within every shape's vocabulary


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # each request's input and output
    repeats: int
    sampling: dict[str, float] = {"temperature": 0}  # noqa: RUF012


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


def measure(engine: str, shape: str, names: list[str], options: dict[str, Any]) -> dict[str, float]:
    """Return seconds for each workload and for the start, and the KV cache's tokens."""
    folder, rng, began = write_shape(shape), random.Random(1), time.perf_counter()
    package = importlib.import_module(engine)
    llm = package.LLM(
        folder,
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=MAX_MODEL_LEN,
        gpu_memory_utilization=0.9,
        **options,
    )

    def seconds(workload: Workload, shorten: int = 1) -> float:
        prompts = [
            {"prompt_token_ids": rng.choices(PROMPT_TOKENS, k=n)} for n, _ in workload.lengths
        ]
        wanted = [max(1, n // shorten) for _, n in workload.lengths]
        fixed = {"ignore_eos": True, "detokenize": False, **workload.sampling}
        params = [package.SamplingParams(max_tokens=n, **fixed) for n in wanted]
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        if [len(output.outputs[0].token_ids) for output in outputs] != wanted:
            raise RuntimeError(f"{engine} gave outputs of the wrong lengths")
        return elapsed

    seconds(Workload([(128, 1)], 1))
    result = {"start": time.perf_counter() - began, "kv_tokens": kv_tokens(engine, llm)}
    print(f"{engine}: {result}", flush=True)
    for name in names:
        workload = WORKLOADS[name]
        seconds(workload, shorten=8)  # a warm-up
        result[name] = statistics.median(seconds(workload) for _ in range(workload.repeats))
        print(f"{engine} {name}: {describe(name, result[name])}", flush=True)
    return result


def kv_tokens(engine: str, llm: Any) -> int:
    if engine == "vllm":
        cache = llm.llm_engine.vllm_config.cache_config
        return (cache.num_gpu_blocks or 0) * (cache.block_size or 0)  # its log has it, if not here
    (group,) = llm.status()["groups"]
    return group["kv_blocks_total"] * group["block_size"]


def describe(name: str, value: float) -> str:
    if name not in WORKLOADS:
        return f"{value:.1f} s" if name == "start" else f"{value:,}"
    lengths = WORKLOADS[name].lengths
    tokens = sum(output for _, output in lengths)
    if len(lengths) > 1:
        return f"{tokens / value:,.0f} tokens/s"
    return f"{1000 * value / tokens:.2f} ms a token"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument(
        "--workloads", default="W1,W2,W3,W4,short", help=f"of {','.join(WORKLOADS)}"
    )
    parser.add_argument("--engines", default="elasticllm,vllm")
    parser.add_argument("--options", default="{}", help="more arguments of our LLM, as JSON")
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = [name for name in args.workloads.split(",") if name]
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}")
    if args.result:
        options = json.loads(args.options) if args.engines == "elasticllm" else {}
        args.result.write_text(json.dumps(measure(args.engines, args.shape, names, options)))
        for child in (children := psutil.Process().children(recursive=True)):
            child.kill()
        psutil.wait_procs(children, timeout=10)
        os._exit(0)  # vLLM can hang on its way out
    results = {}
    for engine in args.engines.split(","):
        python = args.vllm_python if engine == "vllm" else sys.executable
        with tempfile.NamedTemporaryFile() as file:
            flags = [*sys.argv[1:], f"--engines={engine}", f"--result={file.name}"]
            subprocess.run([python, "-m", __spec__.name, *flags], stdout=sys.stderr, check=True)
            results[engine] = json.load(file)
    for name in ("start", "kv_tokens", *names):
        values = [result[name] for result in results.values()]
        cells = [f"{engine} {describe(name, result[name])}" for engine, result in results.items()]
        if len(values) == 2 and all(values):
            gain = values[0] / values[1] if name == "kv_tokens" else values[1] / values[0]
            cells.append(f"{gain:.3f}×")
        print(f"{name:12}", *(f"{cell:34}" for cell in cells))


if __name__ == "__main__":
    main()
