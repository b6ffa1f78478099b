"""What every implementation must do. A test module subclasses these, and supplies the fixtures
`kernels`, `device` and `dtype`.
"""

import math

import pytest
import torch

from elasticllm_worker.kernels import SILU, Activation, HeadNorm, SamplingRows, kernels_for
from tests.kernels import reference
from tests.kernels.steps import make_step

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ACTIVATIONS = [SILU, Activation("gelu_tanh"), Activation("clamped", limit=1.5)]


def assert_close(actual, expected, dtype, slack=1):
    """Each row is held to its own largest entry. TF32 would fail this in float32."""
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    assert torch.equal(actual.isnan(), expected.isnan())
    error = (actual - expected).nan_to_num(0).abs().amax(-1)
    largest = expected.nan_to_num(0).abs().amax(-1)
    assert (error <= slack * TOLERANCE[dtype] * largest).all(), (
        (error / largest).nan_to_num(0).max()
    )


def check_step(step, out):
    assert_close(out[: len(step.expected)], step.expected, step.qkv.dtype)
    assert_close(step.cache.to(step.qkv.dtype), step.expected_cache, step.qkv.dtype)


def check_attention(kernels, *args, **options):
    step = make_step(*args, **options)
    cache = step.cache[:1] if "head_offsets" in step.options else step.cache
    check_step(step, kernels.attention(step.qkv, cache, step.batch, **step.options))


def sliced(shape, device, dtype):
    """Random rows from the middle of a larger matrix, whose other rows are NaN."""
    whole = torch.full((shape[0] + 6, *shape[1:]), torch.nan, device=device, dtype=dtype)
    return whole[3:-3].normal_(std=0.25)


def check_products(kernels, device, dtype, tokens, channels, width, activation=SILU):
    # A product may read the rows behind its input, but they must not change its result.
    x = sliced((tokens, channels), device, dtype).mul_(4)
    weight, bias = sliced((width, channels), device, dtype), sliced((width,), device, dtype)
    pairs = sliced((width, 2, channels), device, dtype)
    expected = x.double() @ weight.double().T
    gate, up = (x.double() @ half.double().T for half in pairs.unbind(1))
    results = [
        (kernels.column_linear(x, weight), expected),
        (kernels.column_linear(x, weight, bias), expected + bias),
        (kernels.relu_linear(x, weight, bias), (expected + bias).relu()),
        (
            hidden := kernels.gated_linear(x, pairs, activation),
            reference.activate(gate, up, activation),
        ),
        (kernels.row_linear(hidden, weight), hidden.double() @ weight.double()),
    ]
    for actual, wanted in results:
        assert actual.is_contiguous()
        assert_close(actual, wanted, dtype)


def sampling_rows(
    logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0, seeds=7, positions=None
):
    count, vocab = logits.shape

    def column(values, dtype):
        return torch.as_tensor(values, dtype=dtype, device=logits.device).expand(count).contiguous()

    return SamplingRows(
        temperature=column(temperature, torch.float32),
        top_k=column(top_k or vocab, torch.int32),
        top_p=column(top_p, torch.float32),
        min_p=column(min_p, torch.float32),
        seeds=column(seeds, torch.int64),
        positions=column(range(count) if positions is None else positions, torch.int32),
    )


def check_samples_as_the_cpu(kernels, logits, **options):
    cpu = kernels_for(torch.device("cpu"))
    expected = cpu.sample(logits.cpu(), sampling_rows(logits.cpu(), **options))
    assert kernels.sample(logits, sampling_rows(logits, **options)).tolist() == expected.tolist()


FILTERS = [
    {},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"top_k": 9, "top_p": 0.8, "min_p": 0.05},
]
MIXED = [(1, 1), (1, 16), (1, 17), (1, 300), (2, 2), (37, 37), (21, 150)]
UNEVEN = [(1, n) for n in (3, 1500, 64, 65, 129, 1, 257)]


class Seeded:
    @pytest.fixture(autouse=True)
    def _seed(self):
        torch.manual_seed(0)


