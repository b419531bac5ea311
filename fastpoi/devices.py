"""Where a model runs, with which kernels, and what to say when memory runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

import torch

from fastpoi.errors import InputError, OutOfMemoryError
from fastpoi.ops.backend import BACKENDS, triton_obstacle

# How torch's CPU allocator, and CUDA's libraries, say it in a plain RuntimeError.
_NO_MEMORY = "DefaultCPUAllocator", "out of memory", "_ALLOC_FAILED", "bad_alloc"


class Placement(NamedTuple):
    device: torch.device
    backend: str = "auto"


def find_placement(name: str | torch.device | None, backend: str | None) -> Placement:
    """By default a GPU where there is one; under torchrun, that of the local rank. What is named must be usable."""
    backend = "auto" if backend is None else str(backend).strip().lower()
    if backend not in BACKENDS:
        raise InputError(f"backend is {backend!r}; choose one of {', '.join(BACKENDS)}")
    usual = "cuda" if torch.cuda.is_available() and backend != "cpp" else "cpu"
    try:
        device = torch.device(usual if name is None else name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device is {name!r}; choose cpu, cuda or a numbered GPU such as cuda:1")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index)
        if device.index >= torch.cuda.device_count():
            raise InputError(f"device is {device}, but torch sees {torch.cuda.device_count()} GPUs; choose cpu")
    if obstacle := _obstacle(device, backend):
        raise InputError(f"backend {backend} cannot run on {device}: {obstacle}; leave the backend out")
    return Placement(device, backend)


def _obstacle(device: torch.device, backend: str) -> str | None:
    if backend == "cpp" and device.type != "cpu":
        return "its kernels are for the CPU"
    if backend != "triton":
        return None
    if device.type == "cuda":
        return triton_obstacle(device.index)
    if find_spec("triton") is None:
        return "Triton is not installed"
    from fastpoi.kernels.tiles import INTERPRETED

    return None if INTERPRETED else "it needs a GPU, or TRITON_INTERPRET=1 for its slow interpreter"


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in _NO_MEMORY))


@contextmanager
def explaining_memory(device: torch.device, advice: str) -> Iterator[None]:
    """Turn a failed allocation, on any device, into an error that gives the `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        on_gpu = device.type == "cuda" and not isinstance(error, MemoryError) and _NO_MEMORY[0] not in str(error)
        where = f" on {device}; {advice}, or pass --device cpu" if on_gpu else f"; {advice}"
        raise OutOfMemoryError(f"out of memory{where}") from error
