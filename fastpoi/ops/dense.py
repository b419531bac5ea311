"""A linear layer with what surrounds it in an encoder, as one pass over the rows on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpoi.ops.backend import autocast_dtype, choose_backend
from fastpoi.ops.dropout import check_probability, draw_keys, keep_mask
from fastpoi.ops.operator import FusedOp

# Past this many inputs or outputs, a block of rows leaves the level 2 cache, and torch's product is the better tool.
MAX_FUSED_SIZE = 4096


class Dense(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    gain: Tensor | None  # the layer norm's, which is left out without it
    shift: Tensor | None
    residual: Tensor | None
    dropout_keys: Tensor | None  # the reference draws its own mask without them
    eps: float
    relu: bool
    dropout_p: float
    backend: str


def dense(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    norm: nn.LayerNorm | None = None,
    relu: bool = False,
    dropout_p: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + dropout(relu(norm(x) weight' + bias)), for x [..., in] and weight [out, in]. Each step is optional."""
    sizes = x.shape[-1:] * 2 if weight is None else weight.shape
    if len(sizes) != 2 or x.shape[-1:] != sizes[1:]:
        raise ValueError(f"the input has shape {list(x.shape)}, which does not fit a weight of {list(sizes)}")
    shape = (*x.shape[:-1], sizes[0])
    gain, shift, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    for name, given, expected in (
        ("bias", bias, shape[-1:]),
        ("residual", residual, shape),
        ("the norm's weight", gain, x.shape[-1:]),
        ("the norm's bias", shift, x.shape[-1:]),
    ):
        if given is not None and given.shape != expected:
            raise ValueError(f"{name} has shape {list(given.shape)}; expected {list(expected)}")
    check_probability(dropout_p)
    if weight is None and bias is not None:
        raise ValueError("a bias needs a weight")
    if norm is not None and gain is None:
        x = norm(x)
    fusable = (
        autocast_dtype(x) == torch.float32
        and all(y is None or y.dtype == torch.float32 for y in (weight, bias, gain, shift, residual))
        and 0 < min(sizes) <= max(sizes) <= MAX_FUSED_SIZE
        and not (relu and residual is not None)  # the backward pass reads the ReLU's mask from the output
    )
    backend = choose_backend("auto", x.device, x.dtype, ("cpp",) if fusable else ())
    keys = None if backend == "reference" else draw_keys(dropout_p, x.shape[:-1].numel() + shape[-1] + 1, x.device)
    return _dense(Dense(x, weight, bias, gain, shift, residual, keys, eps, relu, float(dropout_p), backend))


def dense_reference(call: Dense) -> Tensor:
    x = call.x
    if call.gain is not None:
        x = functional.layer_norm(x, x.shape[-1:], call.gain, call.shift, call.eps)
    y = x if call.weight is None else functional.linear(x, call.weight, call.bias)
    y = y.relu() if call.relu else y
    if (keys := call.dropout_keys) is None:
        y = functional.dropout(y, call.dropout_p)
    else:
        keep = keep_mask(keys[-1], keys[: -1 - y.shape[-1]], keys[-1 - y.shape[-1] : -1], call.dropout_p)
        y = y * keep.view(y.shape) / (1 - call.dropout_p)
    return y if call.residual is None else call.residual + y


_dense = FusedOp(
    "dense",
    Dense,
    dense_reference,
    lambda call: [
        call.x.new_empty(call.x.shape if call.weight is None else (*call.x.shape[:-1], call.weight.shape[0]))
    ],
    ("x", "weight", "bias", "gain", "shift"),
    first_read=lambda call: 0 if call.relu else 1,
    added="residual",
)
