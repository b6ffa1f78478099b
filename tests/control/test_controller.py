"""The loop itself: its restarts, its listeners, and fleets that fail."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc

from elasticllm.control.controller import Controller
from elasticllm.control.processes import ProcessFleet
from elasticllm.core.errors import UnavailableError
from elasticllm.core.fleet import FleetWorker
from elasticllm.core.layout import Member, plan_layout
from elasticllm.rpc.connection import WorkerConnection
from tests.control.support import shape, tiny_spec, until
from tests.support.mock_worker import TOKEN, MockWorker


class ListedFleet:
    """Lists the addresses that it is given, and refuses to start anything."""

    template, unit_size = "", 1

    def __init__(self, *addresses):
        self.addresses, self.starts, self.is_down = addresses, 0, False

    async def list(self):
        if self.is_down:
            raise UnavailableError("the API is down")
        return [FleetWorker(name=at, unit=at, created_at=0, address=at) for at in self.addresses]

    async def start(self, units, *, near=()):
        self.starts += 1
        raise UnavailableError("the quota is used up")


@asynccontextmanager
async def running(spec, fleet, **listeners):
    controller = Controller(spec, fleet, token=TOKEN, **listeners)
    task = asyncio.create_task(controller.run())
    try:
        yield controller
    finally:
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()


async def test_controllers_that_keep_being_replaced_converge_on_the_same_two_workers(tiny_llama):
    fleet = ProcessFleet(token=TOKEN, gpus=[], share_gpus=False, on_change=lambda: None)
    total = tiny_spec(tiny_llama, max_width=2, workers=2)
    try:
        for spec, interrupted_in, wanted in [
            (replace(total, spares=1), "LoadingModel", [1]),
            (total, "Reshaping", [2]),
            (replace(total, min_replicas=2, max_replicas=2), "Reshaping", [1, 1]),
        ]:
            reached = asyncio.Event()

            async def watch(status, reason=interrupted_in, reached=reached):
                if status.progressing and status.progressing.reason == reason:
                    reached.set()

            async with running(spec, fleet, on_status=watch):
                await reached.wait()
                await asyncio.sleep(0.02)  # for the call to be under way, though any point will do
            async with running(spec, fleet) as controller:
                await controller.settle()
                assert shape(controller.status) == wanted
            assert [worker.name for worker in await fleet.list()] == ["worker-0", "worker-1"]
    finally:
        fleet.kill()


async def form_alone(address):
    """Make the call that a controller which was just replaced may still have on its way."""
    connection = WorkerConnection(address, TOKEN)
    stats = await connection.stats(timeout=60)
    layout = plan_layout(
        group="late",
        epoch=stats.highest_epoch + 1,
        num_shards=stats.model.num_shards,
        workers=[Member(address=address, worker_id=stats.worker_id)],
    )
    await connection.load_model(tiny_spec(stats.model.name).engine, layout.leader.shards)
    await connection.reshape(layout, expected_epoch=0, reason="an earlier controller asked")
    await connection.close()


async def test_an_earlier_controllers_call_that_lands_after_the_look_is_no_failure(tiny_llama):
    fleet = ProcessFleet(token=TOKEN, gpus=[], share_gpus=False, on_change=lambda: None)
    spec = tiny_spec(tiny_llama, max_width=1, workers=1)
    try:
        async with running(spec, fleet) as controller:
            await controller.settle()
        (worker,) = await fleet.list()
        # The calls are the warming, and then the group's load, its widest width and its forming.
        for lands_before in (2, 3, 4):
            connection = WorkerConnection(worker.address, TOKEN)
            await connection.unload()
            await connection.close()
            calls = itertools.count(1)

            def fence(calls=calls, lands_before=lands_before):
                if next(calls) == lands_before:
                    with ThreadPoolExecutor(1) as beside:
                        beside.submit(asyncio.run, form_alone(worker.address)).result()

            async with running(spec, fleet, fence=fence) as controller:
                await controller.settle()
                assert [group.layout.group for group in controller.status.groups] == ["late"]
    finally:
        fleet.kill()


async def test_a_worker_that_refuses_twice_in_a_row_is_a_failure():
    class Refusing(MockWorker):
        calls = 0

        async def SetMaxWidth(self, request, context):
            self.calls += 1
            await context.abort(grpc.StatusCode.ABORTED, "the epoch has moved on")

    worker = await Refusing().start()
    async with running(tiny_spec("mock", max_width=1), ListedFleet(worker.address)) as controller:
        await until(lambda: controller.status.degraded)
        assert (controller.status.degraded.message, worker.calls) == ("the epoch has moved on", 2)
    await worker.stop()


async def test_status_is_reported_on_a_change_and_after_an_update_and_outlives_an_outage():
    worker = await MockWorker().start()
    fleet, spec, statuses = ListedFleet(worker.address), tiny_spec("mock", max_width=2), []

    async def on_status(status):
        statuses.append(status)
        if len(statuses) == 1:
            raise UnavailableError("try again")

    async with running(spec, fleet, on_status=on_status) as controller:
        await until(lambda: len(statuses) == 2)
        await controller.settle()
        await controller.settle()
        assert [shape(status) for status in statuses] == [[1], [1]]
        controller.update(spec)
        await until(lambda: len(statuses) == 3)
        fleet.is_down = True
        await until(lambda: statuses[-1].degraded)
        assert (statuses[-1].degraded.reason, shape(statuses[-1])) == ("FleetFailed", [1])
        fleet.is_down = False
        await until(lambda: not statuses[-1].degraded)
    await worker.stop()


async def test_demand_starts_workers_and_a_refusal_is_retried_while_a_listener_hangs():
    fleet, events = ListedFleet(), []

    async def on_event(*event):
        events.append(event)
        await asyncio.Event().wait()

    async with running(tiny_spec("mock", min_replicas=0), fleet, on_event=on_event) as controller:
        await controller.settle()
        assert not fleet.starts
        controller.note_demand(1)
        await until(lambda: fleet.starts == 3)
        assert controller.status.degraded.message == "the quota is used up"
    assert events == [("FleetFailed", "the quota is used up", True)]
