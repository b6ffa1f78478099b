"""The cluster of hack/test-cluster.sh, driven as a user would: by kubectl and helm."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/elasticllm"
SYSTEM = "elasticllm-system"
NODES = ("node1", "node2")
CONTROL_ADDRESS = "10.200.0.1"  # where pods reach a server that a test starts
DEADLINE_S = 240


def run(*command, stdin=None):
    done = subprocess.run(
        list(map(str, command)), input=stdin, text=True, capture_output=True, timeout=900
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))}: {done.stderr}")
    return done.stdout


def kubectl(*args, stdin=None):
    return run("kubectl", *args, stdin=stdin)


def get(*args):
    return json.loads(kubectl("get", *args, "-o", "json"))


def apply(*objects):
    listing = {"apiVersion": "v1", "kind": "List", "items": objects}
    return kubectl("apply", "-f", "-", stdin=json.dumps(listing))


def wait_for(what, probe, deadline_s=DEADLINE_S, interval_s=1.0):
    end = time.monotonic() + deadline_s
    while not (result := probe()):
        assert time.monotonic() < end, f"timed out waiting for {what}"
        time.sleep(interval_s)
    return result


def install_chart(*values):
    settings = [f"--set={value}" for value in values]
    command = ["helm", "upgrade", "--install", "elasticllm", CHART, "--namespace", SYSTEM]
    run(*command, "--reset-values", "--take-ownership", "--force-conflicts", "--wait", *settings)


def create_namespace(name, security="restricted"):
    labels = {"pod-security.kubernetes.io/enforce": security}
    apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})


def delete_namespace(name):
    """After pods with long grace periods, Kubernetes looks again in minutes, or at an edit."""

    def is_gone():
        with suppress(RuntimeError):
            kubectl("annotate", "namespace", name, "--overwrite", f"test/poked={time.time()}")
        return not kubectl("get", "namespace", name, "--ignore-not-found")

    kubectl("delete", "namespace", name, "--wait=false")
    wait_for(f"the namespace {name} to go", is_gone, interval_s=3)


def set_gpus(**counts):
    """Nodes only claim these GPUs. The scheduler counts them, and workers then run on the CPU."""
    for node, count in counts.items():
        amount = {"nvidia.com/gpu": str(count)}
        patch = json.dumps({"status": {"capacity": amount, "allocatable": amount}})
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)


def wait_for_operator():
    kubectl("-n", SYSTEM, "rollout", "status", "deployment/elasticllm-operator")


def drain(node):
    """Returns the running command, which ends once the node is empty."""
    flags = ["--delete-emptydir-data", f"--timeout={2 * DEADLINE_S}s"]
    return subprocess.Popen(["kubectl", "drain", node, *flags])


def state_folder():
    return Path(os.environ["K8S_STATE_DIR"])


def process_in(pod):
    """The process of a pod of this cluster, given its name or the start of it."""
    cluster = psutil.Process(int((state_folder() / "init.pid").read_text().split()[0]))
    for process in cluster.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            # One that is exiting has no environment.
            host = process.name() == "elasticllm" and process.environ().get("HOSTNAME")
            if host and host.startswith(pod):
                return process
    raise AssertionError(f"{pod} is not running")


def operator_process():
    return process_in("elasticllm-operator")


def operator_writes(namespace):
    """Every write that the operator has sent, from the audit log, even one that changed nothing."""
    entries = map(json.loads, (state_folder() / "log/audit.log").read_text().splitlines())
    return [
        f"{entry['verb']} {entry['requestURI']}"
        for entry in entries
        if entry["user"]["username"].endswith(":elasticllm-operator")
        and entry["objectRef"].get("namespace") == namespace
    ]
