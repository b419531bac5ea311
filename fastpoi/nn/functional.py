"""Fused steps for layers of your own. Each gives what its plain PyTorch form gives."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fastpoi.ops.dense import dense
from fastpoi.ops.operator import is_plain_tensor
from fastpoi.ops.recurrence import lstm_runs
from fastpoi.ops.rows import row_scores, row_sums

__all__ = ["is_plain", "linear", "lstm_runs", "row_scores", "row_sums"]

PLAIN_LINEAR = nn.Linear, NonDynamicallyQuantizableLinear


def is_plain(module: object, *kinds: type) -> bool:
    """Whether `module` is exactly one of `kinds`, with no hook or patch, so that skipping its call changes nothing."""
    return are_plain((module,), *kinds)


def are_plain(modules: tuple[Any, ...], *kinds: type) -> bool:
    for module in modules:
        if type(module) not in kinds or "forward" in module.__dict__:
            return False
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return False
    return not (
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def fusable_norm(x: Tensor, norm: nn.Module | None) -> tuple[Tensor, nn.LayerNorm | None]:
    """(x, norm) if a kernel can apply the norm, else (norm(x), None)."""
    if norm is None or is_plain(norm, nn.LayerNorm):
        return x, norm  # type: ignore[return-value]
    return norm(x), None


def linear(
    x: Tensor,
    layer: nn.Module | None = None,
    *,
    norm: nn.Module | None = None,
    relu: bool = False,
    dropout: nn.Module | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + dropout(relu(layer(norm(x)))), each step optional.

    Plain torch modules run as one kernel. One that is hooked, pruned, quantised, wrapped or replaced is called.
    """
    x, own_norm = fusable_norm(x, norm)
    if (layer is None or is_plain(layer, *PLAIN_LINEAR)) and (dropout is None or is_plain(dropout, nn.Dropout)):
        weight, bias = (layer.weight, layer.bias) if isinstance(layer, nn.Linear) else (None, None)
        rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        if rate < 1 and (is_plain_tensor(weight) if weight is not None else rate > 0 or own_norm is not None):
            return dense(x, weight, bias, norm=own_norm, relu=relu, dropout_p=rate, residual=residual)
    y = x if own_norm is None else own_norm(x)
    y = y if layer is None else layer(y)
    y = y.relu() if relu else y
    y = y if dropout is None else dropout(y)
    return y if residual is None else residual + y
