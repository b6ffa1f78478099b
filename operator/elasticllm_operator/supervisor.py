"""The task that looks after one resource: its controller, the objects around it, and its status.

It remembers nothing that it cannot read back from the API and the workers, so the operator may
be killed at any point.
"""

import asyncio
import logging
import random
import time
from collections.abc import Mapping

import aiohttp

from elasticllm.control.controller import Controller
from elasticllm.core.errors import (
    AlreadyExistsError,
    ElasticLLMError,
    InvalidArgumentError,
    UnavailableError,
)
from elasticllm.core.spec import Problem, Status
from elasticllm_operator import children, health
from elasticllm_operator.api import Api
from elasticllm_operator.demand import held_requests
from elasticllm_operator.fleet import PodFleet
from elasticllm_operator.objects import standing_objects
from elasticllm_operator.podcache import PodCache
from elasticllm_operator.pods import GATEWAY_PORT, Installation
from elasticllm_operator.reasons import KubeReason
from elasticllm_operator.reporter import Reporter, wait_at_most
from elasticllm_operator.resource import KIND, NAME_LABEL, Json, Resource
from elasticllm_operator.status import build_status, pinned_revision, with_problem

logger = logging.getLogger(__name__)

RESYNC_S = 60.0
DEMAND_INTERVAL_S = 1.0
_REASONS = {
    InvalidArgumentError: KubeReason.INVALID_SPEC,
    AlreadyExistsError: KubeReason.NAME_TAKEN,
}


class _Deleted(Exception):
    """The resource went while the watch was broken, or is about to go with its namespace."""


class Supervisor:
    """Works from its creation until `task` is cancelled, or the resource is found to be gone."""

    def __init__(
        self,
        api: Api,
        resource: Resource,
        installation: Installation,
        nodes: Mapping[str, health.Node],
    ) -> None:
        self.resource = resource  # the newest
        self._api = api
        self._installation = installation
        self._pods = PodCache()
        self._fleet = PodFleet(api, installation, self._pods, nodes)
        self._reporter = Reporter(api, resource, self._build_status)
        self._edited = asyncio.Event()
        self._token: str | None = None
        self._controller: Controller | None = None
        self._accepted = resource  # the one that the controller has
        self._observed: tuple[Resource, Status] | None = None  # its last word, and about which
        self._problem: Problem | None = None
        self.task = asyncio.create_task(self._run())

    def update(self, resource: Resource) -> None:
        if resource.generation > self.resource.generation:
            self.resource = resource
            self._edited.set()

    def note_pod(self, pod: Json, *, gone: bool) -> None:
        before = self._is_losing_a_worker()
        (self._pods.remove if gone else self._pods.update)(pod)
        if self._is_losing_a_worker() and not before:
            self._edited.set()
        self.wake()

    def wake(self) -> None:
        self._reporter.wake()
        if self._controller:
            self._controller.wake()

    async def _run(self) -> None:
        exists = True
        while exists:
            self._controller = None
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._reporter.run())
                    await self._keep_in_sync(tasks)
            except* _Deleted:
                exists = False
            except* Exception:
                logger.exception("%s: starting over after an error", self.resource)
                await asyncio.sleep(10)

    async def _keep_in_sync(self, tasks: asyncio.TaskGroup) -> None:
        retry_s = 1.0
        while True:
            self._edited.clear()
            try:
                await self._sync(tasks)
            except ElasticLLMError as error:
                await self._note_failure(error)
                delay_s = retry_s = min(2 * retry_s, RESYNC_S)
            else:
                self._problem, delay_s, retry_s = None, RESYNC_S, 1.0
            self.wake()
            await wait_at_most(self._edited, delay_s * random.uniform(0.8, 1.2))

    async def _sync(self, tasks: asyncio.TaskGroup) -> None:
        await self._catch_up()
        resource = self.resource
        token = self._token = await children.ensure_token(self._api, resource, self._token)
        ca = None if self._controller else await children.read_ca(self._api, resource)
        self._configure_controller(resource, token, ca, tasks)
        for wanted in standing_objects(resource, self._installation, token):
            await children.ensure(self._api, resource, wanted)

    async def _catch_up(self) -> None:
        """Read what the watches tell too, because one that starts again omits deletions."""
        known = self.resource
        body = await self._api.get(KIND, known.namespace, known.name)
        if body is None or Resource(body).uid != known.uid:
            raise _Deleted
        self.update(Resource(body))
        selector = f"{NAME_LABEL}={known.child_name()}"
        self._pods.replace(await self._api.list("Pod", known.namespace, selector))
        # A namespace's other objects are deleted only after its pods. Those would wait out their
        # grace for replacements that it refuses, but workers that nobody polls leave when idle.
        if self._is_losing_a_worker() and await self._api.is_ending(known.namespace):
            logger.info("%s: its namespace is being deleted", known)
            raise _Deleted

    def _is_losing_a_worker(self) -> bool:
        return any("deletionTimestamp" in pod["metadata"] for pod in self._pods.of("worker"))

    def _configure_controller(
        self, resource: Resource, token: str, ca: bytes | None, tasks: asyncio.TaskGroup
    ) -> None:
        if self._controller and resource is self._accepted:
            return
        spec = resource.controller_spec()
        self._fleet.configure(resource)
        self._accepted = resource
        if self._controller:
            self._controller.update(spec)
            return
        self._controller = Controller(
            spec,
            self._fleet,
            token=token,
            ca=ca,
            on_status=self._note_status,
            on_event=self._reporter.add_event,
            revision=pinned_revision(resource, self._reporter.status),
        )
        tasks.create_task(self._controller.run())
        tasks.create_task(self._relay_demand(self._controller))

    async def _relay_demand(self, controller: Controller) -> None:
        async with aiohttp.ClientSession() as session:
            while True:
                await asyncio.sleep(DEMAND_INTERVAL_S)
                held = 0
                if (
                    self._accepted.scales_to_zero
                    and self._observed
                    and not self._observed[1].groups
                ):
                    hosts = list(filter(None, map(health.host, self._pods.of("gateway"))))
                    held = await held_requests(session, hosts, GATEWAY_PORT)
                controller.note_demand(held)

    async def _note_status(self, status: Status) -> None:
        self._observed = self._accepted, status
        self._reporter.wake()

    async def _note_failure(self, error: ElasticLLMError) -> None:
        if isinstance(error, UnavailableError):
            logger.warning("%s: %s", self.resource, error)
            return
        problem = _REASONS.get(type(error), KubeReason.OBJECT_REFUSED).because(str(error))
        if problem != self._problem:
            self._problem = problem
            await self._reporter.add_event(problem.reason, problem.message, True)

    async def _build_status(self, previous: Json) -> Json:
        if self._observed is None and previous:  # after a restart, the workers may well be serving
            return with_problem(self.resource, self._problem, previous, time.time())
        resource, observed = self._observed or (self.resource, Status())
        return build_status(
            self.resource if self._problem else resource,
            observed,
            workers=await self._fleet.list() if self._observed else (),
            template=self._fleet.template if self._observed else "",
            gateways=self._pods.of("gateway"),
            own_problem=self._problem,
            previous=previous,
            now=time.time(),
        )
