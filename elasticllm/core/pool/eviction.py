"""The ways to get a model off a device, from the gentlest to the harshest, and who may use them."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from math import inf
from typing import NamedTuple

from elasticllm.core.pool.actions import Place
from elasticllm.core.pool.board import FULL_LOAD, Board, Occupant, fits
from elasticllm.core.pool.claims import Claim, Need
from elasticllm.core.pool.view import Device, Seat, Tenant

# A model that comes to a device keeps it for this long. One that wants to grow also waits this
# long for another's next request. Both keep devices from going back and forth.
TURN_S = 10.0
# A model waits for another to fall idle before it narrows a busy one, unless it outranks that one.
# It waits longer before it closes one of its own priority.
NARROW_AFTER_S = 3.0
PATIENCE_S = 5.0
# A paused model asks for its device back when it has this little lead, which a wake-up uses up.
DUE_S = 0.8
PAUSE_MARGIN_S = 1.5  # A model pauses only for one that has this much less lead.
REFILL_WEIGHT = 6.0  # Computing its KV again uses up its lead, and slows its neighbours too.


class Way(IntEnum):
    WAIT = 1  # It is leaving already.
    PARK = 2  # It is idle, and as narrow as it can be.
    MOVE = 3  # Another device has room for it.
    NARROW = 4  # It can do with a worker fewer.
    PAUSE = 5  # Its streams are ahead of their target, so they can stand still while it is parked.
    CLOSE = 6  # Its new requests are held, and it is parked when the others have ended.
    QUEUE = 7  # It will be closed once it has had its turn.


class Harm(NamedTuple):
    """The least harm is done to a model that is closed already, unimportant, or little used."""

    way: int = 0
    is_open: bool = False
    priority: int = 0
    requests: float = 0.0  # how many it usually has open on each of its devices
    used_at: float = 0.0
    scarcity: int = 0  # The more devices it has, the lower this is.


NO_HARM = Harm()


def make_room(
    board: Board, device: Device, comer: Occupant, claim: Claim, most_load: float = FULL_LOAD
) -> list[tuple[Way, Occupant]] | None:
    """Evict until `comer` would fit. If that cannot be, the board is left half changed."""
    evicted: list[tuple[Way, Occupant]] = []
    while True:
        others = [each for each in board.future[device.name] if each.seat is not comer.seat]
        if fits((*others, comer), device.memory, most_load):
            return evicted
        ways = [(way, each) for each in others if (way := _way_out(board, each, claim))]
        if not ways:
            return None
        # The last of those that must go is taken first, as it may make room enough by itself.
        for choice in sorted(ways, key=lambda pair: harm(board, *pair)):
            others.remove(choice[1])
            if fits((*others, comer), device.memory, most_load):
                break
        evict(board, *choice, claim.why)
        evicted.append(choice)


def harm(board: Board, way: Way, victim: Occupant) -> Harm:
    tenant = victim.tenant
    is_open = tenant.name not in board.history.closed
    requests, used_at = board.popularity(tenant), -board.idle_s(tenant)
    return Harm(way, is_open, tenant.member.priority, requests, used_at, -len(tenant.placed))


def evict(board: Board, way: Way, victim: Occupant, why: str) -> None:
    tenant, device = victim.tenant, victim.seat.device
    if way is Way.PARK:
        board.park(tenant, f"it is idle, and {why}")
    elif way is Way.MOVE:
        refuge = find_refuge(board, victim)
        assert refuge
        board.reclaim(victim, f"it moves from {device} to {refuge.name}, because {why}")
        board.reserve(refuge.name, victim)
    elif way is Way.NARROW:
        board.reclaim(victim, f"it gives up {device}, because {why}")
    elif way is Way.PAUSE:
        board.pause(tenant, f"its streams can wait for {tenant.lead_s:.1f} s, and {why}")
    elif way is Way.CLOSE and tenant.requests == tenant.held and tenant.is_steady:
        board.park(tenant, f"it has had its turn, and {why}")
    elif way is Way.CLOSE:
        board.close(tenant, f"its new requests wait until it has made way, because {why}")
    else:
        board.expect_gone(victim)


def find_refuge(board: Board, occupant: Occupant) -> Device | None:
    """Find the fullest other device to which a group of width 1 can move now."""
    tenant, seat = occupant.tenant, occupant.seat
    if not (tenant.shares and seat.group and tenant.is_steady) or seat.leaving:
        return None
    if tenant.member.spec.paused or board.placed_s(seat) < TURN_S:
        return None
    return max(
        (device for device in board.devices.values() if board.has_room(device, occupant)),
        key=lambda device: sum(each.tenant.floor_bytes for each in board.future[device.name]),
        default=None,
    )


def may_park(board: Board, tenant: Tenant, idle_s: float) -> bool:
    is_free = tenant.is_steady and not (tenant.requests or _is_pinned(board, tenant))
    return is_free and board.idle_s(tenant) >= idle_s


def _is_pinned(board: Board, tenant: Tenant) -> bool:
    is_placed = any(isinstance(a, Place) and a.model == tenant.name for a in board.actions)
    return bool(tenant.minimum or tenant.member.spec.paused or is_placed)


def _way_out(board: Board, occupant: Occupant, claim: Claim) -> Way | None:
    tenant, seat = occupant.tenant, occupant.seat
    if occupant.is_new or tenant is claim.tenant or tenant.member.spec.paused:
        return None
    staying = board.staying(tenant)
    if seat.leaving:
        has_no_successor = len(tenant.placed) < len(tenant.seats) and not _suffice(tenant, staying)
        if not has_no_successor:
            return Way.WAIT
    elif _suffice(tenant, [each for each in staying if each is not seat]):
        if find_refuge(board, occupant) and tenant.requests:
            return Way.MOVE
        return Way.NARROW if _may_narrow(board, occupant, claim) else None
    if may_park(board, tenant, TURN_S if claim.need is Need.GROWTH else 0):
        return Way.PARK
    if find_refuge(board, occupant):
        return Way.MOVE
    if claim.need is Need.GROWTH or _is_pinned(board, tenant):
        return None
    if _may_pause(board, occupant, claim):
        return Way.PAUSE
    since = board.history.tenancies[tenant.name].serving_since
    has_had_turn = since is not None and board.seen.now - since >= TURN_S
    lead = claim.tenant.member.priority - tenant.member.priority
    is_due = claim.is_starved or claim.waited_s >= (inf if lead < 0 else 0 if lead else PATIENCE_S)
    if claim.need is Need.MINIMUM or (is_due and has_had_turn):
        return Way.CLOSE
    return Way.QUEUE if is_due else None


def _may_pause(board: Board, occupant: Occupant, claim: Claim) -> bool:
    """Only one narrowest group with a host copy comes back soon enough."""
    victim, rival = occupant.tenant, claim.tenant
    spare_s = victim.lead_s - PAUSE_MARGIN_S - REFILL_WEIGHT * victim.refill_s
    if rival.lead_s > min(DUE_S, spare_s):
        return False
    hosts = {d.host for d in board.seen.devices if any(s.device == d.name for s in victim.placed)}
    is_quick = victim.is_steady and len(victim.placed) <= victim.floor and hosts <= victim.cached_on
    has_right = claim.is_starved or rival.member.priority >= victim.member.priority
    return is_quick and has_right


def _may_narrow(board: Board, occupant: Occupant, claim: Claim) -> bool:
    victim, rival = occupant.tenant, claim.tenant
    if claim.need is not Need.GROWTH:
        is_junior = victim.member.priority < rival.member.priority
        is_due = claim.need is Need.MINIMUM or claim.waited_s >= NARROW_AFTER_S
        is_due = is_due and claim.may_slow(board.popularity(victim))
        return is_due or is_junior or not victim.requests
    if not rival.requests or board.placed_s(occupant.seat) < TURN_S:
        return False
    if rival.member.priority != victim.member.priority:
        return rival.member.priority > victim.member.priority
    if not victim.requests and board.idle_s(victim) >= TURN_S:
        return True
    # Equals even out. The taker ends with no more than the giver, so nothing is taken back.
    # Nor is the giver left with more requests on each device than the taker has now.
    coming = sum(each.tenant is rival for own in board.future.values() for each in own)
    lost = victim.floor if occupant.seat.group and len(victim.shape) > 1 else 1
    left = len(board.staying(victim)) - lost
    return left > coming and rival.requests * left >= victim.requests * coming


def _suffice(tenant: Tenant, seats: Sequence[Seat]) -> bool:
    """Tell whether these workers make up the model's minimum, and can answer all its requests."""
    sizes = Counter(seat.group for seat in seats)
    unformed = sizes.pop(None, 0) // tenant.floor
    groups = unformed + sum(size >= tenant.floor for size in sizes.values())
    is_enough = len(seats) >= max(tenant.minimum, tenant.least)
    return is_enough and groups >= max(1, tenant.member.spec.min_replicas)
