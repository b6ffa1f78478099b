import ssl
from socket import create_connection

import pytest

from elasticllm.rpc.channel import WORKER_PORT
from elasticllm.rpc.tls import SERVER_NAME
from tests.chaos.certificates import make_certificates
from tests.cluster.traffic import Traffic


def test_workers_speak_tls_to_the_operator_the_gateway_and_each_other(chat, tmp_path):
    chat.create_tiny(tlsSecretName="chat-tls")
    assert "lacks ca.crt" in chat.wait_for_reason("Degraded", "InvalidSpec")
    make_certificates(tmp_path)
    files = [f"--from-file={tmp_path / name}" for name in ("ca.crt", "tls.crt", "tls.key")]
    chat.kubectl("create", "secret", "generic", "chat-tls", *files)
    with Traffic(chat.settle([1])["url"]):
        chat.patch(tensorParallel={"min": 2, "max": 2})
        chat.settle([2])
    trust = ssl.create_default_context(cafile=tmp_path / "ca.crt")
    trust.set_alpn_protocols(["h2"])
    for pod in chat.wait_for_pods(2).values():
        plain = create_connection((pod["status"]["podIP"], WORKER_PORT), timeout=30)
        with trust.wrap_socket(plain, server_hostname=SERVER_NAME) as secured:
            assert secured.selected_alpn_protocol() == "h2"
    with pytest.raises(RuntimeError, match="cannot be changed"):
        chat.patch(tlsSecretName=None)
