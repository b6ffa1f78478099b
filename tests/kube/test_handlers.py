import asyncio

import pytest

from elasticllm_operator.handlers import Dispatcher
from elasticllm_operator.resource import KIND
from tests.kube.fakes import INSTALLATION, FakeApi, resource
from tests.support.mock_worker import until


@pytest.fixture
async def running():
    api = FakeApi(resource().body)
    dispatcher = Dispatcher(api, INSTALLATION)
    await dispatcher.on_resource({"type": None, "object": resource().body})
    await until(lambda: api.all("Pod"))
    yield api, dispatcher
    await dispatcher.close()


async def delete_pod(api, dispatcher):
    pod = api.objects.pop(("Pod", api.all("Pod")[0]["metadata"]["name"]))
    await dispatcher.on_pod({"type": "DELETED", "object": pod})


async def test_a_worker_on_a_cordoned_node_is_replaced(running):
    api, dispatcher = running
    [pod] = api.all("Pod")
    pod["spec"]["nodeName"] = "n1"
    await dispatcher.on_pod({"type": "MODIFIED", "object": pod})
    taint = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
    node = {"metadata": {"name": "n1"}, "spec": {"taints": [taint]}}
    await dispatcher.on_node({"type": "MODIFIED", "object": node})
    await until(lambda: len(api.all("Pod")) == 2 and "deletionTimestamp" in pod["metadata"])


async def test_a_resource_that_is_being_deleted_gets_no_new_pod(running):
    api, dispatcher = running
    body = resource().body
    body["metadata"]["deletionTimestamp"] = "now"
    await dispatcher.on_resource({"type": "MODIFIED", "object": body})
    await delete_pod(api, dispatcher)
    await asyncio.sleep(0.5)
    assert not api.all("Pod")


async def test_a_late_deletion_of_an_earlier_namesake_stops_nothing(running):
    api, dispatcher = running
    earlier = resource().body
    earlier["metadata"]["uid"] = "earlier"
    await dispatcher.on_resource({"type": "DELETED", "object": earlier})
    await delete_pod(api, dispatcher)
    await until(lambda: api.all("Pod"))


async def test_a_stuck_resource_delays_no_other(running):
    api, dispatcher = running
    get = api.get

    async def get_or_hang(kind, namespace, name):
        if name == "stuck":
            await asyncio.Event().wait()
        return await get(kind, namespace, name)

    api.get = get_or_hang
    for name in ("stuck", "next"):
        api.objects[KIND, name] = resource(name).body
        await dispatcher.on_resource({"type": "ADDED", "object": resource(name).body})
    await until(lambda: ("Deployment", "next-gateway") in api.objects)
