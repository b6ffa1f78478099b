"""What the operator costs with many resources, and how soon it reacts. About six minutes:

    hack/test-cluster.sh --run .venv/bin/python -m benchmarks.operator_load

The operator and the API server are real. For the many resources, no scheduler takes the pods: this
script reports them as running, and answers as their workers within the test cluster's network.
"""

import asyncio
import itertools
import json
import os
import ssl
import sys
import time
from collections import defaultdict
from ipaddress import ip_network
from statistics import quantiles

import grpc
import httpx

from elasticllm.rpc.channel import SHARED_OPTIONS, WORKER_PORT
from elasticllm_operator.resource import API_VERSION, NAME_LABEL, PLURAL
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_proto.v1 import worker_pb2_grpc
from tests.cluster import cluster
from tests.cluster.served import Served, claim_models, has_a_spare, manifest
from tests.cluster.traffic import model_name, stream

RESOURCES = 100
IDLE_S = 90  # longer than the operator's resync
TURNS, SAMPLES_A_TURN = 10, 4
REACTIONS = 3
HANGS = ("GetStats", "LoadModel", "Reshape")
NAMESPACE = "load"
MODELS = f"/apis/{API_VERSION}/namespaces/{NAMESPACE}/{PLURAL}"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
MOCK_NET = ip_network("10.244.248.0/22")  # nodes route it to the namespace that this script runs in
UNSCHEDULED = {"podTemplate": {"spec": {"schedulerName": "nobody"}}}
SPEC = {"model": "m", "worker": UNSCHEDULED, "gateway": UNSCHEDULED | {"replicas": 1}}
MODEL = pb.ModelInfo(model_id="m", name="m", num_shards=1, block_size=16, kv_blocks_by_width=[64])


class MockWorker(worker_pb2_grpc.WorkerServicer):
    """Sets `arrived` when its group is formed, or at the call that it never answers."""

    def __init__(self, name, hangs_in, arrived):
        self._stats, self._hangs_in = pb.WorkerStats(worker_id=name), hangs_in
        self._arrived = arrived

    async def _enter(self, call):
        if call == self._hangs_in:
            self._arrived.set()
            await asyncio.Event().wait()

    async def GetStats(self, request, context):
        await self._enter("GetStats")
        return self._stats

    async def LoadModel(self, request, context):
        await self._enter("LoadModel")
        self._stats.model.CopyFrom(MODEL)
        self._stats.shards[:] = request.shards
        return self._stats

    async def SetMaxWidth(self, request, context):
        return self._stats

    async def Reshape(self, request, context):
        await self._enter("Reshape")
        self._stats.layout.CopyFrom(request.target)
        self._stats.highest_epoch = request.target.epoch
        self._stats.group.CopyFrom(pb.GroupStats(kv_blocks_total=64, max_width=1))
        self._arrived.set()
        return pb.ReshapeReport(to_width=1)


class MockModels:
    """Makes resources, and is their kubelet. It runs no kubectl, whose start would be timed too."""

    def __init__(self, api):
        self._api, self._hosts = api, map(str, MOCK_NET.hosts())
        self._names = (f"model-{index}" for index in itertools.count())
        self._hangs_in, self._arrived = {}, defaultdict(asyncio.Event)
        self._servers = []

    async def add(self, hangs_in=None):
        name = next(self._names)
        self._hangs_in[name] = hangs_in
        (await self._api.post(MODELS, json=manifest(NAMESPACE, name, SPEC))).raise_for_status()
        async with asyncio.timeout(cluster.DEADLINE_S):
            await self._arrived[name].wait()
        return name

    async def remove(self, name):
        (await self._api.delete(f"{MODELS}/{name}")).raise_for_status()

    async def count_serving(self):
        items = (await self._api.get(MODELS)).raise_for_status().json()["items"]
        conditions = (
            each for item in items for each in item.get("status", {}).get("conditions", ())
        )
        return sum(each["type"] == "Ready" and each["status"] == "True" for each in conditions)

    async def run_pods(self):
        try:
            async with self._api.stream("GET", PODS, params={"watch": 1}, timeout=None) as watch:
                async for line in watch.aiter_lines():
                    if (event := json.loads(line))["type"] == "ADDED":
                        await self._start(event["object"])
        finally:
            await asyncio.gather(*(server.stop(None) for server in self._servers))

    async def _start(self, pod):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        running = {"ready": True, "started": True, "state": {"running": {}}, "restartCount": 0}
        status = {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{key: container[key] for key in ("name", "image")} | running],
        }
        if container["name"] == "worker":
            owner = pod["metadata"]["labels"][NAME_LABEL]
            worker = MockWorker(name, self._hangs_in[owner], self._arrived[owner])
            status["podIP"] = await self._serve(worker)
        headers = {"Content-Type": "application/merge-patch+json"}
        path = f"{PODS}/{name}/status"
        reply = await self._api.patch(path, json={"status": status}, headers=headers)
        if reply.status_code != httpx.codes.NOT_FOUND:  # it went with its resource
            reply.raise_for_status()

    async def _serve(self, worker):
        host, server = next(self._hosts), grpc.aio.server(options=SHARED_OPTIONS)
        worker_pb2_grpc.add_WorkerServicer_to_server(worker, server)
        server.add_insecure_port(f"{host}:{WORKER_PORT}")
        await server.start()
        self._servers.append(server)
        return host


