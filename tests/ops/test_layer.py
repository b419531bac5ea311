"""The encoder layer as one op, against its parts in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi import Trajectory
from fastpoi.nn import IntervalEncoderLayer, RelationBias
from tests.ops.cpu_cases import assert_near, every_cpu, opcheck, quick, running_on, spread


def make(heads=2, size=5, hidden=7, dropout=0.0, **options):
    torch.manual_seed(0)
    relation = RelationBias(heads, distance_unit_km=5.0, daily=True)
    layer = IntervalEncoderLayer(heads * size, heads, hidden, dropout, relation=relation, **options)
    for weight in layer.parameters():
        weight.detach().add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
    return layer


def inputs(layer, rows=3, n=9, layout="holes"):
    """NaN at padding, in the input and in the gradient."""
    times, coords = torch.randint(10**6, (rows, n)), torch.randn(rows, n, 2)
    mask = torch.rand(rows, n) < (0.7 if layout != "full" else 1)
    x, grad = torch.randn(2, rows, n, layer.embed_dim).where(mask[..., None], torch.nan)
    if layout != "packed":
        return x, Trajectory(times, coords, mask), grad
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    return x[mask], Trajectory.packed(times[mask], coords[mask], offsets, n), grad[mask]


def results(layer, x, trajectory, grad, twice=False):
    torch.manual_seed(1)
    x = x.detach().to(next(layer.parameters()).dtype).requires_grad_()
    leaves = {"x": x} | {name: weight for name, weight in layer.named_parameters() if weight.requires_grad}
    out = layer(x, trajectory)
    grads = torch.autograd.grad(out, list(leaves.values()), grad.to(x.dtype), create_graph=twice)
    return {"out": out} | dict(zip(leaves, grads, strict=True))


def check(layer, *given):
    found = results(layer, *given)
    assert "layer" in found["out"].grad_fn.name()
    assert_near(found, results(copy.deepcopy(layer).double(), *given), 2e-4)


@quick
@given(st.integers(1, 3), st.integers(3, 20), st.integers(1, 70), st.integers(1, 4), st.integers(1, 70), st.data())
def test_any_size_matches_float64(heads, size, hidden, rows, n, data):
    options = {name: data.draw(st.booleans()) for name in ("norm_first", "bias", "causal")}
    layer = make(heads, size, hidden, **options)
    check(layer, *inputs(layer, rows, n, data.draw(st.sampled_from(["full", "holes", "packed"]))))


@every_cpu
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_wide_layer_matches_float64(cpu, norm_first):
    layer = make(5, 50, 600, norm_first=norm_first)
    with running_on(*cpu):
        check(layer, *inputs(layer, 3, 37))


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_an_empty_batch_gives_zero_gradients(shape):
    check(layer := make(), *inputs(layer, *shape))


def test_frozen_weights_and_strided_rows_change_nothing():
    layer = make()
    layer.norm1.requires_grad_(False), layer.self_attn.requires_grad_(False)
    x, trajectory, grad = inputs(layer)
    check(layer, spread(x), trajectory, grad.transpose(0, 1).contiguous().transpose(0, 1))


@pytest.mark.parametrize("layout", ["holes", "packed"])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("still", [None, "dropout1"])
def test_dropout_draws_the_masks_of_the_parts_and_the_reference_replays_them(layout, norm_first, still):
    layer = make(dropout=0.3, norm_first=norm_first)
    if still:
        layer.get_submodule(still).eval()
    given = inputs(layer, layout=layout)
    found, replayed = results(layer, *given), results(layer, *given, twice=True)
    layer.norm2.register_forward_hook(lambda *_: None)
    by_parts = results(layer, *given)
    assert "layer" not in by_parts["out"].grad_fn.name()
    assert_near(found, by_parts, 1e-4), assert_near(found, replayed, 1e-4)


@pytest.mark.parametrize("layout", ["full", "holes", "packed"])
def test_attention_alone_matches_float64_and_its_reference(layout):
    layer = make(dropout=0.3).self_attn
    given = inputs(layer, layout=layout)
    assert_near(results(layer, *given), results(layer, *given, twice=True), 1e-4)
    check(layer.eval(), *given)


def test_a_sublayer_of_another_size_is_refused():
    layer = make()
    layer.linear2 = torch.nn.Linear(6, 10)
    with pytest.raises(ValueError, match="does not fit"):
        layer(*inputs(layer)[:2])


def test_the_op_passes_opcheck():
    layer = make(dropout=0.1)
    opcheck(lambda: results(layer, *inputs(layer, layout="full")), ["layer"], ["layer_backward"])
