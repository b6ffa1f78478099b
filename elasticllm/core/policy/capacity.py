"""How many requests a second one group can take within the targets, and what runs out first."""

from math import exp, inf, sqrt
from typing import NamedTuple

from elasticllm.core.policy.costs import StepCost
from elasticllm.core.policy.demand import Mix

MISSES = 0.01  # the share of requests that may be outside the targets
TAIL = 2.3  # standard deviations that leave as many
SHORT_OUTPUT = 1 / 3  # of the mean. Short outputs suffer most from other requests' prompts.
LONG_PROMPT = 2.0  # standard deviations above the mean
CACHE, COMPUTE = "cache", "compute"


class Room(NamedTuple):
    """The sizes of a group."""

    cache_tokens: int
    seats: int
    step_tokens: int


class Targets(NamedTuple):
    first_token_s: float = inf
    gap_s: float = inf


class Capacity(NamedTuple):
    rate: float
    limit: str  # CACHE or COMPUTE


def when_idle(cost: StepCost, room: Room, mix: Mix) -> Targets:
    """The times of a long request that has the group to itself."""
    tokens = mix.prompt + LONG_PROMPT * sqrt(max(0.0, mix.prompt_squared - mix.prompt**2))
    steps = 1 + tokens / room.step_tokens
    return Targets(
        steps * cost.fixed_s + tokens * cost.token_s, cost.fixed_s + tokens * cost.context_s
    )


def find_capacity(cost: StepCost, room: Room, mix: Mix, targets: Targets) -> Capacity:
    """For requests that arrive at random, at a steady rate."""
    prompt_s, reading_s = mix.prompt * cost.token_s, mix.context * cost.context_s
    prompt_s2 = mix.prompt_squared * cost.token_s**2
    length, chunk_s = mix.context / mix.output, room.step_tokens * cost.token_s
    may_wait_s = targets.first_token_s - when_idle(cost, room, mix).first_token_s
    short_life_s = max(2.0, SHORT_OUTPUT * mix.output) * targets.gap_s

    def lacks(rate: float) -> str:
        # Prompts and cache reads take their share of the time, and steps fill the rest.
        gap_s = cost.fixed_s / (1 - rate * (prompt_s + reading_s))
        running = rate * mix.output * gap_s
        crowd = running + sqrt(running)
        if crowd > min(room.cache_tokens / length, room.seats):
            return CACHE if room.cache_tokens / length < room.seats else COMPUTE
        decode_s = cost.fixed_s + crowd * length * cost.context_s
        # Prompts queue for their part of each step, as at a server with random service times.
        stretch = 1 + decode_s / chunk_s
        busy = rate * prompt_s * stretch
        if busy >= 1 or may_wait_s <= 0:
            return COMPUTE
        if busy * exp(-2 * (1 - busy) * may_wait_s * prompt_s / (prompt_s2 * stretch)) > MISSES:
            return COMPUTE
        if decode_s + chunk_s > targets.gap_s:
            prompts = rate * prompt_s + TAIL * sqrt(rate * prompt_s2 / short_life_s)
            if prompts + decode_s / targets.gap_s > 1:
                return COMPUTE
        return ""

    low, high, limit = 0.0, 1 / (prompt_s + reading_s), COMPUTE
    for _ in range(10):
        middle = (low + high) / 2
        if lack := lacks(middle):
            high, limit = middle, lack
        else:
            low = middle
    return Capacity(max(low, high / 2), limit)
