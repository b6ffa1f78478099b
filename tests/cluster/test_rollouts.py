import pytest

from tests.cluster.cluster import set_gpus
from tests.cluster.served import pod_names
from tests.cluster.traffic import Traffic


@pytest.mark.quick
def test_a_rollout_that_cannot_start_leaves_the_old_group_and_one_that_can_takes_over(chat):
    old = chat.create_tiny().settle([1])
    with Traffic(old["url"]):
        chat.patch(model="/models/missing")
        assert "/models/missing" in chat.wait_for_reason("Degraded", "ModelNotFound")
        assert pod_names(chat.status()) == pod_names(old)

        chat.patch(model="/models/tiny", engine={"maxNumSeqs": 8})
        new = chat.settle([1], lambda status: pod_names(status) != pod_names(old))
    assert chat.wait_for_pods(1).keys() == pod_names(new)


def test_a_rollout_with_no_room_waits_unless_it_may_replace_in_place(chat):
    set_gpus(node1=1, node2=0)
    old = chat.create_tiny().settle([1])
    with Traffic(old["url"]):
        chat.patch(engine={"maxNumSeqs": 8})
        chat.wait_for_reason("Progressing", "Unschedulable")
        assert pod_names(chat.status()) == pod_names(old)

        chat.patch(rolloutStrategy="ReplaceInPlace")
        chat.settle([1], lambda status: pod_names(status) != pod_names(old))
