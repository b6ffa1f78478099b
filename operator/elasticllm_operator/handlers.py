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
        self._supervisors: dict[tuple[str, str], Supervisor] = {}

    async def on_resource(self, event: Any, **_: Any) -> None:
        resource = Resource(event["object"])
        key = (resource.namespace, resource.child_name())
        present = self._supervisors.get(key)
        is_known = present is not None and present.resource.uid == resource.uid
        if event["type"] == "DELETED" or "deletionTimestamp" in resource.body["metadata"]:
            if is_known:
                self._supervisors.pop(key).task.cancel()
        elif present and is_known:
            present.update(resource)
        else:
            if present:  # an earlier resource of this name
                present.task.cancel()
            self._supervisors[key] = Supervisor(
                self._api, resource, self._installation, self._nodes
            )

    async def on_pod(self, event: Any, **_: Any) -> None:
        pod: Json = event["object"]
        key = (pod["metadata"]["namespace"], pod["metadata"]["labels"][NAME_LABEL])
        if supervisor := self._supervisors.get(key):  # one that starts later lists its pods
            supervisor.note_pod(pod, gone=event["type"] == "DELETED")

    async def on_node(self, event: Any, **_: Any) -> None:
        name, node = event["object"]["metadata"]["name"], Node.read(event["object"])
        if event["type"] == "DELETED":
            self._nodes.pop(name, None)
        elif self._nodes.get(name) != node:
            self._nodes[name] = node
            for supervisor in self._supervisors.values():
                supervisor.wake()

    async def close(self, **_: Any) -> None:
        tasks = [supervisor.task for supervisor in self._supervisors.values()]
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
