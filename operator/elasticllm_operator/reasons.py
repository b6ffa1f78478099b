"""The reasons that only the operator gives. docs/troubleshooting.md lists them."""

from enum import StrEnum

from elasticllm.core.spec import Problem


class KubeReason(StrEnum):
    SERVING = "Serving"
    SCALED_TO_ZERO = "ScaledToZero"
    SETTLED = "Settled"
    PAUSED = "Paused"
    HEALTHY = "Healthy"

    NO_GROUP = "NoGroup"
    NO_GATEWAY = "NoGateway"
    GATEWAY_CRASHED = "GatewayCrashed"
    POD_REJECTED = "PodRejected"
    CONTAINER_CONFIG_INVALID = "ContainerConfigInvalid"
    INVALID_SPEC = "InvalidSpec"
    NAME_TAKEN = "NameTaken"
    OBJECT_REFUSED = "ObjectRefused"

    def because(self, message: str) -> Problem:
        return Problem(reason=self.value, message=message)
