"""TLS for gRPC. The certificate proves the worker, and the token proves its caller."""

import logging
import os
import ssl
from functools import cache
from pathlib import Path

import grpc

from elasticllm.core.errors import InvalidArgumentError

logger = logging.getLogger(__name__)

TLS_VARIABLE = "ELASTICLLM_TLS_DIR"
SERVER_NAME = "elasticllm-worker"  # pods are reached by IP, which no certificate can foresee


def configured_ca() -> bytes | None:
    """The certificates that this process trusts, or None if TLS is off."""
    folder = os.environ.get(TLS_VARIABLE)
    return _read_ca(folder) if folder else None


@cache
def _read_ca(folder: str) -> bytes:
    path = Path(folder, "ca.crt")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes()
    except OSError as error:
        raise _unusable(folder, "ca.crt", error) from None


def server_credentials() -> grpc.ServerCredentials | None:
    """None if TLS is off. Each connection reads the files again, so a renewal needs no restart."""
    if not configured_ca():  # a worker calls other workers too
        return None
    folder = os.environ[TLS_VARIABLE]

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        try:
            return _certificate(folder)
        except InvalidArgumentError as error:
            logger.warning("the earlier certificate stays in use: %s", error)
            return None

    return grpc.dynamic_ssl_server_credentials(_certificate(folder), renewed)  # type: ignore[arg-type]


def _certificate(folder: str) -> grpc.ServerCertificateConfiguration:
    key, chain = Path(folder, "tls.key"), Path(folder, "tls.crt")
    try:
        # gRPC would say no more of a bad pair than that the handshake failed.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
        return grpc.ssl_server_certificate_configuration([(key.read_bytes(), chain.read_bytes())])
    except OSError as error:
        raise _unusable(folder, "tls.crt with its tls.key", error) from None


def _unusable(folder: str, files: str, error: OSError) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{TLS_VARIABLE} is {folder}, which has no usable {files} in PEM format ({error}): "
        "put that there, or unset the variable"
    )