class LayerCases(Seeded):
    def test_embed_gives_zeros_outside_its_slice(self, kernels, device, dtype):
        table = sliced((11, 80), device, dtype)
        ids = torch.tensor([0, 6, 7, 17, 18, 9], dtype=torch.int32, device=device)
        expected = torch.zeros(6, 80, device=device, dtype=dtype)
        expected[[2, 3, 5]] = table[[0, 10, 2]]
        assert torch.equal(kernels.embed(ids, table, 7), expected)

    @pytest.mark.parametrize("with_residual", [False, True])
    def test_add_rms_norm(self, kernels, device, dtype, with_residual):
        x, residual = 300 * torch.randn(2, 5, 80, device=device, dtype=dtype)  # squares overflow
        weight = torch.randn(80, device=device, dtype=dtype)
        total = x.double() + residual * with_residual
        expected = total / (total.square().mean(1, keepdim=True) + 1e4).sqrt() * weight
        normed, summed = kernels.add_rms_norm(x, residual if with_residual else None, weight, 1e4)
        assert_close(normed, expected, dtype)
        assert_close(summed, total, dtype)

    def test_a_norm_adds_its_offset_to_the_weight(self, kernels, device, dtype):
        x, weight = torch.randn(3, 80, device=device, dtype=dtype), sliced((80,), device, dtype)
        expected = reference.rms_norm(x.double(), 1e-6) * (1 + weight.double())
        assert_close(kernels.add_rms_norm(x, None, weight, 1e-6, 1.0)[0], expected, dtype)

    @pytest.mark.parametrize("columns", [1, 1100])
    def test_sigmoid_gate(self, kernels, device, dtype, columns):
        x, gate = (torch.randn(3, n, device=device, dtype=dtype) for n in (1100, columns))
        expected = x.double() * gate.double().sigmoid()
        assert_close(kernels.sigmoid_gate(x, gate), expected, dtype)

    @pytest.mark.parametrize(("tokens", "activation"), [(3, 1), (130, 2), (1030, 1)])
    def test_other_activations(self, kernels, device, dtype, tokens, activation):
        check_products(kernels, device, dtype, tokens, 80, 40, ACTIVATIONS[activation])

    def test_add_layer_norm(self, kernels, device, dtype):
        x, residual = 300 * torch.randn(2, 5, 80, device=device, dtype=dtype) + 100
        bias, gain, shift = torch.randn(3, 80, device=device, dtype=dtype)
        total = x.double() + 300 * bias.double() + residual
        expected = torch.layer_norm(total, (80,), gain.double(), shift.double(), 1e4)
        normed, summed = kernels.add_layer_norm(x, 300 * bias, residual, gain, shift, 1e4)
        assert_close(normed, expected, dtype)
        assert_close(summed, total, dtype)

    @pytest.mark.parametrize(
        ("tokens", "channels", "width"),
        [
            (1, 64, 171),
            (3, 1104, 48),
            (17, 80, 1101),
            (50, 1104, 171),
            (100, 80, 171),
            (130, 80, 171),
            (1030, 80, 171),
        ],
    )
    def test_products(self, kernels, device, dtype, tokens, channels, width):
        check_products(kernels, device, dtype, tokens, channels, width)

    def test_products_of_rows_that_are_not_aligned(self, kernels, device, dtype):
        check_products(kernels, device, dtype, 3, 36, 50)


class AttentionCases(Seeded):
    def test_mixed_step(self, kernels, device, dtype):
        check_attention(kernels, MIXED, device, dtype)

    def test_prefill_alone_without_rotary(self, kernels, device, dtype):
        check_attention(kernels, [(97, 97), (3, 19)], device, dtype, rotated=0)

    def test_uneven_decodes(self, kernels, device, dtype):
        check_attention(kernels, UNEVEN, device, dtype, heads=1)

    def test_window(self, kernels, device, dtype):
        check_attention(kernels, [*MIXED, (90, 90)], device, dtype, heads=1, window=20)


class AttentionOptionCases(Seeded):
    """Each test has the options of one family."""

    SEQUENCES = ((1, 1), (1, 300), (37, 37), (21, 150))

    def check(self, kernels, device, dtype, **options):
        check_attention(kernels, self.SEQUENCES, device, dtype, **options)

    def test_sinks_and_a_window(self, kernels, device, dtype):
        sinks = 2 + torch.randn(9, device=device, dtype=dtype)[1:]
        self.check(kernels, device, dtype, sinks=sinks, window=128)

    def test_a_gate_with_norms_and_a_partial_rotation(self, kernels, device, dtype):
        norm = HeadNorm(weight=sliced((2, 256), device, dtype), eps=0.1, offset=1.0)
        shape = {"heads": 1, "group": 3, "dim": 256}
        self.check(kernels, device, dtype, norm=norm, gated=True, rotated=0.25, **shape)

    def test_wide_heads_within_blocks_with_a_norm_of_the_values(self, kernels, device, dtype):
        norm = HeadNorm(weight=4 * sliced((2, 512), device, dtype), eps=0.1, values=True)
        self.check(kernels, device, dtype, norm=norm, group=2, dim=512, heads_in_blocks=True)

    def test_softcap_and_norms_without_weights(self, kernels, device, dtype):
        self.check(kernels, device, dtype, norm=HeadNorm(weight=None, eps=0.1), softcap=1.5)

    def test_an_fp8_cache(self, kernels, device, dtype):
        """Nothing is rotated, since the slightest error could round K to another FP8 value."""
        self.check(kernels, device, dtype, fp8=True, rotated=0, dim=128)

    @pytest.mark.parametrize("options", [{"dim": 128}, {"dim": 80, "heads_in_blocks": True}])
    def test_long_prompts_read_a_copy_of_an_fp8_cache(
        self, kernels, device, dtype, options, monkeypatch
    ):
        monkeypatch.setattr("elasticllm_worker.kernels.cuda.widen.FEWEST_TOKENS", 64)
        sequences = [(1, 70), (1, 3), (50, 50), (30, 97), (2, 2)]
        check_attention(kernels, sequences, device, dtype, fp8=True, rotated=0, **options)


