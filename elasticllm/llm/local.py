"""Workers on this machine with a client of them: what `LLM` and `elasticllm serve` both run."""

import asyncio
from collections.abc import Sequence
from typing import Any

from elasticllm.client.client import Client
from elasticllm.client.tokenizer import FETCH_TIMEOUT_S, import_auto_tokenizer
from elasticllm.control.local import LocalDeployment
from elasticllm.core.checks import check_int
from elasticllm.core.spec import Spec
from elasticllm.core.stats import ReshapeReport


class LocalModel:
    def __init__(
        self,
        spec: Spec,
        devices: Sequence[int] | None,
        *,
        skip_tokenizer_init: bool,
        **client_options: Any,
    ) -> None:
        self.deployment = LocalDeployment(spec, devices=devices)
        self.client = Client(
            self.deployment.addresses,
            self.deployment.token,
            skip_tokenizer_init=skip_tokenizer_init,
            one_model=True,
            **client_options,
        )
        self._skip_tokenizer_init = skip_tokenizer_init

    async def start(self) -> None:
        """Return once requests can be served. A failure leaves nothing behind."""
        try:
            if not self._skip_tokenizer_init:
                asyncio.get_running_loop().run_in_executor(None, import_auto_tokenizer)
            await self.deployment.start()
            await self.client.start()
            await self.client.wait_for_model(FETCH_TIMEOUT_S)
        except BaseException:
            await self.close()
            raise

    async def reshape(self, to: int | Sequence[int]) -> ReshapeReport:
        if not isinstance(to, list | tuple):
            check_int("tensor_parallel_size", to, 1)
        self.client.check_open()
        report = await self.deployment.reshape(to)
        await self.client.directory.refresh()  # the next request is checked against the new cache
        return report

    async def status(self) -> dict[str, Any]:
        return await self.client.status() | {"decision": self.deployment.status.last_decision}

    async def close(self) -> None:
        try:
            await self.client.close()
        finally:
            await self.deployment.close()
