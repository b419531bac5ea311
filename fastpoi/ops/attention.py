"""Attention whose scores carry learned curves of time gap, distance and time of day."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpoi.ops.backend import autocast_dtype, choose_backend
from fastpoi.ops.curves import Curve, Curves
from fastpoi.ops.dropout import draw_keys
from fastpoi.ops.operator import FusedOp, Operator, empty_like
from fastpoi.ops.relation import CURVES, Relation, make_relation
from fastpoi.ops.relation_reference import attention_reference, weights_reference
from fastpoi.ops.trajectory import Trajectory, require

MAX_HEAD_SIZE = 256


class GapTables(NamedTuple):
    """Row min(gap // unit, R - 1) of `keys` joins a pair's key, and that of `values` its value.

    Attributes:
        keys, values: [R, H * d], with R >= 2.
        unit_seconds: int64 that broadcasts to the queries' trajectory, from 1 up.
    """

    keys: Tensor
    values: Tensor
    unit_seconds: Tensor


class Attention(NamedTuple):
    q: Tensor  # [B, H, n_q, d]; packed, [1, H, total, d]
    k: Tensor
    v: Tensor
    relation: Relation
    dropout_keys: Tensor | None
    mask: Tensor | None  # [B, H, n_q, n], with any strides
    key_table: Tensor | None  # [H, R - 1, d], less the last row; so the pairs that reach that get nothing
    value_table: Tensor | None
    units: Tensor | None  # in the shape of the queries' trajectory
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
    *,
    attn_mask: Tensor | None = None,
    tables: GapTables | None = None,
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
        attn_mask: added to the scores, with a gradient. It broadcasts to [B, H, n_q, n], where packed sequences count
            as padded on the right to `max_length`. -inf hides a pair.
        tables: TiSASRec's. They have no Triton kernel.

    Returns:
        A tensor shaped like q. Padded rows, and rows with no key, are zero.
    """
    curves = Curves(time, distance, daily)
    call = _call(q, k, v, trajectory, curves, query_trajectory, causal, dropout_p, scale, backend, attn_mask, tables)
    out = _attention(call)
    return out.squeeze(0).transpose(0, 1) if call.relation.packed else out


def attention_weights(
    q: Tensor,
    k: Tensor,
    trajectory: Trajectory,
    time: Curve | None = None,
    distance: Curve | None = None,
    daily: Tensor | None = None,
    query_trajectory: Trajectory | None = None,
    causal: bool = True,
    scale: float | Tensor | None = None,
    *,
    attn_mask: Tensor | None = None,
    tables: GapTables | None = None,
) -> Tensor:
    """The weights [B, H, n_q, n] of `relation_attention`, before dropout. Packed ones are padded on the right."""
    curves = Curves(time, distance, daily)
    return weights_reference(
        _call(q, k, k, trajectory, curves, query_trajectory, causal, 0.0, scale, "auto", attn_mask, tables)
    )


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    trajectory: Trajectory,
    curves: Curves,
    query_trajectory: Trajectory | None,
    causal: bool,
    dropout_p: float,
    scale: float | Tensor | None,
    backend: str,
    mask: Tensor | None,
    tables: GapTables | None,
) -> Attention:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"{name} must be a floating-point tensor")
    if autocast_dtype(q) != q.dtype or not q.dtype == k.dtype == v.dtype:
        q, k, v = (x.to(autocast_dtype(x)) for x in (q, k, v))
    if q.dim() not in (3, 4):
        raise ValueError(f"q has shape {list(q.shape)}; expected [B, H, n, d], or [total, H, d] when packed")
    if tables is not None and backend == "triton":
        raise ValueError("backend 'triton' cannot take tables; pass 'auto'")
    backend = choose_backend(backend, q.device, q.dtype, ("cpp", "triton") if tables is None else ("cpp",))
    wide = torch.promote_types(q.dtype, torch.float32)
    relation = make_relation(trajectory, query_trajectory, *curves, q.shape[1], wide)
    queries = trajectory if query_trajectory is None else query_trajectory
    _check_inputs(q, k, v, trajectory, queries)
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
    if mask is not None:
        shape = relation.key_spans.shape[0], q.shape[1], relation.query_length, relation.key_length
        if not isinstance(mask, Tensor) or not mask.is_floating_point():
            raise TypeError("attn_mask is added to the scores; pass a floating-point tensor, with -inf to hide a pair")
        mask = _broadcast("attn_mask", mask.to(wide), shape, q.device)
    terms: tuple[Any, ...] = None, None, None
    if tables is not None:
        keys, values = (_by_head(table, tables.keys.shape[:1], q).to(wide) for table in tables[:2])
        if tables.unit_seconds.dtype != torch.int64:
            raise TypeError(f"unit_seconds is {tables.unit_seconds.dtype}; pass int64")
        units = _positive_units(_broadcast("unit_seconds", tables.unit_seconds, queries.shape, q.device), queries.mask)
        # A softmax ignores the last row of the keys, which all pairs then share.
        v, terms = v + values[:, -1:].to(v.dtype), (keys[:, :-1] - keys[:, -1:], values[:, :-1] - values[:, -1:], units)
    return Attention._make([q, k, v, relation, dropout_keys, mask, *terms, causal, scale, float(dropout_p), backend])


def _broadcast(name: str, given: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    fits = all(own == 1 or own == size for own, size in zip(reversed(given.shape), reversed(shape), strict=False))
    if not fits or given.dim() > len(shape) or given.device != device:
        raise ValueError(
            f"{name} is {list(given.shape)} on {given.device}; it must broadcast to {list(shape)} on {device}"
        )
    return given.expand(shape)


def _by_head(table: Tensor, rows: torch.Size, q: Tensor) -> Tensor:
    heads, size = q.shape[1], q.shape[3]
    if table.shape != (*rows, heads * size) or table.shape[0] < 2 or table.device != q.device:
        raise ValueError(
            f"a table is {list(table.shape)} on {table.device}; expected two of [R >= 2, {heads * size}] on {q.device}"
        )
    return table.unflatten(1, (heads, size)).transpose(0, 1)


def _positive_units_kernel(units: Tensor, real: Tensor) -> Tensor:
    require((units >= 1) | ~real, "unit_seconds has a value below 1")
    return units.clamp(min=1).contiguous()


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, keys: Trajectory, queries: Trajectory) -> None:
    heads, size = q.shape[1], q.shape[-1]
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"q has head size {size}; it must be from 1 to {MAX_HEAD_SIZE}")
    for name, x, owner in (("q", q, queries), ("k", k, keys), ("v", v, keys)):
        expected = (*(slots := owner.shape)[:1], heads, *slots[1:], size)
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
_positive_units = Operator("positive_units", _positive_units_kernel, lambda units, _: units.new_empty(units.shape))
_attention = FusedOp(
    "attention",
    Attention,
    attention_reference,
    lambda call: [empty_like(call.q), call.q.new_empty(call.q.shape[:3], dtype=torch.float32)],
    ("q", "k", "v", *CURVES, "mask", "key_table", "value_table"),
    first_read=lambda call: 0,
)
