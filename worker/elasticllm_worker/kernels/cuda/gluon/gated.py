"""The MLP's first product for many tokens, with the activation done before anything is stored."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from elasticllm_worker.kernels.cuda.gluon.ring import (
    COMPUTE_REGISTERS,
    COPY_REGISTERS,
    GROUP_ROWS,
    LAUNCH_REGISTERS,
    SWIZZLED,
    claim,
    new_ring,
    release,
    take,
)
from elasticllm_worker.kernels.cuda.gpu import Gpu, ceil_div

_SIDE = gl.constexpr(128)  # of a tile of the result
_DEPTH = gl.constexpr(64)
_SLOTS = gl.constexpr(4)
_BAND = gl.constexpr(16)
_LOG2_E = gl.constexpr(math.log2(math.e))


def gated_product(gpu: Gpu, x: Tensor, weight: Tensor) -> Tensor:
    (m, k), n = x.shape, len(weight)
    side, depth, layout = _SIDE.value, _DEPTH.value, SWIZZLED.value
    out = x.new_empty(m, ceil_div(n, 8) * 8)
    rows, columns = ceil_div(m, side), ceil_div(n, side)
    _gated_product[(min(rows * columns, gpu.multiprocessors),)](
        TensorDescriptor.from_tensor(x, [side, depth], layout),
        TensorDescriptor.from_tensor(weight.flatten(1), [side, depth], layout),
        TensorDescriptor.from_tensor(out, [GROUP_ROWS.value, side], layout),
        *(rows, columns, k),
        maxnreg=LAUNCH_REGISTERS,
    )
    return out[:, :n].contiguous()


@gluon.jit(do_not_specialize=["rows", "columns"])
def _gated_product(x, weight, out, rows, columns, K: gl.constexpr):
    xs = gl.allocate_shared_memory(x.dtype, [_SLOTS, _SIDE, _DEPTH], SWIZZLED)
    ws = gl.allocate_shared_memory(x.dtype, [_SLOTS, 2 * _SIDE, _DEPTH], SWIZZLED)  # gate, then up
    results = gl.allocate_shared_memory(x.dtype, [2, GROUP_ROWS, _SIDE], SWIZZLED)
    ring = new_ring(_SLOTS, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (ring, xs, ws, results, out, rows, columns, K, 0)),
            (_multiply, (ring, xs, ws, results, out, rows, columns, K, 1)),
            (_copy, (ring, xs, ws, x, weight, rows, columns, K)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, COPY_REGISTERS],
    )


@gluon.jit
def _corner(tile, rows, columns):
    """Tiles are numbered down the columns of a band of rows, which then stays in the L2 cache."""
    top, index = tile // (_BAND * columns) * _BAND, tile % (_BAND * columns)
    height = gl.minimum(rows - top, _BAND)
    return (top + index % height) * _SIDE, index // height * _SIDE


@gluon.jit
def _copy(ring, xs, ws, x, weight, rows, columns, K: gl.constexpr):
    halves = ws._reinterpret(x.dtype, [2 * _SLOTS, _SIDE, _DEPTH], SWIZZLED)
    count = 0
    for tile in range(gl.program_id(0), rows * columns, gl.num_programs(0)):
        row, column = _corner(tile, rows, columns)
        for k in range(0, K, _DEPTH):  # where a gate row runs on into the up row, x is zero
            slot, filled = claim(ring, count)
            mbarrier.expect(filled, 3 * _SIDE * _DEPTH * 2)
            tma.async_copy_global_to_shared(x, [row, k], filled, xs.index(slot))
            for half in gl.static_range(2):
                target = halves.index(2 * slot + half)
                tma.async_copy_global_to_shared(weight, [column, half * K + k], filled, target)
            count += 1


@gluon.jit
def _multiply(ring, xs, ws, results, out, rows, columns, K: gl.constexpr, GROUP: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * _SIDE, 16])
    halves = xs._reinterpret(out.dtype, [2 * _SLOTS, GROUP_ROWS, _DEPTH], SWIZZLED)
    count = 0
    for tile in range(gl.program_id(0), rows * columns, gl.num_programs(0)):
        acc = warpgroup_mma_init(gl.zeros([GROUP_ROWS, 2 * _SIDE], gl.float32, layout))
        for k in range(0, K, _DEPTH):
            slot = take(ring, count)
            x, w = halves.index(2 * slot + GROUP), ws.index(slot).permute((1, 0))
            acc = warpgroup_mma(x, w, acc, is_async=True)
            acc = warpgroup_mma_init(warpgroup_mma_wait(1, [acc]))
            release(ring, count - 1, k > 0)
            count += 1
        both = warpgroup_mma_wait(0, [acc])
        release(ring, count - 1)

        gate, up = gl.split(gl.permute(gl.reshape(both, [GROUP_ROWS, 2, _SIDE]), (0, 2, 1)))
        sigmoid = gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;",
            "=r,r",
            [1 + gl.exp2(gate * -_LOG2_E)],
            gl.float32,
            True,
            1,
        )
        row, column = _corner(tile, rows, columns)
        tma.store_wait(0)
        gl.thread_barrier()
        results.index(GROUP).store((gate * up * sigmoid).to(out.dtype))
        fence_async_shared()
        gl.thread_barrier()
        corner = [row + GROUP * GROUP_ROWS, column]
        tma.async_copy_shared_to_global(out, corner, results.index(GROUP))
    tma.store_wait(0)
