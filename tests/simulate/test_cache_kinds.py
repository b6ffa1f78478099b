"""Experts, quantization, windows, states and shared KV heads: what steps cost, and what moves."""

from dataclasses import replace

import pytest

from elasticllm.core.policy.actions import Reshape, Start
from elasticllm.core.spec import Spec
from elasticllm.simulate.compare import Comparison
from elasticllm.simulate.fleet import ServingFleet
from elasticllm.simulate.ledger import Ledger
from elasticllm.simulate.stepping import SteppingBatcher
from elasticllm.simulate.virtual import VirtualController
from tests.simulate.support import CONFIG, random_rows, simulation
from tests.simulate.test_runs import TOKEN_BYTES, Script

EXPERTS = CONFIG | {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
WINDOWS = CONFIG | {"model_type": "mistral", "sliding_window": 64}
STATES = CONFIG | {
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
EXPERT_GB = 8 * 3 * 512 * 2048 * 4 / 1e9  # one expert of every layer, or the plain model's MLPs
STATE_BYTES = 6 * 8 * 64 * 64 * 4
LARGE = {"worker_memory": "4GiB"}


def step_s(config, tokens):
    return simulation([(0, 1, 1)], config=config, **LARGE).setup.costs(1).seconds(tokens, 1, 0, 0)


def test_one_token_reads_its_own_experts_and_a_full_step_reads_all_for_a_few_tokens_each():
    assert step_s(EXPERTS, 1) - step_s(CONFIG, 1) == pytest.approx(EXPERT_GB * 0.1)
    at_32_tokens = 0.1 + 0.9 * 31 / 255
    extra_s = 16 * EXPERT_GB * at_32_tokens - EXPERT_GB * 1.0
    assert step_s(EXPERTS, 256) - step_s(CONFIG, 256) == pytest.approx(extra_s)


@pytest.mark.parametrize("config", [CONFIG, EXPERTS], ids=["dense", "experts"])
def test_fp8_weights_are_read_in_fewer_bytes_and_computed_faster_only_where_the_gpu_can(config):
    def layers_s(tokens, per_gb, quantization="fp8", **gpu):
        gpu |= {"product_s_per_gb": per_gb}
        each = simulation([(0, 1, 1)], config=config, gpu=gpu, quantization=quantization, **LARGE)
        return each.setup.costs(1).by_tokens[tokens]

    reading, arithmetic = {1: 0.1, 10**6: 0.1}, {1: 0.001, 256: 0.256}
    # A float32 becomes one byte, beside its tile's scales. The routers stay as they are.
    assert 0.25 < layers_s(1, reading, fp8_speedup=2) / layers_s(1, reading, None) < 0.26
    plain_s = layers_s(256, arithmetic, None, fp8_speedup=2)
    assert layers_s(256, arithmetic) == pytest.approx(plain_s)
    assert layers_s(256, arithmetic, fp8_speedup=2) == pytest.approx(plain_s / 2, rel=0.01)


def test_an_fp8_cache_is_read_in_one_byte_for_each_value():
    costs = simulation([(0, 1, 1)], kv_cache_dtype="fp8").setup.costs(1)
    assert costs.per_context == pytest.approx(TOKEN_BYTES / 4 / 1e10)


def last_gap(config, prompt, width=1, **options):
    each = simulation([(0, prompt, 2)], config=config, **LARGE, **options)
    ledger = each.run((width,)).ledger
    return ledger.longest_gap[0]


def test_a_window_is_read_in_place_of_the_whole_context():
    saved_s = (1001 - 64) * TOKEN_BYTES / 1e10
    assert last_gap(CONFIG, 1000) - last_gap(WINDOWS, 1000) == pytest.approx(saved_s, rel=1e-3)


def test_a_recurrent_layer_costs_the_same_at_any_length():
    growth_s = 900 * TOKEN_BYTES / 4 / 1e10  # Every fourth layer has attention.
    assert last_gap(STATES, 1000) - last_gap(STATES, 100) == pytest.approx(growth_s, rel=1e-3)
    slow, fast = (last_gap(STATES, 1, gpu={"kv_bytes_per_s": rate}) for rate in (1e8, 1e18))
    assert slow - fast == pytest.approx((2 * STATE_BYTES + 2 * TOKEN_BYTES / 4) / 1e8, rel=1e-3)


def test_a_prompt_passes_through_recurrent_layers_at_their_own_speed_or_else_at_attentions():
    def first_token_s(**gpu):
        each = simulation(
            [(0, 100, 1)], config=STATES, gpu=gpu | {"attention_flops": 1e11}, **LARGE
        )
        return each.run((1,)).ledger.first_token[0]

    flops = 100 * 8 * STATE_BYTES / 4
    extra_s = first_token_s(state_flops=1e9) - first_token_s()
    assert extra_s == pytest.approx(flops / 1e9 - flops / 1e11)


def test_workers_that_share_a_kv_head_each_read_all_of_it():
    setup = simulation([(0, 1, 1)], num_shards=8).setup
    assert setup.costs(8).per_context == setup.costs(4).per_context == TOKEN_BYTES / 4 / 1e10
    assert setup.costs(8).per_pair == setup.costs(4).per_pair / 2


@pytest.mark.parametrize(("copy_rate", "loses"), [(1e7, False), (1e6, True)])
def test_states_move_in_the_pause_and_those_beyond_two_seconds_are_computed_again(copy_rate, loses):
    options = {"config": STATES, "num_shards": 4, "gpu": {"layer_s": 0.05}, **LARGE}
    script = Script(
        [(0, 5, 400)] * 8, (1,), batcher=SteppingBatcher, copy_rate=copy_rate, **options
    )
    script.do(Start, units=1)
    (old,) = script.layouts
    change = script.do(Reshape, old=old, layout=script.layout("0000", 0, 1), allow_preemption=True)
    states_s = 8 * script.setup.info.state_bytes / 2 / copy_rate
    assert change.pause_s == pytest.approx(0.049 + min(2, states_s), rel=0.05)
    assert (0 < script.preemptions < 8) if loses else not script.preemptions


def test_the_policy_learns_the_speed_of_the_link_from_a_reshape():
    each = simulation([(0, 1, 1)], link="slow", **LARGE)
    link = each.setup.link.model_copy(update={"copy_bytes_per_s": 1e7})
    fleet = ServingFleet(replace(each.setup, link=link), Ledger(0, each.targets), SteppingBatcher)
    controller = VirtualController(Spec(engine=each.setup.options, max_width=4), fleet, 1)
    for controller.pinned_shape in ((4,), (1,)):
        while not (fleet.shape == controller.pinned_shape and controller.is_at_rest):
            fleet.advance(controller.due)
            controller.act()
    assert controller.decision.history.copy_rate == pytest.approx(1e7, rel=0.01)


@pytest.mark.parametrize(
    ("config", "memory"), [(EXPERTS, "1600MiB"), (WINDOWS, "141MiB"), (STATES, "150MiB")]
)
def test_an_elastic_run_serves_every_request_through_changes_of_shape(config, memory):
    each = simulation(random_rows(0, 150, 10), config=config, worker_memory=memory)
    run = Comparison(simulation=each, max_gpus=4, policy="thresholds").elastic((1,))
    assert any(change.bytes_moved and change.pause_s for change in run.changes)
    assert (run.ledger.ended, run.ledger.refusals) == (150, {})
