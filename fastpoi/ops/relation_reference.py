"""Attention and its bias in plain PyTorch, in any dtype and on any device. They hold [B, H, n_q, n] tensors."""

import torch
from torch import Tensor

from fastpoi.ops.curves import Curve, arc_km, interpolate, interpolate_daily
from fastpoi.ops.dropout import keep_mask
from fastpoi.ops.relation import Relation
from fastpoi.ops.trajectory import DAY, DAY_SECONDS, REAL, SECOND, X, Z


def _unpack(flat: Tensor, spans: Tensor, length: int) -> Tensor:
    """[total, ...] to [B, length, ...], padded with zeros on the right."""
    slots = torch.arange(length, device=flat.device)
    index = torch.where(slots < spans[:, 1:2], spans[:, :1] + slots, flat.shape[0])
    return torch.cat([flat, flat.new_zeros(1, *flat.shape[1:])])[index]


def _pack(padded: Tensor, spans: Tensor, total: int) -> Tensor:
    """The inverse of _unpack."""
    row = torch.arange(total, device=padded.device)
    sequence = torch.searchsorted(spans[:, 0].contiguous(), row, right=True) - 1
    return padded[sequence, row - spans[sequence, 0]]


def _padded_planes(relation: Relation) -> tuple[Tensor, Tensor]:
    """Query and key planes as [6, B, n_q, 1] and [6, B, 1, n]."""
    queries, keys = relation.query_planes, relation.key_planes
    if relation.packed:
        queries = _unpack(queries[:, 0].T, relation.query_spans, relation.query_length).movedim(2, 0)
        keys = _unpack(keys[:, 0].T, relation.key_spans, relation.key_length).movedim(2, 0)
    return queries[..., None], keys[:, :, None]


def bias_reference(relation: Relation, dtype: torch.dtype) -> Tensor:
    """The sum of the curves, [B, H, n_q, n], zero at padding. `dtype` is float32 or float64."""
    queries, keys = (planes.to(dtype) for planes in _padded_planes(relation))
    seconds = queries[SECOND] - keys[SECOND]
    bias = torch.zeros_like(seconds)[None]
    if relation.time is not None:
        gap = ((queries[DAY] - keys[DAY]) * DAY_SECONDS + seconds).abs()
        bias = bias + interpolate(Curve(relation.time, relation.time_unit), gap)
    if relation.distance is not None:
        km = arc_km(queries[X : Z + 1], keys[X : Z + 1])
        bias = bias + interpolate(Curve(relation.distance, relation.distance_unit), km)
    if relation.daily is not None:
        bias = bias + interpolate_daily(relation.daily, seconds.remainder(DAY_SECONDS) / 3600)
    return bias.where(queries[REAL] * keys[REAL] > 0, 0).transpose(0, 1)


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relation: Relation,
    causal: bool,
    scale: float,
    dropout_p: float,
    seed: Tensor | None,
) -> Tensor:
    """softmax(scale * q k' + bias) v, for [B, H, n, d] inputs; packed ones are [1, H, total, d]."""
    total = q.shape[2]
    if relation.packed:
        q = _unpack(q[0].transpose(0, 1), relation.query_spans, relation.query_length).transpose(1, 2)
        k, v = (_unpack(x[0].transpose(0, 1), relation.key_spans, relation.key_length).transpose(1, 2) for x in (k, v))
    real_query, real_key = (planes[REAL, :, None] > 0 for planes in _padded_planes(relation))
    q, k, v = q.where(real_query, 0), k.where(real_key.mT, 0), v.where(real_key.mT, 0)
    seen = real_query & real_key
    if causal:
        row, column = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        lead = relation.key_spans[:, 1] - relation.query_spans[:, 1]
        seen = seen & (column <= row[:, None] + lead[:, None, None, None])

    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q @ k.mT).to(wide) * scale + bias_reference(relation, wide)
    weights = scores.where(seen, torch.finfo(wide).min).softmax(-1).where(seen, 0)
    if seed is not None:
        weights = weights * keep_mask(seed, dropout_p, *weights.shape) / (1 - dropout_p)
    out = (weights.to(v.dtype) @ v).where(real_query, 0)
    if relation.packed:
        return _pack(out.transpose(1, 2), relation.query_spans, total).transpose(0, 1)[None]
    return out
