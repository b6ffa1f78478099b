"""The README's path with the real model: install, apply, load, widen, narrow, delete."""

import json
import os

import httpx
import pytest

from tests.cluster.cluster import ROOT, create_namespace, kubectl, wait_for
from tests.cluster.served import members, pod_names
from tests.cluster.traffic import Traffic, stream
from tests.support.checkpoints import SMOL


def apply_example(namespace):
    """The shipped manifest and overlay, with our model folder and room for one worker a node."""
    workers = {"matchLabels": {"app.kubernetes.io/component": "worker"}}
    apart = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": workers}]
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
    here = {
        "modelVolume": {"hostPath": {"path": os.environ["ELASTICLLM_TEST_MODELS"]}},
        "worker": {"podTemplate": {"spec": {"affinity": affinity}}},
    }
    text = (ROOT / "manifests/elasticllm.yaml").read_text()
    overlay = (ROOT / "manifests/examples/cpu-overlay.yaml").read_text()
    for patch in (overlay, json.dumps({"spec": here})):
        text = kubectl("patch", "--local", "-f-", "--type=merge", "-oyaml", "-p", patch, stdin=text)
    kubectl("-n", namespace, "apply", "-f-", stdin=text)


@pytest.mark.quick
def test_a_real_model_widens_onto_the_other_node_under_load_and_narrows_again(chat):
    create_namespace(chat.namespace, security="privileged")  # for the hostPath
    apply_example(chat.namespace)
    chat.kubectl("wait", "--for=condition=Ready", "elasticllm/chat", "--timeout=240s")
    narrow = chat.settle([1])
    url = f"http://chat.{chat.namespace}.svc:8000"
    too_long = [1000 + index for index in range(narrow["groups"][0]["cacheTokens"] + 16)]

    with Traffic(url, tokens=40) as traffic:
        stream(url, SMOL, 1, prompt=too_long)
        wide = chat.settle([2], lambda status: status["groups"][0]["allReduceMicroseconds"] > 0)
    assert {worker["node"] for worker in members(wide)} == {"node1", "node2"}
    assert sorted(shard for each in members(wide) for shard in each["shards"]) == [0, 1, 2]
    assert pod_names(narrow) < pod_names(wide)
    widening = httpx.get(f"{url}/status", trust_env=False).json()["reshapes"][0]
    assert traffic.spans(widening["finished_at"])

    chat.settle([1])
    chat.wait_for_pods(1)

    with Traffic(url, tokens=20):
        chat.patch(tensorParallel={"min": 2})
        chat.settle([2])
        chat.patch(tensorParallel={"min": 1}, workers=1)
        last = chat.settle([1])
    assert last["groups"][0]["name"] == narrow["groups"][0]["name"], "it was not live"
    reshapes = chat.wait_for_events("reason=Reshaped", at_least=4)
    assert len(reshapes) == 4
    assert all("pause" in event["message"] for event in reshapes)

    chat.kubectl("delete", "-f", ROOT / "manifests/elasticllm.yaml")
    wait_for("everything to go", lambda: not chat.leftovers())
