"""Attention whose scores carry learned curves of time gap, distance and time of day."""

from typing import Any

import torch
from torch import Tensor

from fastpoi.ops.backend import autocast_dtype, choose_backend, launchers
from fastpoi.ops.curves import Curve
from fastpoi.ops.dropout import draw_seed
from fastpoi.ops.operator import operator
from fastpoi.ops.relation import SCHEMA, TENSORS, Relation, empty_curve_gradients, make_relation, relation_gradients
from fastpoi.ops.relation_reference import attention_reference
from fastpoi.ops.trajectory import Trajectory, require

MAX_HEAD_SIZE = 256
_SETTINGS = "Tensor? seed, bool causal, float scale, float dropout_p, str backend"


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
    scale: float | None = None,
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
        scale: 1 / sqrt(d) by default.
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
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    seed = draw_seed(dropout_p, q.device)

    if relation.packed:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    if backend == "reference":
        out = attention_reference(q, k, v, relation, causal, scale, dropout_p, seed)
    else:
        out, _ = _forward(q, k, v, *relation, seed, causal, scale, float(dropout_p), backend)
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


def _like(x: Tensor) -> Tensor:
    """An empty [B, H, n, d] laid out as [B, n, H, d], so that joining the heads copies nothing."""
    batch, heads, n, size = x.shape
    return x.new_empty(batch, n, heads, size).transpose(1, 2)


def _forward_buffers(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _backward_buffers(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> list[Tensor]:
    return [_like(q), _like(k), _like(v), *empty_curve_gradients(Relation(*rest[:-5]))]


def _forward_kernel(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *relation, seed, causal, scale, dropout_p, backend = rest
    out, lse = _forward_buffers(q)
    launchers(backend).attention_forward(q, k, v, Relation(*relation), seed, causal, scale, dropout_p, out, lse)
    return out, lse


def _backward_kernel(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> list[Tensor]:
    *relation, seed, causal, scale, dropout_p, backend = rest
    grads = _backward_buffers(grad, out, lse, q, k, v, *rest)
    launchers(backend).attention_backward(
        q, k, v, Relation(*relation), seed, causal, scale, dropout_p, out, lse, grad, grads
    )
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[-5], *output, *inputs[: 3 + TENSORS])
    ctx.scalars, ctx.settings = inputs[3 + TENSORS : -5], inputs[-4:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    seed, out, lse, q, k, v, *tensors = ctx.saved_tensors
    relation = Relation(*tensors, *ctx.scalars)
    grads = _backward(grad, out, lse, q, k, v, *relation, seed, *ctx.settings)
    return *grads[:3], *relation_gradients(relation, grads[3:]), *(None,) * 5


_INPUTS = f"Tensor q, Tensor k, Tensor v, {SCHEMA}, {_SETTINGS}"
_no_more_queries = operator("no_more_queries", _no_more_queries_kernel, lambda spans, _: torch.empty_like(spans))
_forward = operator(
    "attention", _forward_kernel, _forward_buffers, f"({_INPUTS}) -> (Tensor, Tensor)", (_remember, _differentiate)
)
_backward = operator(
    "attention_backward",
    _backward_kernel,
    _backward_buffers,
    f"(Tensor grad, Tensor out, Tensor lse, {_INPUTS}) -> Tensor[]",
)
