"""What a pool sees at one moment: its devices, and what each member has and wants."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from elasticllm.core.policy.choose.limits import find_limits
from elasticllm.core.pool.spec import Member
from elasticllm.core.spec import Status


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    memory: int  # the bytes that its models may use together
    node: str = ""
    unit: str  # what is given back as a whole
    pod: str = ""  # Where there are pods, the workers of only one pod can share host memory.
    is_ready: bool = True  # If it is not, it was asked for and has yet to come.
    leaving: bool = False  # Its node is being drained. Whoever lists it tells the controllers.

    @property
    def host(self) -> str:
        """This names the host memory that its workers use."""
        return self.pod or self.node


@dataclass(frozen=True, kw_only=True)
class Seat:
    """A worker that a member's controller has asked for. Its name is unique in the pool."""

    name: str
    device: str | None = None  # None while it waits for one, or is parked
    group: str | None = None
    last_device: str | None = None  # where it was before it was parked
    leaving: bool = False  # It has been reclaimed, and its controller is moving away from it.


@dataclass(frozen=True, kw_only=True)
class Tenant:
    """A member, with its workers and its load."""

    member: Member
    seats: tuple[Seat, ...] = ()
    requests: int = 0  # all that are open, the held ones included
    held: int = 0  # those that a gateway holds, because no group may take them
    used_at: float = 0.0  # when a request was last open, if that may have been between two looks
    lead_s: float = 0.0  # Its requests could do without a token for so long, and still be in time.
    refill_s: float = 0.0  # It would take about so long to compute its requests' KV again.
    shape: tuple[int, ...] = ()  # the widths that its controller wants
    floor: int = 1  # the narrowest width at which it fits
    least_width: int = 1  # the narrowest width that holds its longest live request
    weight_bytes: int = 0
    floor_bytes: int = 0  # the least that it needs of a shared device. With 0, it shares none.
    wanted_bytes: int = 0  # what would hold the requests of its fullest group
    work_s: float = 0.0  # a counter of the seconds that its steps with prompts have taken
    cached_on: frozenset[str] = frozenset()  # the hosts whose memory has its weights
    is_steady: bool = True  # No load or reshape is under way, so it may be parked.

    @cached_property
    def name(self) -> str:
        return self.member.name

    @cached_property
    def minimum(self) -> int:
        return self.member.minimum(self.floor)

    @cached_property
    def least(self) -> int:
        """It cannot answer all its requests with fewer workers than this."""
        return max(self.floor, self.least_width)

    @cached_property
    def enough_bytes(self) -> int:
        return max(self.floor_bytes, self.wanted_bytes)

    @cached_property
    def placed(self) -> tuple[Seat, ...]:
        return tuple(seat for seat in self.seats if seat.device)

    @cached_property
    def can_wait(self) -> bool:
        """It is paused, and its streams are still ahead of their target."""
        return self.lead_s > 0 and not self.placed

    @cached_property
    def shares(self) -> bool:
        """A wide group shares no device, as an all-reduce would wait for its time slice."""
        groups = [seat.group for seat in self.seats if seat.group]
        is_narrow = max((self.least, *self.shape)) == 1 and len(set(groups)) == len(groups)
        return bool(self.floor_bytes) and is_narrow


def tenant_of(
    member: Member,
    status: Status,
    seats: Sequence[Seat],
    *,
    held: int = 0,
    used_at: float = 0.0,
    cached_on: frozenset[str] = frozenset(),
    is_steady: bool = True,
    fixed_bytes: int = 0,
    block_bytes: int = 0,
) -> Tenant:
    """Describe a member by its controller's status.

    At width 1 it takes `fixed_bytes` for weights and overhead, and `block_bytes` for each KV block.
    Without these, it shares no device.
    """
    stats, model = [group.stats for group in status.groups], status.model
    tenant = Tenant(
        member=member,
        seats=tuple(seats),
        requests=held + sum(each.running + each.waiting for each in stats),
        held=held,
        used_at=used_at,
        shape=status.wanted,
        floor=member.spec.min_width,
        work_s=sum(each.totals.prompt_s for each in stats),
        cached_on=cached_on,
        is_steady=is_steady,
    )
    if not model:
        return tenant
    limits, blocks = find_limits(member.controller_spec, model, 1), model.kv_blocks_by_width
    longest = max((each.kv_blocks_longest for each in stats), default=0)
    holding = (width for width in limits.widths if blocks[width - 1] >= longest)
    # Its floor holds one request of the greatest length, so that sharing never refuses a request.
    fewest = min(blocks[0], model.cache.blocks_needed(model.max_model_len))
    wanted = max((max(each.kv_blocks_used, each.kv_blocks_wanted) for each in stats), default=0)
    cached = sum(each.kv_blocks_used for each in stats) * model.block_size
    computed = sum(each.totals.computed_tokens for each in stats)
    return replace(
        tenant,
        refill_s=computed and tenant.work_s * cached / computed,
        floor=limits.floor,
        least_width=next(holding, limits.floor),
        weight_bytes=model.weight_bytes,
        floor_bytes=fixed_bytes and fixed_bytes + fewest * block_bytes,
        wanted_bytes=fixed_bytes + min(blocks[0], wanted) * block_bytes,
    )


@dataclass(frozen=True, kw_only=True)
class PoolView:
    now: float
    devices: tuple[Device, ...] = ()
    tenants: tuple[Tenant, ...] = ()
