"""How much a repeated prefix cuts the time to first token: SmolLM2-135M in float32 on the CPU.

python -m benchmarks.prefix_cache [--prefix 2000] [--suffix 16] [--repeats 5]
"""

import argparse
import random
import time
from statistics import median

from elasticllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_rng = random.Random(0)


def random_tokens(count: int) -> list[int]:
    return _rng.choices(range(49_000), k=count)


def first_token(llm: LLM, prompt: list[int]) -> tuple[float, int]:
    """Return the seconds that a caller waits, and the tokens that came from the cache."""
    params = SamplingParams(temperature=0, max_tokens=1)
    start = time.perf_counter()
    (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return time.perf_counter() - start, output.num_cached_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=int, default=2000, help="tokens that two prompts share")
    parser.add_argument("--suffix", type=int, default=16, help="tokens that follow in each")
    parser.add_argument("--repeats", type=int, default=5, help="pairs, each with its own prefix")
    sizes = parser.parse_args()

    first, again = [], []
    with LLM(MODEL, device="cpu", dtype="float32", skip_tokenizer_init=True) as llm:
        first_token(llm, random_tokens(32))
        for _ in range(sizes.repeats):
            prefix = random_tokens(sizes.prefix)
            first.append(first_token(llm, prefix + random_tokens(sizes.suffix)))
            again.append(first_token(llm, prefix + random_tokens(sizes.suffix)))
    for name, runs in (("new prefix", first), ("repeated prefix", again)):
        seconds, cached = map(median, zip(*runs, strict=True))
        print(f"{name}: {seconds * 1000:.0f} ms to the first token, {cached:.0f} tokens cached")
    ratios = [slow / fast for (slow, _), (fast, _) in zip(first, again, strict=True)]
    print(f"{median(ratios):.1f}× sooner (from {min(ratios):.1f}× to {max(ratios):.1f}×)")


if __name__ == "__main__":
    main()
