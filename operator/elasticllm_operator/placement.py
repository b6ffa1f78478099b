"""Asks the scheduler to keep a group's pods close together, and on one kind of GPU."""

import secrets
from collections.abc import Collection

from elasticllm_operator.health import Node
from elasticllm_operator.merge import merge
from elasticllm_operator.pods import HOSTNAME_LABEL, ZONE_LABEL, asks_for_gpus
from elasticllm_operator.resource import GROUP, Json

# Shared by pods that were started together or for each other.
COHORT_LABEL = f"{GROUP}/cohort"
# An autoscaler must know the label before the node exists, so each cloud's own comes first.
GPU_MODEL_LABELS = (
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "nvidia.com/gpu.product",
)


def beside(template: Json, neighbour: Json, node: Node) -> Json:
    """A pod that is to join `neighbour`, which runs on `node`."""
    pod = _in_cohort(template, neighbour["metadata"]["labels"][COHORT_LABEL])
    label = next((key for key in GPU_MODEL_LABELS if key in node.labels), None)
    if not (label and asks_for_gpus(template)):
        return pod
    return dict(merge(pod, {"spec": {"nodeSelector": {label: node.labels[label]}}}))


def first_pods(template: Json, count: int, group_size: int, nodes: Collection[Node]) -> list[Json]:
    """Pods with no neighbour yet. In each group, the first to be placed decides the GPU model."""
    label = _label_that_tells_apart(nodes)
    if not (label and asks_for_gpus(template) and min(count, group_size) > 1):
        return [_in_cohort(template, secrets.token_hex(4))] * count
    groups = []
    for _ in range(max(1, count // group_size)):
        cohort = secrets.token_hex(4)
        held = {"requiredDuringSchedulingIgnoredDuringExecution": [_term(cohort, label)]}
        groups.append(merge(_in_cohort(template, cohort), _pod_affinity(held)))
    # Those left over are spares, which are of use only on the model of some group.
    return [groups[index % len(groups)] for index in range(count)]


def _label_that_tells_apart(nodes: Collection[Node]) -> str | None:
    """None where GPUs are alike: the rule would only bar nodes whose label is yet to come."""
    for key in GPU_MODEL_LABELS:
        models = {node.labels.get(key) for node in nodes if node.has_gpus}
        if None not in models and len(models) > 1:
            return key
    return None


def _in_cohort(template: Json, cohort: str) -> Json:
    preferences = [
        {"weight": weight, "podAffinityTerm": _term(cohort, key)}
        for key, weight in ((HOSTNAME_LABEL, 100), (ZONE_LABEL, 50))
    ]
    close = _pod_affinity({"preferredDuringSchedulingIgnoredDuringExecution": preferences})
    return dict(merge(template, {"metadata": {"labels": {COHORT_LABEL: cohort}}} | close))


def _term(cohort: str, key: str) -> Json:
    return {"topologyKey": key, "labelSelector": {"matchLabels": {COHORT_LABEL: cohort}}}


def _pod_affinity(rules: Json) -> Json:
    return {"spec": {"affinity": {"podAffinity": rules}}}
