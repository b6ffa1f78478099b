"""A worker's state, and the calls that change it. It does one such thing at a time."""

import gc
import logging
import os
import threading
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil

from elasticllm.core.errors import (
    ConflictError,
    ElasticLLMError,
    FailedPreconditionError,
    NotFoundError,
)
from elasticllm.core.options import EngineOptions
from elasticllm.core.overlay import Overlay
from elasticllm.core.stats import Lodging, Memory, WorkerStats
from elasticllm.version import __version__
from elasticllm_proto.v1 import peer_pb2 as peer_pb
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_worker import host
from elasticllm_worker.device import open_device
from elasticllm_worker.group.lending import limit_memory
from elasticllm_worker.group.membership import Membership
from elasticllm_worker.heap import trim_heap
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.memory.store import Cache
from elasticllm_worker.peers import Peers
from elasticllm_worker.reshape.lease import Lease
from elasticllm_worker.reshape.warm_up import warm_up_reshapes
from elasticllm_worker.sleep.shared_copy import SharedCopyPath
from elasticllm_worker.sleep.sleeper import Sleeper
from elasticllm_worker.transfer.chunked import Receiver
from elasticllm_worker.transfer.items import Cargo

logger = logging.getLogger(__name__)

BUSY_WAIT_S = 1.0  # enough for a lost group's clean-up, which no caller knows to wait for
PEER_STATS_TIMEOUT_S = 5.0


