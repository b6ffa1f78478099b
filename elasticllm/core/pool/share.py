"""One round of sharing a pool out. Each model's own `decide` has said which workers it wants.

Minimums come first. Then every model with requests gets its narrowest group, by priority. What is
left goes to the models that want to grow, by priority again, and evenly among equals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from elasticllm.core.pool import supply
from elasticllm.core.pool.actions import Drop, PoolAction
from elasticllm.core.pool.board import Board, fits
from elasticllm.core.pool.claims import Claim, Need, find_claims
from elasticllm.core.pool.eviction import PATIENCE_S, Way, evict, find_refuge, harm, may_park
from elasticllm.core.pool.history import LOAD_MEMORY_S, PoolHistory
from elasticllm.core.pool.memory import divide_memory, trim_host_cache
from elasticllm.core.pool.placement import clear_own_devices, continue_moves, serve_claim
from elasticllm.core.pool.spec import PoolReason, PoolSpec
from elasticllm.core.pool.view import PoolView
from elasticllm.core.spec import Problem

State = Literal["serving", "parked", "cold"]

OVERLOAD = 0.8  # A model leaves a shared device if prompts take more of its time than this.
MOST_NAMES = 3


@dataclass(frozen=True, kw_only=True)
class Sharing:
    history: PoolHistory = field(default_factory=PoolHistory, repr=False)  # for the next round
    actions: tuple[PoolAction, ...] = ()
    # The rest describes the pool as it is after the actions. Its keys are members' names.
    states: Mapping[str, State] = field(default_factory=dict)
    closed: Mapping[str, str] = field(default_factory=dict)  # why its new requests must be held
    waits: Mapping[str, Problem] = field(default_factory=dict)
    budgets: Mapping[str, int] = field(default_factory=dict)  # each seat's bytes of its device
    devices_wanted: int = 0
    release: tuple[str, ...] = ()  # empty units to give back


def share(spec: PoolSpec, seen: PoolView, earlier: PoolHistory) -> Sharing:
    """Decide what to do now. `earlier` is the history that the last round returned."""
    history = earlier.after(seen)
    board = Board(seen, history)
    _park_the_idle(board)
    continue_moves(board)
    board = _separate_wide_groups(board)

    waiting: dict[str, tuple[Claim, Sequence[str]]] = {}
    lacking = 0
    for claim in find_claims(board):
        name = claim.tenant.name
        if name in board.parked or name in board.closed:
            continue
        outcome = None if name in waiting and not waiting[name][1] else serve_claim(board, claim)
        if not outcome:
            lacking = max(lacking, 0 if claim.tenant.can_wait else len(claim.seats))
            waiting.setdefault(name, (claim, ()))
            continue
        board = outcome.board
        if outcome.awaited:
            waiting.setdefault(name, (claim, outcome.awaited))
    lacking = max(lacking, _relieve_crowding(board), bool(board.closed), board.has_paused)

    active = [t for t in seen.tenants if (t.requests or t.minimum) and not t.can_wait]
    need = max(supply.count_devices(board, active), lacking and len(board.devices) + lacking)
    elapsed_s = 0.0 if earlier.now is None else seen.now - earlier.now
    history = supply.note_need(spec, board, need, elapsed_s)
    is_urgent = any(
        claim.need is Need.MINIMUM or claim.waited_s >= PATIENCE_S for claim, _ in waiting.values()
    )
    wanted = supply.devices_wanted(spec, board, history, is_urgent=is_urgent)
    if wanted > sum(not device.leaving for device in seen.devices):
        history = replace(history, grown_at=seen.now)
    board, release = supply.give_back(board, wanted)

    budgets: dict[str, int] = {}
    for device in seen.devices:
        budgets |= divide_memory(board.present[device.name], device.memory, earlier.budgets)
    drops = tuple(trim_host_cache(spec, board))
    is_growing = wanted > len(board.devices)
    waits = {name: _describe_wait(board, *wait, is_growing) for name, wait in waiting.items()}
    return Sharing(
        history=replace(
            history, closed=frozenset(board.closed), refuges=board.refuges, budgets=budgets
        ),
        actions=(*board.actions, *drops),
        states=_states(board, drops),
        closed={name: why for name, why in board.closed.items() if name not in board.parked},
        waits={name: wait for name, wait in waits.items() if name not in board.parked},
        budgets=budgets,
        devices_wanted=wanted,
        release=release,
    )


def _park_the_idle(board: Board) -> None:
    """A wider model is narrowed by its own controller first, so that it wakes on few devices."""
    for tenant in board.seen.tenants:
        if 0 < len(tenant.placed) <= tenant.floor:
            after_s = tenant.member.spec.autoscaling.narrow_after_s
            if may_park(board, tenant, after_s):
                board.park(tenant, f"it has had no request for {after_s:g} s")


def _separate_wide_groups(board: Board) -> Board:
    """Replicas on shared devices can merge without asking for a worker. The others then leave."""
    for tenant in board.seen.tenants:
        is_beside = any(len(board.future.get(seat.device or "", ())) > 1 for seat in tenant.placed)
        if is_beside and len(tenant.placed) > 1 and not tenant.shares:
            claim, trial = Claim(tenant=tenant, seats=(), need=Need.GROWTH), board.trial()
            if tenant.name not in board.parked and clear_own_devices(trial, claim) is not None:
                board = trial
    return board


def _relieve_crowding(board: Board) -> bool:
    """Take a model off each device that is short of time or memory. Tell if one found no place."""
    is_stuck = False
    for device in board.devices.values():
        occupants = board.future[device.name]
        if len(occupants) < 2 or any(each.is_new or each.seat.leaving for each in occupants):
            continue
        if fits(occupants, device.memory, OVERLOAD):
            continue
        why = f"{len(occupants)} models are too many for {device.name}"
        idle = [each for each in occupants if may_park(board, each.tenant, 0)]
        # An idle model takes none of the device's time, so parking it only helps with memory.
        if idle and sum(each.tenant.enough_bytes for each in occupants) > device.memory:
            evict(board, Way.PARK, min(idle, key=lambda each: harm(board, Way.PARK, each)), why)
            continue
        settled = [each for each in occupants if board.placed_s(each.seat) >= LOAD_MEMORY_S]
        if movable := [each for each in settled if find_refuge(board, each)]:
            mover = min(movable, key=lambda each: each.load)
            evict(board, Way.MOVE, mover, why)
        else:
            is_stuck = is_stuck or bool(settled)
    return is_stuck


def _states(board: Board, drops: Sequence[Drop]) -> dict[str, State]:
    serving = {each.tenant.name for occupants in board.present.values() for each in occupants}
    states: dict[str, State] = {}
    for tenant in board.seen.tenants:
        copies = tenant.cached_on - {drop.node for drop in drops if drop.model == tenant.name}
        states[tenant.name] = (
            "serving" if tenant.name in serving else "parked" if copies else "cold"
        )
    return states


def _describe_wait(board: Board, claim: Claim, awaited: Sequence[str], is_growing: bool) -> Problem:
    if awaited:
        return PoolReason.WAITING_FOR_DEVICES.because(f"it waits for {_join(awaited)} to make way")
    holders = {each.tenant.name: each.tenant for own in board.future.values() for each in own}
    holders.pop(claim.tenant.name, None)
    # Those that are likeliest to give way are named first.
    names = sorted(holders, key=lambda n: (bool(holders[n].minimum), holders[n].member.priority, n))
    count = len(claim.seats)
    what = "a device" if count == 1 else f"{count} devices"
    ways = [f"for {what} from {_join(names)}"] if names else []
    ways += ["for the pool to grow"] if is_growing else []
    whom = ", or ".join(ways) or f"for {what} more than the pool may have: raise devices.max"
    return PoolReason.WAITING_FOR_DEVICES.because(f"it waits {whom}")


def _join(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
