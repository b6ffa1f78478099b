"""What the operator costs with many resources, and how soon it reacts. About six minutes:

    hack/test-cluster.sh --run .venv/bin/python -m benchmarks.operator_load

The operator and the API server are real. For the many resources, no scheduler takes the pods: this
script reports them as running, and answers as their workers within the test cluster's network.
"""

import asyncio
import itertools
import json
import os
import statistics
import sys
import time
from contextlib import suppress

import grpc
import httpx

from elasticllm.rpc.channel import SHARED_OPTIONS, WORKER_PORT
from elasticllm_operator.resource import NAME_LABEL
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_proto.v1 import worker_pb2_grpc
from tests.cluster import cluster
from tests.cluster.served import Served, claim_models, manifest
from tests.cluster.traffic import model_name, stream

RESOURCES = 100
IDLE_S = 90  # longer than the operator's resync
NAMESPACE = "load"
MOCK_NET = "10.244.250"  # nodes route it to the namespace that this script runs in
UNSCHEDULED = {"podTemplate": {"spec": {"schedulerName": "nobody"}}}
MODEL = pb.ModelInfo(model_id="m", name="m", num_shards=1, block_size=16, kv_blocks_by_width=[64])


class MockWorker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, name):
        self.stats = pb.WorkerStats(worker_id=name)
        self.is_stuck = name.startswith("stuck")
        self.started_at, self.formed_at = time.monotonic(), None

    async def GetStats(self, request, context):
        if self.is_stuck:
            await asyncio.Event().wait()
        return self.stats

    async def LoadModel(self, request, context):
        self.stats.model.CopyFrom(MODEL)
        self.stats.shards[:] = request.shards
        return self.stats

    async def SetMaxWidth(self, request, context):
        return self.stats

    async def Reshape(self, request, context):
        self.formed_at = time.monotonic()
        self.stats.layout.CopyFrom(request.target)
        self.stats.highest_epoch = request.target.epoch
        self.stats.group.CopyFrom(pb.GroupStats(kv_blocks_total=64, max_width=1))
        return pb.ReshapeReport(to_width=1)


async def kubectl(*args, stdin=None):
    return await asyncio.to_thread(cluster.kubectl, "-n", NAMESPACE, *args, stdin=stdin)


class MockKubelet:
    def __init__(self):
        self._hosts = (f"{MOCK_NET}.{index}" for index in range(1, 255))
        self._servers = []
        self.workers = {}  # by resource

    async def start_pending_pods(self):
        pending = await kubectl("get", "pods", "--field-selector=status.phase=Pending", "-ojson")
        for pod in json.loads(pending)["items"]:
            name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
            running = {"ready": True, "started": True, "state": {"running": {}}, "restartCount": 0}
            status = {
                "phase": "Running",
                "conditions": [{"type": "Ready", "status": "True"}],
                "containerStatuses": [{key: container[key] for key in ("name", "image")} | running],
            }
            if container["name"] == "worker":
                worker = self.workers[pod["metadata"]["labels"][NAME_LABEL]] = MockWorker(name)
                status["podIP"] = await self._serve(worker)
            patch = json.dumps({"status": status})
            with suppress(RuntimeError):  # it went with its resource
                await kubectl("patch", "pod", name, "--subresource=status", "-p", patch)

    async def close(self):
        for server in self._servers:
            await server.stop(None)

    async def _serve(self, worker):
        host, server = next(self._hosts), grpc.aio.server(options=SHARED_OPTIONS)
        worker_pb2_grpc.add_WorkerServicer_to_server(worker, server)
        server.add_insecure_port(f"{host}:{WORKER_PORT}")
        await server.start()
        self._servers.append(server)
        return host


async def create(names):
    spec = {"model": "m", "worker": UNSCHEDULED, "gateway": UNSCHEDULED | {"replicas": 1}}
    await asyncio.to_thread(cluster.apply, *(manifest(NAMESPACE, name, spec) for name in names))


async def serve(kubelet, names):
    await create(names)
    async with asyncio.timeout(300):
        while True:
            await kubelet.start_pending_pods()
            listing = await kubectl("get", "ellm", "--no-headers")
            rows = map(str.split, listing.splitlines())
            if set(names) <= {row[0] for row in rows if "Serving" in row}:
                return


async def measure_many():
    cluster.create_namespace(NAMESPACE)
    cluster.run("ip", "route", "replace", "local", f"{MOCK_NET}.0/24", "dev", "lo")
    kubelet, operator = MockKubelet(), cluster.operator_process()
    names = (f"model-{index}" for index in itertools.count())

    async def seconds_to_form():
        """From a new resource's worker starting to listen until its group is formed."""
        name = next(names)
        await serve(kubelet, [name])
        worker = kubelet.workers[name]
        return worker.formed_at - worker.started_at

    try:
        await serve(kubelet, list(itertools.islice(names, RESOURCES)))
        await asyncio.sleep(5)
        writes, cpu_s = len(cluster.operator_writes(NAMESPACE)), sum(operator.cpu_times()[:2])
        await asyncio.sleep(IDLE_S)
        cores = (sum(operator.cpu_times()[:2]) - cpu_s) / IDLE_S
        writes = len(cluster.operator_writes(NAMESPACE)) - writes
        print(f"{RESOURCES} idle resources for {IDLE_S} s: {cores:.2f} cores, {writes} API writes")
        print(f"resident memory: {operator.memory_info().rss / 1e6:.0f} MB")

        alone, beside = [], []
        for index in range(5):  # in turns, so that the machine's other load falls on both
            alone.append(await seconds_to_form())
            await create([stuck := f"stuck-{index}"])
            while stuck not in kubelet.workers:
                await kubelet.start_pending_pods()
            beside.append(await seconds_to_form())
            await kubectl("delete", "ellm", stuck)
        for case, times in (("alone", alone), ("beside a stuck resource", beside)):
            print(f"a new group forms {case} in {statistics.median(times):.2f} s (median of 5)")
    finally:
        await kubectl("delete", "namespace", NAMESPACE)
        await kubelet.close()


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
        status = chat.settle([1], lambda status: status["spares"] == 1)
        url, tokens = status["url"], status["groups"][0]["cacheTokens"]
        name, sent_at = model_name(url), time.time()
        stream(url, name, int(output_share * tokens), prompt=[1] * int(prompt_share * tokens))
        reshapes = httpx.get(f"{url}/status", trust_env=False).json()["reshapes"]
        starts = (each["finished_at"] - each["duration_s"] - sent_at for each in reshapes)
        delay_s = min(start for start in starts if start > 0)
        print(f"with a spare, a reshape for {cause} starts after {delay_s:.1f} s")
        time.sleep(2)
    cluster.kubectl("delete", "namespace", chat.namespace)


if __name__ == "__main__":
    if "ELASTICLLM_TEST_MODELS" not in os.environ:
        sys.exit(__doc__)
    cluster.create_namespace(cluster.SYSTEM)
    cluster.install_chart()
    asyncio.run(measure_many())
    measure_reaction()
