import signal
from contextlib import closing

import pytest

from elasticllm.core.errors import FailedPreconditionError, UnavailableError
from elasticllm.core.request import SamplingParams
from elasticllm_proto.v1 import worker_pb2 as pb
from tests.support import scenarios
from tests.support.checkpoints import save_tiny_llama
from tests.support.reference import assert_greedy, random_prompts, reference_logits
from tests.support.workers import Bench, greedy, wait_until


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_greedy_tokens_equal_the_reference_with_chunked_prefill(bench, tiny_llama, width):
    bench.start(tiny_llama, width, max_num_batched_tokens=50)
    prompts = [[5], *random_prompts(width, 6, 2, 200)]
    assert_greedy(tiny_llama, prompts, bench.generate(prompts, greedy(24)))


def test_preempted_requests_give_the_same_tokens(bench, tiny_llama):
    bench.start(tiny_llama, num_gpu_blocks_override=12)
    prompts = random_prompts(0, 6, 10, 40)
    assert_greedy(tiny_llama, prompts, bench.generate(prompts, greedy(100)))
    assert bench.group().preemptions > 0
    assert bench.group().kv_blocks_used == 0


def test_a_cached_prefix_is_reused_and_survives_reshapes(bench, tiny_llama):
    bench.start(tiny_llama)
    (prefix,) = random_prompts(0, 1, 100, 100)
    bench.generate([prefix], greedy(1))
    for number, target in enumerate((3, bench.workers[3:])):
        bench.reshape(target)
        (output,) = bench.begin([[*prefix, number]], greedy(10)).result()
        assert output.started.cached_tokens == 96
        assert_greedy(tiny_llama, [[*prefix, number]], [output.tokens])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-3), ("half", 0.05), ("bfloat16", 0.4)]
)
def test_logprobs_match_the_reference(bench, tiny_llama, dtype, tolerance):
    bench.start(tiny_llama, 3, dtype=dtype)
    scenarios.assert_logprobs_match(bench, tiny_llama, tolerance)


def test_penalties_and_bias(bench, tiny_llama):
    bench.start(tiny_llama)
    scenarios.assert_penalties_match(bench, tiny_llama)


def test_a_seed_decides_the_sample(bench, tiny_llama):
    bench.start(tiny_llama)
    scenarios.assert_seeds_decide(bench)


def test_samples_stay_within_top_k(bench, tiny_llama):
    bench.start(tiny_llama)
    params = SamplingParams(temperature=5, top_k=3, max_tokens=50, ignore_eos=True, seed=0)
    (tokens,) = bench.generate([[1]], params)
    logits = reference_logits(tiny_llama, [1, *tokens])[:-1]
    ranks = (logits > logits[range(50), tokens][:, None] + 1e-3).sum(1)
    assert set(ranks.tolist()) == {0, 1, 2}


def test_end_tokens_stop_tokens_and_min_tokens(bench, tmp_path):
    model = save_tiny_llama(tmp_path, eos_token_id=[11, 12])
    bench.start(model)
    push = {"temperature": 0, "max_tokens": 8}
    params = [
        SamplingParams(logit_bias={12: 100}, **push),
        SamplingParams(logit_bias={12: 100}, ignore_eos=True, **push),
        SamplingParams(logit_bias={12: 100}, min_tokens=3, **push),
        SamplingParams(logit_bias={40: 100}, stop_token_ids=[40], min_tokens=2, **push),
    ]
    outputs = bench.begin([[1, 2]] * 4, params).result()
    ends = [(len(o.tokens), o.tokens[-1], o.finished.reason) for o in outputs]
    assert ends == [(1, 12, "stop"), (8, 12, "length"), (4, 12, "stop"), (3, 40, "stop")]


def test_dummy_weights_are_the_same_at_every_width(bench, tiny_llama):
    bench.start(tiny_llama, load_format="dummy")
    bench.workers[1].load(bench.options, [2, 3])
    assert bench.workers[0].export([2, 3]) == bench.workers[1].export([2, 3])


def test_a_bad_request_fails_alone_and_says_why(bench, tiny_llama):
    bench.start(tiny_llama, num_gpu_blocks_override=10)
    nan = greedy(4)
    nan.temperature = float("nan")
    prompts = [[], [509], [-1], [1] * 2048, [1] * 200, [1], [1]]
    *bad, good = bench.begin(prompts, [greedy(4)] * 5 + [nan, greedy(4)]).result()
    causes = ["empty", "0 to 508", "0 to 508", "context is 2048", "holds 160", "temperature"]
    for output, cause in zip(bad, causes, strict=True):
        assert output.finished.error_code == "INVALID_ARGUMENT"
        assert cause in output.finished.error
    assert_greedy(tiny_llama, [[1]], [good.tokens])


def test_ending_the_call_frees_its_blocks(bench, tiny_llama):
    bench.start(tiny_llama)
    generation = bench.begin([[1, 2, 3]], greedy(2000))
    generation.wait_for_tokens(1)
    generation.call.cancel()
    wait_until(lambda: bench.group().kv_blocks_used == 0)
    assert bench.group().steps < 2000


def test_a_long_prompt_waits_for_a_wider_group_only_if_one_may_come(bench, tiny_llama):
    bench.start(tiny_llama, worker_memory="2MiB")
    prompts = random_prompts(0, 1, *[16 * bench.group().kv_blocks_total + 1] * 2)
    bench.leader.call("SetMaxWidth", pb.SetMaxWidthRequest(max_width=2))
    generation = bench.begin(prompts, greedy(4))
    wait_until(lambda: bench.group().short_of_cache)
    bench.leader.call("SetMaxWidth", pb.SetMaxWidthRequest(max_width=0))
    assert "largest width" in generation.result()[0].finished.error

    bench.leader.call("SetMaxWidth", pb.SetMaxWidthRequest(max_width=2))
    generation = bench.begin(prompts, greedy(4))
    wait_until(lambda: bench.group().short_of_cache)
    bench.reshape(2)
    assert_greedy(tiny_llama, prompts, [generation.result()[0].tokens])


def test_only_a_leader_of_the_named_model_generates(bench, tiny_llama):
    bench.start(tiny_llama, 2)
    with pytest.raises(UnavailableError, match=f"its leader is {bench.leader.address}"):
        bench.workers[1].call("Generate", iter([]))
    with pytest.raises(FailedPreconditionError, match="not another"):
        bench.leader.call("Generate", iter([pb.GenerateRequest(model_id="another")]))


def test_a_step_that_never_ends_loses_the_group_before_any_ping_fails(tiny_llama, monkeypatch):
    monkeypatch.setenv("ELASTICLLM_STEP_TIMEOUT", "3")
    with closing(Bench(2)) as bench:
        bench.start(tiny_llama, 2)
        generation = bench.begin([[1, 2, 3]], greedy(2000))
        generation.wait_for_tokens(1)
        bench.workers[1].process.send_signal(signal.SIGSTOP)
        with pytest.raises(UnavailableError, match="a step took over 3 s"):
            generation.result()
