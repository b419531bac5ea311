"""Attention whose scores carry learned curves of time gap, distance and time of day."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpoi.ops.backend import autocast_dtype, choose_backend
from fastpoi.ops.curves import Curve
from fastpoi.ops.dropout import draw_keys
from fastpoi.ops.operator import FusedOp, Operator, empty_like
from fastpoi.ops.relation import CURVES, Relation, make_relation
from fastpoi.ops.relation_reference import attention_reference
from fastpoi.ops.trajectory import Trajectory, require

MAX_HEAD_SIZE = 256


class Attention(NamedTuple):
    q: Tensor  # [B, H, n_q, d]; packed, [1, H, total, d]
    k: Tensor
    v: Tensor
    relation: Relation
    dropout_keys: Tensor | None
    causal: bool
    scale: float
    dropout_p: float
    backend: str


def relation_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    trajectory: Trajectory,
    time: Curve | None = None,
    distance: Curve | None = None,
    daily: Tensor | None = None,
    query_trajectory: Trajectory | None = None,
    causal: bool = True,
    dropout_p: float = 0.0,
    scale: float | Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """softmax(scale * q k' + time(gap) + distance(km) + daily(gap mod 24 h)) v, with nothing of size n x n stored.

    Args:
        q, k, v: [B, H, n, d], or [total, H, d] for a packed trajectory; any strides; d from 1 to 256.
        trajectory: the keys' times and places, and the queries' unless `query_trajectory` is given.
        time, distance: curves over seconds and km.
        daily: [H, 24] or [1, 24] values at whole hours of (query time - key time) mod 24 h.
        causal: query i sees key j when j <= i + n - n_q, counting slots.
        dropout_p: applied whenever it is positive, as in `scaled_dot_product_attention`.
        scale: 1 / sqrt(d) by default. A tensor of one element can be learned.
        backend: "auto", "triton", "cpp" or "reference".

    Returns:
        A tensor shaped like q. Padded rows, and rows with no key, are zero.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"{name} must be a floating-point tensor")
    q, k, v = (x.to(autocast_dtype(x)) for x in (q, k, v))
    if q.dim() not in (3, 4):
        raise ValueError(f"q has shape {list(q.shape)}; expected [B, H, n, d], or [total, H, d] when packed")
    backend = choose_backend(backend, q.device, q.dtype)
    wide = torch.promote_types(q.dtype, torch.float32)
    relation = make_relation(trajectory, query_trajectory, time, distance, daily, q.shape[1], wide)
    _check_inputs(q, k, v, trajectory, trajectory if query_trajectory is None else query_trajectory)
    if causal and query_trajectory is not None:
        if relation.packed:
            relation = relation._replace(query_spans=_no_more_queries(relation.query_spans, relation.key_spans))
        elif q.shape[2] > k.shape[2]:
            raise ValueError(f"there are {q.shape[2]} queries for {k.shape[2]} keys; pass causal=False")
    if isinstance(scale, Tensor):
        q, scale = q * scale.reshape(()), 1.0
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    streams = relation.key_spans.shape[0] * q.shape[1]
    dropout_keys = draw_keys(dropout_p, relation.query_length + relation.key_length + streams, q.device)

    if relation.packed:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = _attention(Attention(q, k, v, relation, dropout_keys, causal, scale, float(dropout_p), backend))
    return out.squeeze(0).transpose(0, 1) if relation.packed else out


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, keys: Trajectory, queries: Trajectory) -> None:
    heads, size = q.shape[1], q.shape[-1]
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"q has head size {size}; it must be from 1 to {MAX_HEAD_SIZE}")
    for name, x, owner in (("q", q, queries), ("k", k, keys), ("v", v, keys)):
        expected = (owner.shape[0], heads, *owner.shape[1:], size)
        if x.shape != expected:
            raise ValueError(f"{name} has shape {list(x.shape)}; its trajectory and q call for {list(expected)}")
        if x.dtype != q.dtype:
            raise TypeError(f"{name} is {x.dtype} and q is {q.dtype}; give them one dtype")
        if x.device != owner.device:
            raise ValueError(f"{name} is on {x.device} and its trajectory on {owner.device}; use trajectory.to()")


def _no_more_queries_kernel(query_spans: Tensor, key_spans: Tensor) -> Tensor:
    """`query_spans`, checked. It is an op so that a compiled graph keeps the check."""
    require(query_spans[:, 1] <= key_spans[:, 1], "a sequence has more queries than keys; pass causal=False")
    return query_spans.clone()


_no_more_queries = Operator("no_more_queries", _no_more_queries_kernel, lambda spans, _: torch.empty_like(spans))
_attention = FusedOp(
    "attention",
    Attention,
    attention_reference,
    lambda call: [empty_like(call.q), call.q.new_empty(call.q.shape[:3], dtype=torch.float32)],
    ("q", "k", "v", *CURVES),
    reads_outputs=lambda call: True,
)
