"""Sharing a pool out: cases one by one, and then seeded random pools."""

import random

import pytest

from elasticllm.core.pool.actions import Drop, Park, Place, Reclaim
from elasticllm.core.pool.claims import STARVED_S
from elasticllm.core.pool.eviction import TURN_S
from tests.sharing.world import MEMORY, REQUEST_S, START_S, Model, World

SEEDS = [*range(8), 17, 30, 35]  # The last three once made models move in circles.


def busy(name, **settings):
    return Model(name, is_asked=True, **settings)


def test_a_burst_of_higher_priority_narrows_another_model_and_parks_none():
    chat, code, docs = busy("chat", priority=1), busy("code", wants=2, widens=True), busy("docs")
    world = World([chat, code, docs], 4).run(30)
    chat.wants = 3
    world.run(60)
    assert [len(model.devices) for model in (chat, code, docs)] == [2, 1, 1]
    (taken,) = world.done(Reclaim)
    assert taken.model == "code" and "because chat, of priority 1, wants [1, 1, 1]" in taken.reason
    assert not world.done(Park) and max(m.longest_wait_s for m in (chat, code, docs)) <= 2
    assert world.sharing.waits["code"].message == "it waits for a device from docs, chat"
    chat.wants = 1
    assert len(world.run(5).models["code"].devices) == 2


def test_equals_even_out_and_then_stay():
    first, second = busy("first", wants=5), busy("second")
    world = World([first, second], 5).run(20)
    second.wants = 5
    world.run(200)
    assert (len(first.devices), len(second.devices), len(world.done(Reclaim))) == (3, 2, 1)


@pytest.mark.parametrize(("rate", "priority", "wait_s"), [(1, 0, 3), (12, 0, 14), (12, 1, 0)])
def test_the_more_requests_a_narrowing_would_slow_the_longer_an_equal_waits(rate, priority, wait_s):
    popular, rare = busy("popular", wants=2, rate=rate), Model("rare", priority=priority)
    world = World([popular, rare], 2).run(600)
    rare.held.append(world.now)
    world.run(int(STARVED_S))
    assert wait_s <= rare.longest_wait_s <= wait_s + 4


def test_a_model_does_not_grow_at_the_cost_of_a_busier_equal():
    first, second = busy("first", wants=4, rate=9), busy("second", wants=4)
    world = World([first], 4).run(20)
    world.models["second"] = second
    world.run(200)
    assert (len(first.devices), len(second.devices)) == (3, 1)


def test_the_model_that_is_usually_quiet_is_parked_although_it_was_used_last():
    popular, rare, comer = busy("popular", rate=5), Model("rare"), Model("comer")
    world = World([popular, rare, comer], 2).run(100)
    popular.is_asked = False
    rare.held.append(world.run(5).now)
    comer.held.append(world.run(10).now)
    assert [action.model for action in world.run(3).done(Park)] == ["rare"]


def test_a_minimum_is_taken_from_any_priority_and_never_given_up():
    greedy = busy("greedy", priority=9, wants=4)
    world = World([greedy], 4).run(20)
    kept = world.models["kept"] = Model("kept", min_replicas=1, floor=2)
    assert (len(world.run(100).models["greedy"].devices), len(kept.devices)) == (2, 2)


def test_the_least_recently_used_is_parked_for_a_request_and_the_one_before_goes_cold():
    models = [Model(name) for name in "abcd"]
    world = World(models, 2, host_cache=150)
    for model in models:
        model.held.append(world.now)
        world.run(6)
    assert [action.model for action in world.done(Park)] == ["a", "b"]
    assert [action.model for action in world.done(Drop)] == ["a"]
    assert world.sharing.states == {"a": "cold", "b": "parked", "c": "serving", "d": "serving"}
    assert len({model.longest_wait_s for model in models[1:]}) == 1  # Parking adds no wait.


def test_an_idle_model_is_parked_and_wakes_where_it_was():
    first, second = busy("first"), busy("second")
    world = World([first, second], 3, node_size=3).run(5)
    devices, first.is_asked, second.is_asked = second.devices, False, False
    assert set(world.run(40).sharing.states.values()) == {"parked"}
    second.is_asked = True
    assert world.run(1).models["second"].devices == devices


