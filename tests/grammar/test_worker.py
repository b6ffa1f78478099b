"""Grammars on real workers, through gRPC alone."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jsonschema_rs
import psutil
import pytest
from tokenizers import Tokenizer

from elasticllm import SamplingParams, StructuredOutputsParams
from elasticllm.core.request import Request
from elasticllm.rpc.codec import encode
from elasticllm_proto.v1 import worker_pb2 as pb
from tests.grammar.schemas import BAD, ORDER, SLOW
from tests.support.checkpoints import save_tiny_llama, smol_folder
from tests.support.workers import Bench, greedy, wait_until

TOKENS, ENDS = 49152, (1, 2, 49170)  # the model has more tokens than its tokenizer
PROMPTS = [[100 + n] * 20 for n in range(6)]


def constrained(schema=ORDER, **fields):
    wanted = StructuredOutputsParams(json=schema, disable_any_whitespace=True)
    return SamplingParams(**{"max_tokens": 150, "structured_outputs": wanted} | fields)


SEEDED = [constrained(seed=seed, temperature=2) for seed in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": TOKENS + 37, "hidden_size": 32, "eos_token_id": list(ENDS)}
    return save_tiny_llama(tmp_path_factory.mktemp("padded"), tokenizer=True, **sizes)


@pytest.fixture(scope="module")
def bench(model):
    bench = Bench(2)
    bench.start(model, worker_memory="32MiB", num_gpu_blocks_override=140)
    yield bench
    bench.close()


@pytest.fixture(scope="module")
def text_of():
    return Tokenizer.from_file(str(smol_folder() / "tokenizer.json")).decode


@pytest.fixture(scope="module")
def undisturbed(bench):
    return bench.generate(PROMPTS, SEEDED)


def children(worker):
    return psutil.Process(worker.process.pid).children()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_requests_without_a_grammar_start_nothing(bench):
    bench.generate(PROMPTS, greedy(2))
    assert not children(bench.leader)
    assert "llguidance" not in Path(f"/proc/{bench.leader.process.pid}/maps").read_text()


def test_output_fits_the_schema_and_then_ends(undisturbed, text_of):
    assert len(set(map(tuple, undisturbed))) == len(PROMPTS)
    for tokens in undisturbed:
        jsonschema_rs.validate(ORDER, json.loads(text_of(tokens[:-1], skip_special_tokens=False)))
        assert tokens[-1] in ENDS


def test_no_setting_gets_past_the_mask(bench, text_of):
    tempting = dict.fromkeys([*ENDS, 0, TOKENS, TOKENS + 36], 100)
    params = [
        constrained(logit_bias=tempting | {end: 50 for end in ENDS if end != last}, **fields)
        for last, fields in [
            (1, {"temperature": 0, "repetition_penalty": 5}),
            (2, {"top_k": 3, "top_p": 0.5, "min_p": 0.1, "prompt_logprobs": 1, "logprobs": 1}),
        ]
    ]
    outputs = bench.generate(PROMPTS[:2], params)
    assert [tokens[-1] for tokens in outputs] == [1, 2]
    for tokens in outputs:
        assert max(tokens) < TOKENS
        jsonschema_rs.validate(ORDER, json.loads(text_of(tokens[:-1], skip_special_tokens=False)))


def test_logprobs_are_the_models_own(bench):
    params = [greedy(1, logprobs=3), constrained(max_tokens=1, logprobs=3)]
    free, bound = (o.logprobs[0] for o in bench.begin([PROMPTS[0]] * 2, params).result())
    assert bound.top_token_ids == free.top_token_ids
    assert bound.rank > 3


def test_preemption_changes_nothing(bench, undisturbed):
    long = [[7 + n] * 330 for n in range(6)]
    alone = [bench.generate([p], [own])[0] for p, own in zip(long[4:], SEEDED[4:], strict=True)]
    assert bench.generate(long, SEEDED)[4:] == alone
    assert bench.group().preemptions > 0


def test_a_resume_goes_on_where_it_was(bench, undisturbed):
    def resume(output):
        request = Request(
            request_id="r", prompt_token_ids=PROMPTS[0], output_token_ids=output, params=SEEDED[0]
        )
        message = pb.GenerateRequest(add=[encode(request, pb.Request)])
        return bench.leader.call("Generate", iter([message]))

    for cut in (9, -1):
        rest = [token for reply in resume(undisturbed[0][:cut]) for token in reply.token_ids]
        assert rest == undisturbed[0][cut:]
    (refusal,) = resume([500])
    assert refusal.finished[0].error_code == "INVALID_ARGUMENT"


def test_bad_schemas_are_refused_and_harm_no_neighbour(bench, undisturbed):
    cases = [*BAD, (SLOW, "too long")]
    added = [encode(Request(request_id="", prompt_token_ids=[5]), pb.Request) for _ in cases]
    for number, (request, (schema, _)) in enumerate(zip(added, cases, strict=True)):
        request.request_id = str(number)
        text = schema if isinstance(schema, str) else json.dumps(schema)
        request.params.structured_outputs.json = text
    plain = Request(request_id="plain", prompt_token_ids=[5], params=greedy(3))
    neighbours = bench.begin(PROMPTS, SEEDED)
    message = pb.GenerateRequest(add=[*added, encode(plain, pb.Request)])
    replies = bench.leader.call("Generate", iter([message]))
    ends = {end.request_id: end for reply in replies for end in reply.finished}
    assert list(ends)[-1] != "plain", "it waited for the schemas before it"
    assert ends["plain"].reason == "length"
    for number, (_, words) in enumerate(cases):
        end = ends[str(number)]
        assert end.error_code == "INVALID_ARGUMENT"
        assert "structured_outputs" in end.error and words in end.error
    assert [output.tokens for output in neighbours.result()] == undisturbed


ENDLESS = constrained({"type": "array", "items": {"enum": [1, 2]}, "minItems": 9999}, seed=1)


def test_a_lost_grammar_process_ends_only_its_requests(bench, undisturbed):
    generation = bench.begin(PROMPTS[:2], [replace(ENDLESS, max_tokens=1500), greedy(60)])
    bound, free = generation.outputs.values()
    wait_until(lambda: bound.tokens)
    for child in children(bench.leader):
        child.kill()
    generation.result()
    assert (bound.finished.error_code, free.finished.reason) == ("UNAVAILABLE", "length")
    assert bench.generate(PROMPTS, SEEDED) == undisturbed


def test_a_new_leader_goes_on_with_the_grammar(bench, text_of):
    old, generation = bench.leader, bench.begin(PROMPTS[:1], replace(ENDLESS, max_tokens=2000))
    generation.wait_for_tokens(3)
    bench.reshape([worker for worker in bench.workers if worker is not old])
    generation.wait_for_tokens(count := generation.tokens + 20)
    generation.call.cancel()
    (tokens,) = (output.tokens[:count] for output in generation.outputs.values())
    assert [tokens] == bench.generate(PROMPTS[:1], replace(ENDLESS, max_tokens=count))
    assert set(json.loads(text_of(tokens).rstrip(", ") + "]")) <= {1, 2}
    wait_until(lambda: not children(old))


def test_a_model_without_tokenizer_json_says_so(bench, model, tmp_path):
    bench.reset()
    shutil.copytree(model, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer.json"))
    bench.start(tmp_path / "m", worker_memory="32MiB")
    (output,) = bench.begin(PROMPTS[:1], constrained()).result()
    assert "structured_outputs needs a tokenizer.json" in output.finished.error

    helpers = children(bench.leader)
    bench.leader.stop()
    assert helpers
    wait_until(lambda: not any(map(is_alive, helpers)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
