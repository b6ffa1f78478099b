import socket
from itertools import cycle, islice

import psutil
import pytest

from elasticllm import LLM, SamplingParams
from tests.support.workers import wait_until


def test_ten_models_in_a_row_leave_nothing_behind(tiny_llama):
    me, answers, descriptors = psutil.Process(), set(), []
    children = set(me.children())
    for width in islice(cycle([1, 2, 1, 3]), 10):
        options = {"skip_tokenizer_init": True, "worker_memory": "32MiB"}
        with LLM(tiny_llama, tensor_parallel_size=width, **options) as llm:
            params = SamplingParams(temperature=0, max_tokens=4)
            (result,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, params)
            answers.add(tuple(result.outputs[0].token_ids))
            assert len(set(me.children()) - children) == width
            ports = {int(worker.address.rpartition(":")[2]) for worker in llm.workers}
        assert not set(me.children()) - children
        for port in ports:
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port)).close()
        descriptors.append(me.num_fds())
    assert len(answers) == 1
    wait_until(lambda: me.num_fds() <= descriptors[0], timeout=30)  # the first round starts gRPC
