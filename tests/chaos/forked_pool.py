"""A real pool whose processes are forked, so that they start in milliseconds and can be harmed."""

import asyncio
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import psutil

from elasticllm.control.pool import machine
from elasticllm.core.errors import ElasticLLMError
from elasticllm.core.pool import claims, eviction
from elasticllm.core.pool.file import parse_pool
from elasticllm.llm.pool import LocalPool
from elasticllm.rpc.channel import TOKEN_VARIABLE
from elasticllm.rpc.connection import WorkerConnection
from tests.chaos.fleet import ForkedFleet, Node
from tests.support.pool_file import pool_file

# Models take their turns ten times faster than in a real pool.
# A refill counts for less too, or a busy test machine would be too slow for any pause to pay.
HASTE = (
    (eviction, "TURN_S"),
    (eviction, "PATIENCE_S"),
    (claims, "STARVED_S"),
    (eviction, "REFILL_WEIGHT"),
)


class ForkedProcess:
    """It stands in for a `WorkerProcess`."""

    def __init__(self, fleet, variables, on_change):
        fleet.token, fleet.on_change = variables[TOKEN_VARIABLE], on_change
        name = f"process-{len(fleet.nodes)}"
        self._node = fleet.nodes[name] = Node(name, fleet)
        self.kill = self._node.kill

    def wait(self):
        """The event loop reaps it, and this is called from another thread."""
        with suppress(psutil.NoSuchProcess):
            self._node.process.wait()

    def describe(self, worker):
        return replace(self._node.describe(), name=worker.name, unit=worker.unit)


@asynccontextmanager
async def forked_pool(spec, members, step_s=0, **client_options):
    """Yield the pool and its processes. No device may ever hold more than its memory."""
    fleet, read = ForkedFleet(step_s), parse_pool(pool_file(spec, members).encode())
    asyncio.get_running_loop().set_exception_handler(lambda _, what: fleet.casualties.append(what))

    def fork(flags, variables, folder, on_change):
        return ForkedProcess(fleet, variables, on_change)

    with ExitStack() as patches:
        patches.enter_context(patch.object(machine, "WorkerProcess", fork))
        for module, name in HASTE:
            patches.enter_context(patch.object(module, name, getattr(module, name) / 10))
        pool = LocalPool(read.spec, host_memory=1 << 30, **client_options)
        try:
            await pool.apply(read)
            assert not pool.refused
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(_watch_memory(pool))
                yield pool, fleet
                watching.cancel()
            assert not fleet.casualties, fleet.casualties
        finally:
            await pool.close()
            fleet.close()


def loans(pool):
    seats = (seat for each in pool.controller.members.values() for seat in each.seats.all.values())
    return [seat.loan for seat in seats if seat.loan]


async def stats_at(pool, address, timeout=60):
    connection = WorkerConnection(address, pool.token)
    try:
        return await connection.stats(timeout)
    finally:
        await connection.close()


async def _mapped_bytes(pool, loan):
    with suppress(ElasticLLMError):
        memory = (await stats_at(pool, loan.connection.address, 1)).memory
        if loan in loans(pool):  # If it is not, the process may have gone on to another device.
            return memory.weight_bytes + memory.kv_bytes
    return 0


async def _watch_memory(pool):
    """Pages may change hands between two answers, so only what two readings agree on counts."""
    while True:
        assert not pool.task.done(), pool.task.exception()
        lent = loans(pool)
        first, second = [[await _mapped_bytes(pool, loan) for loan in lent] for _ in range(2)]
        for device in {loan.device for loan in lent}:
            sizes = zip(lent, map(min, first, second), strict=True)
            used = sum(size for loan, size in sizes if loan.device == device)
            assert used <= pool.controller.spec.device_memory, f"{device} holds {used} bytes"
        await asyncio.sleep(0.2)
