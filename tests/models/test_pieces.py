from dataclasses import replace

import pytest

from elasticllm.core.model.params import Axis, Param, Source
from elasticllm_worker.loading.pieces import MOST_BYTES, join_pieces

HEADS = Param("heads", Axis("heads", 8), (Source("heads", 4),), (16,))
LARGE = replace(HEADS, row_shape=(MOST_BYTES // 16,))


@pytest.mark.parametrize(
    ("param", "pieces", "joined"),
    [
        (HEADS, [(0, 4), (4, 8), (8, 16)], [(0, 16)]),
        (HEADS, [(0, 4), (8, 12), (12, 16)], [(0, 4), (8, 16)]),
        (HEADS, [(0, 4), (4, 6), (6, 8), (8, 12)], [(0, 4), (4, 6), (6, 8), (8, 12)]),
        (LARGE, [(0, 4), (4, 8), (8, 12), (12, 16)], [(0, 8), (8, 16)]),
    ],
)
def test_whole_heads_that_touch_are_joined_up_to_the_limit(param, pieces, joined):
    found = join_pieces([(param, range(*each)) for each in pieces], "bfloat16")
    assert [(rows.start, rows.stop) for _, rows in found] == joined


def test_two_tensors_stay_apart():
    pieces = [(HEADS, range(4)), (replace(HEADS, name="other"), range(4, 8))]
    assert join_pieces(pieces, "bfloat16") == pieces
