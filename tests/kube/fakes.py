"""Bodies as the API server gives them, and an API in memory."""

import base64
import copy
import itertools

from elasticllm_operator.crd import definition
from elasticllm_operator.pods import Installation
from elasticllm_operator.resource import API_VERSION, KIND, Resource

SCHEMA = definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
INSTALLATION = Installation(
    worker_image="worker:1", gateway_image="operator:1", operator_namespace="system"
)


def with_defaults(value, schema):
    if not isinstance(value, dict):
        return value
    fields = schema.get("properties", {})
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    return {k: with_defaults(v, fields.get(k, {})) for k, v in (defaults | value).items()}


def resource(name="chat", generation=1, **spec):
    metadata = {"name": name, "namespace": "team", "uid": f"uid-{name}", "generation": generation}
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
    return Resource(with_defaults(body | {"spec": {"model": "org/model"} | spec}, SCHEMA))


def pod(component="worker", state=None, **status):
    container = {"name": component, "image": "worker:1", "state": state or {}}
    container["started"] = "running" in container["state"]
    return {
        "metadata": {"name": "p", "labels": {"app.kubernetes.io/component": component}},
        "spec": {},
        "status": {"podIP": "10.0.0.1", "containerStatuses": [container]} | status,
    }


class FakeApi:
    def __init__(self, *objects):
        self.objects = {(body["kind"], body["metadata"]["name"]): body for body in objects}
        self.writes, self.ending = [], False
        self._versions = itertools.count(1)

    async def get(self, kind, namespace, name):
        return copy.deepcopy(self.objects.get((kind, name)))

    async def list(self, kind, namespace, selector=""):
        metadata = {"resourceVersion": str(next(self._versions))}
        return {"metadata": metadata, "items": copy.deepcopy(self.all(kind))}

    async def create(self, body):
        body, version = copy.deepcopy(body), str(next(self._versions))
        metadata = body["metadata"]
        metadata.setdefault("name", version)
        metadata |= {"uid": version, "resourceVersion": version}
        metadata["creationTimestamp"] = "2026-01-01T00:00:00Z"
        if texts := body.pop("stringData", None):
            body["data"] = {key: base64.b64encode(text.encode()) for key, text in texts.items()}
        self.objects[body["kind"], metadata["name"]] = body
        self.writes.append(body["kind"])
        return copy.deepcopy(body)

    async def apply(self, body, *subresource):
        if not subresource:
            return await self.create(body)
        self.objects[body["kind"], body["metadata"]["name"]]["status"] = body["status"]
        self.writes.append("status")
        return body

    async def delete(self, kind, namespace, name, *, grace_s):
        metadata = self.objects[kind, name]["metadata"]
        metadata |= {"deletionTimestamp": "now", "deletionGracePeriodSeconds": grace_s}
        metadata["resourceVersion"] = str(next(self._versions))

    async def is_ending(self, namespace):
        return self.ending

    def all(self, kind):
        return [body for (its_kind, _), body in self.objects.items() if its_kind == kind]
