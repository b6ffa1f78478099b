"""Time the GPU kernels against PyTorch's, alone and in whole steps with no engine around them.

python -m benchmarks.kernels [--shape 8b|7b|1b] [products] [attention] [sampling] [steps]
"""

import argparse
import random
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from elasticllm_worker.kernels import BLOCK_SIZE, Batch, Kernels
from elasticllm_worker.kernels.cuda import CudaKernels
from elasticllm_worker.kernels.cuda.gpu import Gpu
from tests.kernels.cases import sampling_rows
from tests.kernels.steps import make_batch, rotary_table

DEVICE = torch.device("cuda", 0)
CACHE_LAYERS = 4  # layers take turns at these: enough to defeat the L2 cache
Sequences = list[tuple[int, int]]  # new tokens, and length


class Shape(NamedTuple):
    layers: int
    channels: int
    heads: int
    group: int
    dim: int
    mlp: int
    vocab: int


SHAPES = {
    "8b": Shape(32, 4096, 8, 4, 128, 14336, 128256),  # Llama 3
    "7b": Shape(32, 4096, 32, 1, 128, 11008, 32000),  # Llama 2, whose attention is OPT-6.7B's
    "1b": Shape(16, 2048, 8, 4, 64, 8192, 128256),  # Llama 3.2
}


def uneven(count: int) -> Sequences:
    rng = random.Random(count)
    return [(1, rng.randint(100, 1024) + rng.randint(0, 800)) for _ in range(count)]


STEPS = {
    "decode 1 x 256": [(1, 256)],
    "decode 1 x 4096": [(1, 4096)],
    "decode 16 uneven": uneven(16),
    "decode 64 uneven": uneven(64),
    "decode 128 uneven": uneven(128),
    "decode 256 uneven": uneven(256),
    "decode 64 x 4096": [(1, 4096)] * 64,
    "prefill 16 x 512": [(512, 512)] * 16,
    "prefill 1 x 4096": [(4096, 4096)],
}


def values(*shape: int) -> Tensor:
    """As small as dummy weights are: the chip's clock depends on the values."""
    return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).uniform_(-1e-3, 1e-3)


