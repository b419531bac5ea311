"""What the tests of the smaller ops share: the ways a kernel can run, and comparison with float64."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastpoi import _C
from tests.ops.oracle import only

every_cpu = pytest.mark.parametrize(
    "cpu", [(name, threads) for name in _C.instruction_sets() for threads in (1, 2)], ids="{0[0]}-{0[1]}".format
)
both_kernels = only("cpp", "triton")
every_backend = only("reference", "cpp", "triton")
quick = settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@contextmanager
def running_on(instruction_set=None, threads=1):
    best, before = _C.instruction_sets()[0], torch.get_num_threads()
    _C.use_instruction_set(instruction_set or best)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        _C.use_instruction_set(best)
        torch.set_num_threads(before)


def evaluate(function, leaves, grad, dtype):
    """`function(**leaves)` as "out", and each leaf's gradient."""
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in leaves.items()}
    out = function(**leaves)
    grads = torch.autograd.grad(out, list(leaves.values()), grad.to(dtype), materialize_grads=True)
    return {"out": out.detach()} | dict(zip(leaves, grads, strict=True))


def assert_near(found, wanted, tolerance=1e-5):
    """Each result is within `tolerance` of the truth, relative to its largest value."""
    for name, truth in wanted.items():
        largest = max(truth.abs().max().item(), 1.0) if truth.numel() else 1.0
        torch.testing.assert_close(
            found[name].double(), truth.double(), rtol=0, atol=tolerance * largest, msg=f"{name}: {{}}".format
        )


def spread(x):
    """The same values with no stride of 1, and NaN between them."""
    wide = x.new_full((*x.shape, 2), torch.nan if x.is_floating_point() else -7)
    wide[..., 1] = x
    return wide[..., 1]


def inset(x):
    """The same values as the middle of longer rows, with NaN on both sides."""
    return torch.nn.functional.pad(x, (3, 2), value=torch.nan if x.is_floating_point() else -7)[..., 3:-2]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastpoi":
            self.calls.setdefault(op.name().removeprefix("fastpoi::"), (op, args))
        return op(*args, **(kwargs or {}))


def opcheck(run, forward=(), others=()):
    """Check the named ops on the arguments that `run()` really gives them. Only `forward` ops are differentiated."""
    with _Recorder() as recorder:
        run()
    for name in (*forward, *others):
        op, args = recorder.calls[name]
        differentiate = name in forward
        args = tree_map_only(
            torch.Tensor, lambda x, on=differentiate: x.detach().requires_grad_(on and x.requires_grad), args
        )
        torch.library.opcheck(op, args)