def open_api():
    pki = cluster.state_folder() / "pki"
    trust = ssl.create_default_context(cafile=pki / "ca.crt")
    trust.load_cert_chain(pki / "admin.crt", pki / "admin.key")
    url = f"https://{cluster.CONTROL_ADDRESS}:6443"
    return httpx.AsyncClient(base_url=url, verify=trust, timeout=60, trust_env=False)


async def measure_idle(models):
    for _ in range(RESOURCES):
        await models.add()
    async with asyncio.timeout(cluster.DEADLINE_S):
        while await models.count_serving() < RESOURCES:  # noqa: ASYNC110
            await asyncio.sleep(1)
    await asyncio.sleep(5)
    operator = cluster.operator_process()
    writes, cpu_s = len(cluster.operator_writes(NAMESPACE)), sum(operator.cpu_times()[:2])
    await asyncio.sleep(IDLE_S)
    cores = (sum(operator.cpu_times()[:2]) - cpu_s) / IDLE_S
    writes = len(cluster.operator_writes(NAMESPACE)) - writes
    print(f"{RESOURCES} idle resources for {IDLE_S} s: {cores:.2f} cores, {writes} API writes")
    print(f"resident memory: {operator.memory_info().rss / 1e6:.0f} MB")


async def measure_beside_stuck(models):
    """Both cases get three new neighbours, since making those is work that would be timed too."""
    cases = [("healthy", [None] * len(HANGS)), ("stuck", HANGS)]
    seconds = defaultdict(list)
    for _ in range(TURNS):
        cases.reverse()  # so that a drift in the machine's other load falls on both
        for case, hangs in cases:
            names = [await models.add(call) for call in hangs]
            for _ in range(SAMPLES_A_TURN):
                await asyncio.sleep(0.5)
                start = time.monotonic()
                names.append(await models.add())
                seconds[case].append(time.monotonic() - start)
            for name in names:
                await models.remove(name)
            await asyncio.sleep(2)  # for the garbage collector
    for case, times in sorted(seconds.items()):
        low, median, high = quantiles(times)
        print(
            f"beside {len(HANGS)} {case} resources, a new one has its group after {median:.2f} s "
            f"(median of {len(times)}; quartiles {low:.2f} and {high:.2f}, most {max(times):.2f})"
        )


async def measure_many():
    async with open_api() as api, asyncio.TaskGroup() as tasks:
        models = MockModels(api)
        kubelet = tasks.create_task(models.run_pods())
        await measure_idle(models)
        await measure_beside_stuck(models)
        kubelet.cancel()


def measure_reaction():
    """With real workers: from sending a request to the start of the reshape that it causes."""
    chat = Served("reaction")
    cluster.create_namespace(chat.namespace)
    claim_models(chat.namespace)
    chat.create_tiny(
        tensorParallel={"max": 2},
        spares=1,
        engine={"device": "cpu", "workerMemory": "52MiB"},
        autoscaling={"narrowAfterSeconds": 5},
    )
    for cause, prompt_share, output_share in (("too long", 1.05, 0.01), ("usage", 0.86, 0.13)):
        delays = [time_reaction(chat, prompt_share, output_share) for _ in range(REACTIONS)]
        times = ", ".join(f"{delay:.1f}" for delay in delays)
        print(f"with a spare, a reshape for {cause} starts after {times} s")
    cluster.delete_namespace(chat.namespace)


def time_reaction(chat, prompt_share, output_share):
    status = chat.settle([1], has_a_spare)
    url, tokens = status["url"], status["groups"][0]["cacheTokens"]
    name, sent_at = model_name(url), time.time()
    stream(url, name, int(output_share * tokens), prompt=[1] * int(prompt_share * tokens))
    chat.wait_until("width 2", lambda status: status["shape"] == [2])
    reshapes = httpx.get(f"{url}/status", trust_env=False).json()["reshapes"]
    starts = (each["finished_at"] - each["duration_s"] - sent_at for each in reshapes)
    return min(start for start in starts if start > 0)


if __name__ == "__main__":
    if "ELASTICLLM_TEST_MODELS" not in os.environ:
        sys.exit(__doc__)
    sys.stdout.reconfigure(line_buffering=True)
    cluster.create_namespace(cluster.SYSTEM)
    cluster.install_chart()
    measure_reaction()
    cluster.create_namespace(NAMESPACE)
    cluster.run("ip", "route", "replace", "local", MOCK_NET, "dev", "lo")
    try:
        asyncio.run(measure_many())
    finally:
        cluster.kubectl("delete", "namespace", NAMESPACE, "--wait=false")