class PaddingCases(Seeded):
    """A graph's batch, which the CPU never gets."""

    @pytest.mark.parametrize("sequences", [UNEVEN, MIXED, [(40, 50)]])
    def test_padding_changes_nothing(self, kernels, device, dtype, sequences):
        check_attention(kernels, sequences, device, dtype, heads=1, padding=3)


class HeadShapeCases(Seeded):
    @pytest.mark.parametrize(
        ("group", "dim"), [(1, 16), (2, 8), (3, 64), (7, 80), (8, 96), (16, 128), (2, 256)]
    )
    def test_head_shapes(self, kernels, device, dtype, group, dim):
        sequences = [(1, 5), (1, 290), (19, 150)]
        check_attention(kernels, sequences, device, dtype, group=group, dim=dim)


class SamplingCases(Seeded):
    def test_greedy_takes_the_first_largest(self, kernels, device, dtype):
        logits = torch.randn(4, 9001, device=device, dtype=dtype)
        logits[0, [9000]] = logits[1, [0, 4096]] = logits[2, [4097, 5000, 8192]] = 9
        logits[3] = -torch.inf
        tokens = kernels.greedy(logits)
        assert tokens.dtype == torch.int32
        assert tokens.tolist() == [9000, 0, 4097, 0]

    @pytest.mark.parametrize("options", [{}, FILTERS[-1]], ids=str)
    def test_tokens_are_in_the_vocabulary_whatever_the_logits(
        self, kernels, device, dtype, options
    ):
        logits = torch.randn(5, 51, device=device, dtype=dtype)
        logits[0], logits[1, ::2], logits[2], logits[3, 4] = math.nan, math.nan, -math.inf, math.inf
        logits[4, :-1] = -math.inf
        for tokens in (
            kernels.greedy(logits),
            kernels.sample(logits, sampling_rows(logits, **options)),
        ):
            assert all(0 <= token < 51 for token in tokens.tolist())
            assert tokens[3:].tolist() == [4, 50]

    @pytest.mark.parametrize(
        "options",
        [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}],
        ids=str,
    )
    def test_extreme_settings_are_greedy(self, kernels, device, dtype, options):
        logits = torch.rand(2, 51, device=device, dtype=dtype)
        logits[0, 50] = logits[1, 8] = 1.01
        assert kernels.sample(logits, sampling_rows(logits, **options)).tolist() == [50, 8]

    @pytest.mark.parametrize("options", FILTERS, ids=str)
    def test_a_row_samples_as_it_does_alone_on_the_cpu(self, kernels, device, dtype, options):
        logits = (2 * torch.randn(6, 4999, device=device)).bfloat16().to(dtype)  # with many ties
        logits[:, ::5] = -torch.inf
        seeds, temperatures = [0, 1, -1, 2**32, 2**63 - 1, -(2**63)], [1, 0.3, 0, 2, 0.8, 1]
        rows = sampling_rows(logits, temperatures, seeds=seeds, **options)
        cpu = kernels_for(torch.device("cpu"))
        for i, token in enumerate(kernels.sample(logits, rows).tolist()):
            row = logits[i : i + 1].cpu()
            alone = sampling_rows(row, temperatures[i], seeds=seeds[i], positions=i, **options)
            assert token == cpu.sample(row, alone).item()


class DistributionCases(Seeded):
    @pytest.mark.parametrize("varied", ["seeds", "positions"])
    @pytest.mark.parametrize("options", FILTERS, ids=str)
    def test_sampling_distribution(self, kernels, device, options, varied):
        draws, row = 2000, torch.randn(24)
        settings = {"temperature": 1.3, "top_k": 24, "top_p": 1.0, "min_p": 0.0} | options
        expected = draws * reference.probabilities(row, **settings)
        logits = row.repeat(draws, 1).to(device)
        keys = {"seeds": 3, "positions": 3, varied: range(draws)}
        tokens = kernels.sample(logits, sampling_rows(logits, **settings, **keys))
        counts, allowed = tokens.cpu().bincount(minlength=24), expected > 0
        assert torch.equal(counts > 0, allowed)
        chi_square = ((counts - expected).square() / expected)[allowed].sum()
        freedom = allowed.sum() - 1
        assert torch.special.gammaincc(freedom / 2, chi_square / 2) > 1e-4
