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
    if not call.relation.packed:
        return _attend(call, call.relation, slice(None))
    out = functional.pad(torch.zeros_like(call.q[0]), (0, 0, 0, 1)).transpose(0, 1)
    for sequences, queries, keys in padded_groups(call.relation):
        group = _attend(*_padded(call, queries, keys), sequences)
        out = out.index_put((queries,), group.transpose(1, 2))
    return out[:-1].transpose(0, 1)[None]


def weights_reference(call: Any) -> Tensor:
    """That softmax, [B, H, n_q, n]."""
    if not call.relation.packed:
        return _weights(call, call.relation, slice(None))[0].to(call.q.dtype)
    ((sequences, *numbers),) = padded_groups(call.relation, together=True)
    return _weights(*_padded(call, *numbers), sequences)[0].to(call.q.dtype)


def _padded(call: Any, queries: Tensor, keys: Tensor) -> tuple[Any, Relation]:
    """A packed call with the rows that are numbered [G, n_q] and [G, n], and their relation."""
    q, k, v = (functional.pad(x[0], (0, 0, 0, 1)) for x in (call.q, call.k, call.v))
    rows = {"q": q[:, queries].transpose(0, 1), "k": k[:, keys].transpose(0, 1), "v": v[:, keys].transpose(0, 1)}
    units = None if call.units is None else functional.pad(call.units, (0, 1), value=1)[queries]
    return call._replace(**rows, units=units), call.relation.take(queries, keys)


def _weights(call: Any, relation: Relation, sequences: Tensor | slice) -> tuple[Tensor, Tensor | None]:
    """The softmax and each pair's row of the tables, for some `sequences` of the call's own relation.

    Their rows, and their `relation`, are padded.
    """
    whole = call.relation
    real_query, real_key = (
        planes[REAL, :, None, :, None] > 0 for planes in (relation.query_planes, relation.key_planes)
    )
    q, k = call.q.where(real_query, 0), call.k.where(real_key, 0)
    seen = real_query & real_key.mT
    if call.causal:
        row, column = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        lead = whole.key_spans[sequences, 1] - whole.query_spans[sequences, 1]
        seen = seen & (column <= row[:, None] + lead[:, None, None, None])

    wide, rows = torch.promote_types(q.dtype, torch.float32), None
    scores = (q @ k.mT).to(wide)
    if call.key_table is not None:
        own, other = (
            planes[DAY].long() * DAY_SECONDS + planes[SECOND].long()
            for planes in (relation.query_planes, relation.key_planes)
        )
        rows = ((own[..., None] - other[:, None]).abs() // call.units[..., None]).clamp(max=call.key_table.shape[1])
        rows = rows[:, None].expand_as(scores)
        scores = scores + functional.pad(q.to(wide) @ call.key_table.mT, (0, 1)).gather(3, rows)
    scores = scores * call.scale + bias_reference(relation, wide)
    if call.mask is not None:
        mask = call.mask[sequences, :, : q.shape[2], : k.shape[2]]
        scores, seen = scores + mask, seen & (mask != -torch.inf)
    return scores.where(seen, torch.finfo(wide).min).softmax(-1).where(seen, 0), rows


def _attend(call: Any, relation: Relation, sequences: Tensor | slice) -> Tensor:
    whole, (weights, rows) = call.relation, _weights(call, relation, sequences)
    _, heads, queries, columns = weights.shape
    if (keys := call.dropout_keys) is not None:
        streams = keys[whole.query_length + whole.key_length :].view(-1, heads)[sequences]
        keep = keep_mask(streams, keys[:queries], keys[whole.query_length :][:columns], call.dropout_p)
        weights = weights * keep / (1 - call.dropout_p)
    out = weights.to(call.v.dtype) @ call.v.where(relation.key_planes[REAL, :, None, :, None] > 0, 0)
    if rows is not None:
        summed = weights.new_zeros(*weights.shape[:3], call.value_table.shape[1] + 1).scatter_add(3, rows, weights)
        out = out + (summed[..., :-1] @ call.value_table).to(out.dtype)
    return out.where(relation.query_planes[REAL, :, None, :, None] > 0, 0)
