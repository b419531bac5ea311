"""Both ops as PyTorch sees them: schemas, fake tensors, autograd, memory, and torch.compile."""

import pytest
import torch

from fastpoi import Curve, Trajectory, relation_attention, relation_bias
from tests.ops.cpu_cases import opcheck
from tests.ops.oracle import compute, device_of, draw_case, make_mask, only


@pytest.fixture(autouse=True)
def _forget_compiled_graphs():
    yield
    torch.compiler.reset()


def _leaves(case, backend):
    return {name: x.to(device_of(backend)).requires_grad_() for name, x in case.leaves.items()}


@only("cpp", "triton")
def test_the_ops_pass_opcheck(backend):
    for name, options in (("attention", {"size": 4, "dropout_p": 0.2}), ("bias", {"size": None})):
        case = draw_case(make_mask(6, range(6), range(2, 6)), knots=(3, 0, 0), **options)
        opcheck(lambda case=case: compute(case, backend), [name], [f"{name}_backward"])


def _loss(times, coords, mask, leaves, backend):
    trajectory = Trajectory(times, coords, mask)
    curves = Curve(leaves["time"], 60.0), Curve(leaves["distance"], 0.05)
    out = relation_attention(*(leaves[name] for name in "qkv"), trajectory, *curves, backend=backend)
    return out.square().sum() + relation_bias(trajectory, *curves, backend=backend).sum()


def _assert_compiled_matches_eager(compiled, backend, *masks):
    for mask in masks:
        case = draw_case(mask, heads=2, size=4, knots=(5, 2, 0))
        leaves = _leaves(case, backend)
        visits = [x.to(device_of(backend)) for x in (case.keys.times, case.keys.coords, mask)]
        losses = [function(*visits, leaves, backend) for function in (compiled, _loss)]
        torch.testing.assert_close(*((x, torch.autograd.grad(x, list(leaves.values()))) for x in losses))


@only("reference", "cpp", "triton")
def test_one_full_graph_serves_every_length_and_batch_size(backend):
    compiled = torch.compile(_loss, backend="aot_eager", fullgraph=True, dynamic=True)
    masks = make_mask(9, range(9), range(4, 9), []), make_mask(13, "holes", *[range(3)] * 5)
    with torch._dynamo.config.patch(error_on_recompile=True):
        _assert_compiled_matches_eager(compiled, backend, *masks)


@only("triton" if torch.cuda.is_available() else "cpp")
def test_inductor_gives_the_eager_loss_with_padding(backend):
    _assert_compiled_matches_eager(torch.compile(_loss, fullgraph=True), backend, make_mask(9, "holes", range(4, 9)))


@only("cpp", "triton")
def test_two_compiled_calls_draw_two_masks_on_packed_input(backend):
    def twice(x, times, offsets):
        trajectory = Trajectory.packed(times, None, offsets, 9)
        options = {"query_trajectory": trajectory, "dropout_p": 0.5, "backend": backend}
        return [relation_attention(x, x, x, trajectory, **options) for _ in range(2)]

    with torch.device(device_of(backend)):
        inputs = torch.randn(12, 1, 4, requires_grad=True), torch.arange(12), torch.tensor([0, 3, 12])
    assert not torch.equal(*torch.compile(twice, backend="aot_eager", fullgraph=True)(*inputs))


@only("cpp", "triton")
def test_nothing_of_size_n_by_n_is_kept_for_the_backward_pass(backend):
    n, sizes = 60, []
    case = draw_case(make_mask(n, range(n)), size=4, dropout_p=0.1)
    leaves = _leaves(case, backend)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        relation = case.relation(leaves, device_of(backend))
        relation_attention(*(leaves[name] for name in "qkv"), **relation, **case.options, backend=backend)
    assert max(sizes) <= 6 * n
