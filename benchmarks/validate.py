"""Simulates the runs of benchmarks.held_out, and fails if a prediction is over 15% off.

python -m benchmarks.validate real.json --gpu h100

Where several files have the same workload, the median of their figures counts.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from elasticllm.core.options import EngineOptions
from elasticllm.simulate.architecture import parse_architecture
from elasticllm.simulate.demand import Demand, Targets
from elasticllm.simulate.hardware import Gpu, Link, read_profile
from elasticllm.simulate.ledger import Ledger
from elasticllm.simulate.run import Simulation
from elasticllm.simulate.setup import Setup

TOLERANCE = 0.15
HELD_TO = ("output tokens/s", "median end to end, s")


def figures(demand: Demand, first_token: np.ndarray, end_to_end: np.ndarray) -> dict[str, float]:
    gaps = (end_to_end - first_token) / np.maximum(1, demand.outputs - 1)
    return {
        HELD_TO[0]: demand.outputs.sum() / (demand.arrivals + end_to_end).max(),
        HELD_TO[1]: np.median(end_to_end),
        "median first token, ms": 1000 * np.median(first_token),
        "median between tokens, ms": 1000 * np.median(gaps),
    }


def set_up(model: str, config: dict, options: dict, gpu: Gpu) -> Setup:
    return Setup(
        model=parse_architecture(model, config),
        gpu=gpu,
        link=read_profile(Link, "fast"),  # unused at width 1
        options=EngineOptions(model=model, **options),
    )


def simulate(setup: Setup, demand: Demand) -> Ledger:
    return Simulation(setup=setup, demand=demand, targets=Targets()).run((1,)).ledger


def compare(raw: dict, gpu: Gpu) -> Iterator[tuple[str, dict, dict]]:
    setup = set_up(raw["model"], raw["config"], raw["options"], gpu)
    print(f"{raw['model']}: {raw['kv_blocks']} KV blocks, and {setup.blocks(1)} simulated")
    for name, real in raw["runs"].items():
        demand = Demand.of(real["rows"])
        ledger = simulate(setup, demand)
        yield (
            f"{raw['model']} | {name}, {len(demand)} requests",
            figures(demand, np.array(real["first_token"]), np.array(real["end_to_end"])),
            figures(demand, np.array(ledger.first_token), np.array(ledger.end_to_end)),
        )


def main(paths: list[Path], profile: str) -> None:
    gpu = read_profile(Gpu, profile)
    runs = [run for path in paths for run in compare(json.loads(path.read_bytes()), gpu)]
    rows = []
    for name, ours in {name: ours for name, _, ours in runs}.items():
        repeats = [real for other, real, _ in runs if other == name]
        rows.append((name, {key: np.median([each[key] for each in repeats]) for key in ours}, ours))
    print("Real, and simulated over real:")
    print(f"| model | workload | {' | '.join(rows[0][1])} |")
    for name, real, ours in rows:
        cells = (
            f"{value:,.{2 * int(value < 100)}f}, {ours[k] / value:.2f}×"
            for k, value in real.items()
        )
        print(f"| {name} | {' | '.join(cells)} |")
    worst = max(abs(ours[key] / real[key] - 1) for _, real, ours in rows for key in HELD_TO)
    print(f"Throughput and median latency are at most {worst:.1%} off.")
    raise SystemExit(int(worst > TOLERANCE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--gpu", dest="profile", required=True, help="a profile's name or file")
    main(**vars(parser.parse_args()))
