"""Keeps a resource's Secret and standing objects in place, and writes only when they are not."""

import base64
import secrets

from elasticllm.core.errors import AlreadyExistsError, InvalidArgumentError
from elasticllm_operator.api import Api
from elasticllm_operator.objects import token_secret
from elasticllm_operator.pods import CA_KEY, TLS_KEYS, TOKEN_KEY
from elasticllm_operator.resource import GROUP, Json, Resource, digest

DIGEST_ANNOTATION = f"{GROUP}/digest"


async def ensure_token(api: Api, resource: Resource, known: str | None) -> str:
    """Return the token. A Secret that was deleted comes back with the `known` one."""
    token = known or secrets.token_urlsafe(32)
    wanted = token_secret(resource, token)
    if present := await _read_own(api, resource, wanted):
        return known or base64.b64decode(present["data"][TOKEN_KEY]).decode()
    await api.create(wanted)
    return token


async def read_ca(api: Api, resource: Resource) -> bytes | None:
    """The authority that the workers' certificate is from, or None without TLS."""
    if not (name := resource.spec.get("tlsSecretName")):
        return None
    data = (await api.get("Secret", resource.namespace, name) or {}).get("data", {})
    if absent := [key for key in TLS_KEYS if key not in data]:
        raise InvalidArgumentError(
            f"tlsSecretName names the Secret {name}, which is missing or lacks "
            f"{', '.join(absent)}: create it"
        )
    return base64.b64decode(data[CA_KEY])


async def ensure(api: Api, resource: Resource, wanted: Json) -> None:
    mark = digest(wanted)
    present = await _read_own(api, resource, wanted)
    if not present or present["metadata"].get("annotations", {}).get(DIGEST_ANNOTATION) != mark:
        metadata = wanted["metadata"] | {"annotations": {DIGEST_ANNOTATION: mark}}
        await api.apply(wanted | {"metadata": metadata})


async def _read_own(api: Api, resource: Resource, wanted: Json) -> Json | None:
    kind, name = wanted["kind"], wanted["metadata"]["name"]
    present = await api.get(kind, resource.namespace, name)
    if present and not resource.owns(present):
        raise AlreadyExistsError(
            f"the {kind} {name} belongs to something else: delete it, or give this resource "
            "another name"
        )
    return present
