"""Calls from this worker to others."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import Message

from elasticllm.core.errors import UnavailableError
from elasticllm.rpc.channel import bearer, open_channel, translated
from elasticllm_proto.v1.peer_pb2_grpc import PeerStub
from elasticllm_proto.v1.worker_pb2 import ExportShardsRequest
from elasticllm_proto.v1.worker_pb2_grpc import WorkerStub
from elasticllm_worker.transfer.frames import EXPORT_METHOD, unframe

Request = Message | Iterable[Message]


class Peers:
    """Channels that last as long as one job. Closing them ends every call that the job is in."""

    def __init__(self, token: str) -> None:
        self._metadata = bearer(token)
        self._channels: dict[tuple[str, int], grpc.Channel] = {}
        self._methods: dict[tuple[str, int], dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def _method(self, address: str, name: str, lane: int) -> Any:
        with self._lock:
            if self._closed:
                raise _called_off(address)
            if (key := (address, lane)) not in self._channels:
                channel = self._channels[key] = open_channel(address)
                self._methods[key] = vars(WorkerStub(channel)) | vars(PeerStub(channel))
                self._methods[key]["ExportShards"] = channel.unary_stream(
                    EXPORT_METHOD, ExportShardsRequest.SerializeToString, unframe
                )
            return self._methods[key][name]

    def _invoke(
        self, address: str, name: str, request: Request, lane: int, timeout: float | None
    ) -> Any:
        method = self._method(address, name, lane)
        try:
            return method(request, metadata=self._metadata, timeout=timeout)
        except ValueError:
            if self._closed:  # since the look-up
                raise _called_off(address) from None
            raise

    def call(self, address: str, name: str, request: Request, timeout: float | None = None) -> Any:
        with translated(address):
            return self._invoke(address, name, request, 0, timeout)

    def call_all(self, addresses: Sequence[str], name: str, request: Message) -> None:
        """Side by side. It raises once every call has ended."""
        with ThreadPoolExecutor(len(addresses) or 1, name) as threads:
            list(threads.map(lambda address: self.call(address, name, request), addresses))

    def stream(self, address: str, name: str, request: Request, lane: int = 0) -> Any:
        """Each lane is a connection of its own. The caller translates the errors."""
        return self._invoke(address, name, request, lane, None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for channel in self._channels.values():
            channel.close()


def _called_off(address: str) -> UnavailableError:
    return UnavailableError(f"the call to {address} was called off")
