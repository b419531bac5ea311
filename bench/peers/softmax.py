"""Cross-entropy over all POIs in plain PyTorch, a chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class ByHand(torch.autograd.Function):
    """The summed loss. The forward pass also works out the gradients, in place: three products and one softmax."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, table: Tensor, bias: Tensor, targets: Tensor, step: int) -> Tensor:
        ctx.grads, loss = [torch.zeros_like(x) for x in (query, table, bias)], 0
        for own, wanted, grad in zip(query.split(step), targets.split(step), ctx.grads[0].split(step), strict=True):
            chances, at = (
                functional.linear(own, table, bias).softmax(1),
                (torch.arange(len(own), device=own.device), wanted),
            )
            loss -= chances[at].log().sum()
            chances[at] -= 1
            torch.mm(chances, table, out=grad)
            ctx.grads[1].addmm_(chances.T, own)
            if ctx.needs_input_grad[2]:
                ctx.grads[2] += chances.sum(0)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(own.mul_(grad) for own in ctx.grads), None, None
