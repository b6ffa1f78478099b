"""The sampler's work does not grow with the square of a prompt, nor its copies with the batch."""

import random
from types import SimpleNamespace

import torch

from elasticllm.core.request import Request, SamplingParams
from elasticllm.core.scheduling.batching import SAMPLED_AT_ONCE, Row
from elasticllm.core.scheduling.sequence import Sequence
from elasticllm_worker.device import Device
from elasticllm_worker.engine.sampler import Sampler
from elasticllm_worker.kernels import kernels_for

LENGTH, VOCABULARY = 500, 16


class CountingDevice(Device):
    uploaded = 0

    def upload(self, values, into=None):
        self.uploaded += values.size
        return super().upload(values, into)


def sampler_on(device):
    info = SimpleNamespace(vocab_size=VOCABULARY, eos_token_ids=())
    return Sampler(SimpleNamespace(kernels=kernels_for(device.torch), device=device, info=info))


def random_row(rng, number):
    params = SamplingParams(
        temperature=rng.choice([0, 0.8]),
        seed=number,
        repetition_penalty=rng.choice([1, 2]),
        logit_bias=rng.choice([None, {rng.randrange(VOCABULARY): 3.0}]),
        # The middle part has no scores at all.
        logprobs=None if number // SAMPLED_AT_ONCE == 1 else rng.choice([None, 2]),
    )
    prompt = rng.choices(range(VOCABULARY), k=4)
    return Row(
        Sequence(Request(request_id=str(number), prompt_token_ids=prompt, params=params), 0), 4
    )


def test_a_large_batch_is_sampled_in_parts_and_each_row_as_it_would_be_alone(monkeypatch):
    rng, sampler, count = random.Random(0), sampler_on(Device()), 2 * SAMPLED_AT_ONCE + 9
    rows = [random_row(rng, number) for number in range(count)]
    masks = {number: bytes([rng.randint(1, 255), 0]) for number in range(0, count, 3)}
    logits = torch.randn(count, VOCABULARY, generator=torch.Generator().manual_seed(0)).bfloat16()
    previous, copied, to_float = torch.zeros(1, dtype=torch.int64), [], torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda x: copied.append(len(x)) or to_float(x))

    tokens, samples = sampler.sample(logits.clone(), rows, previous, masks)
    assert max(copied) == SAMPLED_AT_ONCE
    scores = samples.logprobs(rows)
    for number, row in enumerate(rows):
        mask = {0: masks[number]} if number in masks else None
        token, alone = sampler.sample(logits[number : number + 1].clone(), [row], previous, mask)
        assert (token[0], alone.logprobs([row]).get(0)) == (tokens[number], scores.get(number))


def test_scoring_a_prompt_under_a_repetition_penalty_takes_linear_work():
    sampler = sampler_on(device := CountingDevice())
    params = SamplingParams(temperature=0, prompt_logprobs=0, repetition_penalty=2)
    sequence = Sequence(Request(request_id="", prompt_token_ids=[3] * LENGTH, params=params), 0)
    rows = [Row(sequence, position) for position in range(1, LENGTH + 1)]
    logits = torch.zeros(LENGTH, VOCABULARY)
    logits[:, 3], logits[:, 5] = 3, 2

    tokens, _ = sampler.sample(logits, rows, previous=torch.zeros(1, dtype=torch.int64))
    assert tokens[-1] == 5, "the penalty must still reach the row that draws"
    assert device.uploaded < 10 * LENGTH
