"""A sublayer that is hooked, adapted, pruned or replaced is called, as in any nn.Module."""

import copy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from fastpoi import Trajectory
from fastpoi.nn import GeographyEncoder, IntervalEncoderLayer, NextPOIHead, RelationAttention

torch.manual_seed(0)
X, COORDS, POIS = torch.randn(2, 6, 8), 40 + torch.rand(2, 6, 2), torch.randint(9, (2, 7))
PATH = Trajectory(1_700_000_000 + torch.randint(10**5, (2, 6)).cumsum(1), COORDS)
MODULES = {
    "attention": (lambda: RelationAttention(8, 2), (X, PATH)),
    "pre-norm": (lambda: IntervalEncoderLayer(8, 2, 16, norm_first=True, activation=nn.ReLU()), (X, PATH)),
    "post-norm": (lambda: IntervalEncoderLayer(8, 2, 16, activation=nn.GELU()), (X, PATH)),
    "geography": (lambda: GeographyEncoder(8, 6, 2), (COORDS,)),
    "head": (lambda: NextPOIHead(8, 40 + torch.rand(9, 2), torch.ones(9)), (X, POIS[:, :6], PATH, POIS[:, 1:])),
}


@pytest.fixture(params=MODULES)
def case(request):
    make, inputs = MODULES[request.param]
    torch.manual_seed(0)
    module = make().eval()
    for weight in module.parameters():
        weight.detach().add_(0.2 * torch.randn_like(weight))

    def run(own):
        torch.manual_seed(0)
        return own(*inputs)

    return module, run


def named(module, kind=nn.Module):
    """A list has no call, and the head reads its embedding's rows."""
    return [
        name
        for name, own in module.named_modules()
        if isinstance(own, kind) and not isinstance(own, nn.ModuleList) and name not in ("", "embedding")
    ]


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_any_sublayer_fires_once_and_changes_nothing(case, register):
    module, run = case
    for name in named(module):
        fired = []
        with getattr(module.get_submodule(name), register)(lambda *_, fired=fired: fired.append(1)):
            hooked = run(module)
        assert len(fired) == 1, name
        torch.testing.assert_close(hooked, run(module), atol=1e-4, rtol=1e-4)


def test_backward_and_global_hooks_fire(case):
    (module, run), fired = case, set()
    with nn.modules.module.register_module_forward_hook(lambda own, *_: fired.add(own)):
        run(module)
    linears = {module.get_submodule(name) for name in named(module, nn.Linear)}
    assert linears <= fired
    fired.clear()
    for linear in linears:
        linear.register_full_backward_hook(lambda own, *_: fired.add(own))
    run(module).square().sum().backward()
    assert linears == fired


@pytest.fixture
def peft(monkeypatch):
    """It imports Hugging Face's `kernels`, which the checkout's folder of that name would hide."""
    monkeypatch.setattr(
        sys, "path", [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).parents[2]]
    )
    return import_module("peft")


def test_lora_adapters_learn_and_merge(case, peft):
    module, run = case
    config = peft.LoraConfig(r=2, target_modules=named(module, nn.Linear), init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(module), config).eval()
    result = run(adapted)
    result.square().sum().backward()
    assert all(weight.grad.any() for name, weight in adapted.named_parameters() if "lora" in name)
    assert not torch.allclose(result, run(module), atol=1e-3)
    torch.testing.assert_close(run(adapted.merge_and_unload()), result, atol=1e-4, rtol=1e-4)


def test_pruned_and_parametrised_weights_follow_their_training(case):
    module, run = case
    pruned = [
        (own, name)
        for own in module.modules()
        for name in ("weight", "in_proj_weight", "time")
        if own._parameters.get(name) is not None and own is not getattr(module, "embedding", None)
    ]
    for own, name in pruned:
        prune.l1_unstructured(own, name, 0.2)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(2):
        run(module).square().mean().backward()
        optimizer.step()
    result = run(module)
    for own, name in pruned:
        prune.remove(own, name)
    torch.testing.assert_close(run(module), result, atol=1e-4, rtol=1e-4)
    for name in named(module, nn.Linear):
        parametrizations.weight_norm(module.get_submodule(name))
    torch.testing.assert_close(run(module), result, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("norm_first", [False, True])
def test_replaced_sublayers_give_what_they_give_in_torchs_layer(norm_first):
    stock = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=norm_first)
    stock.norm1, stock.norm2, stock.dropout1 = nn.RMSNorm(8), nn.Identity(), nn.Tanh()
    stock.linear1 = nn.Sequential(stock.linear1, nn.Linear(16, 16))
    torch.testing.assert_close(IntervalEncoderLayer.from_torch(stock, causal=False)(X, PATH), stock(X))
