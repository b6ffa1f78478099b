"""Export one shard of a worker, delete it there, and append it again.

This uses nothing of ElasticLLM but worker.proto, and needs `pip install grpcio-tools`.
docs/kubernetes.md shows how to pause a resource, reach a pod and read its token.

    ELASTICLLM_TOKEN=... python examples/move_shard.py localhost:50051 SHARD
"""

import argparse
import os
import sys
from pathlib import Path

import grpc

sys.path.append(str(Path(__file__).resolve().parents[1] / "proto/elasticllm_proto/v1"))
messages, services = grpc.protos_and_services("worker.proto")


def move_shard(address: str, shard: int, token: str) -> None:
    worker = services.WorkerStub(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
    metadata = [("authorization", f"Bearer {token}")]

    def show(step: str):
        stats = worker.GetStats(messages.GetStatsRequest(), metadata=metadata, timeout=10)
        weights = stats.memory.weight_bytes / 2**20
        print(f"{step}: shards {list(stats.shards)}, {weights:.1f} MiB of weights")
        return stats

    stats = show("at first")
    # Each call fails, and changes nothing, if the worker has been reshaped in the meantime.
    which = {
        "shards": [shard],
        "expect": messages.Expect(model_id=stats.model.model_id, epoch=stats.layout.epoch),
    }

    chunks = list(worker.ExportShards(messages.ExportShardsRequest(**which), metadata=metadata))
    print(f"exported {sum(len(chunk.data) for chunk in chunks) / 2**20:.1f} MiB")

    worker.DeleteShards(messages.DeleteShardsRequest(**which), metadata=metadata)
    show("deleted")

    requests = [messages.AppendShardsRequest(header=messages.AppendShardsHeader(**which))]
    requests += [messages.AppendShardsRequest(chunk=chunk) for chunk in chunks]
    worker.AppendShards(iter(requests), metadata=metadata)
    show("appended")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("address", help="the worker's HOST:PORT")
    parser.add_argument("shard", type=int, help="one that the worker holds")
    arguments = parser.parse_args()
    if "ELASTICLLM_TOKEN" not in os.environ:
        parser.error("set ELASTICLLM_TOKEN to the token in the resource's Secret")
    try:
        move_shard(arguments.address, arguments.shard, os.environ["ELASTICLLM_TOKEN"])
    except grpc.RpcError as error:
        sys.exit(f"error: {error.code().name}: {error.details()}")
