"""What the products must compute, on a GPU and in Triton's interpreter.

A test class that takes these cases gives the fixtures `products`, `device` and `dtype`.
"""

import pytest
import torch

from elasticllm_worker.kernels.interface import SILU, Activation
from tests.quant.matrices import (
    as_floats,
    expected_product,
    expert_tiles,
    random_matrix,
    relative_error,
    tiling_of,
)

ROUNDING = 0.006  # of weights and results, to 16 bits
FP8_ROUNDING = 0.07  # of activations, up to three times


def tolerance(tiling, tokens):
    return FP8_ROUNDING if tiling.form.is_fp8 and tokens > 64 else ROUNDING


def check_dense(
    products, device, dtype, tiling, tokens, outputs, inputs, activation=None, *, row=False
):
    torch.manual_seed(0)
    matrix, (values,) = random_matrix(tiling, outputs, inputs, row=row, device=device)
    # A product may read the rows behind its input, but they must not change its result.
    x = torch.full((tokens + 5, inputs), torch.nan, device=device, dtype=dtype)[:tokens]
    x.copy_(torch.randn(tokens, inputs, device=device))
    bias = torch.randn(outputs, device=device).to(dtype)
    if activation:
        found = products.gated(x, matrix, bias, activation)
    else:
        found = products.linear(x, matrix, bias)
    assert found.dtype == dtype
    expected = expected_product(x, values, tiling, bias, activation)
    assert relative_error(found, expected) < tolerance(tiling, tokens)


def check_experts(
    products, device, dtype, tiling, tokens, rows, activation, outputs=192, inputs=320
):
    torch.manual_seed(0)
    matrix, values = random_matrix(tiling, outputs, inputs, experts=3, device=device)
    chosen = torch.rand(tokens, 3, device=device).argsort(1)[:, :2]
    x = torch.randn(tokens * (1 if activation else 2), inputs, device=device).to(dtype)
    bias = torch.randn(3, outputs, device=device).to(dtype)
    found = products.experts(x, matrix, expert_tiles(chosen, 3, rows), bias, activation)
    x = x.repeat_interleave(2, 0) if activation else x
    by_expert = [expected_product(x, values[i], tiling, bias[i], activation) for i in range(3)]
    expected = torch.stack(by_expert)[chosen.flatten(), range(len(x))]
    assert relative_error(found, expected) < tolerance(tiling, rows)


class ProductCases:
    @pytest.mark.parametrize(
        ("form", "sizes", "activation"),
        [
            ("fp8_block", {}, SILU),
            ("fp8_channel", {"depth": 64}, None),
            ("int4", {}, None),
            ("int4", {"group": 32}, Activation("gelu_tanh")),
            ("mxfp4", {"depth": 64}, None),
            ("nvfp4", {}, Activation("clamped", limit=1.5)),
            ("int4", {"band": 16, "depth": 16}, SILU),  # no kernel reads such tiles
        ],
        ids=str,
    )
    def test_a_few_tokens(self, products, device, dtype, form, sizes, activation):
        tiling = tiling_of(form, **sizes)
        check_dense(products, device, dtype, tiling, 3, 64, 1024, activation, row=not activation)

    @pytest.mark.parametrize("form", ["fp8_block", "int4"])
    def test_sizes_that_fill_no_tile(self, products, device, dtype, form):
        check_dense(products, device, dtype, tiling_of(form), 131, 160, 208)

    @pytest.mark.parametrize(
        ("form", "sizes", "activation"),
        [
            ("mxfp4", {}, Activation("clamped")),
            ("nvfp4", {}, None),
            ("fp8_block", {"band": 16}, SILU),
        ],
        ids=str,
    )
    def test_experts(self, products, device, dtype, form, sizes, activation):
        tiling = tiling_of(form, **sizes)
        check_experts(products, device, dtype, tiling, 27, 16, activation, 64, 192)

    def test_a_norm_gives_what_its_consumer_takes(self, products, device, dtype):
        matrix, _ = random_matrix(tiling_of("fp8_block"), 64, 320, device=device)
        x, residual = torch.randn(2, 65, 320, device=device).to(dtype)
        gain, total = torch.randn(320, device=device).to(dtype), x + residual
        expected = torch.rms_norm(total.float(), (320,), gain.float() + 1, 1e-5)
        normed, summed = products.add_rms_norm(x, residual, gain, 1e-5, 1.0, matrix)
        assert torch.equal(summed, total)
        assert relative_error(as_floats(normed)[:, :320], expected) < FP8_ROUNDING
        assert not as_floats(normed)[:, 320:].any()
