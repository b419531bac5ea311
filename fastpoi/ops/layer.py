"""A whole encoder layer as one op on the CPU, where the calls of its parts would take longer than small kernels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastpoi.ops.attention import MAX_HEAD_SIZE, Attention
from fastpoi.ops.backend import autocast_dtype, choose_backend
from fastpoi.ops.curves import Curves
from fastpoi.ops.dense import MAX_FUSED_SIZE, Dense, dense_reference
from fastpoi.ops.dropout import draw_keys
from fastpoi.ops.operator import FusedOp, is_plain_tensor
from fastpoi.ops.relation import CURVES, Relation, make_relation
from fastpoi.ops.relation_reference import attention_reference
from fastpoi.ops.trajectory import REAL, Trajectory


class Weights(NamedTuple):
    in_weight: Tensor
    in_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    weight1: Tensor | None = None  # without this and the rest it is attention alone, with no residual
    bias1: Tensor | None = None
    weight2: Tensor | None = None
    bias2: Tensor | None = None
    gain1: Tensor | None = None
    shift1: Tensor | None = None
    gain2: Tensor | None = None
    shift2: Tensor | None = None

    @property
    def hidden(self) -> int:
        return 0 if self.weight1 is None else self.weight1.shape[0]


class Dropouts(NamedTuple):
    weights_p: float
    attended_p: float = 0.0
    hidden_p: float = 0.0
    fed_p: float = 0.0


class Layer(NamedTuple):
    x: Tensor
    relation: Relation
    weights: Weights
    dropout_keys: Tensor | None  # those that the parts would draw, end to end
    dropouts: Dropouts
    eps1: float
    eps2: float
    heads: int
    causal: bool
    norm_first: bool
    backend: str


def fits_kernel(x: Tensor, weights: Weights, heads: int, dropouts: Dropouts) -> bool:
    """If not, the layer's parts serve, or say what is wrong."""
    size, hidden = x.shape[-1], weights.hidden
    own = (size,)
    shapes = (3 * size, size), (3 * size,), (size, size), own, (hidden, size), (hidden,), (size, hidden), *[own] * 5
    for weight, shape in zip(weights, shapes, strict=True):
        if weight is not None and not (
            weight.shape == shape and weight.dtype is torch.float32 and weight.is_cpu and is_plain_tensor(weight)
        ):
            return False
    return (
        (weights.weight1 is None or (hidden > 0 and weights.gain1 is not None and weights.gain2 is not None))
        and max(hidden, 3 * size) <= MAX_FUSED_SIZE
        and size % heads == 0 < size // heads <= MAX_HEAD_SIZE
        and 0 <= min(dropouts) <= max(dropouts) < 1
        and autocast_dtype(x) is torch.float32
        and choose_backend("auto", x.device, x.dtype) == "cpp"
    )


def encoder_layer(
    x: Tensor,
    trajectory: Trajectory,
    curves: Curves,
    weights: Weights,
    dropouts: Dropouts,
    heads: int,
    causal: bool,
    eps: tuple[float, float] = (0.0, 0.0),
    norm_first: bool = True,
) -> Tensor:
    """IntervalEncoderLayer with a ReLU, or its attention, for arguments that suit each other and `fits_kernel`."""
    relation = make_relation(trajectory, None, *curves, heads, torch.float32)
    call = Layer(x, relation, weights, None, dropouts, *eps, heads, causal, norm_first, "cpp")
    if any(dropouts):
        call = call._replace(dropout_keys=draw_keys(max(dropouts), sum(_key_counts(call)), x.device))
    return _layer(call)


def _key_counts(call: Layer) -> list[int]:
    rows, size, relation = call.x.shape[:-1].numel() + 1, call.x.shape[-1], call.relation
    pairs = 2 * relation.key_length + relation.key_spans.shape[0] * call.heads
    counts = pairs, rows + size, rows + call.weights.hidden, rows + size
    return [count if p else 0 for count, p in zip(counts, call.dropouts, strict=True)]


def _buffers(call: Layer) -> list[Tensor]:
    """The result; q, k and v; the hidden layer; the other steps' results; and attention's log-sum-exp."""
    x, (_, batch, n) = call.x, call.relation.key_planes.shape
    new, rows, size = x.new_empty, batch * n, x.shape[-1]
    others = new(2 if call.norm_first else 4, rows * size), new(batch, call.heads, n)
    return [new(x.shape), new(rows, 3 * size), new(rows, call.weights.hidden), *others]


def _reference(call: Layer) -> Tensor:
    weights, relation, eps, p = call.weights, call.relation, (call.eps1, call.eps2), call.dropouts
    drawn = [None] * 4 if call.dropout_keys is None else call.dropout_keys.split(_key_counts(call))
    keys = [own if rate else None for own, rate in zip(drawn, p, strict=True)]

    def norm(number: int, x: Tensor, first: bool) -> Tensor:
        gain, shift = weights[8 + 2 * number :][:2]
        applies = gain is not None and first == call.norm_first
        return functional.layer_norm(x, x.shape[-1:], gain, shift, eps[number]) if applies else x

    def block(number: int, x: Tensor, residual: Tensor | None = None) -> Tensor:
        own, rate = (keys[number], p[number]) if number else (None, 0.0)
        linear = x, *weights[2 * number :][:2], None, None, residual
        return dense_reference(Dense._make([*linear, own, 0.0, number == 2, rate, "reference"]))

    real = relation.key_planes[REAL, ..., None] > 0
    x = call.x.reshape(*real.shape[:2], call.x.shape[-1]).where(real, 0)
    qkv = block(0, norm(0, x, True)).unflatten(2, (3, call.heads, -1)).permute(2, 0, 3, 1, 4)
    options = None, None, None, None, call.causal, qkv.shape[-1] ** -0.5, p[0], "reference"
    mixed = attention_reference(Attention._make([*qkv, relation, keys[0], *options]))
    x = norm(0, block(1, mixed.transpose(1, 2).flatten(2), x if weights.hidden else None), False)
    x = norm(1, block(3, block(2, norm(1, x, True)), x), False) if weights.hidden else x
    return x.where(real, 0).view(call.x.shape)


_layer = FusedOp("layer", Layer, _reference, _buffers, ("x", *Weights._fields, *CURVES))
