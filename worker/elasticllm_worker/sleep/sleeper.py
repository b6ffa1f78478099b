"""To its group, a sleeping worker's shards are missing: the leader lets no request in."""

import threading
from collections.abc import Sequence

from elasticllm.core.errors import UnavailableError
from elasticllm.core.overlay import Overlay
from elasticllm_worker.group.membership import Membership
from elasticllm_worker.sleep.host_copy import HostCopy
from elasticllm_worker.sleep.shared_copy import SharedCopy
from elasticllm_worker.transfer.items import weights_of

OFFLOAD, DISCARD = 1, 2  # the levels that free memory


class Sleeper:
    """One sleep. Its caller holds the worker's lock. A call that fails can be made again."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._model = membership, membership.model
        self._shards = self._model.store.shards
        self._level = 0
        self._copy: HostCopy | None = None
        self._shared: SharedCopy | None = None
        self._outdated: set[str] = set()  # keys
        self._tell_leader(missing=True)

    def deepen(self, level: int, shared: SharedCopy | None = None) -> None:
        if level <= self._level:
            return
        model = self._model
        if level == OFFLOAD and shared:
            shared.save(self._shards)
            self._shared = shared
        elif level == OFFLOAD:
            model.device.adopt_transfer_thread()
            tensors = [it.view(0, it.info.size) for it in weights_of(model, self._shards)]
            self._copy = HostCopy(model.device, tensors)
        else:
            self.close()
        self._level = level
        model.store.hold((), 0)
        model.device.release_cached()

    def wake(self, overlays: Sequence[Overlay]) -> None:
        self._outdated |= self._model.use(overlays)
        if self._shards:
            try:
                self._fill()
            except BaseException:
                if self._level:
                    self._model.device.wait()  # Copies into the first shards may be under way.
                    self._model.store.hold((), 0)
                raise
        self._tell_leader(missing=False)
        if self._copy:  # which takes longer than the copy back did
            threading.Thread(target=self.close, name="unpin", daemon=True).start()

    def _fill(self) -> None:
        model, epoch = self._model, self._membership.epoch
        # The first shards are copied while the others get their pages, which takes about as long.
        first = sorted(self._shards)[: len(self._shards) // 4]
        if self._shared and first:
            model.store.hold(first, 0)
            self._shared.restore(first)
        model.store.hold(self._shards, epoch.kv_blocks if epoch else 0)
        with model.store.filling(self._shards):
            if self._copy:
                self._copy.restore()
            elif self._shared:
                self._shared.restore(self._shards.difference(first))
            if self._level == DISCARD:
                model.fill(self._shards, None, common=True)
            elif self._outdated:
                model.fill(self._shards, self._outdated, common=True)

    def close(self) -> None:
        copy, self._copy, self._shared = self._copy, None, None
        if copy:
            copy.close()

    def _tell_leader(self, *, missing: bool) -> None:
        try:
            self._membership.tell_leader(self._shards, missing=missing)
        except UnavailableError as error:
            if epoch := self._membership.epoch:
                epoch.fail(f"the leader was lost: {error}")
            self._membership.leave_if_ended()