def test_a_low_priority_waits_says_for_whom_and_gets_its_turn():
    high, low = busy("high", priority=1), busy("low")
    world = World([high, low], 1).run(10)
    assert world.sharing.waits["low"].message == "it waits for a device from high"
    world.run(int(STARVED_S) - 8)
    assert world.sharing.waits["low"].message == "it waits for high to make way"
    assert "requests wait for low" in world.sharing.closed["high"]
    world.run(300)
    assert STARVED_S <= low.longest_wait_s <= STARVED_S + 2 * REQUEST_S + 2
    assert high.longest_wait_s <= TURN_S + 2 * REQUEST_S + 2


def one_streaming(**settings):
    """The stream outlasts the test, unless it is paused."""
    world = World([Model("a", **settings), Model("b")], 1)
    world.models["a"].held = [0]
    world.run(3).models["a"].running = [1000]
    world.models["b"].is_asked = True
    return world.run(2)


def test_streams_that_are_ahead_of_their_target_pause_for_a_request():
    world = one_streaming(lead_s=5)
    assert [action.reason for action in world.done(Park)] == [
        "its streams can wait for 5.0 s, and requests wait for b"
    ]
    assert world.models["b"].serves
    world.models["b"].lead_s = 5
    since = world.now
    assert not world.run(3).done(Place, since + 1)
    assert [action.model for action in world.run(1).done(Place, since + 1)] == ["a"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lead_s": 1},
        *({"lead_s": 5, key: 1} for key in ("refill_s", "priority", "min_replicas")),
    ],
)
def test_other_streams_do_not_pause(settings):
    assert not one_streaming(**settings).done(Park)


def test_a_large_model_makes_way_alone_although_a_small_one_was_used_longer_ago():
    world = World([Model("small", size=15), Model("large", size=60), Model("new", size=60)], 1)
    for model in world.models.values():
        model.held = [world.now]
        world.run(REQUEST_S + 3)
    assert [action.model for action in world.done(Park)] == ["large"]


def test_small_models_share_a_device_and_pages_go_to_the_one_that_needs_them():
    a, b, c = (busy(name, size=20) for name in "abc")
    world = World([a, b, c], 1).run(5)

    def budgets():
        return [world.sharing.budgets[model.seats[0].name] for model in (a, b, c)]

    assert max(budgets()) - min(budgets()) <= 1
    a.cache = 17
    assert world.run(1) and budgets() == [38, 21, 21]
    a.cache = 0
    assert world.run(1) and budgets() == [38, 21, 21]
    a.cache = b.cache = MEMORY
    assert world.run(1) and budgets() == [30, 30, 20]


def test_a_model_that_widens_gets_its_device_to_itself_first():
    a, b, large = busy("a", size=20, widens=True), busy("b", size=20), Model("large", floor=3)
    world = World([a, b, large], 3).run(20)
    assert a.devices == b.devices
    a.wants = 2
    world.run(10)
    assert len({*a.devices, *b.devices}) == 3
    assert [action.model for action in world.done(Reclaim)] == ["b"]


def test_a_device_that_is_short_of_time_loses_a_model_to_a_new_one():
    a, b = busy("a", size=20), busy("b", size=20)
    world = World([a, b], 1, max_devices=3).run(20)
    a.load = b.load = 0.45
    world.run(600)
    assert a.devices != b.devices and len(world.devices) == 2 and len(world.done(Reclaim)) == 1


def test_the_pool_grows_from_nothing_and_shrinks_to_nothing():
    model = Model("a", floor=2)
    world = World([model], 0, max_devices=8, devices_per_unit=4, release_after_s=60).run(5)
    assert not world.devices
    model.held.append(world.now)
    assert "for the pool to grow" in world.run(1).sharing.waits["a"].message
    assert len(world.run(START_S + 2).devices) == 4 and not model.held
    assert not world.run(90).devices


@pytest.mark.parametrize(
    ("comer", "after_s"),
    [(Model("b", min_replicas=1), 1), (busy("b"), 6), (busy("b", priority=-1), 6), (None, 16)],
    ids=["a minimum", "requests", "requests of a low priority", "growth"],
)
def test_a_full_pool_asks_for_a_device_as_soon_as_the_need_is_pressing(comer, after_s):
    first = busy("a", min_replicas=1)
    world = World([first], 1, max_devices=4, release_after_s=3600).run(20)
    if comer:
        world.models["b"] = comer
    else:
        first.wants = 2
    assert len(world.run(after_s - 1).devices) == 1
    assert len(world.run(1).devices) == len(world.run(60).devices) == 2


