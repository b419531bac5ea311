"""The five published models' losses in plain PyTorch, from a fastpoi model's weights and its prepared batch.

`as_published` puts back what takes the time in the authors' code. All else stays in its faster form.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.peers import curves
from bench.peers.attention import attend, flashback
from bench.peers.models import Padded, causal_layer, encode_tiles, encoder_layer, take
from bench.peers.softmax import ByHand

Batch = dict[str, Any]


@torch.compiler.disable
def _softmax(query: Tensor, batch: Batch, rows: Tensor, as_published: bool) -> Tensor:
    table, targets = rows[1 : 1 + len(batch["unseen"])], batch["candidates"][:, 0]
    if as_published:
        return functional.cross_entropy(functional.linear(query, table, batch["unseen"]), targets, reduction="sum")
    with torch.autocast(query.device.type, enabled=False):
        return ByHand.apply(query.float(), table, batch["unseen"], targets, 4096 if query.is_cuda else 96)


def _sampled(model: nn.Module, query: Tensor, batch: Batch, table: Tensor) -> Tensor:
    return model.head.compare((take(table, batch["candidate_rows"]) * query[:, None]).sum(-1), batch)  # plain PyTorch


def _transformer(model: nn.Module, x: Tensor, batch: Batch, padded: Padded) -> Tensor:
    x = model.dropout(x * x.shape[1] ** 0.5 + take(model.positions, batch["positions"]))
    for layer in model.layers:
        x = causal_layer(layer, x, padded, [0.0] * len(padded.groups))
    return x


def sasrec(model: nn.Module, batch: Batch, rows: Tensor, padded: Padded, as_published: bool) -> Tensor:
    """As published, the loss holds every score."""
    hidden = _transformer(model, take(rows, batch["poi_rows"][:, 0]), batch, padded)
    return _softmax(model.norm(hidden), batch, rows, as_published)


def tisasrec(model: nn.Module, batch: Batch, rows: Tensor, padded: Padded, as_published: bool) -> Tensor:
    """As published, both tables are gathered to [B, n, n, d] and pass dropout. One head."""
    tables, x = model.tables, model.dropout(take(rows, batch["poi_rows"][:, 0]) * model.config.dim**0.5)
    keys, values = (
        tables.dropout(take(own, batch["positions"])) for own in (tables.position_keys, tables.position_values)
    )
    pairs = []
    for group in padded.groups:
        gaps = (padded.seconds[group][:, :, None] - padded.seconds[group][:, None]).abs()
        row = (gaps // batch["units"][group][..., None]).clamp(max=len(tables.keys) - 1).long()
        pairs.append([tables.dropout(take(own, row)) for own in (tables.keys, tables.values)] if as_published else row)

    def mix(qkv: Tensor, dropout_p: float) -> Tensor:
        q, k, v = qkv[:, :, 0].unbind(1)
        qkv, parts = torch.stack([q * q.shape[1] ** -0.5, k + keys, v + values]), []
        for group, own in zip(padded.groups, pairs, strict=True):
            q, k, v = (take(part, group) for part in qkv)
            near = (own[0] @ q[..., None])[..., 0] if as_published else (q @ tables.keys.T).gather(2, own)
            hidden = torch.full(near.shape[1:], -torch.inf, device=q.device).triu(1)
            weights = functional.dropout((q @ k.mT + near + hidden).softmax(-1), dropout_p)
            if as_published:
                parts.append(weights @ v + (weights[:, :, None] @ own[1])[:, :, 0])
            else:
                summed = weights.new_zeros(*group.shape, len(tables.values)).scatter_add(2, own, weights)
                parts.append(weights @ v + summed @ tables.values)
        return padded.pack(parts)

    for layer in model.layers:
        x = encoder_layer(layer, x, mix)
    return _sampled(model, model.norm(x), batch, rows)


def stan(model: nn.Module, batch: Batch, rows: Tensor, padded: Padded, as_published: bool) -> Tensor:
    """As published, a pass is for one target, and matches every POI through [n, P, d] interval vectors."""
    x = (
        take(rows, batch["poi_rows"][:, 0])
        + take(rows, batch["user_rows"][:, 0])
        + take(model.hours, batch["times"][:, 0])
    )
    qkv, layer, (time, distance, _) = model.project(model.dropout(x)), model.matching, model.intervals(True)
    points, (a, b, c), parts = layer.points.view(torch.float32), layer.slopes, []
    for group in padded.groups:
        (q, k, v), places = take(qkv, group)[:, None].chunk(3, -1), padded.points[:, group]
        gap, far = curves.intervals(padded.seconds[group], places)
        bias = curves.by_ramps(time.values, gap.abs() / time.unit) + curves.by_ramps(
            distance.values, far / distance.unit
        )
        values = attend(q * q.shape[-1] ** 0.5, k, v, bias, 0.0)[:, 0] * layer.slot_weights[: group.shape[1], None]
        if as_published:
            km, each = (
                curves.km(places[:, 0, :, None], points[:, None]),
                torch.full_like(values[0, 0], 1 / values.shape[2]),
            )
            shares = (
                (km / layer.reach_km)[..., None],
                (gap[0, -1, :, None] / layer.reach_seconds).expand_as(km)[..., None],
            )
            vectors = (a + c) * each * shares[0] + c * each * (1 - shares[0]) + b * each * shares[1]
            every = ((values[0] @ rows[1 : 1 + points.shape[1]].T) * vectors.sum(-1)).sum(0)
            return model.head.compare(every[batch["candidates"]], batch)
        # The distances have no gradient, so summing the values first takes one product each way.
        seen = torch.ones(gap.shape[1:], device=gap.device).tril()
        km = curves.km(points[:, batch["candidates"][group], None], places[:, :, None, None]) * seen[:, None]
        by_place = (km.flatten(1, 2) @ values).unflatten(1, km.shape[1:3]) * (a / layer.reach_km)
        mixed = by_place + (((b / layer.reach_seconds * gap + c) * seen) @ values)[:, :, None]
        parts.append((mixed * take(rows, batch["candidate_rows"][group])).sum(-1))
    return model.head.compare(padded.pack(parts), batch)


def geosan(model: nn.Module, batch: Batch, rows: Tensor, padded: Padded, as_published: bool) -> Tensor:
    """As published, the geography encoder runs for each check-in and each candidate, not for each distinct tile."""
    tile_of, checkins, scale = batch["tile_of"][:, 0], len(batch["poi_rows"]), model.config.dim**-0.5
    wanted = torch.cat([tile_of[:checkins], tile_of[checkins:][batch["candidate_rows"]].flatten()])
    if as_published:
        places = encode_tiles(model.geography, batch["tiles"][wanted]) * scale
    else:
        places = take(encode_tiles(model.geography, batch["tiles"]) * scale, wanted)
    hidden = _transformer(model, torch.cat([take(rows, batch["poi_rows"][:, 0]), places[:checkins]], 1), batch, padded)
    candidates = take(rows, batch["candidate_rows"]), places[checkins:].unflatten(0, (checkins, -1))
    scores = sum((own * half[:, None]).sum(-1) for own, half in zip(candidates, hidden.chunk(2, 1), strict=True))
    return model.head.compare(scores, batch)


def _pair_by_pair(states: Tensor, seconds: Tensor, points: Tensor, per_day: float, per_km: float) -> Tensor:
    averages, states = [], states.unbind(1)
    for i in range(len(states)):
        total = mass = 0
        for j in range(i + 1):
            days, km = (seconds[:, i] - seconds[:, j]) / 86_400, curves.km(points[:, :, i], points[:, :, j])
            weight = ((1 + (2 * math.pi * days).cos()) / 2 * (-per_day * days - per_km * km).exp())[:, None] + 1e-10
            total, mass = total + weight * states[j], mass + weight
        averages.append(total / mass)
    return torch.stack(averages, 1)


def flashback_loss(model: nn.Module, batch: Batch, rows: Tensor, padded: Padded, as_published: bool) -> Tensor:
    """As published, the average is a Python loop over the pairs, and the loss holds every score."""
    x, rates = take(rows, batch["poi_rows"][:, 0]), (1 / model.config.flashback_days, 1 / model.config.flashback_km)
    average, rnn = _pair_by_pair if as_published else flashback, torch.compiler.disable(model.rnn)
    states = padded.pack(
        [average(rnn(take(x, own))[0], padded.seconds[own], padded.points[:, own], *rates) for own in padded.groups]
    )
    joined = model.dropout(torch.cat([states, take(rows, batch["user_rows"][:, 0])[:, states.shape[1] + 1 :]], 1))
    return _softmax(functional.pad(joined, (0, 1), value=1.0), batch, rows, as_published)


LOSSES = {"sasrec": sasrec, "tisasrec": tisasrec, "stan": stan, "geosan": geosan, "flashback": flashback_loss}
