"""A worker as a process: its environment, its signals and its end."""

import faulthandler
import ipaddress
import logging
import os
import signal
import sys
import threading
import time
import uuid
from contextlib import suppress
from typing import NoReturn

from elasticllm.core.checks import refuse
from elasticllm_worker import host as machine
from elasticllm_worker.heap import keep_freed_pages

logger = logging.getLogger(__name__)

STEP_TIMEOUT_VARIABLE = "ELASTICLLM_STEP_TIMEOUT"
POLL_S = 0.1
FLUSH_S = 2.0  # for the last replies, such as that of the reshape which let this worker go


def run_worker(
    *, host: str, port: int, token: str, gpu: int, shares_gpu: bool, ready_fd: int | None
) -> NoReturn:
    terminated, step_timeout_s = threading.Event(), _step_timeout_s()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    set_up_process(host, shares_gpu)
    # Only now, since the libraries read their environment as they load.
    from elasticllm_worker.kernels import preload_triton
    from elasticllm_worker.service.server import may_exit, start_server
    from elasticllm_worker.worker import Worker

    preload_triton()
    worker = Worker(token, gpu)
    server, address = start_server(worker, host, port)
    logger.info("worker %s listens on %s", worker.worker_id, address)
    if ready_fd is not None:
        with os.fdopen(ready_fd, "w") as ready:
            print(address, file=ready)
    stuck = f"a step took over {step_timeout_s:g} s: if it needs to, raise {STEP_TIMEOUT_VARIABLE}"
    while not (worker.leaving and may_exit(worker)):
        time.sleep(POLL_S)
        worker.leaving = terminated.is_set()
        worker.give_up_if_stuck(step_timeout_s, stuck)
    server.stop(FLUSH_S).wait()
    os._exit(0)  # the engine thread may be in a collective, which nothing can join


def _step_timeout_s() -> float:
    text, seconds = os.environ.get(STEP_TIMEOUT_VARIABLE) or "300", 0.0
    with suppress(ValueError):
        seconds = float(text)
    if not seconds > 0:
        refuse(STEP_TIMEOUT_VARIABLE, "a positive number of seconds", text)
    return seconds


def exit_with(parent: int) -> None:
    """Polls, because a pipe would stay open in any child that the parent has forked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_S)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()


def set_up_process(host: str, shares_gpu: bool) -> None:
    """Call it before PyTorch is imported."""
    sys.setswitchinterval(0.0005)  # the engine thread must not wait long for a busy gRPC thread
    machine.set_urgency(urgent=False)
    keep_freed_pages()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # prints every thread's stack
    settings = {
        "NCCL_RUNTIME_CONNECT": "0",  # connect in prepare, not in the new layout's first step
        # Over NVLink SHARP, NCCL 2.26 and later gather in the GPUs' order and not in the ranks'.
        "NCCL_ALGO": "allgather:^nvls",
        "GOMP_SPINCOUNT": "5000",  # spans the gap between two operations, but not a busy neighbour
        # oneDNN keeps 0.7 MiB of code for each shape of a product, and makes it in 1 ms.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
        "LRU_CACHE_CAPACITY": "64",
    }
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            settings["NCCL_SOCKET_IFNAME"] = "lo"
    if shares_gpu:  # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts
        settings["NCCL_HOSTID"] = uuid.uuid4().hex
    for name, value in settings.items():
        os.environ.setdefault(name, value)
