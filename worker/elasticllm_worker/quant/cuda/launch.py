"""Decides how a product is divided among a GPU's multiprocessors.

What a kernel is compiled for depends only on the form and on the number of tokens. The size of the
matrix, which a reshape changes, decides only `sharing`, and that is an argument.
"""

from typing import NamedTuple

from elasticllm_worker.kernels.cuda import spare_rows
from elasticllm_worker.kernels.cuda.gpu import Gpu, ceil_div
from elasticllm_worker.quant.matrix import QuantizedMatrix

FEW_TOKENS = 2  # Up to here, small programs can afford to read all the tokens again.
MOST_16_BIT_TOKENS = 64  # up to here, reading FP8 weights takes longer than any product with them
MANY_TOKENS = 768  # from here on, there are enough jobs for every multiprocessor
WARM_UP_SIZES = (*spare_rows.TOKEN_TILES, 256, 1024)  # From two tiles on, FP8 jobs are wide.
_FEWEST_STEPS = 4  # in a program that shares its columns
_SHARED_MEMORY = 208 << 10  # for the steps in flight; storing the results takes the rest


class Launch(NamedTuple):
    tokens: int  # in a job
    outputs: int  # in a job
    stages: int  # the steps whose loads are in flight
    sharing: int = 0  # the programs that share the columns of one tile of tokens, if any do
    can_share: bool = True  # without the code for that, a kernel needs fewer registers
    prefetch: int = 8 << 20  # bytes of codes to ask for while the kernel before still runs
    registers: int = 168  # for each thread, on average


def token_tile(gpu: Gpu, count: int) -> int:
    """Without Hopper, the largest tile would not fit in the registers."""
    tile = spare_rows.token_tile(count)
    return tile if gpu.hopper else min(tile, spare_rows.TOKEN_TILES[-2])


def for_hopper(
    gpu: Gpu, matrix: QuantizedMatrix, tokens: int, token_tiles: int, *, many: bool, fp8_rows: bool
) -> Launch:
    """`tokens` is the size of a tile. With `many`, programs never share a job."""
    is_fp8 = matrix.tiling.form.is_fp8
    # Wide jobs read the tokens half as often, but their shares take longer to add up.
    wide = many or (fp8_rows and token_tiles > 1) or (not is_fp8 and tokens <= 32)
    outputs = 256 if wide else 128
    weight_bytes = outputs * ((128 if is_fp8 else 64) + 4 * matrix.tiling.scale_shape[0])
    stages = _SHARED_MEMORY // (weight_bytes + tokens * (132 if fp8_rows else 260))
    # With few registers, the small kernels around this one can start beside it.
    launch = Launch(tokens, outputs, min(stages, 8), registers=128 if tokens <= 16 else 168)
    if many:
        return launch._replace(can_share=False)
    # Adding up a shared column takes about as long as this many steps.
    delay = (18 if fp8_rows else 5 + tokens // 64) * 128 // outputs + 2 * wide
    columns, tiles = ceil_div(matrix.outputs, outputs), matrix.codes.shape[2]
    most = min(gpu.multiprocessors // token_tiles, columns * tiles // _FEWEST_STEPS)
    steps = {0: float(ceil_div(token_tiles * columns, gpu.multiprocessors) * tiles)}
    if most:
        steps[most] = columns * tiles / most + 2 * delay
    if (splits := most // columns) > 1:  # then each program has a part of only one column
        steps[splits * columns] = tiles / splits + delay
    return launch._replace(sharing=min(steps, key=steps.__getitem__))


def for_any_gpu(gpu: Gpu, matrix: QuantizedMatrix, tokens: int, token_tiles: int) -> Launch:
    """Without Hopper, a program fits in the 99 KiB of shared memory that every GPU has."""
    outputs = 128 if tokens >= 64 and gpu.hopper else 64
    columns, tiles = ceil_div(matrix.outputs, outputs), matrix.codes.shape[2]
    room = gpu.multiprocessors * (4 if tokens <= 32 else 1)
    splits = min(room // (token_tiles * columns), tiles // _FEWEST_STEPS, 8)
    stages = 4 if tokens <= 32 else 3 if tokens <= 64 or gpu.hopper else 2
    return Launch(tokens, outputs, stages, sharing=splits * columns)
