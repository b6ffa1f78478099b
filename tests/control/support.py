"""A real deployment with a real client, and ways to look at its processes."""

from contextlib import asynccontextmanager
from functools import partial

import psutil

from elasticllm.client.client import Client
from elasticllm.control.local import LocalDeployment
from elasticllm.core.options import EngineOptions
from elasticllm.core.request import SamplingParams
from elasticllm.core.spec import Spec
from elasticllm.rpc.connection import WorkerConnection
from tests.support import mock_worker

until = partial(mock_worker.until, seconds=120)  # long enough for workers to start


def tiny_spec(model, worker_memory="16MiB", **fields):
    engine = EngineOptions(model=model, device="cpu", worker_memory=worker_memory)
    return Spec(engine=engine, **fields)


def shape(status):
    return [group.layout.width for group in status.groups]


def children():
    """Other tests' fixtures may keep workers too, so compare with what was there before."""
    return {child.pid for child in psutil.Process().children()}


async def process_at(address, token):
    connection = WorkerConnection(address, token)
    try:
        return psutil.Process((await connection.stats(timeout=60)).pid)
    finally:
        await connection.close()


@asynccontextmanager
async def serving(spec):
    before, deployment = children(), LocalDeployment(spec)
    client = Client(deployment.addresses, deployment.token, skip_tokenizer_init=True)
    await deployment.start()
    try:
        await client.start()
        yield deployment, client
    finally:
        await client.close()
        await deployment.close()
    assert children() <= before


async def generate(client, prompt, count, after_first_token=lambda: None):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    job = await client.prepare({"prompt_token_ids": prompt}, params, "request")
    with client.run([job], stream=True) as news:
        await anext(news)
        after_first_token()
        async for _ in news:
            pass
    return list(job.output().outputs[0].token_ids)
