"""A pool's own pods are replaced or lost, while a member streams."""

from tests.chaos.certificates import make_certificates
from tests.cluster.cluster import NODES, frozen, place_leader, set_gpus, wait_for
from tests.cluster.pool import Pool
from tests.cluster.served import members, pod_names
from tests.cluster.test_dead_nodes import ALIVE, DRAWN_TO_DYING, DYING
from tests.cluster.traffic import Traffic


def test_new_pods_and_a_new_token_are_rolled_out_over_tls(namespace, tmp_path):
    pool = Pool(namespace)
    make_certificates(tmp_path)
    files = [f"--from-file={tmp_path / name}" for name in ("ca.crt", "tls.crt", "tls.key")]
    pool.kubectl("create", "secret", "generic", "shared-tls", *files)
    chat = pool.create(tlsSecretName="shared-tls").add("chat")
    pods, token = pod_names(chat.settle([1])), pool.token()

    def wait_for_other_pods(old):
        wait_for("the old pods to go", lambda: old.isdisjoint(pool.pods()))
        return pod_names(chat.settle([1], lambda status: old.isdisjoint(pod_names(status))))

    with Traffic(pool.url, 150, "chat"):
        pool.patch(deviceMemory="56MiB")
        pods = wait_for_other_pods(pods)
        pool.kubectl("delete", "secret", "shared-token")
        pool.patch(releaseAfterSeconds=200)  # Any edit spares the wait for the next resync.
        pods = wait_for_other_pods(pods)
    assert pool.token() != token
    assert pool.wait_for_pods(1).keys() == pods


def test_tokens_flow_again_soon_after_a_node_dies(namespace):
    place_leader(ALIVE)
    set_gpus(**{ALIVE: 0, DYING: 1})
    pool = Pool(namespace).create(worker=DRAWN_TO_DYING, gateway={"replicas": 2})
    chat = pool.add("chat")
    chat.settle([1])
    wait_for("a gateway on each node", lambda: sorted(pool.gateway_urls().values()) == list(NODES))
    [survivor] = [url for url, node in pool.gateway_urls().items() if node == ALIVE]
    set_gpus(**dict.fromkeys(NODES, 4))

    with Traffic(survivor, 150, "chat") as traffic:
        with frozen(DYING):
            mended = chat.settle([1], lambda status: DYING not in str(members(status)))
        assert pool.wait_for_pods(1).keys() == pod_names(mended)
    print(f"tokens flowed again after {traffic.longest_silence_s():.1f} s")
    assert traffic.longest_silence_s() <= 45