def microseconds(work: Callable[[], object], repeats: int = 7) -> float:
    """The median time of `work` on the device, as a CUDA graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    work()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(a.elapsed_time(b) for a, b in pairwise(events))


def each(work: Callable[..., object], inputs: list[Tensor]) -> float:
    return microseconds(lambda: [work(item) for item in inputs]) / len(inputs)


def report(name: str, *cells: float | str) -> None:
    print(f"{name:30}", *(f"{c:>12}" if isinstance(c, str) else f"{c:12.1f}" for c in cells))


def torch_gated(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = functional.linear(x, weight.flatten(0, 1)).chunk(2, 1)
    return functional.silu(gate) * up


class Bench:
    def __init__(self, shape: Shape) -> None:
        self.shape, gpu = shape, Gpu.detect(DEVICE)
        self.kernels, self.fallback = CudaKernels(gpu), CudaKernels(replace(gpu, hopper=False))
        layers, channels, heads, group, dim, mlp, vocab = shape
        self.qkv, self.out, self.gate_up, self.down = (
            list(values(layers, *rows, channels))
            for rows in ([heads * (group + 2) * dim], [heads * group * dim], [mlp, 2], [mlp])
        )
        self.gain, self.table = values(channels), values(vocab, channels)
        self.caches = list(values(heads, 17000, CACHE_LAYERS, 2, BLOCK_SIZE, dim).unbind(2))
        self.rotary = rotary_table(4096, dim, DEVICE)

    def products(self) -> None:
        report("product, us", "ours", "PyTorch")
        for tokens in 1, 32, 128, 256, 4096:
            for name, ours, theirs, weights, axis in (
                ("qkv", self.kernels.column_linear, functional.linear, self.qkv, 1),
                ("out", self.kernels.row_linear, torch.mm, self.out, 0),
                ("gate and up", self.kernels.gated_linear, torch_gated, self.gate_up, 2),
                ("down", self.kernels.row_linear, torch.mm, self.down, 0),
            ):
                x, some = (
                    values(tokens, weights[0].shape[axis]),
                    weights[: 4 if tokens > 256 else 16],
                )
                report(
                    f"{name}, {tokens} tokens", *(each(partial(f, x), some) for f in (ours, theirs))
                )

    def attention(self) -> None:
        """PyTorch's has no paging, rotation or cache write to do, and needs equal lengths."""
        report("attention, us", "ours", "fallback", "PyTorch")
        _, _, heads, group, dim, _, _ = self.shape
        for name, sequences in STEPS.items():
            batch = make_batch(sequences, DEVICE, self.shape.group)
            qkv = values(len(batch.slots), heads, group + 2, dim)
            times = [
                each(partial(self._attend, kernels, batch, qkv), self.caches)
                for kernels in (self.kernels, self.fallback)
            ]
            if len(set(sequences)) == 1:
                (new, length), count = sequences[0], len(sequences)
                q = values(count, heads * group, new, dim)
                kvs = list(values(CACHE_LAYERS, 2, count, heads, length, dim))
                times.append(each(partial(self._attend_densely, q), kvs))
            report(name, *times)

    def sampling(self) -> None:
        report("sampling, us", "1 row", "256 rows")
        batches = [2 * torch.randn(n, self.shape.vocab, device=DEVICE).bfloat16() for n in (1, 256)]
        report("greedy", *(microseconds(partial(self.kernels.greedy, x)) for x in batches))
        for options in {}, {"top_p": 0.95}, {"top_k": 50, "top_p": 0.9}:
            calls = [
                partial(self.kernels.sample, x, sampling_rows(x, 0.8, **options)) for x in batches
            ]
            report(f"sample {options}", *map(microseconds, calls))
        report("PyTorch's sort alone", *(microseconds(x.sort) for x in batches))

    def steps(self) -> None:
        report("whole step, us", "ours", "fallback")
        for name, sequences in STEPS.items():
            batch = make_batch(sequences, DEVICE, self.shape.group)
            batch.token_ids.random_(self.shape.vocab)  # equal rows would draw less power
            calls = [
                partial(self.step, kernels, batch) for kernels in (self.kernels, self.fallback)
            ]
            report(name, *map(microseconds, calls))

    def step(self, kernels: Kernels, batch: Batch) -> Tensor:
        x, residual = kernels.embed(batch.token_ids, self.table, 0), None
        for layer in range(self.shape.layers):
            x, residual = kernels.add_rms_norm(x, residual, self.gain, 1e-5)
            qkv = kernels.column_linear(x, self.qkv[layer])
            qkv = qkv.view(len(x), self.shape.heads, -1, self.shape.dim)
            x = self._attend(kernels, batch, qkv, self.caches[layer % CACHE_LAYERS])
            x = kernels.row_linear(x, self.out[layer])
            x, residual = kernels.add_rms_norm(x, residual, self.gain, 1e-5)
            x = kernels.row_linear(kernels.gated_linear(x, self.gate_up[layer]), self.down[layer])
        x, _ = kernels.add_rms_norm(x, residual, self.gain, 1e-5)
        return kernels.greedy(kernels.column_linear(x[-len(batch.seq_lens) :], self.table))

    def _attend(self, kernels: Kernels, batch: Batch, qkv: Tensor, cache: Tensor) -> Tensor:
        return kernels.attention(qkv, cache, batch, rotary=self.rotary, scale=self.shape.dim**-0.5)

    @staticmethod
    def _attend_densely(q: Tensor, kv: Tensor) -> Tensor:
        causal = q.shape[2] > 1
        return functional.scaled_dot_product_attention(q, *kv, is_causal=causal, enable_gqa=True)


def main() -> None:
    tables = ["products", "attention", "sampling", "steps"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=tables, help=f"some of {', '.join(tables)}")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(tables):
        parser.error(f"there is no table {min(unknown)!r}: choose from {', '.join(tables)}")
    print(f"{torch.cuda.get_device_name(DEVICE)}, bfloat16, {SHAPES[args.shape]}")
    with torch.cuda.stream(torch.cuda.Stream()):
        bench = Bench(SHAPES[args.shape])
        for table in args.tables:
            print()
            getattr(bench, table)()


if __name__ == "__main__":
    main()
