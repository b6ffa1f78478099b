"""Joins the shards' pieces of a tensor, so that a checkpoint is read in few, large parts.

A shard's part of a matrix that is split by its inputs lies on every page of that matrix. To read
eight such parts one by one takes much longer than to read the whole.
"""

from elasticllm.core.model.params import Param

MOST_BYTES = 256 << 20  # A part passes through this much of a GPU, outside the budget.

Pieces = list[tuple[Param, range]]


def join_pieces(pieces: Pieces, dtype: str) -> Pieces:
    joined: Pieces = []
    for param, rows in pieces:
        if joined and joined[-1][0] is param and _may_join(param, joined[-1][1], rows, dtype):
            rows = range(joined.pop()[1].start, rows.stop)
        joined.append((param, rows))
    return joined


def _may_join(param: Param, first: range, second: range, dtype: str) -> bool:
    """Quantized matrices and parts of a head have ways of their own to be read."""
    is_whole = not any(e % param.unit_shape[0] for e in (first.start, first.stop, second.stop))
    size = param.bytes_before(second.stop - first.start, dtype)
    return first.stop == second.start and is_whole and size <= MOST_BYTES and not param.packing
