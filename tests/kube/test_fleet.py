import copy
from collections import Counter

import pytest

from elasticllm_operator.fleet import PodFleet
from elasticllm_operator.health import Node
from elasticllm_operator.placement import COHORT_LABEL
from elasticllm_operator.podcache import PodCache
from elasticllm_operator.resource import Resource
from tests.kube.fakes import INSTALLATION, FakeApi, pod, resource


class Scene:
    def __init__(self, api=None, owner=None):
        self.api, self.cache, self.nodes = api or FakeApi(), PodCache(), {}
        self.fleet = PodFleet(self.api, INSTALLATION, self.cache, self.nodes)
        self.fleet.configure(owner or resource())

    async def relist(self):
        self.cache.replace(await self.api.list("Pod", "team"))

    async def run_pods(self, node="n1", **status):
        for body in self.api.all("Pod"):
            body["spec"]["nodeName"] = node
            body["status"] = pod(state={"running": {}}, **status)["status"]
        await self.relist()

    async def units(self):
        return sorted({worker.unit for worker in await self.fleet.list()})


async def test_a_started_pod_is_listed_at_once_and_a_slow_listing_does_not_hide_it():
    scene = Scene()
    before = await scene.api.list("Pod", "team")
    await scene.fleet.start(2)
    scene.cache.replace(before)
    assert [worker.address for worker in await scene.fleet.list()] == [None, None]


async def test_a_stopped_pod_stays_away_whatever_the_watch_says_and_after_a_restart():
    scene = Scene()
    await scene.fleet.start(1)
    stale = copy.deepcopy(scene.api.all("Pod")[0])
    await scene.fleet.stop(await scene.units())
    for _ in range(4):
        scene.cache.update(copy.deepcopy(stale))
        await scene.relist()
        assert not await scene.units()
    restarted = Scene(scene.api)
    await restarted.relist()
    assert not await restarted.units()


async def test_a_deletion_that_the_watch_missed_is_found_by_listing():
    scene = Scene()
    await scene.fleet.start(1)
    scene.api.objects.clear()
    await scene.relist()
    assert not await scene.units()


async def test_an_evicted_pod_is_listed_as_leaving():
    scene = Scene()
    await scene.fleet.start(1)
    await scene.api.delete("Pod", "team", *await scene.units(), grace_s=1800)
    await scene.relist()
    assert [worker.leaving for worker in await scene.fleet.list()] == [True]


async def test_the_pods_of_an_earlier_resource_of_the_same_name_are_not_ours():
    scene = Scene()
    await scene.fleet.start(1)
    body = resource().body
    successor = Scene(scene.api, Resource(body | {"metadata": body["metadata"] | {"uid": "new"}}))
    await successor.relist()
    assert not await successor.units()


async def test_each_worker_of_a_pod_has_its_own_port_on_ipv6_too():
    scene = Scene(owner=resource(worker={"gpusPerPod": 2}))
    await scene.fleet.start(1)
    scene.fleet.configure(resource())
    await scene.run_pods(podIP="fd00::7")
    workers = await scene.fleet.list()
    assert [worker.address for worker in workers] == ["[fd00::7]:50051", "[fd00::7]:50052"]
    assert len({worker.name for worker in workers}) == 2
    assert len(await scene.units()) == 1


async def test_a_pod_is_drawn_to_its_neighbours_and_held_to_their_gpu_model():
    scene = Scene()
    scene.nodes["n1"] = Node({"nvidia.com/gpu.product": "H100"})
    await scene.fleet.start(1)
    await scene.run_pods()
    await scene.fleet.start(1, near=await scene.units())
    await scene.fleet.start(1)
    first, near, apart = scene.api.all("Pod")
    cohorts = [body["metadata"]["labels"][COHORT_LABEL] for body in (first, near, apart)]
    assert cohorts[0] == cohorts[1] != cohorts[2]
    assert cohorts[0] in str(near["spec"]["affinity"]["podAffinity"])
    assert near["spec"]["nodeSelector"] == {"nvidia.com/gpu.product": "H100"}
    assert "nodeSelector" not in apart["spec"]


async def test_a_cpu_worker_is_not_held_to_the_gpu_model_of_its_neighbours_node():
    scene = Scene(owner=resource(engine={"device": "cpu"}))
    scene.nodes["n1"] = gpu_node("H100")
    await scene.fleet.start(1)
    await scene.run_pods()
    await scene.fleet.start(1, near=await scene.units())
    assert "nodeSelector" not in scene.api.all("Pod")[1]["spec"]


def gpu_node(model, gpus="4"):
    labels = {"nvidia.com/gpu.product": model} if model else {}
    status = {"allocatable": {"nvidia.com/gpu": gpus}}
    return Node.read({"metadata": {"labels": labels}, "status": status})


MIXED, PAIR = [gpu_node("H100"), gpu_node("L4"), gpu_node(None, "0")], {"min": 2}


@pytest.mark.parametrize(
    ("nodes", "spec", "units", "held_together"),
    [
        (MIXED, {"tensorParallel": PAIR}, 2, [2]),
        (MIXED, {"tensorParallel": PAIR}, 5, [2, 3]),
        (MIXED, {"tensorParallel": {"min": 16}}, 8, [8]),
        (MIXED, {"tensorParallel": {"min": 1}}, 4, []),
        (MIXED, {"tensorParallel": PAIR, "worker": {"gpusPerPod": 2}}, 2, []),
        (MIXED, {"tensorParallel": PAIR, "engine": {"device": "cpu"}}, 2, []),
        ([gpu_node("H100"), gpu_node("H100")], {"tensorParallel": PAIR}, 2, []),
        ([*MIXED, gpu_node(None)], {"tensorParallel": PAIR}, 2, []),
    ],
)
async def test_each_groups_first_pods_are_held_to_one_gpu_model(nodes, spec, units, held_together):
    scene = Scene(owner=resource(**spec))
    scene.nodes.update(enumerate(nodes))
    await scene.fleet.start(units)
    cohorts = Counter()
    for body in scene.api.all("Pod"):
        affinity = body["spec"]["affinity"]["podAffinity"]
        for term in affinity.get("requiredDuringSchedulingIgnoredDuringExecution", ()):
            cohort = body["metadata"]["labels"][COHORT_LABEL]
            assert term["topologyKey"] == "nvidia.com/gpu.product"
            assert term["labelSelector"]["matchLabels"] == {COHORT_LABEL: cohort}
            cohorts[cohort] += 1
    assert len(scene.api.all("Pod")) == units
    assert sorted(cohorts.values()) == held_together


@pytest.mark.parametrize(
    ("change", "is_rollout"),
    [
        ({"model": "org/other"}, True),
        ({"engine": {"maxNumSeqs": 3}}, True),
        ({"worker": {"image": "worker:2"}}, True),
        ({"engine": {"dtype": "auto"}}, False),
        ({"tensorParallel": {"min": 2}, "workers": 4, "spares": 1, "paused": True}, False),
        ({"gateway": {"image": "operator:2"}, "servedModelName": "x"}, False),
    ],
)
def test_only_what_a_worker_is_made_of_starts_a_rollout(change, is_rollout):
    assert (Scene(owner=resource(**change)).fleet.template != Scene().fleet.template) is is_rollout