def test_an_idle_model_leaves_a_shared_device_for_its_memory_and_not_for_its_time():
    a, b = busy("a", size=30), busy("b", size=30)
    world = World([a, b], 1).run(5)
    a.load = 1
    world.run(120)
    b.is_asked = False
    assert not world.run(10).done(Park)
    a.cache = 25
    assert [action.model for action in world.run(1).done(Park)] == ["b"]


def test_whole_nodes_are_given_back_first():
    models = [busy(name) for name in "abcdef"]
    world = World(models, 6, min_devices=4, release_after_s=60).run(5)
    by_device = {model.devices[0]: model for model in models}
    for device in ("d0", "d2", "d3", "d5"):
        by_device[device].is_asked = False
    assert {device.name for device in world.run(200).released} == {"d2", "d3"}


def test_models_move_together_so_that_a_device_can_go():
    a, b = busy("a", size=20), busy("b", size=20)
    world = World([a, b], 2, min_devices=0, release_after_s=60).run(5)
    assert a.devices != b.devices
    world.run(200)
    assert a.devices == b.devices == list(world.devices) and not world.done(Park)


def random_world(rng):
    devices, models = rng.randint(2, 7), []
    for number in range(rng.randint(2, 7)):
        floor = rng.choice([1, 1, 1, 2])
        model = Model(f"m{number}", priority=rng.randint(0, 2), floor=floor)
        model.widens, model.size = rng.random() < 0.5, rng.choice([0, 15, 30, 60]) * (floor == 1)
        # Two devices stay free of minimums, so that every model can have a turn.
        has_room = sum(m.min_replicas * m.floor for m in models) + floor <= devices - 2
        model.min_replicas = int(has_room and rng.random() < 0.3)
        models.append(model)
    least = rng.choice([0, devices])
    return World(models, devices, min_devices=least, release_after_s=60, host_cache=120)


def shake(world, rng):
    for model in world.models.values():
        if rng.random() < 0.5:
            model.is_asked, model.wants = rng.random() < 0.7, rng.choice([1, 1, 2, 4])
            model.load, model.cache = rng.choice([0, 0.1, 0.6]), rng.choice([0, 0, 30])


@pytest.mark.parametrize("lead_s", [0, 4])
@pytest.mark.parametrize("seed", SEEDS)
def test_under_any_load_minimums_hold_and_nobody_starves(seed, lead_s):
    world = random_world(rng := random.Random(seed)).run(3)
    models = list(world.models.values())
    for model in models[::2]:
        model.lead_s = lead_s
    for _ in range(8):
        shake(world, rng)
        for _ in range(rng.randint(1, 40)):
            world.run(1)
            assert all(len(m.devices) >= m.min_replicas * m.floor for m in models)
    turns_s = len(models) * (TURN_S + REQUEST_S + 3)
    assert max(model.longest_wait_s for model in models) <= STARVED_S + turns_s


@pytest.mark.parametrize("seed", SEEDS)
def test_a_steady_load_settles_by_priority_and_then_nothing_moves(seed):
    world = random_world(rng := random.Random(seed))
    models = list(world.models.values())
    for _ in range(3):
        shake(world, rng)
        world.run(15)
    room = world.spec.max_devices - sum(m.min_replicas * m.floor for m in models)
    for model in (model for model in models if not model.min_replicas):  # They need no turns.
        model.is_asked = model.is_asked and model.floor <= room
        room -= model.floor * model.is_asked
    settled_at = world.run(260).now
    world.run(70)
    assert not world.done((Place, Reclaim, Park), since=settled_at)
    asked = [model for model in models if model.is_asked]
    assert all(model.serves for model in asked)
    for short in (m for m in asked if len(m.devices) < sum(m.shape) and m.floor == 1):
        assert short.name in world.sharing.waits
        for other in (m for m in models if m.priority < short.priority and not short.size):
            alone = {*other.devices} - {d for m in models if m is not other for d in m.devices}
            assert not alone or len(other.devices) == other.floor
