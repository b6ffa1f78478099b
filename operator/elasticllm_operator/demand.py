"""Asks gateways how many requests they hold for want of a group."""

import asyncio
from collections.abc import Sequence

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from elasticllm.rpc.channel import join_address

HELD_METRIC = "elasticllm:requests_held"
TIMEOUT = aiohttp.ClientTimeout(total=5)


async def held_requests(session: aiohttp.ClientSession, hosts: Sequence[str], port: int) -> int:
    urls = [f"http://{join_address(host, port)}/metrics" for host in hosts]
    return sum(await asyncio.gather(*(_held_by(session, url) for url in urls)))


async def _held_by(session: aiohttp.ClientSession, url: str) -> int:
    try:
        async with session.get(url, timeout=TIMEOUT) as response:
            text = await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return 0  # it is starting or stopping, and is asked again in a moment
    ours = "\n".join(line for line in text.splitlines() if line.startswith(HELD_METRIC))
    families = text_string_to_metric_families(ours)
    return int(sum(sample.value for family in families for sample in family.samples))
