"""Where a result was measured, and how results are stored."""

import ctypes
import gc
import json
import os
import platform
from collections.abc import Callable
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fastpoi import _C

RESULTS = Path(__file__).parent / "results"


def describe(device: str = "cpu") -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    versions = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    return {
        "date": date.today().isoformat(),
        "cpu": cpu,
        "instruction_set": _C.instruction_sets()[0],
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "python": platform.python_version(),
        **{name: versions.get(name) for name in ("fastpoi", "torch", "triton", "numpy")},
    }


def store(path: Path, rows: list[dict[str, Any]], device: str = "cpu", **facts: Any) -> None:
    """A row to a line, so that a diff can be read."""
    head = json.dumps({"machine": describe(device), **facts}, indent=1).removesuffix("\n}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(head + ',\n "rows": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n ]\n}\n")


def keep_freed_memory() -> None:
    """glibc does so only once it has freed a large block, as any real program soon does. Doing that first puts every
    contender in that state, whatever ran before it."""
    torch.empty(30_000_000, dtype=torch.uint8)


def resident_mb(field: str) -> float:
    """VmRSS, or its peak VmHWM. Linux only."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def peak_mb(call: Callable[[], object], device: str) -> float | None:
    """How far one call raises memory. On the CPU that is resident memory, so native scratch space counts too."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - start) / 1e6
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages that still count as resident
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    start = resident_mb("VmRSS")
    call()
    return resident_mb("VmHWM") - start
