"""The kernels on a real GPU. Nearly all the time goes into compiling: run it with `-n 12`."""

from dataclasses import fields, replace

import pytest
import torch

from elasticllm_worker.kernels import Batch, HeadNorm, kernels_for
from tests.kernels import cases
from tests.kernels.delta_net_cases import (
    DeltaNetCases,
    DeltaNetPaddingCases,
    check_delta_net,
    make_delta_step,
)
from tests.kernels.expert_cases import ExpertCases, check_experts, make_experts, make_router
from tests.kernels.steps import make_step

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")

LLAMA = {"heads": 8, "group": 4, "dim": 128}
QWEN_DELTA_NET = {"ratio": 3, "key_dim": 128, "value_dim": 128}


@pytest.fixture(scope="module")
def device():
    return torch.device("cuda", 0)


@pytest.fixture(scope="module")
def kernels(device):
    return kernels_for(device)


@pytest.fixture
def dtype():
    return torch.bfloat16


class RealSizeCases(cases.PaddingCases):
    @pytest.mark.parametrize("tokens", [1, 30, 64, 128, 300, 2100])
    @pytest.mark.parametrize("width", [14336, 1789])
    def test_real_products(self, kernels, device, dtype, tokens, width):
        cases.check_products(kernels, device, dtype, tokens, 4096, width)

    def test_real_attention(self, kernels, device, dtype):
        decodes = [(1, 1 + 37 * i % 300) for i in range(530)]  # more than one launch takes
        prefills = [(4096, 4096), (777, 5000), *[(2 + 7 * i, 2 + 20 * i) for i in range(30)]]
        cases.check_attention(kernels, [*decodes, (1, 20000), *prefills], device, dtype, **LLAMA)

    @pytest.mark.parametrize(
        "all_sequences",
        [
            [[(1, n) for n in lengths] for lengths in ([9000, 3, 700, 129], [1], [40, 8000, 5])],
            [[(1, 9000), (1, 3), (150, 700), (48, 48)], [(2, 2)], [(1, 40)] * 3 + [(70, 800)]],
        ],
    )
    def test_a_graph_replays_with_other_lengths(self, kernels, device, dtype, all_sequences):
        tokens = [sum(new for new, _ in sequences) for sequences in all_sequences]
        steps = [
            make_step(sequences, device, dtype, padding=tokens[0] + 2 - count, **LLAMA)
            for sequences, count in zip(all_sequences, tokens, strict=True)
        ]
        static = steps[0]
        batch, qkv, cache = static.batch, static.qkv.clone(), static.cache.clone()
        kernels.attention(qkv, cache, batch, **static.options)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = kernels.attention(qkv, cache, replace(batch, plan=None), **static.options)
        for step in steps:
            for field in fields(Batch):
                if isinstance(values := getattr(step.batch, field.name), torch.Tensor):
                    kept = getattr(batch, field.name)
                    kept[: len(values)] = values[: len(kept)]
            used = cache[:, : step.cache.shape[1]]
            used[:], qkv[:] = step.cache, step.qkv
            graph.replay()
            cases.check_step(replace(step, cache=used), out)

    @pytest.mark.parametrize("sequences", [[(1, 3000)], [(1, 900)] * 40, [(1, 70), (1100, 1200)]])
    def test_overlapping_launches_give_the_same_bits(self, kernels, device, dtype, sequences):
        step = make_step(sequences, device, dtype, **LLAMA)
        x, layers = make_layers(step, 1024, 4096)
        expected = run_layers(kernels, step, x, layers, after_each=torch.cuda.synchronize)
        assert expected.isfinite().all()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = run_layers(kernels, step, x, layers)
        for _ in range(50):
            graph.replay()
            assert torch.equal(out, expected)


