"""Replicas merge and split in their pods, while their caches are full."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.chaos.load import save_model
from tests.cluster.cluster import wait_for
from tests.cluster.served import pod_names
from tests.cluster.traffic import model_name, stream

STREAMS, TOKENS = 32, 150  # together they want more than either shape's cache


def test_full_replicas_merge_and_split_with_the_same_answers(chat):
    folder = save_model(Path(os.environ["ELASTICLLM_TEST_MODELS"]) / "bytes")
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    chat.create_tiny(
        model="/models/bytes",
        workers=2,
        tensorParallel={"max": 2},
        replicas={"min": 2, "max": 2},
        engine={"workerMemory": "3MiB", "enablePrefixCaching": False},
    )
    before = chat.settle([1, 1])
    url, rng, done = before["url"], random.Random(0), threading.Event()
    name, prompts = model_name(url), [rng.choices(range(256), k=100) for _ in range(STREAMS)]

    def ask(prompt):
        return stream(url, name, TOKENS, prompt).text

    def are_full():
        groups = httpx.get(f"{url}/status", trust_env=False).json()["groups"]
        return groups and all(g["kv_blocks_used"] >= 0.95 * g["kv_blocks_total"] for g in groups)

    def repeat(prompt, undisturbed):
        while not done.is_set():
            assert ask(prompt) == undisturbed

    with ThreadPoolExecutor(STREAMS) as threads:
        answers = list(threads.map(ask, prompts))
        streams = threads.map(repeat, prompts, answers)
        try:
            for old, new in (([1, 1], [2]), ([2], [1, 1])):
                wait_for("full caches", are_full)
                chat.patch(replicas={"min": len(new), "max": len(new)})
                last = (status := chat.settle(new))["lastReshape"]
                assert (last["fromShape"], last["toShape"]) == (old, new)
                assert pod_names(status) == pod_names(before)
        finally:
            done.set()
        list(streams)
