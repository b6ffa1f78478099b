"""Who can reach a worker, what shows in the process list and the logs, and TLS."""

import ipaddress
import logging
import shutil
import socket
import ssl

import psutil
import pytest

from elasticllm.client.client import Client
from elasticllm.core.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError
from elasticllm.rpc import tls
from elasticllm.rpc.channel import open_channel, translated
from elasticllm.rpc.connection import WorkerConnection
from elasticllm_proto.v1 import peer_pb2, worker_pb2
from tests.chaos.certificates import make_certificates
from tests.control.support import generate, process_at, serving, tiny_spec
from tests.support.reference import assert_greedy

PROMPT = [401, 402, 403, 404]


async def stats(address, token, ca=None):
    connection = WorkerConnection(address, token, ca)
    try:
        return await connection.stats(timeout=60)
    finally:
        await connection.close()


def assert_every_call_needs_the_token(address):
    services = [s for pb in (worker_pb2, peer_pb2) for s in pb.DESCRIPTOR.services_by_name.values()]
    with open_channel(address) as channel:
        for service in services:
            for method in service.methods:
                call = channel.stream_stream(f"/{service.full_name}/{method.name}")
                with pytest.raises(UnauthenticatedError), translated(address):
                    next(call(iter([b""])))


def certificate_at(address, folder):
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection(address.split(":")) as plain,
        context.wrap_socket(plain, server_hostname=tls.SERVER_NAME) as secure,
    ):
        return secure.getpeercert(binary_form=True)


async def test_a_local_group_is_private_and_speaks_only_tls_when_asked(
    tiny_llama, tmp_path, monkeypatch, capfd, caplog
):
    folder, other = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "other")
    monkeypatch.setenv(tls.TLS_VARIABLE, str(folder))
    monkeypatch.setenv("ELASTICLLM_LOG_LEVEL", "DEBUG")
    caplog.set_level(logging.DEBUG, "elasticllm")
    async with serving(tiny_spec(tiny_llama, max_width=2)) as (deployment, client):
        assert (await deployment.reshape(2)).bytes_moved
        assert_greedy(tiny_llama, [PROMPT], [await generate(client, PROMPT, 8)])
        token, addresses = deployment.token, await deployment.addresses()

        for address in addresses:
            worker = await process_at(address, token)
            sockets = worker.net_connections("inet")
            hosts = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
            assert len(hosts) == 1, "gRPC's alone, once the group has connected"
            for host in map(ipaddress.ip_address, hosts):
                assert (getattr(host, "ipv4_mapped", None) or host).is_loopback
            assert token not in " ".join(worker.cmdline())

        assert_every_call_needs_the_token(address)
        with pytest.raises(UnauthenticatedError):
            await stats(address, token[:-1])
        with pytest.raises(UnavailableError, match=r"(?i)handshake"):
            await stats(address, token, (other / "ca.crt").read_bytes())
        with monkeypatch.context() as plain:
            plain.delenv(tls.TLS_VARIABLE)
            with pytest.raises(UnavailableError):
                await stats(address, token)
            assert await stats(address, token, (folder / "ca.crt").read_bytes())  # as the operator

        first = certificate_at(address, folder)
        shutil.copy(other / "tls.key", folder)  # a renewal, caught halfway
        assert certificate_at(address, folder) == first
        shutil.copy(other / "tls.crt", folder)
        assert certificate_at(address, other) != first

    log = capfd.readouterr().err + caplog.text
    assert "listens on" in log
    assert token not in log
    assert str(PROMPT)[1:-1] not in log


@pytest.mark.parametrize("broken", ["ca.crt", "tls.crt", "tls.key"])
def test_unusable_tls_files_are_named_at_start(tmp_path, monkeypatch, broken):
    (make_certificates(tmp_path) / broken).write_text("no PEM")
    monkeypatch.setenv(tls.TLS_VARIABLE, str(tmp_path))
    with pytest.raises(InvalidArgumentError, match=broken):
        tls.server_credentials()
    if broken == "ca.crt":
        with pytest.raises(InvalidArgumentError, match=broken):
            Client(list, "token")
