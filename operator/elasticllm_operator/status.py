"""Turns the controller's status into the resource's. Pure."""

from collections.abc import Sequence
from datetime import UTC, datetime

from elasticllm.core.fleet import FleetWorker
from elasticllm.core.spec import Problem, Status
from elasticllm.core.stats import ReshapeReport
from elasticllm_operator import health
from elasticllm_operator.objects import GATEWAY_SUFFIX
from elasticllm_operator.pods import GATEWAY_PORT
from elasticllm_operator.reasons import KubeReason
from elasticllm_operator.resource import Json, Resource

_LASTING_FIELDS = ("model", "revision", "requestedRevision", "lastReshape", "lastDecision")


def timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_status(
    resource: Resource,
    observed: Status,
    *,
    workers: Sequence[FleetWorker],
    template: str,
    gateways: Sequence[Json],
    own_problem: Problem | None,
    previous: Json,
    now: float,
) -> Json:
    """`own_problem` is the operator's. What no worker remembers is kept from `previous`."""
    shape = [len(group.layout.members) for group in observed.groups]
    used = sum(group.stats.kv_blocks_used for group in observed.groups)
    total = sum(group.stats.kv_blocks_total for group in observed.groups)
    conditions = _conditions(resource, observed, gateways, own_problem)
    status = {key: previous[key] for key in _LASTING_FIELDS if key in previous}
    status |= {
        "observedGeneration": resource.generation,
        "conditions": [_dated(each, resource, previous, now) for each in conditions],
        "summary": next(
            (each for each in reversed(conditions) if each["status"] == "True"), conditions[0]
        )["reason"],
        "url": f"http://{resource.child_name()}.{resource.namespace}.svc:{GATEWAY_PORT}",
        "shape": shape,
        "groups": _groups(observed, workers),
        "workers": sum(shape),
        "spares": observed.spares,
        "cacheUsagePercent": round(100 * used / max(1, total)),
        "selector": ",".join(map("=".join, resource.selector("worker").items())),
    }
    is_rolled_out = {worker.template for worker in workers} == {template}
    if (model := observed.model) and shape and not observed.progressing and is_rolled_out:
        status |= {"model": model.name, "revision": model.revision}
        status["requestedRevision"] = resource.spec["engine"].get("revision", "")
    if observed.last_reshape:
        status["lastReshape"] = _reshape(observed.last_reshape)
    if observed.last_decision:
        status["lastDecision"] = observed.last_decision
    return status


def pinned_revision(resource: Resource, status: Json) -> str:
    """The commit in `status`, unless the spec has asked for another model or revision since."""
    source = status.get("model"), status.get("requestedRevision") or None
    return str(status.get("revision", "")) if source == resource.engine_options().source else ""


def without_readings(status: Json) -> Json:
    """Blank the figures that change at every look while requests run."""
    groups = [group | {"allReduceMicroseconds": 0} for group in status.get("groups", ())]
    return status | {"cacheUsagePercent": 0, "groups": groups, "lastDecision": ""}


def with_problem(resource: Resource, problem: Problem | None, previous: Json, now: float) -> Json:
    """For when the workers have not been asked yet: leave all else as it was."""
    if problem is None:
        return previous
    others = [each for each in previous["conditions"] if each["type"] != "Degraded"]
    degraded = _dated(_condition("Degraded", True, problem), resource, previous, now)
    return previous | {"conditions": [*others, degraded], "summary": problem.reason}


def _conditions(
    resource: Resource, observed: Status, gateways: Sequence[Json], own_problem: Problem | None
) -> list[Json]:
    """Ready, Progressing and Degraded, in that order."""
    # The Deployment replaces a pod that was deleted or evicted, but the latter lingers for days.
    gateways = list(filter(health.is_wanted, gateways))
    has_gateway = any(map(health.is_ready, gateways))
    gateway_problem = next(filter(None, map(health.problem, gateways)), None)
    degraded = own_problem or observed.degraded or gateway_problem
    progressing = observed.progressing
    if not (observed.groups or resource.scales_to_zero):
        cause = degraded or progressing or KubeReason.NO_GROUP.because("no group serves")
        ready = _condition("Ready", False, cause)
    elif not has_gateway:
        deployment = resource.child_name(GATEWAY_SUFFIX)
        message = f"no gateway pod is ready (kubectl describe deployment {deployment})"
        cause = own_problem or gateway_problem or KubeReason.NO_GATEWAY.because(message)
        ready = _condition("Ready", False, cause)
    elif observed.groups:
        ready = _condition("Ready", True, KubeReason.SERVING.because("requests are served"))
    elif degraded:
        ready = _condition("Ready", False, degraded)
    else:
        message = "the gateway holds a request until workers are up"
        ready = _condition("Ready", True, KubeReason.SCALED_TO_ZERO.because(message))
    settled = (KubeReason.PAUSED if resource.spec["paused"] else KubeReason.SETTLED).because("")
    healthy = KubeReason.HEALTHY.because("")
    return [
        ready,
        _condition("Progressing", progressing is not None, progressing or settled),
        _condition("Degraded", degraded is not None, degraded or healthy),
    ]


def _condition(kind: str, holds: bool, cause: Problem) -> Json:
    return {"type": kind, "status": str(holds), "reason": cause.reason, "message": cause.message}


def _dated(condition: Json, resource: Resource, previous: Json, now: float) -> Json:
    since = next(
        (
            old["lastTransitionTime"]
            for old in previous.get("conditions", ())
            if (old["type"], old["status"]) == (condition["type"], condition["status"])
        ),
        timestamp(now),
    )
    return condition | {"observedGeneration": resource.generation, "lastTransitionTime": since}


def _groups(observed: Status, workers: Sequence[FleetWorker]) -> list[Json]:
    places = {worker.address: {"pod": worker.unit, "node": worker.node} for worker in workers}
    block_size = observed.model.block_size if observed.model else 0
    return [
        {
            "name": group.layout.group,
            "epoch": group.layout.epoch,
            "cacheTokens": group.stats.kv_blocks_total * block_size,
            "allReduceMicroseconds": round(group.stats.all_reduce_s * 1e6),
            "workers": [
                {"address": member.address, "shards": list(member.shards)}
                | places.get(member.address, {})
                for member in group.layout.members
            ],
        }
        for group in observed.groups
    ]


def _reshape(report: ReshapeReport) -> Json:
    return {
        "fromShape": list(report.shapes[0]),
        "toShape": list(report.shapes[1]),
        "reason": report.reason,
        "pauseSeconds": round(report.pause_s, 4),
        "durationSeconds": round(report.duration_s, 2),
        "bytesMoved": report.bytes_moved,
        "time": timestamp(report.finished_at),
    }
