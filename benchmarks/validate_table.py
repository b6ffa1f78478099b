"""Simulates the runs of benchmarks.versus_vllm, and fails if a prediction is over 15% off.

python -m benchmarks.validate_table results.json --gpu h100
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.engines import SIZING, Figure
from benchmarks.shapes import SHAPES
from benchmarks.validate import TOLERANCE, set_up, simulate
from benchmarks.versus_vllm import ROWS, WORKLOADS
from elasticllm.replay.trace import Row
from elasticllm.simulate.demand import Demand
from elasticllm.simulate.hardware import Gpu, read_profile

COMPARED = ("W1", "W2", "W2-no-biases", "W3", "W4")


def compare(results: dict, gpu: Gpu) -> Iterator[tuple[str, Figure, Figure]]:
    """Yield each of our runs' names, with its real figure and its simulated one."""
    for name, figures in results.items():
        row = ROWS[name]
        setup = set_up(row.shape, SHAPES[row.shape], SIZING | row.options, gpu)
        for key in COMPARED:
            if real := figures.get(key, {}).get("elasticllm"):
                workload = WORKLOADS[key]
                demand = Demand.of([Row(0, *lengths) for lengths in workload.lengths])
                seconds = max(simulate(setup, demand).end_to_end)
                yield f"{name}, {key}", Figure(*real), workload.figure(seconds)


def main(results: Path, profile: str) -> None:
    errors = []
    for name, real, ours in compare(json.loads(results.read_bytes()), read_profile(Gpu, profile)):
        print(f"{name}: {real}, and {ours.value / real.value:.2f}× that in simulation")
        errors.append(abs(ours.value / real.value - 1))
    print(f"The simulator is at most {max(errors):.1%} off.")
    raise SystemExit(int(max(errors) > TOLERANCE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the --results file of benchmarks.versus_vllm")
    parser.add_argument("--gpu", dest="profile", required=True, help="a profile's name or file")
    main(**vars(parser.parse_args()))
