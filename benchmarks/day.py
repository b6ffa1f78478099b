"""A day of load on a sine curve, for benchmarks.savings, and the best static shape for it."""

from dataclasses import replace

import numpy as np

from elasticllm.simulate.compare import Comparison, shapes_of
from elasticllm.simulate.demand import Demand
from elasticllm.simulate.run import Run

PEAK_GPUS = 8
PEAK_TO_TROUGH = 10
PROBE_S = 1200  # long enough for the queue to show an overload of 0.2%
PRECISION = 1.01


def _draw(pool: Demand, arrivals: np.ndarray, rng: np.random.Generator) -> Demand:
    rows = rng.integers(len(pool), size=len(arrivals))
    return Demand(arrivals, pool.inputs[rows], pool.outputs[rows])


def steady(pool: Demand, rate: float) -> Demand:
    rng = np.random.default_rng(0)
    return _draw(pool, rng.exponential(1 / rate, round(rate * PROBE_S)).cumsum(), rng)


def day(pool: Demand, peak: float, hours: float) -> Demand:
    """Poisson arrivals of rows drawn from the pool, from one trough to the next."""
    rng, period, trough = np.random.default_rng(1), hours * 3600, 1 / PEAK_TO_TROUGH
    times = np.sort(rng.uniform(0, period, round(peak * period)))
    height = trough + (1 - trough) * (1 - np.cos(2 * np.pi * times / period)) / 2
    return _draw(pool, times[rng.random(len(times)) < height], rng)


def find_peak(comparison: Comparison) -> tuple[float, tuple[int, ...]]:
    """The highest steady rate that any shape of PEAK_GPUS serves within the targets, and that."""
    simulation = comparison.simulation

    def meets(shape: tuple[int, ...], rate: float) -> bool:
        probe = replace(simulation, demand=steady(simulation.demand, rate))
        allowed = simulation.targets.misses_allowed(len(probe.demand))
        return probe.run(shape, most_misses=allowed).meets_targets

    peak, winner = 2.0, ()
    for shape in shapes_of(PEAK_GPUS, comparison.widths):
        if meets(shape, peak * PRECISION):
            peak, winner, factor = peak * PRECISION, shape, 1.2 if winner else 4.0
            while meets(shape, peak * factor):
                peak *= factor
            while factor > PRECISION:
                factor **= 0.5
                peak *= factor if meets(shape, peak * factor) else 1
    if not winner:
        raise SystemExit(f"no shape of {PEAK_GPUS} GPUs meets the targets at {peak:g} a second")
    return peak, winner


def best_static(comparison: Comparison, winner: tuple[int, ...]) -> Run:
    """Tries ever fewer GPUs. Most shapes use up the whole day's misses just after noon."""
    simulation = comparison.simulation
    demand, allowed = simulation.demand, simulation.targets.misses_allowed(len(simulation.demand))
    noon = slice(len(demand) * 45 // 100, len(demand) * 70 // 100)
    arrivals = demand.arrivals[noon] - demand.arrivals[noon.start]
    screen = replace(simulation, demand=Demand(arrivals, demand.inputs[noon], demand.outputs[noon]))
    found = None
    for gpus in reversed(range(1, PEAK_GPUS)):
        shapes = shapes_of(gpus, comparison.widths)
        hopeful = (s for s in shapes if screen.run(s, most_misses=allowed).ledger.misses <= allowed)
        runs = (simulation.run(shape, most_misses=allowed) for shape in hopeful)
        if not (met := next((run for run in runs if run.meets_targets), None)):
            break
        found = met
    return found or simulation.run(winner)
