"""The CPU time of `elasticllm simulate` on a trace, and on ten times its rows.

python -m benchmarks.simulator conv.csv    # further flags go to the command
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.shapes import write_shape
from elasticllm.replay.trace import read_trace

TIMES = 10


def cpu_seconds(trace: Path, flags: list[str]) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, model = spent(), write_shape("llama-3-8b")
    command = [sys.executable, "-m", "elasticllm", "simulate", trace, "--model", model, *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return spent() - before


def main(trace: Path, flags: list[str]) -> None:
    rows, once = read_trace(trace), cpu_seconds(trace, flags)
    print(f"{len(rows):,} rows: {once:.1f} s", flush=True)
    span = rows[-1].arrival_s + 1
    lines = [f"{t + n * span:.6f},{i},{o}" for n in range(TIMES) for t, i, o in rows]
    with tempfile.TemporaryDirectory() as folder:
        longer = Path(folder) / "longer.csv"
        longer.write_text("\n".join(["Timestamp,Request tokens,Response tokens", *lines]))
        for what, more in (("as long", []), ("as dense", ["--speed", str(TIMES)])):
            seconds = cpu_seconds(longer, flags + more)
            print(f"{TIMES} times {what}: {seconds:.1f} s, {seconds / once:.1f}×", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    args, flags = parser.parse_known_args()
    main(args.trace, flags)
