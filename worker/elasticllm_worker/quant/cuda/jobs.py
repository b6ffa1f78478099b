"""Tells a program of a Gluon product which tokens, outputs and steps are its own."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from elasticllm_worker.kernels.cuda.gated import place


@gluon.jit
def _stretch(work):
    """Returns the steps that this program takes, counted through all columns of its tokens."""
    token_tiles, columns, sharing, tiles = work
    rank, programs = gl.program_id(0) // token_tiles, gl.maximum(sharing, 1)
    return columns * tiles * rank // programs, columns * tiles * (rank + 1) // programs


@gluon.jit
def job_range(work):
    """Returns the range of this program's jobs, which are columns if programs share them."""
    token_tiles, columns, sharing, tiles = work
    first, last, stride = gl.program_id(0), token_tiles * columns, gl.num_programs(0)
    if sharing > 0:
        low, high = _stretch(work)
        first, last, stride = low // tiles, gl.cdiv(high, tiles), 1
    return first, last, stride


@gluon.jit
def locate_job(job, work):
    """Returns a job's tile of tokens, its column of outputs, and the range of its steps."""
    token_tiles, columns, sharing, tiles = work
    if sharing > 0:
        low, high = _stretch(work)
        token_tile, column = gl.program_id(0) % token_tiles, job
        start, end = gl.maximum(low - job * tiles, 0), gl.minimum(high - job * tiles, tiles)
    else:
        token_tile, column = place(job, token_tiles, columns)
        start, end = 0, tiles
    return token_tile, column, start, end


@gluon.jit
def tokens_of(token_tile, m, expert_tiles, M: gl.constexpr):
    """Returns the expert, the first token or the start in the list of pairs, and their number."""
    if expert_tiles is None:
        return gl.to_tensor(0), token_tile * M, gl.minimum(m - token_tile * M, M)
    else:  # noqa: RET505
        entry = expert_tiles + 4 * token_tile
        return gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)


@gluon.jit
def target_rows(pairs, first, count, index):
    """Returns the rows of the result that these tokens of a tile have."""
    if pairs is None:
        return first + index
    else:  # noqa: RET505
        return gl.load(pairs + first + index, index < count, 0)
