"""The controller's fleet, made of pods."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from math import ceil

from elasticllm.core.errors import NotFoundError
from elasticllm.core.fleet import FleetWorker
from elasticllm.rpc.channel import WORKER_PORT, join_address
from elasticllm_operator import health
from elasticllm_operator.api import Api, new_object
from elasticllm_operator.health import Node
from elasticllm_operator.merge import merge
from elasticllm_operator.placement import beside, first_pods
from elasticllm_operator.podcache import PodCache
from elasticllm_operator.pods import ZONE_LABEL, Installation, worker_template
from elasticllm_operator.resource import GROUP, Json, Resource, digest

TEMPLATE_LABEL = f"{GROUP}/template"
WORKERS_LABEL = f"{GROUP}/workers"
# Not 0, which would hand the GPU to the next pod before this one's process has ended.
STOP_GRACE_S = 1


class PodFleet:
    """Implements `elasticllm.core.fleet.Fleet`. A unit is a pod. Call `configure` first."""

    def __init__(
        self, api: Api, installation: Installation, pods: PodCache, nodes: Mapping[str, Node]
    ) -> None:
        self._api = api
        self._installation = installation
        self._pods = pods
        self._nodes = nodes

    def configure(self, resource: Resource) -> None:
        """Make later pods for this spec. If it is refused, the previous one stays."""
        pod = worker_template(resource, self._installation)
        options = asdict(resource.engine_options())
        # An option that a later release adds, and that nobody sets, must not start a rollout.
        given = {name: value for name, value in options.items() if value is not None}
        self.template = digest([pod, given])
        self.unit_size = resource.workers_per_pod
        self._resource, self._pod = resource, pod

    async def list(self) -> Sequence[FleetWorker]:
        return [worker for pod in self._worker_pods().values() for worker in self._workers(pod)]

    async def start(self, units: int, *, near: Sequence[str] = ()) -> None:
        neighbours = [
            pod
            for name, pod in self._worker_pods().items()
            if name in near and pod["metadata"]["labels"][TEMPLATE_LABEL] == self.template
        ]
        if neighbours:
            pods = [beside(self._pod, neighbours[0], self._node(neighbours[0]))] * units
        else:
            group_size = ceil(self._resource.spec["tensorParallel"]["min"] / self.unit_size)
            pods = first_pods(self._pod, units, group_size, self._nodes.values())
        labels = {TEMPLATE_LABEL: self.template, WORKERS_LABEL: str(self.unit_size)}
        for pod in pods:
            metadata = self._resource.child_metadata(f"-worker-{secrets.token_hex(3)}", "worker")
            metadata = merge(merge(pod["metadata"], metadata), {"labels": labels})
            self._pods.update(await self._api.create(new_object("Pod", metadata, spec=pod["spec"])))

    async def stop(self, units: Sequence[str]) -> None:
        for name, pod in self._worker_pods().items():
            if name in units:
                with suppress(NotFoundError):
                    namespace = self._resource.namespace
                    await self._api.delete("Pod", namespace, name, grace_s=STOP_GRACE_S)
                self._pods.remove(pod)

    def _worker_pods(self) -> dict[str, Json]:
        """Less those that were stopped, by an earlier operator too, and linger on a dead node."""
        return {
            pod["metadata"]["name"]: pod
            for pod in self._pods.of("worker")
            if self._resource.owns(pod)
            and pod["metadata"].get("deletionGracePeriodSeconds") != STOP_GRACE_S
        }

    def _node(self, pod: Json) -> Node:
        return self._nodes.get(pod["spec"].get("nodeName", ""), Node({}))

    def _workers(self, pod: Json) -> Sequence[FleetWorker]:
        metadata, node, host = pod["metadata"], self._node(pod), health.host(pod)
        count = int(metadata["labels"][WORKERS_LABEL])
        return [
            FleetWorker(
                name=metadata["name"] if count == 1 else f"{metadata['name']}/{index}",
                unit=metadata["name"],
                created_at=datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
                address=join_address(host, WORKER_PORT + index) if host else None,
                node=pod["spec"].get("nodeName", ""),
                zone=node.labels.get(ZONE_LABEL, ""),
                template=metadata["labels"][TEMPLATE_LABEL],
                leaving=health.is_leaving(pod, node),
                ended=health.has_ended(pod),
                problem=health.problem(pod),
            )
            for index in range(count)
        ]
