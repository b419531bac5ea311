"""Inputs for the modules' tests."""

import torch

from tests.ops.oracle import draw_visits

SIZE = 12


def draw_batch(batch=3, n=7):
    """[B, n, SIZE] inputs and their visits. The first row is padded on the left and the second on the right."""
    mask = torch.ones(batch, n, dtype=torch.bool)
    mask[0, :2] = mask[1, -1] = False
    return torch.randn(batch, n, SIZE), draw_visits(mask)


def shaken(module):
    """`module` with noise in every weight, so that zero curves and biases hide nothing."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def results(module, out):
    """`out` and the gradient of each of `module`'s weights."""
    upstream = torch.arange(out.numel()).view(out.shape).sin()
    names, parameters = zip(*module.named_parameters(), strict=True)
    grads = torch.autograd.grad((out * upstream).sum(), parameters)
    return {"out": out.detach()} | dict(zip(names, grads, strict=True))
