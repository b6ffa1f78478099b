"""How long a step takes: a sum of terms, each of which a profile gives a price."""

from collections.abc import Iterable, Mapping
from math import log, log2
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from elasticllm.core.model.linear import ExpertLinear, Linear
from elasticllm.core.model.params import ITEM_BYTES
from elasticllm.core.model.parts import Experts
from elasticllm.core.scheduling.step import StepPlan
from elasticllm.simulate.architecture import Architecture
from elasticllm.simulate.hardware import Gpu, Link

# A plain layer launches seven kernels. Routing to experts and adding their results take three more.
ROUTING_LAYERS = 3 / 7
STATE_BYTES = 8  # A step reads and writes each float32 of a recurrent state.
STATE_FLOPS = 8  # A token decays a state, reads it twice, and adds to it.


def product_seconds(per_gb: Mapping[int, float], tokens: ArrayLike) -> NDArray[Any]:
    """Interpolate between the profile's points, and go on in proportion beyond the last."""
    counts, seconds = zip(*sorted(per_gb.items()), strict=True)
    beyond = np.maximum(1, np.divide(tokens, counts[-1]))
    return np.asarray(np.interp(np.asarray(tokens), counts, seconds) * beyond)


def _matrix_seconds(
    matrices: Iterable[Linear | ExpertLinear], gpu: Gpu, tokens: NDArray[Any]
) -> NDArray[Any]:
    """Quantizing shortens a product's reading by the bytes saved, and changes its arithmetic.

    The profile's last point is taken to be all arithmetic, which is in proportion to the tokens.
    """
    read = computed = 0.0
    for each in matrices:
        read += sum(param.size(gpu.dtype) for param in each.params() if param != each.bias)
        computed += each.weight.size(gpu.dtype) / _speedup(each, gpu)
    whole, last = product_seconds(gpu.product_s_per_gb, tokens), max(gpu.product_s_per_gb)
    arithmetic = np.minimum(whole, gpu.product_s_per_gb[last] * tokens / last)
    return np.asarray((read * (whole - arithmetic) + computed * arithmetic) / 1e9)


def _speedup(matrix: Linear | ExpertLinear, gpu: Gpu) -> float:
    if not matrix.packing:
        return 1
    return (gpu.fp8_speedup if matrix.packing.tiling.form.is_fp8 else gpu.four_bit_speedup) or 1


def _launch_seconds(model: Architecture, gpu: Gpu) -> float:
    """Return the part of a step that depends on neither its tokens nor the width."""
    layers, routed = model.description.layers, list(model.description.parts(Experts))
    packings = [each.packing for layer in layers for each in layer.parts(Linear)]
    packings += [matrix.packing for each in routed for matrix in (each.gate_up, each.down)]
    unpacking_s = sum(map(bool, packings)) * (gpu.quantized_s or 0)
    return gpu.layer_s * (model.layers + ROUTING_LAYERS * len(routed)) + unpacking_s


class StepCosts:
    """Prices steps at one width. The fullest worker, with `share` of the model, sets the pace."""

    def __init__(
        self,
        model: Architecture,
        gpu: Gpu,
        link: Link,
        *,
        width: int,
        share: float,
        tokens: int,
        cache_share: float = 1.0,
        has_fp8_cache: bool = False,
    ) -> None:
        item, counts = ITEM_BYTES[gpu.dtype], np.arange(tokens + 1)
        latency = link.all_reduce_s * log2(width)
        per_value = item * (width - 1) / width / link.all_reduce_bytes_per_s
        # A ring sends each value twice.
        self.all_reduces = model.description.all_reduces
        self.all_reduce_token_s = 2 * per_value * model.hidden
        all_reduces = latency + self.all_reduce_token_s * counts
        matrices = (each for layer in model.description.layers for each in layer.parts(Linear))
        by_tokens = share * _matrix_seconds(matrices, gpu, counts)
        by_tokens += all_reduces * self.all_reduces + _launch_seconds(model, gpu)
        by_tokens += gpu.activation_s * model.layers * model.hidden * share * counts
        for experts in model.description.parts(Experts):
            by_tokens += _expert_seconds(experts, gpu, width, share, counts)
        # The logits are gathered, and the sampled tokens broadcast.
        vocabulary = model.description.vocabulary
        by_rows = share * _matrix_seconds([vocabulary.head], gpu, counts) + gpu.request_s * counts
        by_rows += 2 * latency + per_value * vocabulary.axis.size * counts

        self.all_reduce_s = float(all_reduces[1])
        self.by_tokens: list[float] = by_tokens.tolist()
        self.by_rows: list[float] = by_rows.tolist()
        value_s = cache_share * (1 if has_fp8_cache else item) / gpu.kv_bytes_per_s
        flop_s = share / gpu.attention_flops
        self.per_context, self.per_pair = model.kv_values * value_s, model.pair_flops * flop_s
        self._prompt_s = gpu.prompt_s

        values, flops = model.attention_work(windowed=True)
        self._window = max(cache.window or 0 for cache in model.description.kv_caches)
        self._window_prices = values * value_s, flops * flop_s
        states = model.description.states
        cells = sum(s.heads.size * s.values_per_head * s.key_dim * s.value_dim for s in states)
        self._per_state = share * cells * STATE_BYTES / gpu.kv_bytes_per_s
        state_flop_s = share / (gpu.state_flops or gpu.attention_flops)
        self._per_state_token = cells * STATE_FLOPS * state_flop_s

    def seconds(self, tokens: int, rows: int, context: int, pairs: int) -> float:
        """`context` is the KV that single tokens read, `pairs` the queries × keys of the rest."""
        seconds = self.by_tokens[tokens] + self.by_rows[rows] + (self._prompt_s if pairs else 0)
        return seconds + (context * self.per_context + pairs * self.per_pair)

    def seconds_beyond_paged(self, plan: StepPlan) -> float:
        """Price the layers with a window and the recurrent ones, which `seconds` leaves out."""
        seconds = len(plan.seq_lens) * self._per_state + len(plan.token_ids) * self._per_state_token
        if self._window:
            seen, singles = np.minimum(plan.positions + 1, self._window), plan.num_decodes
            seconds += np.dot(self._window_prices, (seen[:singles].sum(), seen[singles:].sum()))
        return float(seconds)


def _expert_seconds(
    experts: Experts, gpu: Gpu, width: int, share: float, tokens: NDArray[Any]
) -> NDArray[Any]:
    """Price only the experts that some token picks. Tokens are taken to pick at random."""
    count, top_k = experts.gate_up.axis.size, experts.router.top_k
    own, chance = share * count, 1 - (1 - top_k / count) ** tokens
    # The step waits for the worker that has the most of the picked experts.
    luck = np.sqrt(2 * log(width) * own * chance * (1 - chance) * (1 - share))
    picked = np.minimum(own * chance + luck, np.minimum(own, top_k * tokens))
    tokens_each = tokens * top_k / np.maximum(1, count * chance)
    all_s = _matrix_seconds((experts.gate_up, experts.down), gpu, tokens_each)
    return np.asarray(picked / count * all_s)
