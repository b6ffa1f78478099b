"""Connects kopf's watches to one supervisor for each resource.

Only event handlers are used. kopf's timers, daemons and change handlers would write a finalizer
or their progress into the resource, and a finalizer blocks its deletion once the operator is gone.
"""

import asyncio
from typing import Any

import kopf
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.config.incluster_config import load_incluster_config

from elasticllm.rpc.channel import join_address
from elasticllm_operator.api import Api
from elasticllm_operator.health import Node
from elasticllm_operator.pods import Installation
from elasticllm_operator.resource import GROUP, KIND, NAME_LABEL, PLURAL, VERSION, Json, Resource
from elasticllm_operator.supervisor import Supervisor

HEALTH_PORT = 8080


class Dispatcher:
    """No handler waits for anything, so a stuck resource delays no other."""

    def __init__(self, api: Api, installation: Installation) -> None:
        self._api = api
        self._installation = installation
        self._nodes: dict[str, Node] = {}
        self._running: dict[tuple[str, str], tuple[Supervisor, asyncio.Task[None]]] = {}

    async def on_resource(self, event: Any, **_: Any) -> None:
        resource = Resource(event["object"])
        key = (resource.namespace, resource.child_name())
        supervisor, task = self._running.get(key, (None, None))
        deleted = event["type"] == "DELETED" or "deletionTimestamp" in resource.body["metadata"]
        if supervisor and task:
            is_same = supervisor.resource.uid == resource.uid
            if is_same and not deleted:
                supervisor.update(resource)
                return
            if is_same or not deleted:  # it is gone, or its name has a new owner
                task.cancel()
                del self._running[key]
        if not deleted:
            supervisor = Supervisor(self._api, resource, self._installation, self._nodes)
            self._running[key] = supervisor, asyncio.create_task(supervisor.run())

    async def on_pod(self, event: Any, **_: Any) -> None:
        pod: Json = event["object"]
        key = (pod["metadata"]["namespace"], pod["metadata"]["labels"][NAME_LABEL])
        if key in self._running:  # a supervisor that starts later lists its pods
            supervisor, _task = self._running[key]
            supervisor.note_pod(pod, gone=event["type"] == "DELETED")

    async def on_node(self, event: Any, **_: Any) -> None:
        name, node = event["object"]["metadata"]["name"], Node.read(event["object"])
        if event["type"] == "DELETED":
            self._nodes.pop(name, None)
        elif self._nodes.get(name) != node:
            self._nodes[name] = node
            for supervisor, _task in self._running.values():
                supervisor.wake()

    async def close(self, **_: Any) -> None:
        tasks = [task for _supervisor, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to list CRDs and namespaces
    settings.watching.label_selectors["v1", "pods"] = NAME_LABEL
    return settings


async def run(installation: Installation, *, namespace: str | None, health_host: str) -> None:
    """Run in a pod until SIGTERM, for one namespace or for all."""
    load_incluster_config()  # type: ignore[no-untyped-call]
    async with ApiClient() as client:
        api = Api(client)
        await api.list(KIND, namespace)  # without the CRD, kopf would wait for ever in silence
        dispatcher, registry = Dispatcher(api, installation), kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.cleanup(registry=registry)(dispatcher.close)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(dispatcher.on_resource)
        kopf.on.event("v1", "pods", registry=registry)(dispatcher.on_pod)
        kopf.on.event("v1", "nodes", registry=registry)(dispatcher.on_node)
        await kopf.operator(
            registry=registry,
            settings=_settings(),
            standalone=True,
            clusterwide=namespace is None,
            namespaces=[namespace] if namespace else [],
            liveness_endpoint=f"http://{join_address(health_host, HEALTH_PORT)}/healthz",
        )
