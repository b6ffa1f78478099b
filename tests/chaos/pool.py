"""The pool of `make chaos`: models trade too few devices, while faults hit parking and waking.

python -m tests.chaos.pool [--faults 100] [--seed 0]
"""

import argparse
import asyncio
import logging
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

from elasticllm.control.pool.stock import Phase
from elasticllm.rpc.connection import WorkerConnection
from tests.chaos.forked_pool import forked_pool, loans, stats_at
from tests.chaos.harness import PATIENCE_S, until
from tests.chaos.load import Load, save_model

# Two of the narrow models fit on a device. The host cache cannot hold all four.
POOL = {"device": "cpu", "devices": {"max": 2}, "deviceMemory": "12MiB", "hostCache": "8MiB"}
PAUSES = {"autoscaling": {"narrowAfterSeconds": 1, "targetTpotSeconds": 5}}
MEMBERS = {
    "llama": PAUSES | {"tensorParallel": {"min": 2}},
    "qwen3": {"priority": 1},
    "qwen3_5_moe": PAUSES,
    "gemma4_moe": PAUSES,
}
USUAL = {
    "engine": {"maxModelLen": 256, "maxNumBatchedTokens": 64},
    "autoscaling": {"narrowAfterSeconds": 1},
}
CALLS = ("sleep", "wake_up", "use_host_copy", "limit_memory", "load_model", "unload")
STATES = ("asleep", "serving", "ready")
KINDS = ("kill", "kill", "reset", "freeze", "freeze briefly")
MARK_S = 30  # A fault that has found no mark by then is passed over.


class Striker:
    """Harms a worker in some state, or before, in or after one of the pool's calls to it."""

    def __init__(self, pool, fleet):
        self._pool, self._fleet = pool, fleet
        self._armed, self._struck = None, None

    def watching(self, name):
        call = getattr(WorkerConnection, name)

        async def watched(connection, *arguments, **keywords):
            if not self._armed or self._armed[0] != name:
                return await call(connection, *arguments, **keywords)
            (_, kind, when), self._armed = self._armed, None
            if when == "before":
                self._inflict(kind, connection.address)
            elif when == "in":
                asyncio.get_running_loop().call_later(
                    0.002, self._inflict, kind, connection.address
                )
            try:
                return await call(connection, *arguments, **keywords)
            finally:
                if when == "after":
                    self._inflict(kind, connection.address)

        return patch.object(WorkerConnection, name, watched)

    async def strike(self, point, kind, when):
        """Return whether the fault found its mark."""
        self._struck = None
        with suppress(TimeoutError):
            async with asyncio.timeout(MARK_S):
                if point in CALLS:
                    self._armed = point, kind, when
                    await until(lambda: self._struck)
                else:
                    await until(lambda: self._addresses(point))
                    self._inflict(kind, self._addresses(point)[0])
        self._armed = None
        if (victim := self._struck) and kind.startswith("freeze"):
            await asyncio.sleep(1 if kind == "freeze briefly" else 12)
            if victim.is_alive:
                victim.process.resume()
        return bool(victim)

    def _addresses(self, state):
        stock = self._pool.controller.stock
        if state == "ready":
            return [stock.listed[name].address for name in stock.ready]
        phase = Phase.ASLEEP if state == "asleep" else Phase.AWAKE
        return [loan.connection.address for loan in loans(self._pool) if loan.phase is phase]

    def _inflict(self, kind, address):
        self._struck = victim = self._fleet.at(address)
        if victim.was_killed:
            return
        if kind == "kill":
            victim.kill()
        elif kind == "reset":
            victim.order(kind)
        else:
            victim.process.suspend()


async def come_and_go(load, seed, stopping):
    """Ask in bursts, with rests that are often long enough for the model to be parked."""
    rng = random.Random(seed)
    while not stopping.is_set():
        await asyncio.wait_for(load.burst(rng, rng.randint(1, 3)), PATIENCE_S)
        await asyncio.sleep(rng.expovariate(1 / 4))


async def check_rest(pool, fleet):
    """With no requests, all are parked or cold, no page is mapped, and no process is left over."""
    stock = pool.controller.stock

    def is_at_rest():
        is_parked = all(loan.phase is Phase.ASLEEP and not loan.calls for loan in loans(pool))
        alive = sum(node.is_alive for node in fleet.nodes.values())
        is_counted = alive == len(stock.ready) + len(loans(pool))
        return is_parked and is_counted and "serving" not in map(pool.state, pool.members)

    await asyncio.wait_for(until(is_at_rest), PATIENCE_S)
    assert not any(stock.charged(device["name"]) for device in (await pool.status())["devices"])
    assert pool.controller.cached_bytes <= pool.controller.spec.host_cache
    for node in [node for node in fleet.nodes.values() if node.is_alive]:
        memory = (await stats_at(pool, node.address)).memory
        assert (memory.weight_bytes, memory.kv_bytes) == (0, 0)


async def run(folder, options):
    members = {
        name: USUAL | own | {"model": str(save_model(folder / name, name))}
        for name, own in MEMBERS.items()
    }
    rng, fired, stopping = random.Random(options.seed), Counter(), asyncio.Event()
    began = time.monotonic()
    async with forked_pool(POOL, members, options.step_ms / 1000) as (pool, fleet):
        loads = [Load(client) for client in pool.clients.values()]
        for load in loads:
            await load.rehearse()
        striker = Striker(pool, fleet)
        with ExitStack() as patches:
            for name in CALLS:
                patches.enter_context(striker.watching(name))
            async with asyncio.TaskGroup() as tasks:
                for load in loads:
                    tasks.create_task(come_and_go(load, rng.random(), stopping))
                while fired.total() < options.faults:
                    point, kind = rng.choice(CALLS + STATES), rng.choice(KINDS)
                    when = rng.choice(("before", "in", "after")) if point in CALLS else "while"
                    print(f"{fired.total()} fired. Next: {kind} {when} {point}", flush=True)
                    fired[point] += await striker.strike(point, kind, when)
                    finished = sum(load.finished for load in loads)
                    await until(lambda n=finished: sum(load.finished for load in loads) > n + 3)
                stopping.set()
        await check_rest(pool, fleet)
        resumes = sum(client.router.resumes for client in pool.clients.values())
    print(
        f"{fired.total()} faults ({dict(fired)}), {sum(load.finished for load in loads)} requests, "
        f"{resumes} resumes, in {time.monotonic() - began:.0f} s: none was lost or changed, no "
        "device held too much, and no page or process is left over"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--step-ms", type=float, default=10, help="0 runs steps at full speed")
    options, _ = parser.parse_known_args()  # `make chaos` gives both runs the same flags.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("elasticllm").setLevel("INFO")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder), options))


if __name__ == "__main__":
    main()
