import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/free_memory.py"


def test_the_example_frees_half_the_weights_and_gets_them_back():
    output = subprocess.check_output([sys.executable, EXAMPLE, "--small"], text=True)
    weights = {row[0]: int(row[1]) for row in map(str.split, output.splitlines()[1:-1])}
    assert weights["loaded"] == weights["exported"] == weights["appended"]
    assert 0.45 < weights["deleted"] / weights["loaded"] < 0.55
