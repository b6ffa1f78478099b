"""A small random checkpoint of each family, and a strict comparison with `transformers`."""

import json

import torch
import transformers

from tests.support.checkpoints import TINY_LLAMA, save_random_model
from tests.support.reference import TIE, random_prompts, reference_logits
from tests.support.workers import greedy

_SLIDING = {"use_sliding_window": True, "sliding_window": 21}
_OPT = {"hidden_size": 128, "ffn_dim": 203, "num_hidden_layers": 2, "num_attention_heads": 4}
_GPT2 = {"n_embd": 128, "n_layer": 2, "n_head": 4}

# Each has 4 KV heads and 509 tokens.
FAMILIES = {
    "llama": ("llama", TINY_LLAMA),
    "llama-tied-biased": (
        "llama",
        TINY_LLAMA | {"tie_word_embeddings": True, "attention_bias": True},
    ),
    "mistral": ("mistral", TINY_LLAMA | {"sliding_window": 21, "head_dim": 32}),
    "mistral-no-window": ("mistral", TINY_LLAMA | {"sliding_window": None}),
    "qwen2": ("qwen2", TINY_LLAMA | _SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", TINY_LLAMA | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-first-layer-slides": (
        "qwen3",
        TINY_LLAMA
        | _SLIDING
        | {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True},
    ),
    "opt": ("opt", _OPT),
    "opt-350m": ("opt", _OPT | {"word_embed_proj_dim": 64, "do_layer_norm_before": False}),
    "opt-untied-no-final-norm": (
        "opt",
        _OPT
        | {
            "tie_word_embeddings": False,
            "_remove_final_layer_norm": True,
            "activation_function": "gelu",
        },
    ),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-scaled-by-layer": (
        "gpt2",
        _GPT2
        | {"n_inner": 203, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    ),
}
# Prompts are longer than a step, and than the windows above.
SMALL_STEPS = {"max_num_batched_tokens": 48}


def save_family(folder, name):
    model_type, values = FAMILIES[name]
    ids = {"vocab_size": 509, "bos_token_id": 1, "eos_token_id": 2}
    return save_random_model(folder, transformers.AutoConfig.for_model(model_type, **values | ids))


def edit_config(folder, *, without=(), **values):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | values))


def assert_matches(bench, reference, prompts=None):
    """Greedy tokens, and the logprob of every token: a small error rarely changes a choice."""
    prompts = prompts or [[7], *random_prompts(0, 2, 30, 70)]
    params = [greedy(6, logprobs=0, prompt_logprobs=n % 2 or None) for n in range(len(prompts))]
    for output in bench.begin(prompts, params).result():
        tokens = output.request.prompt_token_ids + output.tokens
        assert_output(output, reference_logits(reference, tokens))


def assert_output(output, logits):
    prompt, params = output.request.prompt_token_ids, output.request.params
    assert output.finished.reason == "length", output.finished.error
    assert len(output.tokens) == params.max_tokens
    every, logprobs = prompt + output.tokens, logits.log_softmax(-1)[:-1]
    wanted = logprobs[range(len(logprobs)), every[1:]]
    first = 1 if params.prompt_logprobs else len(prompt)
    assert [entry.index for entry in output.logprobs] == list(range(first, len(every)))
    found = torch.tensor([entry.logprob for entry in output.logprobs])
    torch.testing.assert_close(found, wanted[first - 1 :], atol=TIE, rtol=0)
    assert (logprobs.max(1).values - wanted)[len(prompt) - 1 :].max() <= TIE


def assert_matches_at_widths(bench, folder, reference=None, *, prompts=None, **options):
    """At width 1, and with 3 shards on 2 other workers. Each reads its own from the files."""
    bench.start(folder, num_shards=3, **SMALL_STEPS | options)
    assert_matches(bench, reference or folder, prompts)
    bench.form(bench.workers[1:])
    assert_matches(bench, reference or folder, prompts)
