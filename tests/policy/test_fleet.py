"""Drains, losses, waiting for room, and placement."""

import pytest

from elasticllm.core.policy.actions import Form, Reshape, Start, Stop, Unload
from elasticllm.core.policy.reasons import Reason
from tests.policy.world import Load, World


def places(group, field="node"):
    return [getattr(process.listed, field) for process in group]


def widened(width, **options):
    """A group that load has taken to `width`, and that load keeps there."""
    world = World(max_width=width, **options).run(15)
    world.load = Load(blocks=world.blocks[width - 2] + 1)
    assert world.run(20).shape == [width]
    return world


@pytest.mark.parametrize(("width", "leavers"), [(1, [0]), (3, [0]), (3, [1, 2]), (2, [0, 1])])
def test_leaving_workers_are_replaced_in_one_reshape(width, leavers):
    world = World(min_width=width, max_width=width, max_workers=width).run(15)
    leaving = [world.groups[0][index] for index in leavers]
    for process in leaving:
        world.terminate(process)
    world.run(20, serving=True)
    assert (world.shape, len(world.processes), len(world.done(Reshape))) == ([width], width, 1)
    assert not any(process.listed.name in world.processes for process in leaving)


def test_a_spare_takes_over_at_once_and_is_replaced():
    world = World(spares=1).run(15)
    world.terminate(world.leaders[0])
    world.until(lambda: world.done(Reshape), within_s=1)
    assert len(world.run(20, serving=True).processes) == 2


def test_a_drain_serves_on_until_a_late_replacement_comes():
    world = World(nodes={"a1": 1}).run(15)
    world.cordoned.add("a1")
    assert world.run(600, serving=True).reasons == ("Unschedulable", None)
    world.nodes["a2"] = 1
    assert places(world.run(15, serving=True).processes.values()) == ["a2"]


def test_with_no_replacement_the_others_take_over_once_the_requests_fit():
    world = widened(3, nodes={"a1": 1, "a2": 2})
    world.cordoned.add("a1")
    assert world.run(20).shape == [3]
    world.load = Load(blocks=300)
    assert places(world.run(5, serving=True).processes.values()) == ["a2", "a2"]


def test_with_no_replacement_a_terminated_replica_hands_over_to_another():
    world = World(nodes={"a1": 1, "a2": 1}, min_replicas=2, max_replicas=2).run(15)
    world.cordoned.add("a1")
    assert world.run(20).shape == [1, 1]
    world.terminate(world.leaders[0])
    assert places(world.run(5, serving=True).leaders) == ["a2"]


def test_the_last_two_replicas_do_not_hand_over_to_each_other():
    world = World(nodes={"a1": 2}, min_replicas=2, max_replicas=2).run(15)
    for leader in world.leaders:
        world.terminate(leader)
    assert not world.run(60).done(Unload)


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_serve_again_without_a_new_worker(victim):
    world = widened(3)
    epoch, since = world.leaders[0].stats.layout.epoch, world.now
    world.kill(world.groups[0][victim])
    assert world.run(3).shape == [2]
    assert world.done(Form, since)[0].layout.epoch > epoch
    assert world.run(20).shape == [3]


def test_a_spare_fills_the_gap_and_survivors_keep_their_shards():
    world = widened(4, spares=1)
    victim, *survivors = world.groups[0]
    before = [process.stats.shards for process in survivors]
    world.kill(victim)
    assert world.run(3).shape == [4]
    assert [process.stats.shards for process in survivors] == before


def test_a_frozen_worker_is_stopped_after_8_s_and_not_before():
    world = World(min_width=2, max_width=2).run(15)
    world.freeze(world.groups[0][1])
    assert not world.run(7.5).done(Stop)
    assert world.run(1.5).reasons[1] == "WorkerLost"
    assert (world.run(15).shape, world.reasons) == ([2], (None, None))


def test_a_unit_with_a_dead_worker_serves_on_until_its_group_has_moved():
    world = widened(4, unit_size=4, nodes={"a1": 1})
    world.kill(world.leaders[0])
    assert world.run(3).shape == [3]
    world.run(300, serving=True).nodes["a2"] = 1
    assert places(world.run(15, serving=True).processes.values()) == ["a2"] * 4


