"""Adds up the partial sums of the programs that share a column of a product on Hopper."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from elasticllm_worker.kernels.cuda.gpu import arrives_last


@gluon.jit
def add_shares(
    left, right, parts, counters, work, column, PANELS: gl.constexpr, GROUP: gl.constexpr
):
    """Of the programs that share a column, the last to end adds its sums in a fixed order."""
    token_tiles, columns, sharing, tiles = work
    rank, token_tile = gl.program_id(0) // token_tiles, gl.program_id(0) % token_tiles
    first_rank = ((column * tiles + 1) * sharing - 1) // (columns * tiles)
    ranks = ((column + 1) * tiles * sharing - 1) // (columns * tiles) + 1 - first_rank
    layout: gl.constexpr = left.type.layout
    SIZE: gl.constexpr = left.numel
    SHARE: gl.constexpr = 2 * PANELS * SIZE
    at = gl.arange(0, SIZE, _by_thread(left).type.layout)
    # No two jobs of these tokens have the same sum of a column and a rank.
    parts += (token_tile * (sharing + columns) + column) * SHARE + GROUP * PANELS * SIZE
    gl.store(parts + rank * SHARE + at, _by_thread(left))
    if PANELS == 2:
        gl.store(parts + rank * SHARE + SIZE + at, _by_thread(right))
    is_last = arrives_last(counters + (first_rank * token_tiles + token_tile) * 2 + GROUP, ranks)
    shares, wanted = parts + first_rank * SHARE, gl.where(is_last, ranks, 0)
    # A short product ends sooner if it reads as many shares at once as the registers allow.
    if SIZE <= 4096:
        low, high = _sum_shares(shares, at, wanted, SHARE, PANELS, min(8192 // PANELS // SIZE, 4))
    else:  # Large panels are added one after the other.
        low, _ = _sum_shares(shares, at, wanted, SHARE, 1, 2 if PANELS == 1 else 1)
        high, _ = _sum_shares(shares + SIZE, at, wanted * (PANELS - 1), SHARE, 1, 1)
    return _by_row(low, layout), _by_row(high, layout), is_last


@gluon.jit
def _by_thread(sums):
    """Renumbers 64 rows of sums so that a thread has runs of four, which it stores at once."""
    return gl.ravel(sums.reshape(4, 2, 8, sums.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5))


@gluon.jit
def _by_row(runs, layout: gl.constexpr):
    """Undoes `_by_thread`."""
    WIDTH: gl.constexpr = runs.numel // 64
    sums = runs.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, WIDTH)
    return gl.convert_layout(sums, layout, True)


@gluon.jit
def _sum_shares(
    shares, at, count, SHARE: gl.constexpr, PANELS: gl.constexpr, AT_ONCE: gl.constexpr
):
    left = gl.zeros_like(at, dtype=gl.float32)
    right = gl.zeros_like(left)
    for base in range(0, count, AT_ONCE):
        for i in gl.static_range(AT_ONCE):
            share, there = shares + (base + i) * SHARE, base + i < count
            left += gl.load(share + at, there, 0.0)
            if PANELS == 2:
                right += gl.load(share + at.numel + at, there, 0.0)
    return left, right
