"""Runs whose times can be worked out by hand, with a script in the place of the policy."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest

from elasticllm.core.errors import DoesNotFitError
from elasticllm.core.layout import Member, plan_layout
from elasticllm.core.policy.actions import Form, Regroup, Reshape, Start, Stop, Unload
from elasticllm.simulate.compare import Comparison, best, shapes_of
from elasticllm.simulate.counting import CountingBatcher
from elasticllm.simulate.demand import Targets
from elasticllm.simulate.fleet import ServingFleet
from elasticllm.simulate.hardware import Link, read_profile
from elasticllm.simulate.ledger import Ledger
from elasticllm.simulate.stepping import SteppingBatcher
from elasticllm.simulate.traffic import Traffic
from tests.simulate.support import random_rows, simulation

LAYERS_GB = 8 * 4 * (512 * 64 * 2 * (8 + 4) + 3 * 512 * 2048) / 1e9
HEAD_GB = 4 * 512 * 1024 / 1e9
TOKEN_BYTES = 8 * 2 * 4 * 64 * 4


def test_one_requests_times_are_the_sum_of_the_profiles_prices():
    ledger = simulation([(0, 256, 3)], gpu={"client_s": 0.5}).run((1,)).ledger
    prompt_s = LAYERS_GB * 1.0 + HEAD_GB * 0.1 + 256 * 257 / 2 * 4 * 8 * 8 * 64 / 1e11
    decodes_s = [(LAYERS_GB + HEAD_GB) * 0.1 + n * TOKEN_BYTES / 1e10 for n in (257, 258)]
    assert ledger.first_token[0] == pytest.approx(0.5 + prompt_s)
    assert ledger.end_to_end[0] == pytest.approx(0.5 + prompt_s + sum(decodes_s))
    assert ledger.longest_gap[0] == pytest.approx(decodes_s[1])


def test_a_wider_group_splits_the_products_and_pays_for_its_all_reduces():
    link = read_profile(Link, "slow")
    times = [simulation([(0, 1, 1)], link=link).run((w,)).ledger.end_to_end[0] for w in (1, 2)]
    collectives_s = 19 * link.all_reduce_s + (17 * 512 + 1024 / 2) * 4 / link.all_reduce_bytes_per_s
    assert times[1] == pytest.approx(times[0] / 2 + collectives_s)


def test_a_prompt_that_joins_is_the_longest_gap_of_those_that_decode():
    ledger = simulation([(0, 10, 200), (1, 500, 1), (60, 10, 200)]).run((1,)).ledger
    assert ledger.longest_gap[0] == pytest.approx(ledger.first_token[1] - ledger.queueing[1])
    assert ledger.longest_gap[0] > 10 * ledger.longest_gap[2]


def test_refusals_are_misses_and_the_bill_ends_with_the_last_request():
    each = simulation([(0, 1500, 1), *[(100, 1, 1)] * 4100])
    run = each.run((1, 1))
    assert [status for status, _ in run.ledger.refusals.values()] == [400] + [429] * 4
    assert run.ledger.misses >= 5
    assert run.gpu_hours * 3600 == pytest.approx(2 * (100 + np.nanmax(run.ledger.end_to_end)))


def test_a_burst_between_two_polls_is_spread_by_what_was_sent():
    ledger = simulation([(0.3, 100, 10)] * 6).run((1, 1, 1)).ledger
    assert len(set(ledger.end_to_end)) == 1


def test_the_short_cut_finds_the_best_of_all_static_shapes():
    assert list(shapes_of(4, [1, 2, 4])) == [(1, 1, 1, 1), (2, 1, 1), (2, 2), (4,)]
    each = simulation(random_rows(0, 300, 30))
    comparison = Comparison(simulation=each, max_gpus=5)
    found = comparison.best_static()
    assert found.meets_targets and 1 < sum(found.shape) < 5
    assert found.shape == best(map(each.run, comparison.shapes)).shape


def test_few_shapes_are_run_to_the_end_when_none_meets_the_targets():
    reached = {}
    each = replace(
        simulation(random_rows(0, 100, 100)),
        targets=Targets(ttft_s=1e-4),
        on_progress=lambda kind, shape, seconds: reached.update({shape: seconds}),
    )
    comparison = Comparison(simulation=each)
    found = comparison.best_static()
    assert (found.shape, found.ledger.ended) == ((1,), 100)  # as close as any, and the cheapest
    assert (len(reached), sum(seconds > 50 for seconds in reached.values())) == (34, 7 + 5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("elastic", [False, True])
def test_a_run_skips_idle_time_with_the_same_results(device, elastic, monkeypatch):
    bursts = [(at + 9001.3 * n, *rest) for n in range(4) for at, *rest in random_rows(n, 40, 30)]
    each = simulation(bursts, gpu={"device": device, "client_s": 0.3}, worker_memory="141MiB")
    each = replace(each, decide_every_s=30)
    spec = Comparison(simulation=each).spec(1, 4) if elastic else None
    polls, poll = [], Traffic.poll
    monkeypatch.setattr(Traffic, "poll", lambda self, now: (polls.append(now), poll(self, now)))
    quick, quick_polls = each.run((2, 1), spec), len(polls)
    monkeypatch.setattr(Traffic, "idle_until", -inf)
    slow = each.run((2, 1), spec)
    assert 3 * quick_polls < len(polls) - quick_polls
    assert (vars(quick.ledger), quick.samples) == (vars(slow.ledger), slow.samples)
    assert (quick.changes, bool(quick.changes)) == (slow.changes, elastic)
    assert quick.gpu_hours == pytest.approx(slow.gpu_hours, rel=1e-12)


def test_replica_only_autoscaling_adds_groups_and_never_widens():
    comparison = Comparison(simulation=simulation(random_rows(0, 900, 60)), max_gpus=4)
    (run,) = comparison.replicas_only((1,))
    assert max(sample.workers for sample in run.samples) > 1
    assert {sample.width for sample in run.samples} == {1}


def test_no_worker_is_given_up_for_a_width_whose_link_has_not_been_timed():
    rows = sorted([*((time, 400, 200) for time in np.arange(0, 200, 0.8)), (130.1, 1500, 2)])
    each = simulation(rows, link="slow", gpu={"product_s_per_gb": {1: 0.2, 256: 0.3}})
    changes = Comparison(simulation=each, max_gpus=8).elastic((1,) * 6).changes
    widening = next(change for change in changes if "a request needs" in change.reason)
    assert max(widening.after) == 2
    assert sum(widening.after) >= sum(widening.before)


class Script:
    def __init__(self, rows, shape, *, batcher=CountingBatcher, copy_rate=1e9, **options):
        prices = {"copy_bytes_per_s": copy_rate, "prepare_s": 1.1, "pause_s": 0.049}
        link = read_profile(Link, "slow").model_copy(update=prices)
        each = simulation(rows, link=link, **options)
        self.setup, self.ledger = each.setup, Ledger(len(rows), each.targets)
        self.fleet = ServingFleet(each.setup, self.ledger, batcher)
        self.fleet.set_up(shape)
        self.fleet.traffic.begin(each.demand, 0)
        self.wait(5)

    @property
    def layouts(self):
        return tuple(leader.layout for leader in self.fleet.leaders.values())

    @property
    def preemptions(self):
        return sum(not job.computed for each in self.fleet.leaders.values() for job in each.jobs())

    def layout(self, name, *places):
        workers = self.fleet.look()
        members = [
            Member(address=workers[n].name, worker_id=workers[n].name, shards=workers[n].shards)
            for n in places
        ]
        return plan_layout(group=name, epoch=9, num_shards=4, workers=members)

    def wait(self, seconds):
        self.fleet.traffic.poll(self.fleet.now)
        self.fleet.advance(self.fleet.now + seconds)

    def do(self, kind, **fields):
        for seconds in self.fleet.perform(kind(reason="asked", **fields)):
            self.wait(seconds)
        return self.fleet.changes[-1] if self.fleet.changes else None

    def regroup(self, *targets, preempt=False):
        layouts = tuple(self.layout(f"new-{places}", *places) for places in targets)
        return self.do(Regroup, sources=self.layouts, targets=layouts, allow_preemption=preempt)


def test_a_worker_is_paid_for_from_the_request_to_its_stop():
    script = Script([(0, 1, 1)], (1,), start_s=20)
    script.do(Start, units=2)
    script.wait(19)
    assert [worker.has_answered for worker in script.fleet.look()[1:]] == [False, False]
    script.wait(1)
    assert all(worker.has_answered for worker in script.fleet.look())
    script.do(Stop, units=(script.fleet.look()[1].unit,))
    script.wait(10)
    assert script.fleet.worker_s == pytest.approx(35 + 20 + 30)


def test_a_merge_with_room_moves_half_of_the_kv_and_no_weights_while_it_serves():
    script = Script([(0, 100, 900)] * 2, (1, 1), worker_memory="200MiB")
    change = script.regroup((0, 1))
    tokens = sum(job.computed for job in next(iter(script.fleet.leaders.values())).jobs())
    assert (change.before, change.after, change.pause_s) == ((1, 1), (2,), 0.049)
    assert change.bytes_moved == pytest.approx(tokens * TOKEN_BYTES / 2, rel=0.01)
    assert script.preemptions == 0


@pytest.mark.parametrize(("copy_rate", "recomputed"), [(1e7, 0), (1e6, 4)])
def test_kv_without_room_moves_in_the_pause_for_two_seconds_at_most(copy_rate, recomputed):
    script = Script([(4.5, 224, 60)] * 8, (1, 1), copy_rate=copy_rate, gpu={"layer_s": 0.01})
    script.wait(1)
    change = script.regroup((0, 1))
    assert change.pause_s == pytest.approx(2.049) if recomputed else 0.5 < change.pause_s < 2
    assert script.preemptions >= recomputed if recomputed else script.preemptions == 0
    script.wait(100)
    assert min(script.ledger.longest_gap) > change.pause_s


def test_narrowing_that_the_requests_do_not_fit_is_refused():
    script = Script([(4, 400, 600)] * 4, (2,))
    with pytest.raises(DoesNotFitError, match="live requests hold"):
        script.do(
            Reshape, old=script.layouts[0], layout=script.layout("0000", 0), allow_preemption=False
        )


def test_a_request_that_no_widening_comes_for_gets_a_503():
    script = Script([(6, 1500, 1)], (1,))
    script.fleet.leaders["0000"].max_width = 4
    for seconds in (290, 20):
        script.wait(seconds)
        assert not script.ledger.refusals
    script.wait(1)
    assert script.ledger.refusals[0][0] == 503


def test_every_kind_of_change_gives_the_same_times_through_the_real_scheduler():
    ledgers = []
    for batcher in (CountingBatcher, SteppingBatcher):
        rows = random_rows(3, 260, 26)
        script = Script(
            rows,
            (1, 1),
            batcher=batcher,
            copy_rate=1e8,
            gpu={"device": "cuda"},
            worker_memory="148MiB",
        )
        script.do(Start, units=2)
        script.regroup((0, 1))
        script.wait(4)
        (old,) = script.layouts
        script.do(Reshape, old=old, layout=script.layout(old.group, 0, 1, 2), allow_preemption=True)
        script.regroup((0,), (1, 2), preempt=True)
        new = script.layout("formed", 3)
        peers = (old.leader.address,)
        script.do(Form, layout=new, options=script.setup.options, peers=peers, max_width=0)
        script.do(Unload, addresses=tuple(m.address for m in script.layouts[1].members))
        assert script.ledger.ended < 240
        script.wait(200)
        assert [c.after for c in script.fleet.changes] == [(2,), (3,), (2, 1), (2, 1, 1), (1, 1)]
        ledgers.append(script.ledger)
    for name in ("queueing", "first_token", "end_to_end", "longest_gap"):
        ours, theirs = (getattr(ledger, name) for ledger in ledgers)
        np.testing.assert_allclose(ours, theirs, atol=1e-5, equal_nan=False)
