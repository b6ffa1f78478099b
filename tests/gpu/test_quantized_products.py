"""The quantized products on a real GPU. Most of the time goes into compiling: use `-n 12`."""

from dataclasses import replace

import pytest
import torch

from elasticllm.core.model.quant.tiling import Form
from elasticllm_worker.kernels import kernels_for
from elasticllm_worker.kernels.interface import SILU, Activation
from elasticllm_worker.quant.products import products_for
from tests.quant import cases
from tests.quant.matrices import expected_product, random_matrix, relative_error, tiling_of

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def device():
    return torch.device("cuda", 0)


@pytest.fixture(scope="module")
def products(device):
    return products_for(kernels_for(device), device)


@pytest.fixture
def dtype():
    return torch.bfloat16


def run_mlp(products, device, form, tokens, units):
    """Return the error of a norm and an MLP, in which activations may pass on in FP8."""
    tiling = tiling_of(form)
    up, (up_values,) = random_matrix(tiling, 2 * units, 1024, device=device)
    down, (down_values,) = random_matrix(tiling, 1024, units, row=True, device=device)
    x, gain = (torch.randn(shape, device=device).bfloat16() for shape in ((tokens, 1024), (1024,)))
    normed = torch.rms_norm(x.float(), (1024,), gain.float(), 1e-6)
    expected = expected_product(normed, up_values, tiling, None, SILU) @ down_values.T
    rows = products.add_rms_norm(x, None, gain, 1e-6, 0.0, up)[0]
    found = products.linear(products.gated(rows, up, None, SILU, down), down)
    return relative_error(found, expected)


class HopperCases(cases.ProductCases):
    """The interpreter cannot run the kernel for one or two tokens."""

    @pytest.mark.parametrize(
        ("form", "sizes", "activation"),
        [
            ("fp8_block", {}, SILU),
            ("fp8_channel", {}, None),
            ("int4", {}, None),
            ("int4", {"group": 32}, Activation("gelu_tanh")),
            ("mxfp4", {}, None),
            ("nvfp4", {}, Activation("clamped", limit=1.5)),
        ],
        ids=str,
    )
    def test_one_or_two_tokens(self, products, device, dtype, form, sizes, activation):
        tiling = tiling_of(form, **sizes)
        for tokens, inputs, row in (1, 2256, False), (2, 208, True), (2, 2048, True):
            cases.check_dense(
                products, device, dtype, tiling, tokens, 160, inputs, activation, row=row
            )

    @pytest.mark.parametrize(("form", "activation"), [("mxfp4", SILU), ("fp8_block", None)])
    def test_experts_for_one_or_two_tokens(self, products, device, dtype, form, activation):
        for tokens in 1, 2:
            cases.check_experts(products, device, dtype, tiling_of(form), tokens, 16, activation)


class TestBfloat16(HopperCases):
    @pytest.mark.parametrize("tokens", [1, 10, 30, 64, 200, 800])
    @pytest.mark.parametrize("form", [Form.FP8_BLOCK, Form.INT4])
    def test_an_mlp_compiles_once_for_all_widths(self, products, device, form, tokens, monkeypatch):
        limit = 2 * cases.tolerance(tiling_of(form), tokens)
        assert run_mlp(products, device, form, tokens, 128) < limit
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        for units in 1152, 9600:  # programs share the columns of these in different ways
            assert run_mlp(products, device, form, tokens, units) < limit
        assert not compiled

    @pytest.mark.parametrize(
        ("form", "tokens", "rows"),
        [("mxfp4", 1, 16), ("mxfp4", 300, 128), ("int4", 50, 32), ("fp8_block", 300, 128)],
    )
    def test_large_experts(self, products, device, dtype, form, tokens, rows):
        gate = Activation("clamped")
        cases.check_experts(
            products, device, dtype, tiling_of(form), tokens, rows, gate, 1472, 2880
        )


class TestFloat16(HopperCases):
    @pytest.fixture
    def dtype(self):
        return torch.float16


class TestWithoutHopper(cases.ProductCases):
    """Ampere has no FP8 products, so activations keep their 16 bits for any number of tokens."""

    @pytest.fixture
    def products(self, device):
        from elasticllm_worker.kernels.cuda import CudaKernels
        from elasticllm_worker.kernels.cuda.gpu import Gpu
        from elasticllm_worker.quant.cuda import CudaProducts

        gpu = replace(Gpu.detect(device), hopper=False)
        return CudaProducts(CudaKernels(gpu), gpu)

    def test_fp8_weights_meet_unquantized_activations(self, products, device):
        assert run_mlp(products, device, Form.FP8_BLOCK, 200, 1152) < 2 * cases.ROUNDING
