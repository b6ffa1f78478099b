"""Cuts the attention of a step's prompts into tiles, which a GPU takes as its units of work.

A row of a tile is one query head of one token, so a KV head's queries share each read of it.
"""

import numpy as np

from elasticllm.core.scheduling.step import Ints, StepPlan

TILE_ROWS = 128
TILE_FIELDS = 5
# A delta net works through a prompt in chunks. With this many rows a token, a tile is one chunk.
DELTA_NET_CHUNK = 64
DELTA_NET_GROUP = TILE_ROWS // DELTA_NET_CHUNK


def list_tiles(plan: StepPlan, queries_per_head: int) -> Ints:
    """[tile, 5]: its first row within its sequence, and that sequence's first token, number of new
    tokens, number of cached tokens and start in the block table. The longest work comes first.
    """
    if plan.num_decodes == len(plan.query_lens):
        return np.empty((0, TILE_FIELDS), np.int32)
    # After a step with drafts the GPU waits for this, so it makes few calls into NumPy.
    lens = plan.query_lens
    counts = (lens > 1) * ((lens * queries_per_head + (TILE_ROWS - 1)) // TILE_ROWS)
    firsts, cached = counts.cumsum() - counts, plan.seq_lens - lens
    columns = firsts, plan.query_starts[:-1], lens, cached, plan.table_starts[: len(lens)]
    tiles: Ints = np.array(columns, np.int32).T.repeat(counts, 0)
    if len(tiles) == 1:
        return tiles
    tiles[:, 0] = (np.arange(len(tiles)) - tiles[:, 0]) * TILE_ROWS
    return tiles[(-tiles[:, 3] - tiles[:, 0] // queries_per_head).argsort(kind="stable")]


def most_tiles(tokens: int, prompts: int, queries_per_head: int) -> int:
    """Each prompt may end in a tile that is not full."""
    return tokens * queries_per_head // TILE_ROWS + prompts
