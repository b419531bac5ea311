"""The choice of back end."""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def choose_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto", and refuse a named back end that cannot serve. Nothing falls back silently."""
    names = ("auto", "triton", "cpp", "reference")
    if backend not in names:
        raise ValueError(f"backend is {backend!r}; pass one of {', '.join(names)}")
    if backend == "auto":
        if dtype in KERNEL_DTYPES and device.type == "cpu":
            return "cpp"
        return "triton" if dtype in KERNEL_DTYPES and device.type == "cuda" else "reference"
    if backend != "reference" and dtype not in KERNEL_DTYPES:
        raise TypeError(f"backend {backend!r} cannot take {dtype}; pass float32, or backend='reference'")
    if backend == "cpp" and device.type != "cpu":
        raise ValueError(f"backend 'cpp' cannot take tensors on {device}; move them to the CPU, or pass 'auto'")
    return backend


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that a matrix product of `tensor` would run in."""
    kind = tensor.device.type
    if tensor.dtype in KERNEL_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def launchers(backend: str) -> ModuleType:
    """The module whose functions fill an op's buffers. Triton loads at its first use."""
    return import_module("fastpoi.kernels.launch" if backend == "triton" else "fastpoi.ops.cpu")


def is_cpu_float32(*tensors: Tensor | None) -> bool:
    """Whether an op that has only a C++ kernel can use it. Elsewhere such an op is plain PyTorch."""
    return all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in tensors)
