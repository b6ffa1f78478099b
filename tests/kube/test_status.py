from dataclasses import replace

import pytest

from elasticllm.core.fleet import FleetWorker
from elasticllm.core.layout import Layout, Member
from elasticllm.core.policy.reasons import Reason
from elasticllm.core.spec import Group, Status
from elasticllm.core.stats import GroupStats, ModelInfo, ReshapeReport
from elasticllm_operator.reasons import KubeReason
from elasticllm_operator.status import build_status, with_problem
from hack.generate import ROOT
from tests.kube.fakes import SCHEMA, pod, resource

GATEWAY = pod("gateway", conditions=[{"type": "Ready", "status": "True"}])
EVICTED = pod("gateway", phase="Failed", reason="Evicted")
WORKER = FleetWorker(name="w", unit="w", created_at=0, address="a:1", node="n1", template="t1")
SERVING = Status(
    groups=(
        Group(
            layout=Layout(
                group="g", epoch=2, members=(Member(address="a:1", worker_id="w", shards=(0, 1)),)
            ),
            stats=GroupStats(kv_blocks_total=40, kv_blocks_used=10),
        ),
    ),
    model=ModelInfo(
        **dict.fromkeys(("model_id", "name", "dtype", "device"), "m"),
        **dict.fromkeys(("num_shards", "max_model_len", "vocab_size", "block_size"), 2),
        revision="abc",
        kv_blocks_by_width=(40, 80),
    ),
    last_reshape=ReshapeReport(
        **dict.fromkeys(("epoch", "from_width", "to_width", "bytes_moved"), 1),
        **dict.fromkeys(("pause_s", "duration_s", "prepare_s", "finished_at"), 1.0),
        group="g",
        reason="why",
    ),
    last_decision="why",
)
WAITING = Reason.UNSCHEDULABLE.because("no GPU")
MISSING = Reason.MODEL_NOT_FOUND.because("no such model")


def status_of(observed, owner=None, **changes):
    given = {"workers": [WORKER], "gateways": [GATEWAY], "own_problem": None, "previous": {}}
    given |= {"template": "t1", "now": 0}
    return build_status(owner or resource(), observed, **given | changes)


def paths(value, schema=False):
    if schema:
        value = value.get("items", value).get("properties", {})
    elif isinstance(value, list):
        value = value[0]
    return {k: paths(v, schema) for k, v in value.items()} if isinstance(value, dict) else {}


def test_the_status_has_exactly_the_fields_of_the_schema():
    assert paths(status_of(SERVING)) == paths(SCHEMA["properties"]["status"], schema=True)


def test_it_tells_the_shape_the_usage_and_the_pods():
    status = status_of(SERVING)
    assert (status["shape"], status["cacheUsagePercent"]) == ([1], 25)
    assert status["url"] == "http://chat.team.svc:8000"
    [worker] = status["groups"][0]["workers"]
    assert worker == {"address": "a:1", "shards": [0, 1], "pod": "w", "node": "n1"}


@pytest.mark.parametrize(
    ("observed", "changes", "holding", "summary"),
    [
        (SERVING, {}, {"Ready"}, "Serving"),
        (SERVING, {"gateways": []}, set(), "NoGateway"),
        (SERVING, {"gateways": [EVICTED, GATEWAY]}, {"Ready"}, "Serving"),
        (replace(SERVING, progressing=WAITING), {}, {"Ready", "Progressing"}, "Unschedulable"),
        (replace(SERVING, degraded=MISSING), {}, {"Ready", "Degraded"}, "ModelNotFound"),
        (Status(), {}, set(), "NoGroup"),
        (Status(), {"owner": resource(replicas={"min": 0})}, {"Ready"}, "ScaledToZero"),
        (
            Status(degraded=MISSING),
            {"owner": resource(replicas={"min": 0})},
            {"Degraded"},
            "ModelNotFound",
        ),
        (
            SERVING,
            {"gateways": [pod("gateway", {"waiting": {"reason": "ErrImagePull"}})]},
            {"Degraded"},
            "ImagePullFailed",
        ),
    ],
)
def test_conditions(observed, changes, holding, summary):
    status = status_of(observed, **changes)
    assert {each["type"] for each in status["conditions"] if each["status"] == "True"} == holding
    assert status["summary"] == summary


def test_only_a_change_of_a_conditions_status_moves_its_time():
    first = status_of(SERVING)
    assert status_of(SERVING, previous=first, now=60) == first
    later = status_of(replace(SERVING, progressing=WAITING), previous=first, now=60)
    minutes = [each["lastTransitionTime"][14:16] for each in later["conditions"]]
    assert minutes == ["00", "01", "00"]


def test_the_pinned_revision_outlasts_the_workers_and_a_rollout_under_way():
    first = status_of(SERVING)
    assert status_of(Status(), workers=[], previous=first)["revision"] == "abc"
    rolling = replace(SERVING, model=replace(SERVING.model, revision="new"))
    both = [WORKER, replace(WORKER, template="t2")]
    assert status_of(rolling, workers=both, template="t2", previous=first)["revision"] == "abc"
    assert status_of(rolling, workers=both[1:], template="t2", previous=first)["revision"] == "new"


def test_a_paused_rollout_does_not_pin_the_old_commit_for_the_new_revision():
    edited = resource(engine={"revision": "v2"}, paused=True)
    status = status_of(SERVING, edited, template="t2", previous=status_of(SERVING))
    assert (status["revision"], status["requestedRevision"]) == ("abc", "")
    assert status_of(SERVING, edited)["requestedRevision"] == "v2"


def test_a_problem_before_the_first_look_does_not_deny_that_the_model_serves():
    status = with_problem(resource(), MISSING, status_of(SERVING), 0)
    assert [each["status"] for each in status["conditions"]] == ["True", "False", "True"]


@pytest.mark.parametrize("reason", [*Reason, *KubeReason])
def test_every_reason_is_in_the_troubleshooting_page(reason):
    assert f"`{reason}`" in (ROOT / "docs/troubleshooting.md").read_text()
