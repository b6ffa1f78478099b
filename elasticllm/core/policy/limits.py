"""What the spec, the model and the fleet allow together, and what they rule out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from elasticllm.core.checks import check_int, refuse
from elasticllm.core.errors import DoesNotFitError, InvalidArgumentError, UnavailableError
from elasticllm.core.layout import useful_widths
from elasticllm.core.policy.observation import Observation
from elasticllm.core.policy.reasons import Reason
from elasticllm.core.sizes import format_size
from elasticllm.core.spec import Problem, Spec
from elasticllm.core.stats import ModelInfo


@dataclass(frozen=True, kw_only=True)
class Limits:
    floor: int  # the narrowest group
    ceiling: int  # the widest group
    budget: int  # workers in all groups together
    total: int  # the same with spares
    problem: Problem | None = None
    is_feasible: bool = True  # if not, no group is formed and none changes its width

    def steps(self, model: ModelInfo) -> list[int]:
        """The widths at which a group has more cache than at any narrower one."""
        steps, most = [], 0
        for width in sorted({self.floor, *useful_widths(model.num_shards)}):
            if self.floor <= width <= self.ceiling and model.kv_blocks_by_width[width - 1] > most:
                steps.append(width)
                most = model.kv_blocks_by_width[width - 1]
        return steps


def find_limits(spec: Spec, model: ModelInfo | None, unit_size: int) -> Limits:
    """Until a worker has read the model, the spec is taken at its word."""
    widths = list(range(spec.min_width, min(spec.max_width, model.num_shards) + 1)) if model else []
    fitting = [width for width in widths if model and model.kv_blocks_by_width[width - 1]]
    floor, widest = (fitting[0], fitting[-1]) if fitting else (spec.min_width, spec.max_width)

    total = spec.max_replicas * widest + spec.spares if spec.workers is None else spec.workers
    if spec.max_workers is not None:
        total = min(total, spec.max_workers - spec.max_workers % unit_size)
    replicas = max(1, spec.min_replicas)
    budget = (
        total if spec.workers is None else min(total, max(total - spec.spares, replicas * floor))
    )

    problem = None
    if model and not fitting:
        problem = _no_width(spec, model)
    elif budget < replicas * floor and spec.workers != 0:
        name = "workers" if total == spec.workers else "max_workers"
        problem = Reason.NOT_ENOUGH_WORKERS.because(
            f"{replicas} × width {floor} takes {replicas * floor} workers, but there may be only "
            f"{total}: raise {name}, or give each worker more memory"
        )
    elif model and spec.max_width > model.num_shards and not spec.clamp_max_width:
        problem = _above_shards("largest", spec.max_width, model)
    return Limits(
        floor=floor,
        ceiling=max(floor, min(widest, budget - (replicas - 1) * floor)),
        budget=budget,
        total=total,
        problem=problem,
        is_feasible=spec.workers == 0 or (budget >= floor and (not model or bool(fitting))),
    )


def within_reach(limits: Limits, spec: Spec, seen: Observation) -> Limits:
    """On a full cluster, a request that a merge would hold does not wait for another node."""
    placed = sum(not (w.problem and w.problem.reason == Reason.UNSCHEDULABLE) for w in seen.usable)
    widest = min(limits.ceiling, placed - (max(1, spec.min_replicas) - 1) * limits.floor)
    if placed == len(seen.usable) or widest < limits.floor:
        return limits
    for replica in seen.settled:
        if replica.is_too_narrow and replica.stats.kv_blocks_longest <= replica.blocks(widest):
            return replace(limits, budget=min(limits.budget, placed))
    return limits


def check_width(width: int, spec: Spec, model: ModelInfo | None, seen: Observation) -> None:
    """Refuse a width that is asked for by hand, if the groups cannot all have it."""
    limits = _check_one_width(width, spec, model, seen)
    if width > limits.budget:
        raise DoesNotFitError(
            f"width {width} takes {width} workers, but there may be only {limits.budget}: that is "
            f"the number of GPUs, or max_workers"
        )
    groups = max(1, spec.min_replicas, min(len(seen.replicas), spec.max_replicas))
    if groups * width > limits.budget:
        raise DoesNotFitError(
            f"{groups} × width {width} takes {groups * width} workers, but there may be only "
            f"{limits.budget}: ask for a shape with fewer groups, such as [{width}]"
        )


def check_shape(
    shape: Sequence[int], spec: Spec, model: ModelInfo | None, seen: Observation
) -> None:
    """The same for a width for each group."""
    if not shape:
        refuse("the shape", "one width for each group, such as [2, 1, 1]", list(shape))
    for width in shape:
        check_int("each width of the shape", width, 1)
    for width in sorted(set(shape)):
        limits = _check_one_width(width, spec, model, seen)
    is_above = len(shape) > spec.max_replicas and not spec.lift_max_replicas
    if len(shape) < spec.min_replicas or is_above:
        raise InvalidArgumentError(
            f"a shape of {len(shape)} groups is outside the bounds of {spec.min_replicas} to "
            f"{spec.max_replicas} replicas: start with other bounds (min_replicas and "
            f"max_replicas, or --min-replicas and --max-replicas)"
        )
    if sum(shape) > limits.budget:
        raise DoesNotFitError(
            f"that shape takes {sum(shape)} workers, but there may be only {limits.budget}: that "
            f"is the least of the GPUs, max_workers, and max_replicas times the largest width"
        )


def _check_one_width(width: int, spec: Spec, model: ModelInfo | None, seen: Observation) -> Limits:
    check_int("the tensor-parallel width", width, 1)
    if not model:
        raise UnavailableError("the model is not loaded yet")
    if width > model.num_shards:
        raise InvalidArgumentError(
            f"width {width} is above the {model.num_shards} shards of {model.name}"
        )
    if not spec.min_width <= width <= spec.max_width:
        raise InvalidArgumentError(
            f"width {width} is outside the bounds of {spec.min_width} to {spec.max_width}: start "
            f"with other bounds (tensor_parallel_size and max_tensor_parallel_size, or --min-tp "
            f"and --max-tp)"
        )
    limits = find_limits(spec, model, seen.unit_size)
    if not model.kv_blocks_by_width[width - 1]:
        raise DoesNotFitError(
            f"the {format_size(model.weight_bytes)} of {model.name} leave no room for a KV cache "
            f"at width {width}: the smallest width that fits is {limits.floor}"
        )
    return limits


def _above_shards(which: str, width: int, model: ModelInfo) -> Problem:
    return Reason.WIDTH_ABOVE_SHARDS.because(
        f"the {which} tensor-parallel width is set to {width}, but {model.name} has only "
        f"{model.num_shards} shards (one per KV head, unless num_shards asks for fewer): "
        f"lower it to {model.num_shards} or less"
    )


def _no_width(spec: Spec, model: ModelInfo) -> Problem:
    if spec.min_width > model.num_shards:
        return _above_shards("smallest", spec.min_width, model)
    fitting = [width for width, blocks in enumerate(model.kv_blocks_by_width, 1) if blocks]
    wider = f"allow a tensor-parallel width of {fitting[0]}, or " if fitting else ""
    engine = spec.engine
    memory = engine.worker_memory or f"{engine.gpu_memory_utilization:.0%} of a GPU"
    if model.device == "cpu" and not engine.worker_memory:
        memory = "the default budget"
    return Reason.WEIGHTS_DO_NOT_FIT.because(
        f"the {format_size(model.weight_bytes)} of {model.name} in {model.dtype} leave no room for "
        f"a KV cache at any width up to {min(spec.max_width, model.num_shards)}, with {memory} for "
        f"each worker: {wider}give each worker more memory"
    )
