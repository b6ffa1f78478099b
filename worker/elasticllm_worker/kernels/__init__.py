"""The operations that models are written in, for each device."""

from importlib import import_module

import torch

from elasticllm.core.cache.blocks import BLOCK_SIZE
from elasticllm_worker.kernels.cpu import CpuKernels
from elasticllm_worker.kernels.cpu.lora import CpuLora
from elasticllm_worker.kernels.interface import (
    SILU,
    Activation,
    Batch,
    Cells,
    DeltaNet,
    Experts,
    HeadNorm,
    Kernels,
    Router,
    Routing,
    SamplingRows,
)
from elasticllm_worker.kernels.lora import LoraKernels

__all__ = [
    "BLOCK_SIZE",
    "SILU",
    "Activation",
    "Batch",
    "Cells",
    "DeltaNet",
    "Experts",
    "HeadNorm",
    "Kernels",
    "Router",
    "Routing",
    "SamplingRows",
    "kernels_for",
    "lora_kernels_for",
    "preload_triton",
]


def preload_triton() -> None:
    """Take the two seconds that a first model would wait for Triton. It takes no GPU memory."""
    if torch.cuda.device_count():
        import_module("elasticllm_worker.kernels.cuda")
        import_module("triton.runtime.cache").triton_key()  # It hashes Triton's own library.


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return CpuKernels()
    # Not at the top: these import Triton, which a CPU build of PyTorch comes without.
    from elasticllm_worker.kernels.cuda import CudaKernels
    from elasticllm_worker.kernels.cuda.gpu import Gpu

    return CudaKernels(Gpu.detect(device))


def lora_kernels_for(device: torch.device, slots: int, most_tokens: int) -> LoraKernels:
    if device.type == "cpu":
        return CpuLora()
    from elasticllm_worker.kernels.cuda.gpu import Gpu
    from elasticllm_worker.kernels.cuda.lora import CudaLora

    return CudaLora(Gpu.detect(device), slots, most_tokens)
