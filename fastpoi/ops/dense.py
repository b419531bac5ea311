"""A linear layer with what surrounds it in an encoder, as one pass over the rows on the CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpoi import _C
from fastpoi.ops.backend import autocast_dtype, is_cpu_float32
from fastpoi.ops.cpu import seed_value, view
from fastpoi.ops.dropout import draw_seed
from fastpoi.ops.operator import operator

# A larger weight leaves the level 2 cache, and torch's blocked product is the better tool.
MAX_FUSED_WEIGHTS = 256 * 512


def dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: nn.LayerNorm | None = None,
    relu: bool = False,
    dropout_p: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + dropout(relu(norm(x) weight' + bias)), for x [..., in] and weight [out, in]. Each step is optional."""
    if weight.dim() != 2 or x.dim() < 1 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"the input has shape {list(x.shape)}, which does not fit a weight of {list(weight.shape)}")
    shape = (*x.shape[:-1], weight.shape[0])
    gain, shift, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    for name, given, expected in (
        ("bias", bias, shape[-1:]),
        ("residual", residual, shape),
        ("the norm's weight", gain, x.shape[-1:]),
        ("the norm's bias", shift, x.shape[-1:]),
    ):
        if given is not None and given.shape != expected:
            raise ValueError(f"{name} has shape {list(given.shape)}; expected {list(expected)}")
    if (
        is_cpu_float32(x, weight, bias, gain, shift, residual)
        and autocast_dtype(x) == torch.float32
        and 0 < weight.numel() <= MAX_FUSED_WEIGHTS
        and (norm is None or gain is not None)
        and not (relu and residual is not None)  # the backward pass reads the ReLU's mask from the output
    ):
        seed = draw_seed(dropout_p, x.device)
        return _forward(x, weight, bias, gain, shift, residual, seed, eps, relu, float(dropout_p))
    y = functional.linear(x if norm is None else norm(x), weight, bias)
    y = functional.dropout(y.relu() if relu else y, dropout_p)
    return y if residual is None else residual + y


def _rows(x: Tensor | None) -> Any:
    return None if x is None else view(x.reshape(-1, x.shape[-1]))


def _forward_buffer(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _backward_buffers(grad: Tensor, out: Tensor | None, *rest: Any) -> list[Tensor]:
    return [grad.new_empty(0 if x is None else x.shape) for x in rest[:5]]


def _forward_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    seed: Tensor | None,
    eps: float,
    relu: bool,
    dropout_p: float,
) -> Tensor:
    out = _forward_buffer(x, weight)
    arrays = _rows(x), view(weight), view(bias), view(gain), view(shift), _rows(residual), _rows(out)
    _C.dense_forward((*arrays, eps, relu, seed_value(seed), dropout_p), torch.get_num_threads())
    return out


def _backward_kernel(
    grad: Tensor,
    out: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    seed: Tensor | None,
    eps: float,
    dropout_p: float,
) -> list[Tensor]:
    """`out` is given after a ReLU."""
    grads = _backward_buffers(grad, out, x, weight, bias, gain, shift)
    arrays = _rows(x), view(weight), None, view(gain), view(shift), None, _rows(out)
    results = [_rows(grads[0])] + [g.numpy() if g.numel() else None for g in grads[1:]]
    fields = (*arrays, eps, out is not None, seed_value(seed), dropout_p)
    _C.dense_backward(fields, _rows(grad), results, torch.get_num_threads())
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, residual, seed, ctx.eps, relu, ctx.dropout_p = inputs
    ctx.save_for_backward(output if relu else None, *tensors, seed)
    ctx.has_residual = residual is not None


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grads = _backward(grad, *saved, ctx.eps, ctx.dropout_p)
    given = [None if x is None else g for x, g in zip(saved[1:6], grads, strict=True)]
    return *given, grad if ctx.has_residual else None, None, None, None, None


_forward = operator("dense", _forward_kernel, _forward_buffer, gradient=(_remember, _differentiate))
_backward = operator("dense_backward", _backward_kernel, _backward_buffers)
