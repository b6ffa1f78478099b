"""The autoscaling rules: from recent load to a width for each group, and a number of groups."""

from dataclasses import dataclass

from elasticllm.core.policy.choose.limits import NOTABLE, Limits
from elasticllm.core.policy.history import History
from elasticllm.core.policy.observe.observation import Replica
from elasticllm.core.spec import Spec
from elasticllm.core.stats import GroupStats


def blocks_in_demand(stats: GroupStats) -> int:
    return max(stats.kv_blocks_used, stats.kv_blocks_wanted)


@dataclass(frozen=True)
class Thresholds:
    """Growth is quick and shrinking is slow, and only to where the load causes no growth."""

    spec: Spec
    limits: Limits
    history: History

    def width(self, replica: Replica) -> tuple[int, str] | None:
        """Return another width for this group with the reason, if one is called for."""
        return self._widen(replica) or self._narrow(replica)

    def add_replica(self, replicas: list[Replica]) -> str | None:
        """Give the reason for another group, if all have queues that widening will not end."""
        seconds = self.spec.autoscaling.widen_after_s
        for replica in replicas:
            window = self.history.throughout(replica, seconds)
            if not window or not all(self._is_saturated(replica, stats) for stats in window):
                return None
        waiting = sum(replica.stats.waiting for replica in replicas)
        return f"requests have queued for {seconds:g} s ({waiting} now), and widening cannot help"

    def drop_replica(self, replica: Replica, others: list[Replica]) -> str | None:
        """Give the reason to retire this group, if the others could have carried recent load."""
        rules = self.spec.autoscaling
        seconds = rules.narrow_after_s
        windows = [self.history.throughout(each, seconds) for each in (replica, *others)]
        if not all(windows) or self.history.now - self.history.regrouped_at < seconds:
            return None
        if any(stats.waiting or stats.short_of_cache for window in windows for stats in window):
            return None
        running = sum(max(stats.running for stats in window) for window in windows)
        if not others:
            # The step counter also tells of requests that came and went between two looks.
            is_idle = not running and windows[0][0].steps == replica.stats.steps
            return f"no request for {seconds:g} s" if is_idle else None
        blocks = sum(max(map(blocks_in_demand, window)) for window in windows)
        sizes = [other.stats.kv_blocks_total for other in others]
        seats = self.spec.engine.seats(replica.model.device)
        if (
            blocks > rules.narrow_below * sum(sizes)
            or running > rules.narrow_below * seats * len(others)
            or max(stats.kv_blocks_longest for stats in windows[0]) > max(sizes)
            or self.history.stranded(replica)
        ):
            return None
        return (
            f"at most {running} requests in {blocks} KV blocks for {seconds:g} s, and the other "
            f"groups have {sum(sizes)} blocks"
        )

    def reserve(self, replicas: list[Replica]) -> int:
        """Count the workers that recent load called for, so that a lull does not withdraw them."""
        widths, saturated = 0, bool(replicas) and len(replicas) < self.spec.max_replicas
        for replica in replicas:
            window = self.history.recent(replica, self.spec.autoscaling.narrow_after_s)
            wanted = (self._wider(replica, stats) for stats in window if self._is_pressed(stats))
            widths += max(wanted, default=replica.width) - replica.width
            saturated = saturated and any(self._is_saturated(replica, stats) for stats in window)
        return widths + saturated * self.limits.floor

    def _widen(self, replica: Replica) -> tuple[int, str] | None:
        stats, rules = replica.stats, self.spec.autoscaling
        width, total = self._wider(replica, stats), stats.kv_blocks_total
        if width == replica.width:
            return None
        if stats.kv_blocks_longest > total:
            why = f"a request needs {stats.kv_blocks_longest} KV blocks of {total}"
        elif self._is_short(stats):
            why = f"requests wait for room, and want {stats.kv_blocks_wanted} KV blocks of {total}"
        else:
            window = self.history.throughout(replica, rules.widen_after_s)
            if not window or not all(map(self._is_pressed, window)):
                return None
            why = (
                f"cache usage of {rules.widen_above:.0%} or more for {rules.widen_after_s:g} s "
                f"({stats.kv_blocks_used} KV blocks of {total})"
            )
        return width, f"{why}; width {width} has {replica.blocks(width)}"

    def _narrow(self, replica: Replica) -> tuple[int, str] | None:
        rules = self.spec.autoscaling
        window = self.history.throughout(replica, rules.narrow_after_s)
        if not window or any(map(self._is_pressed, window)):
            return None
        peak = max(map(blocks_in_demand, window))
        longest = max(stats.kv_blocks_longest for stats in window)
        for width in self.limits.gainful_widths(replica.model):
            blocks = replica.blocks(width)
            need = peak * self._swelling(replica, width)
            fits = need <= rules.narrow_below * blocks and longest <= blocks
            if width < replica.width and fits and not self.history.stranded(replica, width):
                return width, (
                    f"at most {peak} KV blocks in use for {rules.narrow_after_s:g} s; "
                    f"width {width} has {blocks}"
                )
        return None

    def _swelling(self, replica: Replica, width: int) -> float:
        """Estimate by what factor the same load would take more blocks at a narrower width."""
        return 1.0

    def _wider(self, replica: Replica, stats: GroupStats) -> int:
        """Find the first wider width that ends the pressure, or else the widest that gains room."""
        need = blocks_in_demand(stats) / self.spec.autoscaling.widen_above
        width, longest = replica.width, stats.kv_blocks_longest
        for step in self.limits.gainful_widths(replica.model):
            # A small gain is not worth the workers, unless a request cannot run without it.
            least = replica.blocks(width) * (NOTABLE if longest <= replica.blocks(width) else 1)
            if step > replica.width and replica.blocks(step) > least:
                width = step
                if replica.blocks(step) > need and replica.blocks(step) >= longest:
                    break
        return width

    def _is_short(self, stats: GroupStats) -> bool:
        """The numbers must confirm the flag, which is stale from a reshape until the next step."""
        need = max(blocks_in_demand(stats), stats.kv_blocks_longest)
        line = self.spec.autoscaling.widen_above * stats.kv_blocks_total
        return stats.short_of_cache and need >= line

    def _is_pressed(self, stats: GroupStats) -> bool:
        return self._is_short(stats) or stats.cache_usage >= self.spec.autoscaling.widen_above

    def _is_saturated(self, replica: Replica, stats: GroupStats) -> bool:
        can_widen = stats.short_of_cache and self._wider(replica, stats) > replica.width
        return stats.waiting > 0 and not can_widen