class Worker:
    def __init__(self, token: str, gpu: int) -> None:
        self.token, self._gpu = token, gpu
        self.worker_id = uuid.uuid4().hex[:12]
        self.leaving = False
        self.last_polled = time.monotonic()
        self.lease: Lease | None = None
        self._membership: Membership | None = None
        self._sleeper: Sleeper | None = None
        self._host_copy = SharedCopyPath()
        self._memory_limit: int | None = None
        self._lodging: Lodging | None = None
        self._busy = threading.Lock()
        self._highest_epoch = 0

    @property
    def membership(self) -> Membership:
        if (membership := self._membership) is None:
            raise FailedPreconditionError("this worker has no model: call LoadModel first")
        return membership

    @property
    def model(self) -> LoadedModel:
        return self.membership.model

    def _acquire(self) -> None:
        if not self._busy.acquire(timeout=BUSY_WAIT_S):
            doing = "a reshape" if self.lease else "another load, append or delete"
            raise ConflictError(f"this worker is in {doing}: try again when that is over")
        if self._membership:
            self._membership.leave_if_ended()

    def _release(self) -> None:
        trim_heap()
        self._busy.release()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        self._acquire()
        try:
            yield
        finally:
            self._release()

    # ---- Loading

    def load(
        self,
        options: EngineOptions,
        shards: Collection[int],
        peers: Iterable[str],
        overlays: Sequence[Overlay],
    ) -> None:
        with self.exclusive():
            if self._membership:
                self._check_reload(options)
                if self.model.use(overlays):
                    self.model.store.hold(())
                self._hold(shards, peers)
                return
            model = LoadedModel(options, open_device(options.device, self._gpu), self._memory_limit)
            membership = Membership(model, self._busy)
            try:
                model.use(overlays)
                membership.warm_up()
                self._membership = membership
                with ThreadPoolExecutor(1, "warm-up") as beside:
                    warming = beside.submit(warm_up_reshapes, model, in_pool=bool(self._lodging))
                    self._hold(shards, peers)
                    warming.result()
                logger.info("loaded %s", model.info)
            except BaseException:
                self._membership = None
                self._host_copy.close()
                membership.close()
                raise
            gc.freeze()  # a full collection over PyTorch's objects would stall a step

    def _check_reload(self, options: EngineOptions) -> None:
        self.check_awake()
        loaded = self.model.options
        if options not in (loaded, replace(loaded, revision=self.model.info.revision or None)):
            raise FailedPreconditionError(
                f"this worker has {loaded.model} with other options: call Unload first"
            )
        if layout := self.membership.layout:
            raise FailedPreconditionError(f"this worker serves in group {layout.group}")

    def _hold(self, shards: Collection[int], peers: Iterable[str]) -> None:
        model, store, wanted = self.model, self.model.store, set(shards)
        model.check_shards(shards)
        store.check_budget(wanted, Cache(frozenset(wanted), 1))
        store.hold(store.shards & wanted)
        if (copy := self._host_copy.open(model)) and (kept := copy.shards & wanted - store.shards):
            model.device.adopt_transfer_thread()
            with store.filling(kept):
                copy.restore(kept)
        with closing(Peers(self.token)) as channels:
            for address in peers:
                if wanted - store.shards:
                    self._copy_from(channels, address, wanted - store.shards)
        if wanted - store.shards:
            model.read_shards(wanted - store.shards)
            if model.info.borrows_layers:
                try:
                    self.membership.check_borrowed_layers()
                except BaseException:
                    store.hold(())
                    raise

    def _copy_from(self, channels: Peers, address: str, wanted: set[int]) -> None:
        try:
            stats = channels.at(address).worker.GetStats(pb.GetStatsRequest(), PEER_STATS_TIMEOUT_S)
            shards = wanted.intersection(stats.shards)
            if shards and stats.model.model_id == self.model.info.model_id:
                with self.model.store.filling(shards):
                    Receiver(self.model, Cargo(shards)).pull(channels, address)
        except ElasticLLMError as error:
            logger.warning("no shards from %s, so they come from elsewhere: %s", address, error)

    def unload(self) -> None:
        with self.exclusive():
            membership, self._membership = self._membership, None
            self._host_copy.name("")
            self._memory_limit = self._lodging = None
            if self._sleeper:
                self._sleeper.close()
                self._sleeper = None
            if membership:
                membership.close()
                gc.unfreeze()
                gc.collect()
                membership.model.device.release_cached()

    # ---- Sleep

    def check_awake(self) -> None:
        if self._sleeper:
            raise FailedPreconditionError("this worker is asleep: wake it up first")

    def sleep(self, level: int) -> None:
        with self.exclusive():
            self._sleeper = self._sleeper or Sleeper(self.membership)
            self._sleeper.deepen(level, self._host_copy.open(self.model))

    def wake_up(self, overlays: Sequence[Overlay]) -> None:
        with self.exclusive():
            if not self._sleeper:
                raise FailedPreconditionError("this worker is awake: call Sleep first")
            self._sleeper.wake(overlays)
            self._sleeper = None

    # ---- Pools

    def use_host_copy(self, path: str) -> None:
        """It takes no lock, as writing may take seconds, and a reshape should not wait for that."""
        if path != self._host_copy.path:
            self.check_awake()
            self._host_copy.name(path)
        if path and (membership := self._membership):
            if not (copy := self._host_copy.open(model := membership.model)):
                raise NotFoundError(f"{path} is no host copy of {model.info.name}")
            copy.save(model.store.shards)

    def limit_memory(self, limit: int | None, lodging: Lodging | None = None) -> None:
        with self.exclusive():
            if self._membership:
                limit_memory(self._membership, limit)
            self._memory_limit, self._lodging = limit, lodging

    # ---- Reshapes

    def take_lease(self, request: peer_pb.LeaseRequest) -> Lease:
        if request.worker_id != self.worker_id:
            raise FailedPreconditionError(
                f"worker {request.worker_id} is gone: {self.worker_id} has its address now"
            )
        self._acquire()
        try:
            self.check_awake()
            if request.target.epoch <= self._highest_epoch:
                raise ConflictError(
                    f"the new epoch must be above {self._highest_epoch}: read the stats again"
                )
            self.lease = Lease(request, self.membership, self.token, self._note_epoch)
        except BaseException:
            self._release()
            raise
        gc.disable()  # a collection would add its milliseconds to the pause
        return self.lease

    def _note_epoch(self, epoch: int) -> None:
        self._highest_epoch = epoch

    @contextmanager
    def leased(self, reshape_id: str) -> Iterator[Lease]:
        lease = self.lease
        if lease is None or lease.reshape_id != reshape_id:
            raise ConflictError("this worker is not in that reshape, or it is over")
        with lease.in_use():
            yield lease

    def finish(self, reshape_id: str, *, undo: bool = False) -> None:
        lease = self.lease
        if lease and lease.reshape_id == reshape_id:
            lease.finish(self._drop_lease, undo=undo)

    def _drop_lease(self) -> None:
        self.lease = None
        gc.enable()
        self._release()

    def give_up_if_stuck(self, timeout_s: float, cause: str) -> None:
        """Pings do not notice a hung device or a silent collective, so a leader times its steps."""
        epoch, leader = self._membership.role if self._membership else (None, None)
        if epoch and leader and leader.step_age_s() > timeout_s:
            epoch.fail(cause)

    # ---- Stats

    def memory(self) -> Memory:
        resident = psutil.Process().memory_info().rss
        if not (membership := self._membership):
            return Memory(resident_bytes=resident)
        store = membership.model.store
        free, total = store.device.free_and_total()
        return Memory(
            weight_bytes=store.footprint.weight_bytes(store.mapped),
            kv_bytes=store.kv_bytes,
            budget_bytes=store.footprint.budget,
            resident_bytes=resident,
            device_free_bytes=free,
            device_total_bytes=total,
            peak_bytes=store.peak_bytes,
        )

    def stats(self) -> WorkerStats:
        stats = WorkerStats(
            worker_id=self.worker_id,
            pid=os.getpid(),
            version=__version__,
            host_id=host.host_id(),
            memory=self.memory(),
            highest_epoch=self._highest_epoch,
            busy=self._busy.locked(),
            leaving=self.leaving,
            lodging=None if self._sleeper else self._lodging,
        )
        if not (membership := self._membership):
            return stats
        model, (epoch, leader) = membership.model, membership.role
        stats = replace(
            stats,
            device_name=model.device.name,
            model=model.info,
            shards=tuple(sorted(model.store.shards)),
        )
        if epoch is None or epoch.failure:
            return stats
        if leader is None:
            return replace(stats, layout=epoch.layout)
        group = leader.stats()
        is_lending = (full := membership.full_blocks(epoch)) > epoch.kv_blocks
        group = replace(
            group,
            kv_blocks_lent=full - group.kv_blocks_total if is_lending else 0,
            max_width=membership.max_width,
            all_reduce_s=epoch.runner.all_reduce_s,
            all_reduce_token_s=epoch.runner.all_reduce_token_s,
            all_reduces=model.description.all_reduces,
        )
        return replace(stats, layout=epoch.layout, group=group)
