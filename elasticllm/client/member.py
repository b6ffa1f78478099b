"""The client of one member of a pool. It holds requests while the model is parked or cold."""

import asyncio
import copy
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from elasticllm.client.client import Client
from elasticllm.client.defaults import SamplingDefaults
from elasticllm.client.generation import Generation, Job
from elasticllm.client.model import Model
from elasticllm.client.sample import Sample
from elasticllm.client.status import describe
from elasticllm.core.errors import ElasticLLMError
from elasticllm.core.pool.lead import Progress, lead_of
from elasticllm.core.stats import ModelInfo


class MemberClient(Client):
    is_shut = True  # A controller in the same event loop knows of every request.

    def __init__(
        self,
        name: str,
        addresses: Callable[[], Collection[str]],
        token: str,
        on_demand: Callable[[], None],
        **options: Any,
    ) -> None:
        """`addresses` are the member's workers. `on_demand` is called when a request waits."""

        async def list_workers() -> Collection[str]:
            return addresses()

        super().__init__(list_workers, token, **options)
        # A process goes on to serve other members, so a layout that names it proves nothing.
        self.directory.is_ours = lambda address: address in addresses()
        self.directory.serves_us = lambda s: s.lodging is not None and s.lodging.member == name
        self.used_at = 0.0
        self.expected: ModelInfo | None = None
        self.target_tpot_s = 0.0
        self._on_demand = self.router.on_recalled = on_demand

    @property
    def sent(self) -> int:
        return len(self.router.placed)

    @property
    def lead_s(self) -> float:
        if self._model_waiters or not self.target_tpot_s:
            return 0.0
        requests = map(_progress, (*self.router.held, *self.router.placed))
        return lead_of(requests, self.target_tpot_s, time.monotonic())

    async def wait_for_model(self, timeout: float | None = None) -> Model:
        """A model that has served before needs no group for a prompt to be checked."""
        self.check_open()
        if self.model and self.model.info == self.expected:
            return self.model
        return await self._wait_for_group(timeout)

    async def _wait_for_group(self, timeout: float | None = None) -> Model:
        self.used_at = time.time()
        self._on_demand()
        return await super()._wait_for_group(timeout)

    def run(self, jobs: Sequence[Job], *, stream: bool) -> Generation:
        generation, self.used_at = super().run(jobs, stream=stream), time.time()
        if self.router.held:
            self._on_demand()
        return generation

    def set_open(self, is_open: bool, waits: str) -> None:
        was_closed, self.router.is_closed = self.router.is_closed, not is_open
        self.router.waits = waits
        if is_open and was_closed:
            # Paused streams have all their KV to compute again, and a new request must not wait
            # for that.
            if target_s := self.target_tpot_s:
                held = sorted(self.router.held, key=lambda each: _progress(each).due_at(target_s))
                self.router.held = dict.fromkeys(held)
            self.router.review()

    def recall(self) -> None:
        self.router.recall()

    def refuse_held(self, error: ElasticLLMError) -> None:
        self._fail_waiters(error)
        for sample in list(self.router.held):
            sample.fail(copy.copy(error))

    def notice(self, address: str | None = None) -> None:
        if address:
            self.directory.distrust(address)
        self.directory.hurry()

    async def describe(self, told: Mapping[str, Any]) -> dict[str, Any]:
        """Add a single model's status to what the pool has `told` of this member."""
        is_serving = told["state"] == "serving"
        if is_serving:
            await self.directory.refresh()
        asleep: dict[str, Any] = {} if is_serving else {"groups": [], "spares": []}
        return describe(self.directory) | dict(told) | {"held": self.held} | asleep

    def use_defaults(self, defaults: SamplingDefaults) -> None:
        self._defaults = defaults
        for model in self._models.values():
            model.sampling_defaults = defaults.for_checkpoint(
                model.info.generation_config, is_released_family=model.is_released_family
            )


def _progress(sample: Sample) -> Progress:
    return Progress(len(sample.tokens), sample.first_token_at or 0, sample.last_token_at or 0)


async def complete_status(
    told: Mapping[str, Any], clients: Mapping[str, MemberClient]
) -> dict[str, Any]:
    """Return a pool's status, from what its controller has `told` and what the clients see."""
    models = told["models"]
    described = [clients[each["name"]].describe(each) for each in models.values()]
    return {**told, "models": dict(zip(models, await asyncio.gather(*described), strict=True))}
