"""Export one of a model's two shards, delete it and append it again, and watch the free memory.

    python examples/free_memory.py            # OPT-6.7B's shape: a GPU of 24 GB, and 16 GB of RAM
    python examples/free_memory.py --small    # a small shape: any machine

The weights are random, so nothing is downloaded.
"""

import argparse
import json
import tempfile
from pathlib import Path

from elasticllm import LLM, SamplingParams

PROMPT = {"prompt_token_ids": [2, 100, 200, 300]}


def opt_config(hidden: int, layers: int, heads: int) -> dict[str, object]:
    return {
        "model_type": "opt",
        "dtype": "float16",  # on a GPU
        "hidden_size": hidden,
        "ffn_dim": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": 50272,
    }


def free_a_shard(llm: LLM) -> None:
    worker = llm.workers[0]

    def show(step: str) -> None:
        memory = worker.memory()
        sizes = memory.weight_bytes, memory.kv_bytes, memory.device_free_bytes
        print(f"{step:<10}", *(f"{size / 2**20:>10.0f}" for size in sizes))

    def answer() -> list[int]:
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
        return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0].token_ids

    before = answer()
    print(f"{'MiB':<10}", *(f"{title:>10}" for title in ("weights", "KV cache", "free")))
    show("loaded")
    tensors = worker.export_shards([1])
    show("exported")
    worker.delete_shards([1])
    show("deleted")
    worker.append_shards([1], tensors)
    show("appended")
    if answer() != before:
        raise SystemExit("The model's answer has changed.")
    print("The model answers as before.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="use a shape that suits a CPU")
    small = parser.parse_args().small
    config = opt_config(256, 4, 4) if small else opt_config(4096, 32, 32)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with LLM(
            folder,
            load_format="dummy",
            num_shards=2,
            skip_tokenizer_init=True,
            worker_memory="256MiB" if small else "16GiB",
        ) as llm:
            free_a_shard(llm)


if __name__ == "__main__":
    main()
