"""Random specs meet random faults. The world itself checks that each single action is legal."""

import random

import pytest

from elasticllm.core.policy.actions import Form, Reshape, Start
from elasticllm.core.spec import Autoscaling
from tests.policy.world import BLOCKS, Load, World

RULES = Autoscaling(narrow_after_s=10)


def random_spec(rng, floor, unit_size):
    min_width, min_replicas = rng.randint(1, 3), rng.randint(1, 2)
    least = max(floor, min_width) * min_replicas
    workers = rng.choice([None, None, None, least + rng.randint(0, 5)])
    most = (workers or least) + rng.randint(0, 5)
    return {
        "min_width": min_width,
        "max_width": rng.randint(max(floor, min_width), 8),
        "min_replicas": min_replicas,
        "max_replicas": rng.randint(min_replicas, 4),
        "workers": workers,
        "max_workers": rng.choice([None, most + -most % unit_size]),
        "spares": rng.randint(0, 2),
    }


def disturb(world, rng):
    running = [p for p in world.processes.values() if p.stats.model and not p.died_at]
    match rng.choice(["load", "load", "load", "restart", "rollout", "kill", "freeze", "terminate"]):
        case "load":
            world.load = Load(
                blocks=rng.choice([0, 40, 90, 190, 350, 700, 3000]),
                longest=rng.choice([0, 0, 0, 150, 500]),
                requests=rng.choice([0, 20, 70, 300]),
            )
        case "restart":
            world.restart_controller()
        case "rollout":
            world.template += "+"
        case fault if running:
            getattr(world, fault)(rng.choice(running))


def run_within_bounds(world, seconds, floor):
    spec = world.spec
    for _ in range(2 * seconds):
        actions = world.run(0.5).decision.actions
        for action in actions:
            if isinstance(action, Form | Reshape):
                assert max(floor, spec.min_width) <= action.layout.width <= spec.max_width
            if isinstance(action, Form):
                whole = [g for g in world.groups if all(p.frozen_at is None for p in g)]
                current = [g for g in whole if g[0].listed.template == world.template]
                assert len(current) < spec.max_replicas
            if isinstance(action, Start) and spec.max_workers:
                whole = {p.listed.unit for p in world.processes.values()} - {
                    p.listed.unit for p in world.processes.values() if p.stats.leaving or p.died_at
                }
                assert (len(whole) + action.units) * world.unit_size <= spec.max_workers


def run_until_quiet(world, floor):
    """Under a steady load it must come to rest for several periods of hysteresis."""
    deadline = world.now + 600
    while True:
        run_within_bounds(world, 35, floor)
        if world.log[-1][0] < world.now - 35 and not world.decision.degraded:
            return
        assert world.now < deadline, (world.shape, world.decision, world.log[-4:])


@pytest.mark.parametrize("seed", range(25))
def test_it_keeps_its_bounds_converges_and_does_not_flap(seed):
    rng = random.Random(seed)
    floor, unit_size = rng.choice([1, 1, 2]), rng.choice([1, 1, 2])
    world = World(
        blocks=(0,) * (floor - 1) + BLOCKS[floor - 1 :],
        unit_size=unit_size,
        autoscaling=RULES,
        replace_in_place=True,
        **random_spec(rng, floor, unit_size),
    )
    spec = world.spec
    for _ in range(10):
        run_within_bounds(world, rng.randint(1, 12), floor)
        disturb(world, rng)
    run_until_quiet(world, floor)
    assert spec.min_replicas <= len(world.shape) <= spec.max_replicas
    assert world.reasons == (None, None)
    for process in world.processes.values():
        assert (process.listed.template, process.stats.leaving) == (world.template, False)
        assert process.stats.layout or not process.stats.shards
    if world.load.longest <= world.blocks[world.leaders[0].max_width - 1]:
        assert world.load.longest <= world.blocks[world.shape[0] - 1]

    world.load = Load()
    run_until_quiet(world, floor)
    wanted = spec.workers
    if wanted is None:
        assert world.shape == [max(floor, spec.min_width)] * spec.min_replicas
        wanted = min(sum(world.shape) + spec.spares, spec.max_workers or 99)
    units_in_use = {process.listed.unit for group in world.groups for process in group}
    assert len(world.processes) == max(wanted + -wanted % unit_size, len(units_in_use) * unit_size)


@pytest.mark.parametrize("seed", range(12))
def test_with_targets_it_keeps_its_bounds_follows_the_load_and_comes_to_rest(seed):
    rng = random.Random(seed)
    floor = rng.choice([1, 1, 2])
    world = World(
        blocks=(0,) * (floor - 1) + BLOCKS[floor - 1 :],
        autoscaling=Autoscaling(target_ttft_s=2, narrow_after_s=1),
        replace_in_place=True,
        **random_spec(rng, floor, 1),
    )
    spec = world.spec
    for _ in range(6):
        world.load.rate = rng.choice([1, 4, 12])
        run_within_bounds(world, rng.randint(5, 20), floor)
        disturb(world, rng)
    world.load = Load(rate=1, longest=world.load.longest)
    run_within_bounds(world, 150, floor)
    assert world.history.goal.shape == tuple(world.shape)
    assert spec.min_replicas <= len(world.shape) <= spec.max_replicas
    assert (world.reasons, world.done(object, since=world.now - 20)) == ((None, None), [])
    if world.load.longest <= world.blocks[world.leaders[0].max_width - 1]:
        assert world.load.longest <= world.blocks[world.shape[0] - 1]
    assert spec.workers in (None, len(world.processes))
