"""Several groups, a fixed total, scaling to zero, and rollouts."""

import pytest

from elasticllm.core.options import EngineOptions
from elasticllm.core.policy.actions import Form, Reshape, Unload
from elasticllm.core.policy.reasons import Reason
from tests.policy.world import Load, World


def templates(world):
    return sorted(leader.listed.template for leader in world.leaders)


def test_a_queue_for_compute_adds_replicas_that_copy_from_peers_and_later_retire():
    world = World(max_width=4, max_replicas=4).run(15)
    world.load = Load(blocks=30, requests=150)
    assert world.run(200, serving=True).shape == [1, 1, 1]
    assert [len(form.peers) for form in world.done(Form)] == [0, 1, 2]
    world.load = Load(blocks=5, requests=5)
    assert world.run(45).shape == [1, 1]
    assert (world.run(45, serving=True).shape, len(world.processes)) == ([1], 1)


def test_a_queue_for_cache_widens_first_and_adds_a_replica_at_the_widest():
    world = World(max_width=2, max_replicas=3).run(15)
    world.load = Load(blocks=300)
    assert world.run(60).shape == [2]
    world.load = Load(blocks=600)
    assert world.run(60).shape == [2, 2]


def test_max_workers_bounds_all_groups_and_a_long_request_outranks_a_replica():
    world = World(max_width=4, max_replicas=8, max_workers=3).run(15)
    world.load = Load(blocks=30, requests=1000)
    assert world.run(100).shape == [1, 1, 1]
    world.load = Load(blocks=30, requests=1000, longest=500)
    assert world.run(20, serving=True).shape == [3]
    world.load = Load(blocks=30, requests=1000)
    assert world.run(100, serving=True).shape == [1, 1, 1]


@pytest.mark.parametrize(
    ("max_replicas", "shapes"),
    [(1, [[1], [3], [4], [2], []]), (2, [[1], [2, 1], [3, 3], [1, 1], []])],
)
def test_a_fixed_total_is_all_put_to_work(max_replicas, shapes):
    world = World(max_width=4, max_replicas=max_replicas)
    for workers, shape in zip([1, 3, 6, 2, 0], shapes, strict=True):
        world.update(workers=workers)
        assert (world.run(30).shape, len(world.processes)) == (shape, workers)
        assert not world.run(100).done(object, since=world.now - 100)
        assert world.reasons == (None, None)


def test_a_fixed_total_changes_its_shape_with_the_load():
    world = World(max_width=4, max_replicas=4, workers=4).run(20)
    assert world.shape == [1, 1, 1, 1]
    world.load = Load(blocks=10, longest=700)
    assert world.run(100, serving=True).shape == [4]
    world.load = Load()
    assert world.run(60, serving=True).shape == [1, 1, 1, 1]
    assert {process.listed.created_at for process in world.processes.values()} == {1.0}


def test_scaling_from_zero_and_back():
    world = World(min_replicas=0).run(60)
    assert (world.log, world.reasons) == ([], (None, None))
    world.demand = 1
    world.until(lambda: world.shape, within_s=15)
    world.demand, world.load = 0, Load(blocks=1)
    world.run(200, serving=True).load = Load()
    world.run(25, serving=True)
    assert not world.run(15).processes


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_rollout_serves_throughout(replicas):
    world = World(min_width=2, max_width=2, min_replicas=replicas, max_replicas=4, spares=1).run(15)
    world.template, world.load = "v2", Load(blocks=10)
    world.until(lambda: "v1" not in templates(world) or len(world.shape) < replicas, within_s=20)
    assert templates(world) == ["v2"] * replicas
    assert len(world.run(10).processes) == 2 * replicas + 1


def test_a_group_of_another_model_finishes_its_requests_first():
    world = World().run(15)
    world.template, world.load = "v2", Load(blocks=10)
    world.update(engine=EngineOptions(model="qwen"))
    assert (templates(world.run(100)), world.reasons) == (["v1", "v2"], ("RollingOut", None))
    world.load = Load()
    assert templates(world.run(2)) == ["v2"]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("fault", ["pull_problem", "load_problem"])
def test_a_rollout_that_cannot_start_leaves_the_old_group_and_says_why(fault, in_place):
    world = World(replace_in_place=in_place).run(15)
    world.template = "v2"
    setattr(world, fault, Reason.LOAD_FAILED.because("broken"))
    assert (templates(world.run(900)), world.reasons[1]) == (["v1"], "LoadFailed")
    world.template = "v1"
    setattr(world, fault, None)
    assert (len(world.run(5).processes), world.done(Unload)) == (1, [])


def test_a_rollout_to_a_model_that_does_not_fit_leaves_the_old_group():
    world = World(replace_in_place=True).run(15)
    world.template = "v2"
    world.update(min_width=9, max_width=9)
    assert (templates(world.run(900)), world.reasons[1]) == (["v1"], "WidthAboveShards")


@pytest.mark.parametrize(
    ("room", "reasons"),
    [
        ({"max_workers": 2}, ("RollingOut", "RolloutBlocked")),
        ({"nodes": {"a1": 2}}, ("Unschedulable", None)),
    ],
)
def test_with_no_room_for_both_only_replacing_in_place_goes_ahead(room, reasons):
    world = World(min_replicas=2, max_replicas=2, **room).run(15)
    world.template = "v2"
    assert (templates(world.run(100)), world.reasons) == (["v1", "v1"], reasons)
    world.update(replace_in_place=True)
    assert templates(world.run(100, serving=True)) == ["v2", "v2"]


def test_replacing_in_place_goes_ahead_when_an_old_group_was_lost_too():
    world = World(min_width=2, max_width=2, min_replicas=2, max_replicas=2, max_workers=4).run(15)
    world.template = "v2"
    world.kill(world.leaders[0])
    world.update(replace_in_place=True)
    assert templates(world.run(100)) == ["v2", "v2"]


def test_with_room_for_one_more_replicas_are_replaced_one_by_one():
    world = World(min_replicas=3, max_replicas=3, max_workers=4).run(15)
    world.template = "v2"
    world.until(lambda: "v1" not in templates(world) or len(world.shape) < 3, within_s=120)
    assert templates(world) == ["v2"] * 3


def test_an_old_group_takes_no_new_worker():
    world = World(max_width=2).run(15)
    world.template, world.load = "v2", Load(blocks=200)
    world.update(engine=EngineOptions(model="qwen"))
    old = world.leaders[0].stats.layout.group
    assert all(reshape.layout.group != old for reshape in world.run(100).done(Reshape))
    assert world.leaders[0].max_width == 0
