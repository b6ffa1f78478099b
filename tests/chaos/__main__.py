"""`make chaos`: fires seeded faults under streaming load, and stops at the first harm."""

import argparse
import asyncio
import logging
import os
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path
from statistics import median

from tests.chaos.faults import plan
from tests.chaos.harness import under_load
from tests.chaos.load import save_model


async def run(model, options):
    delays, fired = defaultdict(list), 0
    async with under_load(model) as harness:
        for number, fault in islice(enumerate(plan(options.seed)), options.skip, None):
            print(f"{number}: {fault}", flush=True)
            if (held_up_s := await harness.suffer(fault)) is not None:
                fired += 1
                if fault.step == "outside" and fault.role != "newcomer":
                    lasting = fault.kind in ("freeze", "cut")
                    if not (lasting and fault.seconds):
                        delays[fault.kind].append(held_up_s)
            if fired == options.faults:
                break
    print(
        f"{fired} faults, {harness.load.finished} requests, {harness.resumes} resumes: "
        "none was lost or changed, and blocks and processes are as they began"
    )
    for kind, seconds in sorted(delays.items()):
        print(f"{kind}: all streams flowed again after a median of {median(seconds):.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="begin with the fault of this number")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("elasticllm").setLevel("INFO")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(save_model(Path(folder)), options))


main()
