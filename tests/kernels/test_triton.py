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

pytest.importorskip("triton")


def test_the_kernels_are_right_in_the_interpreter():
    """In a process of its own, since Triton reads the variable when it is first imported."""
    cases = Path(__file__).with_name("interpreted.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_gpu_older_than_ampere_is_refused_by_name(monkeypatch):
    turing = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: turing)
    with pytest.raises(FailedPreconditionError, match=r"Tesla T4 .* 7\.5.* Ampere"):
        kernels_for(torch.device("cuda", 0))
