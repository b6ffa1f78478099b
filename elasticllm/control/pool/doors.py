"""The members' doors, when requests come through gateways in other processes.

What a gateway reports is a moment old. So a model sleeps only after every gateway has confirmed
that it holds the model's new requests, and has none with a leader.
"""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from elasticllm.core.errors import ElasticLLMError
from elasticllm.core.pool.orders import DoorOrder, DoorsOrder, DoorsState, DoorState
from elasticllm.core.spec import Problem
from elasticllm.core.stats import ModelInfo
from elasticllm.rpc.pool import DoorsConnection

logger = logging.getLogger(__name__)

TIMEOUT_S = 3.0
RETRY_S = 0.3
ABSENT_AFTER_S = 8.0  # After this much silence, a gateway's requests no longer count.


class _Link:
    """The line to one gateway. It repeats the order in force, and so hears of each change."""

    def __init__(self, connection: DoorsConnection, doors: "Doors") -> None:
        self.order = DoorsOrder()  # the last one that the gateway has confirmed
        self.states: dict[str, DoorState] = {}
        self.closed: set[str] = set()
        self.heard_at = time.monotonic()
        self.has_tried = False
        self.changed = asyncio.Event()
        self._connection, self._doors = connection, doors
        self.task = asyncio.create_task(self._run())

    @property
    def is_present(self) -> bool:
        return time.monotonic() - self.heard_at < ABSENT_AFTER_S

    async def _run(self) -> None:
        try:
            while True:
                try:
                    await self._exchange()
                except ElasticLLMError as error:
                    logger.debug("a gateway does not answer: %s", error)
                    self.has_tried = True
                    await asyncio.sleep(RETRY_S)
        finally:
            await self._connection.close()

    async def _exchange(self) -> None:
        self.changed.clear()
        order = self._doors.order
        is_repeat = order.version == self.order.version
        sent = DoorsOrder(version=order.version, is_repeat=True) if is_repeat else order
        call = asyncio.create_task(self._connection.exchange(sent, TIMEOUT_S))
        news = asyncio.create_task(self.changed.wait())
        try:
            # Only a repeat is cut short, or orders that change fast would never be confirmed.
            await asyncio.wait([call, news][: 1 + is_repeat], return_when=asyncio.FIRST_COMPLETED)
        finally:
            news.cancel()
            call.cancel()
        if call.done():
            self._note(order, call.result())

    def _note(self, order: DoorsOrder, answer: DoorsState) -> None:
        earlier = self.order, self.states
        self.order = order if answer.version == order.version else DoorsOrder()
        self.states = {state.name: state for state in answer.doors}
        self.closed = {door.name for door in self.order.doors if not door.is_open}
        self.heard_at, self.has_tried = time.monotonic(), True
        is_urgent = self.order is not earlier[0]
        for name, state in self.states.items():
            before = earlier[1].get(name)
            is_urgent |= state.held > (before.held if before else 0)
            if before and state.used_at != before.used_at and name in self._doors.all:
                self._doors.all[name].used_at = time.time()
        if is_urgent:
            self._doors.on_change()


class RemoteDoor:
    """A `Door` that stands for all gateways."""

    def __init__(self, name: str, links: Mapping[str, _Link]) -> None:
        self.used_at = 0.0
        self.expected: ModelInfo | None = None
        self.document, self.target_tpot_s = "", 0.0
        self._is_recalled = False
        self._name, self._links = name, links
        self._is_open, self._waits, self._refusal, self._changes = True, "", "", 0

    @property
    def held(self) -> int:
        return sum(state.held for state in self._states())

    @property
    def sent(self) -> int:
        return sum(state.sent for state in self._states())

    @property
    def lead_s(self) -> float:
        now = time.monotonic()
        leads = (
            state.lead_s - (now - link.heard_at)
            for link in self._links.values()
            if link.is_present and (state := link.states.get(self._name))
            if state.held or state.sent
        )
        return max(0.0, min(leads, default=0.0))

    @property
    def problem(self) -> Problem | None:
        return next((state.problem for state in self._states() if state.problem), None)

    @property
    def is_shut(self) -> bool:
        links = (link for link in self._links.values() if link.is_present)
        is_confirmed = all(self._name in link.closed for link in links)
        return is_confirmed and not (self._is_open or self.sent)

    def set_open(self, is_open: bool, waits: str) -> None:
        self._is_open, self._waits, self._refusal = is_open, waits, ""
        self._is_recalled = False

    def recall(self) -> None:
        self._is_recalled = True

    def refuse_held(self, error: ElasticLLMError) -> None:
        self._refusal = str(error)

    def notice(self, address: str | None = None) -> None:
        self._changes += 1

    def order(self, addresses: Collection[str], *, is_leaving: bool) -> DoorOrder:
        return DoorOrder(
            name=self._name,
            document=self.document,
            addresses=tuple(sorted(addresses)),
            is_open=self._is_open,
            is_leaving=is_leaving,
            waits=self._waits,
            refusal=self._refusal,
            expected=self.expected,
            changes=self._changes,
            is_recalled=self._is_recalled,
            target_tpot_s=self.target_tpot_s,
        )

    def _states(self) -> list[DoorState]:
        states = (link.states.get(self._name) for link in self._links.values() if link.is_present)
        return list(filter(None, states))


class Doors:
    def __init__(self, token: str, on_change: Callable[[], None]) -> None:
        self.all: dict[str, RemoteDoor] = {}
        self.order = DoorsOrder()  # With no version, it only asks.
        self.on_change = on_change
        self._token = token
        self._links: dict[str, _Link] = {}
        self._status: Mapping[str, Any] = {}

    @property
    def has_heard_all(self) -> bool:
        return all(link.has_tried for link in self._links.values())

    def open(self, name: str) -> RemoteDoor:
        return self.all.setdefault(name, RemoteDoor(name, self._links))

    def connect(self, addresses: Collection[str]) -> None:
        for address in self._links.keys() - addresses:
            self._links.pop(address).task.cancel()
        for address in set(addresses) - self._links.keys():
            self._links[address] = _Link(DoorsConnection(address, self._token), self)

    def publish(self, doors: tuple[DoorOrder, ...], status: Mapping[str, Any]) -> None:
        if (doors, status) != (self.order.doors, self._status):
            version, self._status = secrets.token_hex(8), status
            self.order = DoorsOrder(version=version, doors=doors, status=json.dumps(status))
            for link in self._links.values():
                link.changed.set()

    async def close(self) -> None:
        tasks = [link.task for link in self._links.values()]
        self.connect(())
        await asyncio.gather(*tasks, return_exceptions=True)
