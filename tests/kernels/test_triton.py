"""What can be checked of the GPU's kernels without a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from elasticllm.core.errors import FailedPreconditionError
from elasticllm_worker.kernels import kernels_for
from tests.kernels.steps import make_step

jit = pytest.importorskip("triton.runtime.jit")

ADA_SHARED_MEMORY = 99 * 1024


def test_the_kernels_are_right_in_the_interpreter():
    """In a process of its own, since Triton reads the variable when it is first imported."""
    cases = Path(__file__).with_name("interpreted.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 256)])
def test_the_fallback_compiles_for_ada_and_fits_its_shared_memory(monkeypatch, dtype, dim):
    from triton.backends.compiler import GPUTarget

    ada = SimpleNamespace(name="L4", major=8, minor=9, multi_processor_count=58)
    driver = SimpleNamespace(
        get_current_device=lambda: ada.name,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 89, 32),
    )
    compiled, run = [], jit.JITFunction.run

    def compile_only(*args, **options):
        compiled.append(run(*args, **options | {"warmup": True}))

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: ada)
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    kernels = kernels_for(torch.device("meta"))
    step = make_step([(1, 5), (7, 9)], "cpu", dtype, dim=dim)
    kernels.attention(step.qkv, step.cache, step.batch, **step.options)
    assert len(compiled) == 3
    assert max(kernel.metadata.shared for kernel in compiled) <= ADA_SHARED_MEMORY


def test_a_gpu_older_than_ampere_is_refused_by_name(monkeypatch):
    turing = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: turing)
    with pytest.raises(FailedPreconditionError, match=r"Tesla T4 .* 7\.5.* Ampere"):
        kernels_for(torch.device("cuda", 0))
