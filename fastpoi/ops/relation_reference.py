"""The curves and attention in plain PyTorch, in any dtype and on any device. They hold [B, H, n_q, n] tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastpoi.ops.curves import Curve, arc_km, interpolate, interpolate_daily
from fastpoi.ops.dropout import keep_mask
from fastpoi.ops.relation import Relation
from fastpoi.ops.trajectory import DAY, DAY_SECONDS, REAL, SECOND, X, Z


def _numbers(spans: Tensor, length: int, total: int) -> Tensor:
    """[B, length] numbers of packed check-ins, padded on the right with `total`."""
    slots = torch.arange(length, device=spans.device)
    return torch.where(slots < spans[:, 1:2], spans[:, :1] + slots, total)


def padded_groups(relation: Relation, together: bool = False) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Packed sequences in groups of about one length, so that one long sequence does not pad all the others.

    Each group is its sequences [G], and the numbers of their queries [G, n_q] and keys [G, n]. A graph cannot hold
    sizes that depend on values, so it has one group, as `together` has.
    """
    queries, keys = relation.query_spans, relation.key_spans
    groups = [(torch.arange(keys.shape[0], device=keys.device), relation.query_length, relation.key_length)]
    if not (together or torch.compiler.is_compiling() or keys.is_meta) and keys.shape[0]:
        size = keys[:, 1].clamp(min=16).log2().ceil()
        members = [(size == own).nonzero()[:, 0] for own in size.unique()]
        groups = [(own, int(queries[own, 1].max()), int(keys[own, 1].max())) for own in members]
    for own, query_length, key_length in groups:
        yield (
            own,
            _numbers(queries[own], query_length, relation.query_planes.shape[2]),
            _numbers(keys[own], key_length, relation.key_planes.shape[2]),
        )


def bias_reference(relation: Relation, dtype: torch.dtype) -> Tensor:
    """The sum of the curves, [B, H, n_q, n], zero at padding. `dtype` is float32 or float64."""
    if relation.packed:
        ((_, *numbers),) = padded_groups(relation, together=True)
        relation = relation.take(*numbers)
    queries, keys = relation.query_planes.to(dtype)[..., None], relation.key_planes.to(dtype)[:, :, None]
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


def attention_reference(call: Any) -> Tensor:
    """softmax(scale * q k' + bias) v, for [B, H, n, d] inputs; packed ones are [1, H, total, d]."""
    relation = call.relation
    if not relation.packed:
        return _attend(call, relation, slice(None))
    q, k, v = (functional.pad(x[0], (0, 0, 0, 1)).transpose(0, 1) for x in (call.q, call.k, call.v))
    out = torch.zeros_like(q)
    for sequences, queries, keys in padded_groups(relation):
        rows = {"q": q[queries].transpose(1, 2), "k": k[keys].transpose(1, 2), "v": v[keys].transpose(1, 2)}
        group = _attend(call._replace(**rows), relation.take(queries, keys), sequences)
        out = out.index_put((queries,), group.transpose(1, 2))
    return out[:-1].transpose(0, 1)[None]


def _attend(call: Any, relation: Relation, sequences: Tensor | slice) -> Tensor:
    """For some `sequences` of the call's own relation. Their rows, and their `relation`, are padded."""
    whole = call.relation
    real_query, real_key = (
        planes[REAL, :, None, :, None] > 0 for planes in (relation.query_planes, relation.key_planes)
    )
    q, k, v = call.q.where(real_query, 0), call.k.where(real_key, 0), call.v.where(real_key, 0)
    seen = real_query & real_key.mT
    if call.causal:
        row, column = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        lead = whole.key_spans[sequences, 1] - whole.query_spans[sequences, 1]
        seen = seen & (column <= row[:, None] + lead[:, None, None, None])

    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q @ k.mT).to(wide) * call.scale + bias_reference(relation, wide)
    weights = scores.where(seen, torch.finfo(wide).min).softmax(-1).where(seen, 0)
    if (keys := call.dropout_keys) is not None:
        streams = keys[whole.query_length + whole.key_length :].view(-1, q.shape[1])[sequences]
        keep = keep_mask(streams, keys[: q.shape[2]], keys[whole.query_length :][: k.shape[2]], call.dropout_p)
        weights = weights * keep / (1 - call.dropout_p)
    return (weights.to(v.dtype) @ v).where(real_query, 0)
