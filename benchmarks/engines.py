"""What the comparisons with vLLM share: a process for each engine, and a table of figures."""

import argparse
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ENGINES = ["elasticllm", "vllm"]
MAX_MODEL_LEN = 4608
SIZING = {"max_model_len": MAX_MODEL_LEN, "gpu_memory_utilization": 0.9}
PROMPT_TOKENS = range(50_000)  # These are within every shape's vocabulary.
ON_CPU = {"device": "cpu", "dtype": "float32", "worker_memory": "256MiB"}
# Given the size of its cache, vLLM does not measure the GPU's memory, which others may use too.
SHARING_VLLM = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.1}
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Figure(NamedTuple):
    value: float
    unit: str
    better: str = "lower"  # It may also be "higher", or empty if neither is better.

    def __str__(self) -> str:
        number = f"{self.value:,.0f}" if self.value >= 1000 else f"{self.value:.4g}"
        return f"{number} {self.unit}".strip()


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engines", type=_engines, default=ENGINES, help=",".join(ENGINES))
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers several runs")
    parser.add_argument(
        "--tiny", action="store_true", help="only try the script, with a small model on the CPU"
    )


def _engines(text: str) -> list[str]:
    if unknown := set(names := text.split(",")) - set(ENGINES):
        raise argparse.ArgumentTypeError(f"there is no engine {', '.join(unknown)}")
    return names


def python_for(engine: str, flags: argparse.Namespace) -> str:
    return flags.vllm_python if engine == "vllm" else sys.executable


def load(engine: str, folder: str, **options: Any) -> Any:
    """Return either engine's `LLM`, with random weights unless the options say otherwise."""
    usual = {
        "dtype": "bfloat16",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        **SIZING,
    }
    return importlib.import_module(engine).LLM(folder, **usual | options)


def prompt_logprobs(
    engine: str, folder: str, prompts: list[list[int]], options: dict[str, Any]
) -> list[list[float]]:
    """Return the logprob of each token but the first. Each prompt has steps of its own."""
    llm, package, found = load(engine, folder, **options), importlib.import_module(engine), []
    params = package.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    for prompt in prompts:
        (output,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
        pairs = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        found.append([entry[token].logprob for token, entry in pairs])
    return found


def call_apart(
    python: str, function: str, *arguments: Any, environment: Mapping[str, str] | None = None
) -> Any:
    """Call "module:name" in a new process. Its arguments and its result travel as JSON."""
    with tempfile.NamedTemporaryFile() as result:
        command = [python, "-m", "benchmarks.engines", function, json.dumps(arguments), result.name]
        variables = {**os.environ, **NO_TELEMETRY, **(environment or {})}
        subprocess.run(command, env=variables, stdout=sys.stderr, check=True)
        return json.load(result)


class Table:
    """With a file, a run of one engine is compared with the other engine's earlier run."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._rows = json.loads(file.read_text()) if file and file.exists() else {}

    def add(self, row: str, engine: str, figures: Mapping[str, Any]) -> None:
        for name, figure in figures.items():
            self._rows.setdefault(row, {}).setdefault(name, {})[engine] = figure
        if self._file:
            self._file.write_text(json.dumps(self._rows, indent=1))

    def figures(self, row: str) -> dict[str, dict[str, Figure]]:
        """Return the row's figures by their name, and then by engine."""
        return {
            name: {engine: Figure(*figure) for engine, figure in by_engine.items()}
            for name, by_engine in self._rows[row].items()
        }

    def show(self, row: str) -> None:
        print(row)
        for name, by_engine in self.figures(row).items():
            cells = [f"{engine} {figure}" for engine, figure in by_engine.items()]
            if all(engine in by_engine for engine in ENGINES):
                cells.append(_ratio(*(by_engine[engine] for engine in ENGINES)))
            print(f"  {name:32}", "".join(f"{cell:34}" for cell in cells).rstrip(), flush=True)


def _ratio(ours: Figure, theirs: Figure) -> str:
    ratio = theirs.value / ours.value if ours.better == "lower" else ours.value / theirs.value
    return f"ours is {ratio:.3f}× as {'good' if ours.better else 'large'}"


def _answer(function: str, arguments: str, result: str) -> None:
    """It ends the engine's processes by force, because vLLM can hang on its way out."""
    status = 1
    try:
        Path(result).write_text(json.dumps(pkgutil.resolve_name(function)(*json.loads(arguments))))
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        for child in (children := psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=10)
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    _answer(*sys.argv[1:])
