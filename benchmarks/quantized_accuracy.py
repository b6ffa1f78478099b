"""How far each engine's logprobs are from those of the dequantized model in float32, on a GPU.

python -m benchmarks.quantized_accuracy [block_fp8] [awq] [mxfp4] [--engines elasticllm]

Each checkpoint is written once, so both engines load the same files. The command fails if ours are
more than 1.5 times as far as vLLM's.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import engines
from benchmarks.engines import Figure
from tests.quant import published

MOST_RATIO = 1.5
REFERENCE = "reference.json"


def write(name: str, folder: str, tiny: bool) -> None:
    """The reference comes last, so a folder that has it is whole."""
    Path(folder).mkdir(exist_ok=True)
    model = published.write_model(name, Path(folder), tiny=tiny)
    exact = published.reference_logprobs(model)
    rounded = published.rounded_logprobs(name, model)
    Path(folder, REFERENCE).write_text(json.dumps([exact, rounded]))


def distances(found: list[list[float]], exact: list[list[float]]) -> dict[str, Figure]:
    short, long = published.distances(found, exact)
    return {"short prompts": Figure(short, ""), "long prompts": Figure(long, "")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", default=list(published.MODELS))
    engines.add_engine_flags(parser)
    flags = parser.parse_args()
    if unknown := set(flags.formats) - set(published.MODELS):
        parser.error(f"choose from {', '.join(published.MODELS)}, and not {', '.join(unknown)}")
    table, too_far = engines.Table(flags.results), []
    for name in flags.formats:
        kind, row = "tiny" if flags.tiny else "quantized", f"{name}, mean distance from float32"
        folder = f"{tempfile.gettempdir()}/elasticllm-{kind}-{name}"
        if not (saved := Path(folder, REFERENCE)).exists():
            engines.call_apart(sys.executable, f"{__spec__.name}:write", name, folder, flags.tiny)
        exact, rounded = json.loads(saved.read_text())
        table.add(row, "transformers", distances(rounded, exact))
        for engine in flags.engines:
            ours_alone = engines.ON_CPU if flags.tiny else {}
            own = engines.SHARING_VLLM if engine == "vllm" else ours_alone
            found = engines.call_apart(
                engines.python_for(engine, flags),
                "benchmarks.engines:prompt_logprobs",
                *(engine, folder, published.PROMPTS, published.OPTIONS | own),
            )
            table.add(row, engine, distances(found, exact))
        table.show(row)
        for prompts, by_engine in table.figures(row).items():
            ours, theirs = map(by_engine.get, engines.ENGINES)
            if ours and theirs and not ours.value <= MOST_RATIO * theirs.value:  # NaN fails too.
                too_far.append(f"{name} in {prompts}")
    if too_far:
        sys.exit(f"ours are over {MOST_RATIO} times as far as vLLM's for {', '.join(too_far)}")


if __name__ == "__main__":
    main()
