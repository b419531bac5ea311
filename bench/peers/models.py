"""The losses of msan, msan-plus and bilstm in plain PyTorch. They read a model's weights and its prepared batch.

Row-wise layers run on packed check-ins, so only attention sees padding, and there the short and the long sequences
are padded apart. Intervals are computed once for all layers, as is the paper's shared bias, and the geography
encoder runs once for each distinct tile.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.peers import curves
from bench.peers.attention import attend
from fastpoi.data.sequences import length_groups
from fastpoi.ops.curves import Curves
from fastpoi.ops.trajectory import DAY, SECOND, X, Z


class Padded(NamedTuple):
    """Packed check-ins as groups of sequences that are padded on the right."""

    groups: list[Tensor]  # [G, n] numbers of check-ins
    back: Tensor  # [T] each check-in's place in the groups laid end to end
    seconds: Tensor
    points: Tensor

    @classmethod
    def of(cls, batch: dict[str, Any]) -> "Padded":
        planes, spans = batch["trajectory"].planes[:, 0], batch["trajectory"].spans
        lengths, order = spans[:, 1].sort()
        number = torch.arange(len(order), device=order.device)
        cut = int(((number + 1) * lengths**2 + (len(order) - 1 - number) * lengths[-1] ** 2).argmin()) + 1
        groups, real = [], []
        for members in (order[:cut], order[cut:]):
            if len(members):
                slots, own = torch.arange(int(spans[members, 1].max()), device=order.device), spans[members, 1:2]
                groups.append(spans[members, :1] + slots.minimum(own - 1))
                real.append((slots < own).flatten())
        places = torch.cat(real).nonzero()[:, 0]
        back = places[torch.cat([group.flatten() for group in groups])[places].argsort()]
        seconds = (planes[DAY] - planes[DAY].min()).int() * 86_400 + planes[SECOND].int()
        return cls(groups, back, seconds, planes[X : Z + 1])

    def pack(self, parts: list[Tensor]) -> Tensor:
        return take(torch.cat([part.flatten(0, 1) for part in parts]), self.back)


def take(x: Tensor, ids: Tensor) -> Tensor:
    """x[ids], by the op with the fastest backward pass."""
    return x.index_select(0, ids.flatten()).unflatten(0, ids.shape)


def _bias(lookup: curves.Lookup, own: Curves, gap: Tensor, far: Tensor) -> Tensor:
    total = lookup(own.time.values, gap.abs() / own.time.unit)
    if own.distance is not None:
        total = total + lookup(own.distance.values, far / own.distance.unit)
    if own.daily is not None:
        hours = gap.remainder(86_400) / 3600
        total = total + curves.read(torch.cat([own.daily, own.daily[:, :1]], 1), hours.floor(), hours.frac())
    return total


def encoder_layer(layer: nn.Module, x: Tensor, mix: Callable[[Tensor, float], Tensor]) -> Tensor:
    attention = layer.self_attn
    qkv = functional.linear(layer.norm1(x) if layer.norm_first else x, attention.in_proj_weight, attention.in_proj_bias)
    mixed = mix(qkv.unflatten(-1, (3, attention.num_heads, -1)), attention.dropout * layer.training)
    x = x + layer.dropout1(attention.out_proj(mixed))
    x = x if layer.norm_first else layer.norm1(x)
    x = x + layer.dropout2(
        layer.linear2(layer.dropout(layer.linear1(layer.norm2(x) if layer.norm_first else x).relu()))
    )
    return x if layer.norm_first else layer.norm2(x)


def causal_layer(layer: nn.Module, x: Tensor, padded: Padded, biases: list[Tensor]) -> Tensor:
    def mix(qkv: Tensor, dropout_p: float) -> Tensor:
        heads = [
            attend(*take(qkv, group).permute(2, 0, 3, 1, 4), bias, dropout_p)
            for group, bias in zip(padded.groups, biases, strict=True)
        ]
        return padded.pack([part.transpose(1, 2).flatten(2) for part in heads])

    return encoder_layer(layer, x, mix)


def encode_tiles(encoder: nn.Module, tiles: Tensor) -> Tensor:
    shifts = 2 * torch.arange(len(encoder.positions) - 1, -1, -1, device=tiles.device)
    x = encoder.dropout(take(encoder.grams, (tiles[:, None] >> shifts) & (4**encoder.gram - 1)) + encoder.positions)

    def mix(qkv: Tensor, dropout_p: float) -> Tensor:
        q, k, v = qkv[:, :, :, 0].unbind(2)
        return functional.dropout(((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1), dropout_p) @ v

    for layer in encoder.layers:
        x = encoder_layer(layer, x, mix)
    return x.mean(1)


def _catalogue(
    model: nn.Module,
    batch: dict[str, Any],
    rows: Tensor,
    query: Tensor,
    lookup: curves.Lookup,
    hidden: Tensor | None = None,
) -> Tensor:
    vectors, ids = take(rows, batch["candidate_rows"]), batch["candidates"]
    if model.embedding.composed:
        vectors = take(vectors.sum(1), batch["candidate_index"])
    scores = (vectors * query[:, None]).sum(-1)
    if (curve := model.head.scorer.relation.curves().distance) is not None:
        own = curves.prepare(ids[:1, 0], batch["anchors"])[1]
        far = curves.km(own[..., None], model.head.scorer.points.view(torch.float32)[:, ids])
        scores = scores + lookup(curve.values, far[None] / curve.unit)[0, 0]
    if (term := getattr(model.head, "crowd_term", None)) is not None:
        features, context = batch["crowd"], term.context(term.norm(hidden))[:, None]
        terms = ((features @ term.hidden.T + context).relu() @ term.output + features @ term.direct) * features[..., -1]
        scores = scores + batch["priors"] * term.prior_weight + terms
    if model.config.loss == "bce":
        scores = scores - math.log(model.config.negatives)
    weights = batch["log_weights"]
    correction = (weights[:, 0], weights[:, 1:], ids[:, 1:] == ids[:, :1]) if model.config.loss == "softmax" else ()
    losses = model.head.criterion(scores[:, 0], scores[:, 1:], *correction, mask=batch["counted"])  # plain PyTorch
    return (losses * batch["weights"][batch["asking"]] if "weights" in batch else losses).sum()


def _returns(
    head: nn.Module, x: Tensor, batch: dict[str, Any], padded: Padded, intervals: list[Any], lookup: curves.Lookup
) -> Tensor:
    x, heads, shares = head.norm(x), head.num_heads, []
    content = head.dropout(head.content(x)).unflatten(1, (2, heads, -1))
    weights, gate = head.control(x).split([head.match_bias.numel(), heads + 1], 1)
    weights, gate = weights.unflatten(1, (heads, -1)) + head.match_bias, gate.float().log_softmax(1)
    for group, (gap, far) in zip(padded.groups, intervals, strict=True):
        q, k = take(content, group).permute(2, 0, 3, 1, 4)
        slots = torch.arange(group.shape[1], device=x.device)
        back = (slots[:, None] - slots)[None]
        steps = lookup(head.steps, back.abs().float()).masked_fill(back < 0, -torch.inf)
        asks, offers = batch["codes"].int()[:, :, group].permute(0, 2, 3, 1)
        flags = take(weights, group) @ (asks[..., None] == offers.mT[:, None]).to(weights.dtype)
        scores = q @ k.mT + _bias(lookup, head.relation.curves(), gap, far) + steps + flags.transpose(1, 2)
        own = batch["returns"][group][:, None, :, None] == batch["pois"][group][:, None, None]
        shares.append((scores.softmax(-1) * own).sum(-1).transpose(1, 2))
    chance = (padded.pack(shares) * gate[:, 1:].exp()).sum(1)
    return -(chance.clamp(min=1e-37).log().where(batch["returns"] >= 0, gate[:, 0]) * batch["weights"]).sum()


def msan_loss(model: nn.Module, batch: dict[str, Any], rows: Tensor, padded: Padded, lookup: curves.Lookup) -> Tensor:
    """For msan and msan-plus."""
    encoder, config = model.inputs, model.config
    intervals = [curves.intervals(padded.seconds[group], padded.points[:, group]) for group in padded.groups]
    x = encoder.dropout(encoder.poi_map(take(rows, batch["poi_rows"]).sum(1)))
    x = x + take(encoder.time_map(encoder.times), batch["times"][:, 0])
    if encoder.features is not None:
        x = x + functional.embedding_bag(batch["features"], encoder.features, mode="sum")
    if encoder.geography is not None:
        x = x + take(encode_tiles(encoder.geography, batch["tiles"]) / config.dim, batch["tile_of"][:, 0])
    if model.encoder.intervals is not None:
        shared = model.encoder.intervals(True)
        by_time = [lookup(shared.time.values, gap.abs() / shared.time.unit) for gap, _ in intervals]
        biases = [
            part + lookup(shared.distance.values, far / shared.distance.unit)
            for part, (_, far) in zip(by_time, intervals, strict=True)
        ]
    for layer in model.encoder.layers:
        if model.encoder.intervals is None:
            biases = [_bias(lookup, layer.self_attn.relation.curves(), *pair) for pair in intervals]
        x = causal_layer(layer, x, padded, biases)
    if config.return_heads:
        hidden = take(x, batch["asking"])
        poi = _catalogue(model, batch, rows, model.head.output(model.head.norm(hidden)), lookup, hidden)
        return poi + _returns(model.head.returns, x, batch, padded, intervals, lookup)

    semantic, intention = model.intention.semantic_encoder, 0
    parents = take(semantic.parents, semantic.parent)
    categories = semantic.join(torch.cat([semantic.categories, parents], 1))
    hours = take(semantic.time_map(encoder.times), batch["times"][:, 0])
    for layer, table in zip(model.intention.layers, (parents, categories), strict=True):
        inputs = hours + take(semantic.category_map(table), batch["categories"][:, 0])
        intention = intention + causal_layer(layer, inputs, padded, by_time)
    poi = _catalogue(
        model, batch, rows, model.head.output(model.head.norm(x)) + model.intention.output(intention), lookup
    )
    scores = (take(categories, batch["category_candidates"]) * intention[:, None]).sum(-1)
    task = model.intention.criterion(scores[:, 0], scores[:, 1:], batch["category_counted"])
    return config.poi_loss_weight * poi + (1 - config.poi_loss_weight) * task


def bilstm_loss(model: nn.Module, batch: dict[str, Any], rows: Tensor, padded: Padded, lookup: curves.Lookup) -> Tensor:
    """Runs of about one length share a call of nn.LSTM. A packed sequence's backward pass would be far slower."""
    (starts, stops), (own_start, after) = batch["sessions"], batch["prefixes"]
    sessions, _, session_slot = length_groups(starts, stops - starts)
    prefixes, prefix_of, prefix_slot = length_groups(after - 1, after - own_start, -1)
    session, number = np.searchsorted(starts, own_start), after - 1
    ends = stops[session] - 1
    slots = session_slot[session] + number - own_start, prefix_slot[ends] + ends - number, prefix_of
    there = partial(torch.as_tensor, device=rows.device)
    (onwards_slot, whole_slot, prefix_of), prefixes = map(there, slots), [tuple(map(there, own)) for own in prefixes]

    x = take(rows, batch["poi_rows"][:, 0]) + take(model.times, batch["times"][:, 0])
    onwards = torch.cat([model.onwards(take(x, there(group)))[0].flatten(0, 1) for group, _ in sessions])
    onwards = take(onwards, onwards_slot)
    states = [(model.backwards(take(x, group))[0] + take(onwards, group)) / 2 for group, _ in prefixes]
    encoded = take(torch.cat([state.flatten(0, 1) for state in states]), whole_slot)
    # The query is one vector for a whole sequence, so causal attention is a running sum.
    weights = (take(rows, batch["user_rows"][:, 0]) * encoded).sum(1, keepdim=True).exp()
    summaries = padded.pack([take(weights * encoded, g).cumsum(1) / take(weights, g).cumsum(1) for g in padded.groups])
    long_term, joined = take(functional.pad(summaries, (0, 0, 1, 0)), batch["earlier"][:, 0]), []
    for (group, real), state in zip(prefixes, states, strict=True):
        summary = take(long_term, group[:, 0])
        wish = model.preference(torch.cat([summary, state[:, 0]], 1))
        share = (state * wish[:, None]).sum(-1).where(real, -torch.inf).softmax(-1)
        joined.append(torch.cat([(state * share[..., None]).sum(1) + summary, state[:, 0]], 1))
    query = model.output(model.dropout(take(torch.cat(joined), prefix_of))).tanh()
    return _catalogue(model, batch, rows, query, lookup)
