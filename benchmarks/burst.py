"""A real burst that overfills width 1's cache, on each fixed width and on an elastic server.

python -m benchmarks.burst    # SmolLM2-135M on the CPU, through `serve` and `replay`
"""

import argparse
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from elasticllm.replay.results import read_results
from elasticllm.replay.summary import format_seconds, summarize

COMMAND = [sys.executable, "-m", "elasticllm"]
# The weights take 513 of a worker's 640 MiB, which leaves width 1 a cache of 2,864 tokens.
SERVE = "HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --dtype float32 --worker-memory 640MiB"
# (seconds, tokens in, tokens out): 5,120 tokens in 4 s, and one request that width 1 cannot hold.
BURST = [*((index / 4, 200, 120) for index in range(16)), (4, 2900, 10)]
START_S = 180


@contextmanager
def serving(flags: list[str], log: Path) -> Iterator[str]:
    command = [*COMMAND, "serve", "--port", "0", *flags]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            deadline = time.monotonic() + START_S
            while not (found := re.search(r" serving .* at (\S+)\n", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.25)
            yield found[1]
        finally:
            server.terminate()


def main(serve: str, max_tp: int, trace: Path | None, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if not trace:
        trace, rows = out / "burst.csv", (",".join(map(str, row)) for row in BURST)
        trace.write_text("\n".join(["Timestamp,Request tokens,Response tokens", *rows]))
    servers = {
        f"width {n}": f"--min-tp {n} --max-tp {n} --no-autoscale" for n in range(1, max_tp + 1)
    }
    servers["elastic"] = f"--max-tp {max_tp}"
    print("| server | p99 queueing | p99 first token | p99 end to end | refused | width | cost |")
    for name, flags in servers.items():
        path = out / f"{name.replace(' ', '-')}.json"
        path.unlink(missing_ok=True)
        with serving(shlex.split(f"{serve} {flags}"), path.with_suffix(".log")) as url:
            replay = [*COMMAND, "replay", trace, "--url", url, "--out", path]
            subprocess.run(replay, stdout=subprocess.DEVNULL, check=False)  # a refusal makes it 1
        run = read_results(path)
        if run.failed != run.refused or run.interrupted or run.skipped_too_long:
            sys.exit(f"Requests failed or were left out: see {path}")
        latencies = (run.queueing_latencys, run.first_token_latencys, run.e2e_latencys)
        cells = [format_seconds(np.percentile(each, 99)) if each else "-" for each in latencies]
        figures = summarize(run)
        cells += [f"{run.refused} of {run.requests}", figures["Width"], figures["Worker time"]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", default=SERVE, help="the model, and flags for every server")
    parser.add_argument("--max-tp", type=int, default=3)
    parser.add_argument("--trace", type=Path, help="another burst")
    parser.add_argument("--out", type=Path, default=Path("build/burst"), help="for the results")
    main(**vars(parser.parse_args()))
