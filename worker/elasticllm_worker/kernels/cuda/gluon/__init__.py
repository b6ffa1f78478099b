"""The two kernels that are bound by Hopper's tensor cores, in Gluon, Triton's explicit dialect.

Each runs one program on every multiprocessor. In it, some warps only copy operands into a ring of
buffers in shared memory, and two groups of four warps take half of a tile's rows each.
"""
