import pytest

from elasticllm.core.pool.lead import MOST_PAUSE_S, Progress, lead_of

AHEAD = Progress(tokens=30, first_at=99, last_at=100)


@pytest.mark.parametrize(
    ("requests", "target_s", "lead_s"),
    [
        ([AHEAD], 0.1, 2),
        ([AHEAD], 0, 0),
        ([AHEAD], 0.01, 0),
        ([AHEAD], 1, MOST_PAUSE_S),
        ([AHEAD._replace(last_at=99.5)], 1, MOST_PAUSE_S - 0.5),
        ([AHEAD, AHEAD._replace(tokens=15)], 0.1, 0.5),
        ([AHEAD, AHEAD._replace(tokens=0)], 0.1, 0),
        ([], 0.1, 0),
    ],
)
def test_the_most_urgent_request_sets_the_lead(requests, target_s, lead_s):
    assert lead_of(requests, target_s, 100) == pytest.approx(lead_s)
