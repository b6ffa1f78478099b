"""Fitting finds a profile again from its own times, and the shipped one predicts real runs."""

import json
from pathlib import Path

import pytest

from benchmarks import fit_profile, step_costs, validate
from benchmarks.shapes import SHAPES
from elasticllm.simulate.architecture import parse_architecture
from elasticllm.simulate.costs import StepCosts
from elasticllm.simulate.hardware import Gpu, Link, read_profile

H100 = read_profile(Gpu, "h100")
PRICES = H100.model_copy(update={"prompt_s": 2e-4})  # so that none is 0


@pytest.mark.parametrize("model", ["llama-3-8b", "opt-6.7b"])
def test_the_h100_profile_predicts_a_batch_that_ran_on_one(model):
    """The files are from benchmarks.held_out. OPT's batch overfills its cache."""
    raw = json.loads(Path(__file__).with_name(f"h100-{model}.json").read_text())
    ((_, real, simulated),) = validate.compare(raw, H100)
    assert simulated == pytest.approx(real, rel=validate.TOLERANCE)


def times_of(name):
    model = parse_architecture(name, SHAPES[name])
    cost = StepCosts(
        model, PRICES, read_profile(Link, "fast"), width=1, share=1, tokens=8192
    ).seconds
    prompts = {n: cost(n, 1, 0, n * (n + 1) // 2 * (n > 1)) for n in step_costs.PROMPTS["cuda"]}
    decodes = [(n, n * length) for n, length in step_costs.DECODES["cuda"]]
    return {
        "model": name,
        "config": SHAPES[name],
        "options": {},
        **PRICES.model_dump(include={"device", "dtype", "memory_bytes"}),
        "prompts": [{"tokens": n, "seconds": s + PRICES.client_s} for n, s in prompts.items()],
        "decodes": [{"requests": n, "context": c, "seconds": cost(n, n, c, 0)} for n, c in decodes],
    }


def test_the_fit_and_the_simulator_price_a_step_alike():
    runs = [fit_profile.Measured(times_of(name)) for name in ("llama-3-8b", "llama-3.2-1b")]
    found = fit_profile.fit(runs, "again")
    assert not found.assumed
    for key in found.inputs:
        assert getattr(found, key) == pytest.approx(getattr(PRICES, key), rel=0.01), key