class FamilyCases(cases.AttentionOptionCases, ExpertCases, DeltaNetCases, DeltaNetPaddingCases):
    """What the newer families need, also at their published sizes."""

    @pytest.mark.parametrize("tokens", [1, 13, 200, 500, 4096])
    def test_real_experts(self, kernels, device, dtype, tokens):
        x, held = torch.randn(tokens, 2048, device=device, dtype=dtype), range(43, 86)
        router = make_router(device, dtype, 128, 8, 2048)
        check_experts(kernels, x, router, held, make_experts(device, dtype, len(held), 2048, 768))

    def test_real_delta_net(self, kernels, device, dtype):
        sequences = [(1, 1), (1, 40), (700, 700), (130, 200)]
        check_delta_net(kernels, sequences, device, dtype, heads=5, padding=3, **QWEN_DELTA_NET)

    @pytest.mark.parametrize("context", [3000, 9000])  # The longer is too long for a 16-bit copy.
    def test_long_prompts_with_an_fp8_cache(self, kernels, device, dtype, context):
        sequences = [(1, 9000), (1, 3), (2000, 2000), (777, context), (2, 2)]
        cases.check_attention(kernels, sequences, device, dtype, fp8=True, rotated=0, **LLAMA)

    def test_long_prompts_with_norms(self, kernels, device, dtype):
        norm = HeadNorm(weight=1 + torch.randn(2, 128, device=device, dtype=dtype) / 5, eps=1e-6)
        cases.check_attention(kernels, [(1, 5000), (2000, 2100)], device, dtype, norm=norm, **LLAMA)

    def test_sinks_and_a_gate_without_a_window(self, kernels, device, dtype):
        self.check(kernels, device, dtype, sinks=2 + torch.randn(8, device=device), gated=True)

    @pytest.mark.parametrize("sequences", [[(1, 9)], [(1, 9)] * 20, [(1, 9), (300, 400)]])
    def test_overlapping_layers_give_the_same_bits(self, kernels, device, dtype, sequences):
        step = make_delta_step(sequences, device, dtype, heads=4, **QWEN_DELTA_NET)
        router = make_router(device, dtype, 128, 8, 2048)
        mlps = make_experts(device, dtype, 43, 2048, 768)
        mixer = torch.randn(4 * 3 * 128, 2048, device=device, dtype=dtype) / 40
        memories = step.inputs.cells.memory, step.states.cells.memory
        before = [memory.clone() for memory in memories]

        def run(after_each=lambda: None):
            for memory, contents in zip(memories, before, strict=True):
                memory.copy_(contents)
            out = None
            for _ in range(3):
                x = kernels.row_linear(step.run(kernels), mixer)
                after_each()
                routing = kernels.route(x, router, range(43))
                after_each()
                out = kernels.experts(x, routing, mlps, out)
                after_each()
            return out

        expected = run(torch.cuda.synchronize)
        assert expected.isfinite().all()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = run()
        for _ in range(50):
            graph.replay()
            assert torch.equal(out, expected)


def make_layers(step, channels, width):
    def weight(*shape):
        return torch.randn(shape, device=step.qkv.device, dtype=step.qkv.dtype) / channels**0.5

    shapes = [step.qkv[0].numel()], [step.expected.shape[1]], [width, 2], [width]
    layers = [[weight(*rows, channels) for rows in shapes] for _ in range(3)]
    return weight(len(step.qkv), channels), layers


def run_layers(kernels, step, x, layers, after_each=lambda: None):
    def done(result):
        after_each()
        return result

    x, residual, gain = x.clone(), None, x.new_ones(x.shape[1])
    for qkv, out, gate_up, down in layers:
        x, residual = done(kernels.add_rms_norm(x, residual, gain, 1e-5))
        x = done(kernels.column_linear(x, qkv)).view(step.qkv.shape)
        x = done(kernels.attention(x, step.cache, step.batch, **step.options))
        x, residual = done(
            kernels.add_rms_norm(done(kernels.row_linear(x, out)), residual, gain, 1e-5)
        )
        x = done(kernels.row_linear(done(kernels.gated_linear(x, gate_up)), down))
    return x


class TestBfloat16(
    cases.LayerCases,
    cases.AttentionCases,
    cases.HeadShapeCases,
    cases.SamplingCases,
    cases.DistributionCases,
    RealSizeCases,
    FamilyCases,
):
    @pytest.mark.parametrize("options", cases.FILTERS, ids=str)
    def test_real_vocabulary(self, kernels, device, dtype, options):
        logits = 3 * torch.randn(32, 128256, device=device, dtype=dtype)
        assert kernels.greedy(logits).tolist() == logits.argmax(1).tolist()
        cases.check_samples_as_the_cpu(kernels, logits, temperature=0.8, **options)

    def test_nothing_compiles_after_the_warm_up(self, kernels, device, dtype, monkeypatch):
        def run(tokens, heads, width):
            for sequences in (
                [(1, 3)] * min(tokens, 5),
                [(1, 9), (tokens + 1, tokens + 20)],
                [(tokens, tokens)],
            ):
                step = make_step(sequences, device, dtype, **LLAMA | {"heads": heads})
                x, layers = make_layers(step, 512, width)
                x = kernels.embed(step.batch.token_ids, layers[0][-1][1:], heads - 1)
                logits = kernels.column_linear(run_layers(kernels, step, x, layers), layers[0][-1])
                kernels.greedy(logits), kernels.sample(logits, cases.sampling_rows(logits))

        for tokens in kernels.warm_up_sizes:
            run(tokens, 1, 256)
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        for tokens in 1, 7, 17, 48, 99, 256, 1500:
            run(tokens, 3, 1237)
            run(tokens, 8, 8192)
        assert not compiled


class TestFloat16(cases.LayerCases, cases.AttentionCases, cases.SamplingCases):
    @pytest.fixture
    def dtype(self):
        return torch.float16


class TestFloat32(
    cases.LayerCases, cases.AttentionCases, cases.SamplingCases, ExpertCases, DeltaNetCases
):
    @pytest.fixture
    def dtype(self):
        return torch.float32


class TestWithoutHopper(cases.LayerCases, cases.AttentionCases, RealSizeCases, FamilyCases):
    @pytest.fixture
    def kernels(self, device):
        from elasticllm_worker.kernels.cuda import CudaKernels
        from elasticllm_worker.kernels.cuda.gpu import Gpu

        return CudaKernels(replace(Gpu.detect(device), hopper=False))
