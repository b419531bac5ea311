"""A small city with runs on it, and the `backend` fixture.

With no CUDA device, Triton's kernels run in its interpreter."""

import os
import sys

import pytest
import torch

from fastpoi import _C
from fastpoi.ops.backend import use_backend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so it must precede their import

CPP = [f"cpp-{name}" for name in _C.instruction_sets()]
TRITON = pytest.param("triton", marks=pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only"))


def _hasten_interpreter(monkeypatch):
    """The interpreter patches the language again at every call of a helper. Once a launch and module is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    launch, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch_afresh)
    monkeypatch.setattr(InterpretedFunction, "__call__", call_patched)


@pytest.fixture
def nan_buffers():
    """Torch fills fresh buffers with NaN, so that a value that no kernel wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def preferred(backend):
    """`backend`, for the ops that take no such argument. New tensors are on its device."""
    with use_backend(backend), torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"):
        yield backend


@pytest.fixture(params=["reference", *CPP, TRITON])
def backend(request, monkeypatch, nan_buffers):
    """Each back end's name, C++ once for each instruction set. Torch is seeded.

    Narrow it with `@pytest.mark.parametrize("backend", [...], indirect=True)`; plain "cpp" is the default set.
    """
    name, _, instruction_set = request.param.partition("-")
    if instruction_set:
        _C.use_instruction_set(instruction_set)
    if name == "triton":
        _hasten_interpreter(monkeypatch)
    torch.manual_seed(0)
    yield name
    _C.use_instruction_set(_C.instruction_sets()[0])


@pytest.fixture(scope="session")
def city():
    from tests.cities import city_frame

    return city_frame()


@pytest.fixture(scope="session")
def city_file(city, tmp_path_factory):
    path = tmp_path_factory.mktemp("city") / "synthetic.csv"
    city.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def run(city, tmp_path_factory):
    from tests.training.runs import train

    return train(city, tmp_path_factory.mktemp("runs") / "plain", epochs=2)


@pytest.fixture(scope="session")
def timed_run(city, tmp_path_factory):
    from tests.training.runs import train

    return train(city, tmp_path_factory.mktemp("runs") / "timed", epochs=2, target_time=True)
