"""Derivatives that no kernel computes come from the references."""

import pytest
import torch
from torch.autograd import forward_ad

from fastpoi import Curve, Trajectory, relation_attention, relation_bias
from fastpoi.ops.dense import dense
from fastpoi.ops.rows import row_scores, row_sums
from tests.ops.test_returns import Histories

PATH = Trajectory(1_700_000_000 + 600 * torch.arange(4)[None])
IDS = torch.tensor([[0, 1], [3, 3], [2, 0], [1, 2]])
CASE = Histories([4], heads=1, size=4)
# Each maps a [4, 4] tensor, which it often uses twice, to a result.
OPS = {
    "attention": lambda x: relation_attention(x[None, None], x[None, None], x[None, None], PATH, Curve(x[:1], 300.0)),
    "bias": lambda x: relation_bias(PATH, Curve(x, 300.0)),
    "dense": lambda x: dense(x, x, x[0], residual=x),
    "rows": lambda x: row_scores(row_sums(x, IDS), x, IDS),
    "returns": lambda x: CASE.share(q=x[:, None], k=x[:, None], weights=x[:, None, :3], steps=x[:1]),
}


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


WAYS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "dual": dual,
    "grad": lambda f, x: torch.func.grad(f)(x),
    "hessian": torch.autograd.functional.hessian,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", OPS)
def test_other_derivatives_match_float64(name, way):
    torch.manual_seed(0)
    x = torch.randn(4, 4)
    found, wanted = (WAYS[way](lambda y: OPS[name](y).square().sum(), y) for y in (x, x.double()))
    assert wanted.abs().max() > 1e-3
    torch.testing.assert_close(found.double(), wanted, rtol=1e-3, atol=1e-4 * wanted.abs().max().item())


def test_a_gradient_that_is_to_be_differentiated_replays_the_dropout_mask():
    x = torch.randn(1, 1, 4, 4, requires_grad=True)
    out = dense(relation_attention(x, x, x, PATH, dropout_p=0.5), x[0, 0], dropout_p=0.5).sum()
    torch.testing.assert_close(*(torch.autograd.grad(out, x, retain_graph=True, create_graph=c) for c in (False, True)))


def test_a_named_kernel_refuses_forward_mode():
    with pytest.raises(RuntimeError, match="forward-mode"):
        dual(lambda x: relation_attention(x, x, x, PATH, backend="cpp"), torch.ones(1, 1, 4, 4))


def test_a_learned_scale_gets_its_gradient():
    q, k, v = torch.randn(3, 1, 1, 4, 8)
    scale = torch.tensor(0.3, requires_grad=True)
    results = relation_attention(q, k, v, PATH, causal=False, scale=scale), (scale * q @ k.mT).softmax(-1) @ v
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), scale) for out in results))
