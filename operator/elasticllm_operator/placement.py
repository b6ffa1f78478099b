"""Asks the scheduler to keep a group's pods close together, and on one kind of GPU."""

from collections.abc import Mapping

from elasticllm_operator.merge import merge
from elasticllm_operator.pods import HOSTNAME_LABEL, ZONE_LABEL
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


def placed(template: Json, cohort: str, neighbour_node_labels: Mapping[str, str]) -> Json:
    preferences = [
        {
            "weight": weight,
            "podAffinityTerm": {
                "topologyKey": key,
                "labelSelector": {"matchLabels": {COHORT_LABEL: cohort}},
            },
        }
        for key, weight in ((HOSTNAME_LABEL, 100), (ZONE_LABEL, 50))
    ]
    spec: Json = {
        "affinity": {
            "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}
        }
    }
    if label := next((key for key in GPU_MODEL_LABELS if key in neighbour_node_labels), None):
        spec["nodeSelector"] = {label: neighbour_node_labels[label]}
    return dict(merge(template, {"metadata": {"labels": {COHORT_LABEL: cohort}}, "spec": spec}))
