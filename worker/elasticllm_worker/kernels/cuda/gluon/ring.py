"""The barriers of a ring of buffers: (filled, drained), with one of each for a slot.

Both sides count the buffers that they have been through, which gives the slot and the lap.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

GROUP_ROWS = gl.constexpr(64)  # of one tensor core instruction, and so of each computing group
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
# Registers for each thread: at the launch, and once the copying warps have given theirs away.
LAUNCH_REGISTERS = 168
COMPUTE_REGISTERS, COPY_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@gluon.jit
def new_ring(SLOTS: gl.constexpr, FILLERS: gl.constexpr):
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), FILLERS)
        mbarrier.init(drained.index(slot), 2)
    return filled, drained


@gluon.jit
def claim(ring, count):
    """Wait until a slot is free. Return it, and the barrier that its copies must arrive at."""
    filled, drained = ring
    slot, lap = count % filled.shape[0], count // filled.shape[0]
    mbarrier.wait(drained.index(slot), (lap & 1) ^ 1)
    return slot, filled.index(slot)


@gluon.jit
def take(ring, count):
    """Wait until a slot is filled, and return it."""
    filled, _ = ring
    slot, lap = count % filled.shape[0], count // filled.shape[0]
    mbarrier.wait(filled.index(slot), lap & 1)
    return slot


@gluon.jit
def release(ring, count, when=True):
    _, drained = ring
    gl.thread_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(drained.index(count % drained.shape[0]), pred=when)
