"""The choice of back end, on GPUs that are only described."""

import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

from fastpoi.ops import backend as backends
from fastpoi.ops.backend import choose_backend, use_backend

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """An A100 with a C compiler, and the means to spoil it."""
    triton = pytest.importorskip("triton", reason="Triton is for Linux only")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (8, 0))
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: None))
    caches = backends.triton_obstacle, backends._announced
    for cache in caches:
        cache.cache_clear()
    yield monkeypatch
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("device", "dtype", "chosen"),
    [
        ("cpu", torch.bfloat16, "cpp"),
        ("cuda", torch.float32, "triton"),
        ("cuda", torch.float64, "reference"),
        ("mps", torch.float32, "reference"),
    ],
)
def test_auto_follows_the_device_and_dtype(machine, device, dtype, chosen):
    assert choose_backend("auto", torch.device(device), dtype) == chosen


SPOILERS = {
    "this GPU has 7.5": lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7, 5)),
    "NVIDIA": lambda patch: patch.setattr(torch.version, "hip", "7.0"),
    "C compiler": lambda patch: patch.setenv("PATH", "/nowhere") or patch.delenv("CC", raising=False),
    "does not start": lambda patch: patch.setattr("triton.runtime.driver._active.get_current_target", lambda: 1 / 0),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_where_triton_cannot_run_auto_says_so_once_and_a_named_back_end_raises(machine, cause):
    SPOILERS[cause](machine)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert {choose_backend("auto", GPU, torch.float32) for _ in range(3)} == {"reference"}
    assert [cause in str(line.message) for line in said] == [True]
    with pytest.raises(RuntimeError, match=cause):
        choose_backend("triton", GPU, torch.float32)


def test_a_preference_holds_for_the_ops_that_have_it_and_only_in_its_thread():
    seen = []
    with use_backend("triton"):
        seen += [choose_backend("auto", CPU, torch.float32, kernels) for kernels in (("cpp", "triton"), ("cpp",))]
        seen.append(choose_backend("cpp", CPU, torch.float32))
        other = threading.Thread(target=lambda: seen.append(choose_backend("auto", CPU, torch.float32)))
        other.start()
        other.join()
    assert [*seen, choose_backend("auto", CPU, torch.float32)] == ["triton", "cpp", "cpp", "cpp", "cpp"]


def test_a_compiled_graph_follows_the_preference():
    def marked(x):
        return x + (choose_backend("auto", x.device, x.dtype) == "cpp")

    compiled = torch.compile(marked, backend="eager", fullgraph=True)
    with use_backend("reference"):
        assert compiled(torch.zeros(())) == 0
    assert compiled(torch.zeros(())) == 1
