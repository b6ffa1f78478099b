"""Reads what a pod and its node say of themselves, in the controller's terms."""

from dataclasses import dataclass

from elasticllm.core.policy.reasons import Reason
from elasticllm.core.spec import Problem
from elasticllm_operator.pods import GPU
from elasticllm_operator.reasons import KubeReason
from elasticllm_operator.resource import COMPONENT_LABEL, Json

# Taints by which Kubernetes, autoscalers and clouds announce that a node's pods must go.
REMOVAL_TAINTS = (
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/out-of-service",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/",
)
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CONFIG_FAILURES = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}


@dataclass(frozen=True)
class Node:
    """The parts of a node that matter here, and that its heartbeats do not change."""

    labels: dict[str, str]
    removal_taints: tuple[Json, ...] = ()
    has_gpus: bool = False

    @classmethod
    def read(cls, body: Json) -> "Node":
        taints = body.get("spec", {}).get("taints", ())
        removal = tuple(taint for taint in taints if taint["key"].startswith(REMOVAL_TAINTS))
        gpus = body.get("status", {}).get("allocatable", {}).get(GPU, "0")
        return cls(body["metadata"].get("labels", {}), removal, has_gpus=gpus != "0")


def is_leaving(pod: Json, node: Node) -> bool:
    """A pod that tolerates the taint stays, because its replacement could land beside it."""
    tolerations = pod["spec"].get("tolerations", ())
    return "deletionTimestamp" in pod["metadata"] or any(
        not any(_tolerates(toleration, taint) for toleration in tolerations)
        for taint in node.removal_taints
    )


def _tolerates(toleration: Json, taint: Json) -> bool:
    return all(toleration.get(key) in (None, taint.get(key)) for key in ("key", "effect")) and (
        toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value")
    )


def has_ended(pod: Json) -> bool:
    """A sidecar may keep the pod running after the worker has exited."""
    phase = pod.get("status", {}).get("phase")
    return phase in ("Succeeded", "Failed") or "terminated" in _container(pod).get("state", {})


def host(pod: Json) -> str | None:
    """The pod's address while its process listens. After that it may be another pod's."""
    listens = _container(pod).get("started") and not has_ended(pod)
    return pod["status"].get("podIP") if listens else None


def is_wanted(pod: Json) -> bool:
    has_failed = pod.get("status", {}).get("phase") == "Failed"
    return not has_failed and "deletionTimestamp" not in pod["metadata"]


def is_ready(pod: Json) -> bool:
    return _condition(pod, "Ready").get("status") == "True"


def problem(pod: Json) -> Problem | None:
    """Say why the pod does not run, in words that stay the same while the kubelet retries."""
    status, name = pod.get("status", {}), pod["metadata"]["name"]
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        cause = scheduled.get("message", "").partition(". ")[0]
        return Reason.UNSCHEDULABLE.because(f"no node takes the pod: {cause}")
    if status.get("phase") == "Failed" and "reason" in status:
        cause = status.get("message", status["reason"])
        return KubeReason.POD_REJECTED.because(f"the node ended pod {name}: {cause}")
    for container in (*status.get("initContainerStatuses", ()), *_containers(pod)):
        if found := _container_problem(pod, container):
            return found
    return None


def _container_problem(pod: Json, container: Json) -> Problem | None:
    name, component = pod["metadata"]["name"], pod["metadata"]["labels"][COMPONENT_LABEL]
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        return Reason.IMAGE_PULL_FAILED.because(
            f"cannot pull the image {container['image']}: check its name and the pull "
            f"secrets (kubectl describe pod {name})",
        )
    if waiting.get("reason") in _CONFIG_FAILURES:
        cause = waiting.get("message", waiting["reason"])
        return KubeReason.CONTAINER_CONFIG_INVALID.because(f"pod {name} cannot start: {cause}")
    if waiting.get("reason") == "CrashLoopBackOff":
        state = container.get("lastState", {})
    ended = state.get("terminated")
    if not ended or not ended["exitCode"]:
        return None
    if ended.get("reason") == "OOMKilled":
        return Reason.OUT_OF_MEMORY.because(
            f"pod {name} was killed for lack of memory: raise {component}.resources",
        )
    last_line = ended.get("message", "").strip().rpartition("\n")[2]
    crashed = Reason.WORKER_CRASHED if component == "worker" else KubeReason.GATEWAY_CRASHED
    return crashed.because(
        f"pod {name} exited with status {ended['exitCode']}: {last_line}".rstrip(": "),
    )


def _containers(pod: Json) -> list[Json]:
    return list(pod.get("status", {}).get("containerStatuses", ()))


def _container(pod: Json) -> Json:
    """Ours, which is named after its component."""
    name = pod["metadata"]["labels"][COMPONENT_LABEL]
    return next((container for container in _containers(pod) if container["name"] == name), {})


def _condition(pod: Json, kind: str) -> Json:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((condition for condition in conditions if condition["type"] == kind), {})
