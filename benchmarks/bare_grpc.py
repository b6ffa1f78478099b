"""The yardstick for a transfer: four gRPC streams between two processes that do nothing else."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from elasticllm.rpc.channel import open_channel
from elasticllm.rpc.chunks import CHUNK_BYTES
from elasticllm_worker.heap import keep_freed_pages

STREAMS = 4
CHUNKS = 400


def _serve(ports: multiprocessing.Queue, tuned: bool) -> None:
    if tuned:
        keep_freed_pages()
    chunk = bytes(CHUNK_BYTES)
    send = grpc.unary_stream_rpc_method_handler(lambda *_: iter([chunk] * CHUNKS))
    handlers = [grpc.method_handlers_generic_handler("bare", {"Send": send})]
    server = grpc.server(ThreadPoolExecutor(STREAMS), handlers)
    ports.put(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination()


def _receive(address: str) -> int:
    with open_channel(address) as channel:
        return sum(map(len, channel.unary_stream("/bare/Send")(b"", wait_for_ready=True)))


def bytes_per_second(tuned: bool) -> float:
    """`tuned` takes the workers' heap settings, which this process then keeps."""
    if tuned:
        keep_freed_pages()
    spawn = multiprocessing.get_context("spawn")
    server = spawn.Process(target=_serve, args=(ports := spawn.Queue(), tuned))
    server.start()
    try:
        address, start = f"127.0.0.1:{ports.get()}", time.perf_counter()
        with ThreadPoolExecutor(STREAMS) as threads:
            return sum(threads.map(_receive, [address] * STREAMS)) / (time.perf_counter() - start)
    finally:
        server.kill()
        server.join()
