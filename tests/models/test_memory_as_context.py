import pytest
import torch

from elasticllm.core.errors import InvalidArgumentError
from tests.support.families import assert_matches_at_widths, edit_config
from tests.support.memory_as_context import ROWS, MemoryModel
from tests.support.reference import random_prompts
from tests.support.workers import greedy

SCORED = greedy(6, logprobs=0)


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    return MemoryModel(tiny_llama, tmp_path_factory.mktemp("memory"))


# Steps of 7 cut the memory rows apart, and steps of 19 leave the retrieved one to a step's start.
@pytest.mark.parametrize(("width", "step"), [(1, 512), (1, 1), (3, 7), (3, 19)])
def test_it_matches_the_reference(bench, model, width, step):
    bench.start(model.folder, width, max_num_batched_tokens=step)
    prompts = [[5], *random_prompts(0, 2, 10, 30)]
    params = [SCORED, greedy(6, logprobs=0, prompt_logprobs=1), SCORED]
    model.assert_outputs(bench.begin(prompts, params).result())


def test_a_query_without_a_bias(bench, tiny_llama, tmp_path):
    model = MemoryModel(tiny_llama, tmp_path, bias=False)
    bench.start(model.folder)
    model.assert_outputs(bench.begin([[5, 6, 7]], SCORED).result())


def test_only_equal_prompts_share_cached_blocks(bench, model):
    bench.start(model.folder)
    [prompt] = random_prompts(1, 1, 50, 50)
    prompts = [prompt, prompt + [9] * 20, prompt[:-1], prompt]
    outputs = [bench.begin([each], SCORED).result()[0] for each in prompts]
    model.assert_outputs(outputs)
    assert [output.started.cached_tokens for output in outputs] == [0, 0, 0, 64 - ROWS]


def test_preemption_and_a_new_leader_retrieve_from_the_prompt_alone(bench, model):
    bench.start(model.folder, num_gpu_blocks_override=14, enable_prefix_caching=False)
    generation = bench.begin(random_prompts(2, 4, 3, 10), greedy(70, logprobs=0))
    generation.wait_for_tokens(8)
    bench.reshape(bench.workers[1:])
    model.assert_outputs(generation.result())
    assert bench.group().preemptions


def test_a_resumed_request_retrieves_from_the_prompt_alone(bench, model):
    bench.start(model.folder, enable_prefix_caching=False)
    generation = bench.begin([[5, 6]], greedy(30, logprobs=0))
    [output] = generation.result()
    del output.tokens[20:], output.logprobs[20:]
    output.finished = None
    generation.resume()
    model.assert_outputs(generation.result())


def test_memory_rows_are_not_repeated_tokens(bench, model):
    bench.start(model.folder)
    favoured = greedy(1, repetition_penalty=1e-6)
    prompts = [prompt for prompt in random_prompts(3, 12, 1, 1) if prompt != [0]]
    # So small a penalty makes a token that was seen win, if its logit is positive.
    assert any(model.logits(p, [])[-1, 0] > max(0, model.logits(p, [])[-1, p[0]]) for p in prompts)
    assert [0] not in bench.generate(prompts, favoured)


@pytest.mark.parametrize(
    ("options", "room"), [({"max_model_len": 30}, 30), ({"num_gpu_blocks_override": 3}, 48 - ROWS)]
)
def test_limits_count_a_requests_own_tokens(bench, model, options, room):
    bench.start(model.folder, **options)
    params = [greedy(room - 2), greedy(None), greedy(room - 1)]
    full, open_ended, too_long = bench.begin([[5, 6]] * 3, params).result()
    assert len(full.tokens) == len(open_ended.tokens) == room - 2
    assert f"needs {room + 1} tokens" in too_long.finished.error


def test_without_its_memory_it_is_the_plain_llama(bench, model, tiny_llama):
    bench.start(model.folder, num_shards=3)
    with_memory = bench.info
    bench.reset()
    assert_matches_at_widths(bench, model.folder, tiny_llama, use_mac=False)
    assert with_memory.max_model_len == bench.info.max_model_len - ROWS
    assert with_memory.model_id != bench.info.model_id


def test_refusals(bench, model, llama_copy, tiny_llama, tmp_path):
    def assert_refused(folder, words, **options):
        bench.reset()
        with pytest.raises(InvalidArgumentError, match=words):
            bench.start(folder, **options)

    assert_refused(model.folder, "use_mac", load_format="dummy")
    edit_config(llama_copy, mac_module_config={})
    assert_refused(llama_copy, r"lacks mac_module\.persistent_memory.*--no-mac")
    weights = MemoryModel(tiny_llama, tmp_path / "memory").folder / "pytorch_model.bin"
    narrow = {"model.mac_module.long_term_memory": torch.zeros(4, 64)}
    torch.save(torch.load(weights) | narrow, weights)
    assert_refused(weights.parent, r"long_term_memory of shape \[4, 128\]")
    edit_config(weights.parent, without=["mac_module_config", "architectures"])
    assert_refused(weights.parent, r"mac_module\.persistent_memory.*does not explain")
