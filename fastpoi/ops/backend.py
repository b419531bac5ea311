"""The one rule by which every op chooses its back end."""

import os
import shutil
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.autograd import forward_ad

BACKENDS = ("auto", "triton", "cpp", "reference")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")  # comparing devices is several times as fast as reading their type


class _Preference(threading.local):
    def __init__(self) -> None:
        self.backend = "auto"


_preference = _Preference()


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Within it, this thread's ops take `backend` in place of "auto", if they have it."""
    check_name(backend)
    before, _preference.backend = _preference.backend, backend
    try:
        yield
    finally:
        _preference.backend = before


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; pass one of {', '.join(BACKENDS)}")


def choose_backend(
    backend: str, device: torch.device, dtype: torch.dtype, kernels: tuple[str, ...] = ("cpp", "triton")
) -> str:
    """Resolve "auto" to one of the op's `kernels` or to its reference, and refuse a named one that cannot serve."""
    if backend != "auto":
        check_name(backend)
    elif _preference.backend in (*kernels, "reference"):
        backend = _preference.backend
    # A kernel would drop the tangents of forward-mode derivatives.
    transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    if backend == "auto":
        native = "cpp" if device == _CPU else {"cpu": "cpp", "cuda": "triton"}.get(device.type)
        usable = native in kernels and dtype in KERNEL_DTYPES and not transformed
        return native if usable and (native == "cpp" or triton_serves(device.index)) else "reference"  # type: ignore[return-value]
    if backend == "reference":
        return backend
    if dtype not in KERNEL_DTYPES:
        raise TypeError(f"backend {backend!r} cannot take {dtype}; pass float32, or backend='reference'")
    if transformed:
        raise RuntimeError(f"backend {backend!r} cannot run under torch.func or forward-mode derivatives; pass 'auto'")
    if backend == "cpp" and device.type != "cpu":
        raise ValueError(f"backend 'cpp' cannot take tensors on {device}; move them to the CPU, or pass 'auto'")
    if backend == "triton" and device.type == "cuda" and (obstacle := _known_obstacle(device.index)):
        raise RuntimeError(f"backend 'triton' cannot run on {device}: {obstacle}; pass 'auto'")
    return backend


@cache
def triton_obstacle(gpu: int | None) -> str | None:
    """Why the Triton kernels cannot run on the GPU of that number, or None if they can."""
    if torch.version.hip:
        return "the kernels are for NVIDIA's GPUs"
    major, minor = torch.cuda.get_device_capability(gpu)
    if major < 8:
        return f"Triton needs compute capability 8.0, and this GPU has {major}.{minor}"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and none was found"
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds its C module, with Python's headers and libcuda
    except Exception as error:
        return f"Triton does not start ({first_line(error)})"
    return None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


@cache
def _announced(obstacle: str) -> None:
    warnings.warn(f"the ops run as plain PyTorch on this GPU, not as Triton kernels: {obstacle}", stacklevel=1)


def _known_obstacle(gpu: int | None) -> str | None:
    return triton_obstacle(gpu)


def triton_serves(gpu: int | None) -> bool:
    """Whether "auto" takes Triton on that GPU. If not, one warning in a process says why."""
    if obstacle := triton_obstacle(gpu):
        _announced(obstacle)
    return not obstacle


# What torch.compiler.assume_constant_result does, without its import of the compiler.
_known_obstacle._dynamo_marked_constant = triton_serves._dynamo_marked_constant = True  # type: ignore[attr-defined]


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that a matrix product of `tensor` would run in."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    if tensor.dtype in KERNEL_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype
