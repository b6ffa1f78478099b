"""The controller over real worker processes. A worker takes seconds to start, so tests are long."""

import asyncio
import os
import signal
from functools import partial

import pytest

from elasticllm.control.local import LocalDeployment
from elasticllm.core.errors import (
    DoesNotFitError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
)
from elasticllm.core.spec import Autoscaling
from elasticllm.rpc.connection import WorkerConnection
from elasticllm_proto.v1 import worker_pb2 as pb
from tests.control.support import children, generate, process_at, serving, shape, tiny_spec, until
from tests.support.reference import assert_greedy

PROMPT = list(range(10, 40))
ONLY_FITS_TWO = "1200KiB"


async def test_a_long_request_widens_and_idleness_narrows(tiny_llama):
    rules = Autoscaling(narrow_after_s=2)
    spec = tiny_spec(tiny_llama, "2MiB", max_width=2, autoscaling=rules)
    async with serving(spec) as (deployment, client):
        (group,) = deployment.status.groups
        assert (group.layout.width, group.stats.max_width) == (1, 2)
        leader = await process_at(group.layout.leader.address, deployment.token)
        assert os.getsid(leader.pid) != os.getsid(0)

        prompt = [7] * 16 * group.stats.kv_blocks_total
        assert_greedy(tiny_llama, [prompt], [await generate(client, prompt, 20)])
        await until(lambda: (report := deployment.status.last_reshape) and report.to_width == 1)
        await until(lambda: deployment.status.workers == 1)
        widening, narrowing = deployment.status.groups[0].stats.reshapes[-2:]
        assert f"needs {group.stats.kv_blocks_total + 2} KV blocks" in widening.reason
        assert "for 2 s" in narrowing.reason
        assert await deployment.addresses() == [group.layout.leader.address]


async def test_a_model_too_big_for_one_worker_and_reshapes_by_hand(tiny_llama):
    rules = Autoscaling(enabled=False, narrow_after_s=0)
    spec = tiny_spec(tiny_llama, ONLY_FITS_TWO, max_width=3, autoscaling=rules)
    async with serving(spec) as (deployment, _):
        (group,) = deployment.status.groups
        assert (group.layout.width, group.stats.max_width) == (2, 0)
        with pytest.raises(DoesNotFitError, match="smallest width that fits is 2"):
            await deployment.reshape(1)
        with pytest.raises(InvalidArgumentError, match="bounds of 1 to 3"):
            await deployment.reshape(4)

        wider, same, narrower = await asyncio.gather(*map(deployment.reshape, [3, 3, 2]))
        assert (wider.from_width, wider.to_width, wider.bytes_moved > 0) == (2, 3, True)
        assert (same.from_width, same.epoch, same.bytes_moved) == (3, wider.epoch, 0)
        assert (narrower.to_width, len(await deployment.addresses())) == (2, 2)

        member = deployment.status.groups[0].layout.members[1]
        worker = WorkerConnection(member.address, deployment.token)
        delete = pb.DeleteShardsRequest(shards=member.shards[:1])
        await worker.stub.DeleteShards(delete, metadata=worker.metadata)
        with pytest.raises(FailedPreconditionError, match="append them again"):
            await deployment.reshape(3)
        assert (await worker.stats()).shards == member.shards[1:]
        await worker.close()
    with pytest.raises(UnavailableError, match="closed"):
        await deployment.reshape(2)


async def test_a_stream_outlives_a_drain_a_kill_and_a_freeze(tiny_llama):
    rules = Autoscaling(enabled=False)
    async with serving(tiny_spec(tiny_llama, max_width=2, autoscaling=rules)) as (
        deployment,
        client,
    ):
        await deployment.reshape(2)
        for fault, rank in (signal.SIGTERM, 0), (signal.SIGKILL, 0), (signal.SIGSTOP, 1):
            old = deployment.status.groups[0].layout
            address = old.members[rank].address
            victim = await process_at(address, deployment.token)
            outputs = [await generate(client, PROMPT, 300, partial(victim.send_signal, fault))]
            while not is_back(deployment.status, old):
                outputs.append(await generate(client, PROMPT, 300))
            assert {len(output) for output in outputs} == {300}
            assert_greedy(tiny_llama, [PROMPT] * len(outputs), outputs)

            await until(lambda victim=victim: not victim.is_running())
            (group,) = deployment.status.groups
            kept = old.members[1 - rank].address
            assert kept in [member.address for member in group.layout.members]
            assert (group.layout.group == old.group) == (fault == signal.SIGTERM)
            if fault != signal.SIGTERM:  # the survivor served alone until a new worker came
                assert group.stats.reshapes[-1].from_width == 1


def is_back(status, old):
    is_settled = status.workers == 2 and not (status.progressing or status.degraded)
    return is_settled and shape(status) == [2] and status.groups[0].layout.epoch > old.epoch


async def test_a_start_that_cannot_work_says_why_and_leaves_nothing(tiny_llama):
    async def refused(error, words, model=tiny_llama, **fields):
        with pytest.raises(error, match=words):
            await LocalDeployment(tiny_spec(model, **fields)).start()

    before = children()
    await asyncio.gather(
        refused(NotFoundError, "/no/such/model", "/no/such/model"),
        refused(InvalidArgumentError, "set to 5, but .* only 4 shards", max_width=5),
        refused(DoesNotFitError, "1200KiB .* width of 2", worker_memory=ONLY_FITS_TWO),
    )
    assert children() <= before


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('noise'); raise OSError('no driver')", "status 1(.|\n)*OSError: no driver"),
        ("import no_such_module", r"pip install 'elasticllm\[worker\]'"),
    ],
)
async def test_a_worker_that_dies_at_start_gives_its_cause(
    tmp_path, monkeypatch, capfd, source, words
):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match=words):
        await LocalDeployment(tiny_spec("model")).start()
    assert not capfd.readouterr().out


async def test_kill_from_another_thread_ends_a_start():
    before, deployment = children(), LocalDeployment(tiny_spec("model"))
    starting = asyncio.create_task(deployment.start())
    await until(lambda: children() - before)
    await asyncio.to_thread(deployment.kill)
    assert children() <= before
    with pytest.raises(UnavailableError, match="closed"):
        await starting
    await deployment.close()
