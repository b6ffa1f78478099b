"""A pool's gateway on a cluster. The operator tells it the members, and hears of their requests.

With no operator it goes on as it was last told, so the members that serve are not disturbed.
"""

import asyncio
import json
from typing import Any

import grpc

from elasticllm.client.member import MemberClient, complete_status
from elasticllm.core.errors import UnavailableError
from elasticllm.core.pool.orders import DoorOrder, DoorsOrder, DoorsState, DoorState
from elasticllm.core.spec import Problem
from elasticllm.gateway.members import Members
from elasticllm.gateway.options import GatewayOptions
from elasticllm.gateway.pool import PoolFront
from elasticllm.rpc.codec import decode, encode
from elasticllm.rpc.polling import wait_at_most
from elasticllm.rpc.pool import check_caller, doors_key
from elasticllm_proto.v1 import pool_pb2 as pb
from elasticllm_proto.v1.pool_pb2_grpc import DoorsServicer

REPORT_S = 0.25


class DoorsService(DoorsServicer):
    def __init__(self, options: GatewayOptions, token: str) -> None:
        self._options, self._token, self._key = options, token, doors_key(token)
        self._members = Members(options)
        self._clients: dict[str, MemberClient] = {}
        self._orders: dict[str, DoorOrder] = {}
        self._problems: dict[str, Problem | None] = {}
        self._version = ""
        self._told: dict[str, Any] = {}  # the operator's part of the status
        self._demand = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()
        self.front = PoolFront(
            options,
            members=lambda: self._members.routes,
            holdings=self._holdings,
            status=self._status,
        )
        self.front.is_healthy = False  # Until it knows the members, it would answer with 404s.

    async def Exchange(
        self, request: pb.DoorsOrder, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.DoorsState:
        await check_caller(context, self._key)
        if not request.is_repeat:
            self._obey(decode(request, DoorsOrder))
        elif request.version == self._version or not request.version:
            await wait_at_most(self._demand, REPORT_S)
        self._demand.clear()
        for name, order in self._orders.items():
            if order.refusal:
                self._clients[name].refuse_held(UnavailableError(order.refusal))
        states = (
            DoorState(
                name=name,
                held=client.held,
                sent=client.sent,
                used_at=client.used_at,
                lead_s=client.lead_s,
                problem=self._problems[name],
            )
            for name, client in self._clients.items()
        )
        return encode(DoorsState(version=self._version, doors=tuple(states)), pb.DoorsState)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(each.close() for each in self._clients.values()))

    def _obey(self, order: DoorsOrder) -> None:
        earlier, self._orders = self._orders, {door.name: door for door in order.doors}
        for name in earlier.keys() - self._orders.keys():
            del self._problems[name]
            self._closing.add(task := asyncio.create_task(self._clients.pop(name).close()))
            task.add_done_callback(self._closing.discard)
        staying = [door.name for door in order.doors if not door.is_leaving]
        self._members.route(staying)
        # A change to one member may free the name that another was refused for.
        is_edited = _specs(earlier) != _specs(self._orders)
        for name, door in self._orders.items():
            client, before = self._client(name), earlier.get(name)
            if is_edited and not door.is_leaving:
                document = json.loads(door.document)
                self._problems[name] = self._members.welcome(name, document, client)
            client.expected, client.target_tpot_s = door.expected, door.target_tpot_s
            for address in set(before.addresses if before else ()).difference(door.addresses):
                client.notice(address)
            if not before or (before.changes, before.is_open) != (door.changes, door.is_open):
                client.notice()
            client.set_open(door.is_open, door.waits)
            if door.is_recalled:
                client.recall()
        self._members.route(staying)
        self._version, self._told = order.version, json.loads(order.status)
        self.front.is_healthy = True

    def _client(self, name: str) -> MemberClient:
        if name not in self._clients:
            self._problems[name] = None
            self._clients[name] = MemberClient(
                name,
                lambda: self._orders[name].addresses if name in self._orders else (),
                self._token,
                self._demand.set,
                **self._options.client_options,
            )
            self._clients[name].directory.start()
        return self._clients[name]

    def _holdings(self) -> dict[str, tuple[str, int]]:
        models = self._told.get("models", {})
        return {name: (each["state"], len(each["devices"])) for name, each in models.items()}

    async def _status(self) -> dict[str, Any]:
        if not self._told:
            raise UnavailableError("the operator has not reached this gateway yet")
        status = await complete_status(self._told, self._clients)
        return self._members.add_adapters(status) | {"file_problem": None}


def _specs(orders: dict[str, DoorOrder]) -> dict[str, str]:
    return {name: door.document for name, door in orders.items() if not door.is_leaving}