def test_workers_that_keep_crashing_are_started_ever_less_often():
    world = World()
    for _ in range(600):
        for process in world.run(0.5).processes.values():
            world.kill(process)
    assert 5 < len(world.done(Start)) < 13
    assert world.reasons[1] == "WorkerCrashed"


def test_a_pending_unit_outlasts_a_lull_and_is_then_withdrawn():
    world = World(nodes={"a1": 1}, max_width=2).run(15)
    world.load = Load(blocks=200)
    assert world.run(60, serving=True).reasons == ("Unschedulable", None)
    assert world.done(Start)[-1].near == ("unit-0",)
    world.load = Load()
    assert len(world.run(20).processes) == 2
    assert (len(world.run(15).processes), world.reasons) == (1, (None, None))


def test_a_group_widens_as_far_as_the_fleet_goes_and_later_the_rest():
    world = World(nodes={"a1": 3}, max_width=4).run(15)
    world.load = Load(blocks=800)
    assert world.run(30).shape == [3]
    world.nodes["a2"] = 1
    assert world.run(15).shape == [4]


def test_a_partly_scheduled_group_gives_its_workers_back():
    world = World(nodes={"a1": 3}, min_width=4, max_width=4, schedule_timeout_s=100).run(99)
    assert (len(world.processes), world.reasons) == (4, ("Unschedulable", None))
    assert (len(world.run(50).processes), world.reasons) == (0, ("BackingOff", "PartlyScheduled"))
    world.nodes["a2"] = 1
    assert (world.run(30).shape, world.reasons) == ([4], (None, None))


def test_an_image_that_will_not_pull_is_reported_and_left_to_the_fleet():
    world = World()
    world.pull_problem = Reason.IMAGE_PULL_FAILED.because("no such tag")
    assert world.run(600).reasons[1] == "ImagePullFailed"
    assert len(world.log) == 1


def test_narrowing_empties_a_whole_node_even_the_leaders():
    world = widened(4, nodes={"a1": 1, "a2": 1, "a3": 2})
    world.load = Load(blocks=150)
    assert places(world.run(40).processes.values()) == ["a3", "a3"]


def test_groups_fill_units_and_narrowing_frees_whole_ones():
    world = World(unit_size=4, max_width=8).run(15)
    world.load = Load(blocks=700)
    assert (world.run(5).shape, len(world.processes)) == ([4], 4)
    world.load = Load(blocks=1500)
    assert world.run(20).shape == [8]
    world.load = Load(blocks=400)
    assert places(world.run(40).processes.values(), "unit") == ["unit-0"] * 4


def test_replicas_each_take_a_unit():
    world = World(unit_size=2, min_width=2, max_width=2, min_replicas=3, max_replicas=3).run(15)
    assert [len(set(places(group, "unit"))) for group in world.groups] == [1, 1, 1]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ({"b1": 1, "a1": 1, "a2": 2}, ["a2", "a2"]),
        ({"b1": 1, "a1": 1, "c1": 1, "a2": 1}, ["a1", "a2"]),
    ],
)
def test_a_group_prefers_one_node_and_then_one_zone(nodes, expected):
    world = World(nodes=nodes, min_width=2, max_width=2, spares=2).run(15)
    assert places(world.groups[0]) == expected


def test_a_worker_on_another_device_does_not_join():
    world = World(nodes={"a1": 1, "a2": 1}, max_width=2)
    world.devices["a2"] = "A100"
    world.run(15).load = Load(blocks=200)
    assert (world.run(60).shape, world.reasons[1]) == ([1], "WorkersDiffer")
    world.devices.clear()
    assert world.run(90).shape == [2]


def test_a_whole_group_may_move_to_another_device():
    world = World(nodes={"a1": 1, "a2": 1})
    world.devices["a2"] = "A100"
    world.run(15).cordoned.add("a1")
    assert places(world.run(15, serving=True).processes.values()) == ["a2"]


@pytest.mark.parametrize("ticks", range(1, 45))
def test_a_controller_that_is_replaced_at_any_point_starts_and_stops_nothing_extra(ticks):
    world = World(min_width=2, max_width=4)
    world.load = Load(blocks=800)
    world.run(ticks / 2).restart_controller()
    assert world.run(40).shape == [4]
    assert (sum(start.units for start in world.done(Start)), world.done(Stop)) == (4, [])
