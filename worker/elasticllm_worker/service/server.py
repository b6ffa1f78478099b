"""Starts a worker's gRPC server, and decides when the process may end."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import torch
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from elasticllm.rpc.channel import SERVER_OPTIONS, bind, join_address
from elasticllm.rpc.frames import EXPORT_METHOD
from elasticllm.rpc.tls import server_credentials
from elasticllm_proto.v1 import peer_pb2_grpc, worker_pb2, worker_pb2_grpc
from elasticllm_worker.service.guard import Guard
from elasticllm_worker.service.peer_service import PeerService
from elasticllm_worker.service.worker_service import WorkerService
from elasticllm_worker.worker import Worker

logger = logging.getLogger(__name__)

THREADS = 256  # each open call has one; they start on demand
ABANDONED_S = 10.0


class _Frames(grpc.ServerInterceptor):
    """ExportShards gives its messages as bytes."""

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler, is_export = continuation(details), details.method == EXPORT_METHOD
        return handler._replace(response_serializer=None) if is_export else handler


def start_server(worker: Worker, host: str, port: int) -> tuple[grpc.Server, str]:
    """Return the server and its address."""
    # Copies use one core each, and leave the others to the steps.
    threads = ThreadPoolExecutor(THREADS, "grpc", torch.set_num_threads, (1,))
    interceptors = [Guard(worker.token), _Frames()]
    server = grpc.server(threads, interceptors=interceptors, options=SERVER_OPTIONS)
    worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(worker), server)
    peer_pb2_grpc.add_PeerServicer_to_server(PeerService(worker), server)
    name = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
    checks = health.HealthServicer()
    checks.set(name, "SERVING")
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    port = bind(server, host, port, server_credentials())
    server.start()
    return server, join_address(host, port)


def may_exit(worker: Worker) -> bool:
    """For a worker that is leaving: its shards have moved, or nobody is left to move them."""
    stats = worker.stats()
    if worker.lease or stats.layout is None:
        return worker.lease is None
    idle = stats.group is not None and not stats.group.running + stats.group.waiting
    return idle and time.monotonic() - worker.last_polled > ABANDONED_S
