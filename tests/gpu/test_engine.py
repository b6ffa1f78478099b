"""The whole engine on one GPU. Its workers share the GPU, and talk over NCCL all the same."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import OPTConfig

from elasticllm import SamplingParams, StructuredOutputsParams
from elasticllm_worker.device import CudaDevice
from tests.grammar.schemas import ORDER
from tests.support import scenarios
from tests.support.checkpoints import save_tiny_llama
from tests.support.reference import assert_greedy, random_prompts
from tests.support.workers import bench_fixtures, greedy

pytestmark = pytest.mark.gpu
SMALL = {"device": "cuda", "worker_memory": "256MiB"}

_workers, bench = bench_fixtures(4, "module")


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-3), ("half", 0.05), ("bfloat16", 0.4)]
)
def test_logits_agree_with_transformers(bench, tiny_llama, dtype, tolerance):
    bench.start(tiny_llama, dtype=dtype, **SMALL)
    scenarios.assert_logprobs_match(bench, tiny_llama, tolerance)


@pytest.mark.parametrize("eager", [False, True])
def test_greedy_tokens_with_preemption_in_graphs_and_eagerly(bench, tiny_llama, eager):
    limits = {"num_gpu_blocks_override": 100, "max_num_batched_tokens": 100}
    bench.start(tiny_llama, enforce_eager=eager, **limits, **SMALL)
    prompts = random_prompts(0, 40, 1, 120)
    outputs = bench.generate(prompts, [greedy(20 + 3 * number) for number in range(40)])
    assert_greedy(tiny_llama, prompts, outputs)
    assert bench.group().preemptions > 0


def test_penalties_and_seeds(bench, tiny_llama):
    bench.start(tiny_llama, **SMALL)
    scenarios.assert_penalties_match(bench, tiny_llama)
    scenarios.assert_seeds_decide(bench)


def test_json_follows_its_schema_beside_free_requests(bench, tmp_path):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())  # so that nothing is downloaded
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    model = save_tiny_llama(tmp_path, eos_token_id=256)
    tokenizer.save(str(model / "tokenizer.json"))
    bench.start(model, **SMALL)
    wanted = StructuredOutputsParams(json=ORDER, disable_any_whitespace=True)
    params = [SamplingParams(seed=n, max_tokens=300, structured_outputs=wanted) for n in range(4)]
    prompts = random_prompts(0, 6, 5, 40)
    outputs = bench.generate(prompts, [*params, greedy(40), greedy(40)])
    for tokens in outputs[:4]:
        order = json.loads(tokenizer.decode(tokens))
        assert list(order) == ORDER["required"]
        assert order["dish"] in ORDER["properties"]["dish"]["enum"]
        assert 6 <= len(order["counts"]) <= 8
        assert tokens[-1] == 256
    assert_greedy(model, prompts[4:], outputs[4:])


def test_widths_1_2_4_1_and_a_new_leader_in_mid_generation(bench, tiny_llama):
    bench.start(tiny_llama, **SMALL)
    targets = [2, 4, 1, bench.workers[:0:-1], bench.workers[1:2]]
    scenarios.reshape_while_generating(bench, tiny_llama, targets, lengths=(500, 900))
    assert bench.group().preemptions == 0


def test_merges_and_splits_in_mid_generation(bench, tiny_llama):
    bench.start(tiny_llama, **SMALL)
    shapes = [[1, 1], [2], [2, 1], [1]]
    reports = scenarios.regroup_while_generating(bench, tiny_llama, shapes, lengths=(1200, 1500))
    assert not any(report.requests_recomputed for report in reports)


def test_merge_and_split_at_95_percent(bench, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "max_position_embeddings": 4096}
    model = save_tiny_llama(tmp_path, **sizes)  # large enough for shards to have pages apart
    bench.start(model, device="cuda", worker_memory="300MiB")
    scenarios.merge_and_split_full_caches(bench, model, 300)


def test_requests_resume_after_a_killed_nccl_rank(bench, tiny_llama):
    bench.start(tiny_llama, 2, **SMALL)
    scenarios.lose_a_worker(bench, tiny_llama, 1)


def test_bfloat16_at_a_real_head_and_hidden_size(bench, tmp_path):
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = save_tiny_llama(tmp_path, intermediate_size=2048, num_hidden_layers=1, **sizes)
    bench.start(model, dtype="bfloat16", **SMALL)
    scenarios.assert_logprobs_match(bench, model, 0.4)


def test_swapped_requests_survive_reshapes(bench, tiny_llama):
    scenarios.swap_through_reshapes(bench, tiny_llama, **SMALL)


@pytest.mark.parametrize("shards", [range(12), range(5, 9)])
def test_swap_is_bit_exact_in_float16_on_an_opt_125m_shape(tmp_path, shards):
    OPTConfig().save_pretrained(tmp_path)  # its defaults are that model's sizes
    scenarios.assert_block_copies_are_exact(tmp_path, CudaDevice(0), "float16", shards)
