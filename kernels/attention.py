"""Fused attention with the relation bias, forward and backward.

    score[i, j] = scale * q[i].k[j] + time(gap) + distance(km) + daily(gap mod 24 h) + mask[i, j]
    weight = softmax(score) over the keys that query i sees,  out = dropout(weight) v

q, out and grad are [B, H, n_q, d], and k and v are [B, H, n, d]. Scores are kept in base 2. `lse` and `delta` are
[H, query slots of the batch]; `lse` is log2 of a row's sum, and infinite for a row with no weights, which makes them
zero when they are recomputed. Each kernel runs one loop body twice: unmasked on inner tiles, masked on edge tiles.
A loop is entered only if it has a tile, and says so: when it may run no times, ptxas waits after each product on sm_90.

The tuples are described in launch.py.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpoi.kernels.curves import load_tables, spread_gradient, store_sums, zero_sums
from fastpoi.kernels.dropout import Dropout, drop, open_keys
from fastpoi.kernels.geometry import load_along, load_points
from fastpoi.kernels.launch import Grid, readable, softmax_plan, with_strides, writable
from fastpoi.kernels.plan import attention_tilings
from fastpoi.kernels.scores import INFINITY, LOG2_E, empty_softmax, extend_softmax, hide, score_tile
from fastpoi.kernels.tiles import (
    conceal,
    count_tiles,
    key_schedule,
    load_rows,
    locate,
    open_rows,
    open_side,
    own_slots,
    product,
    query_schedule,
    reveal,
    store_rows,
    visit,
)

# Views into a fused projection can start anywhere; `open_rows` states the alignment that the launcher ensures.
_VIEWS = ["q", "k", "v", "out", "grad"]


@triton.jit
def _pairs(strides: tl.tuple, sequence: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Where a tile lies in a [B, H, n_q, n] tensor."""
    corner = sequence * reveal(strides[0]) + head * reveal(strides[1])
    return corner + queries * reveal(strides[2]) + keys * reveal(strides[3])


@triton.jit
def _add_mask(scores: tl.tensor, pointers: tl.tensor, real: tl.tensor) -> tl.tensor:
    return scores + tl.load(pointers, mask=real, other=0.0) * LOG2_E


@triton.jit(do_not_specialize_on_alignment=_VIEWS)
def forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    lse: tl.tensor,
    relation: tl.tuple,
    layout: tl.tuple,
    dropout: tl.tuple,
    mask: tl.tuple,
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """out and lse, by an online softmax. A program owns a block of queries of one sequence and head."""
    sequence, head, block, packed = locate(layout, relation.queries, True, P)  # the longest rows start first
    queries, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    lowest, slots, real, homes, stored = own_slots(queries, block, P)
    k_rows, v_rows = open_rows(k, strides[1], keys, head, P), open_rows(v, strides[2], keys, head, P)
    q_tile = load_rows(open_rows(q, strides[0], queries, head, P), lowest, real, P)
    points = load_points(queries, lowest, real, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)
    if P.dropout:
        of_queries, of_keys, stream = open_keys(dropout, relation, sequence * reveal(layout[0]) + head)
        row_keys = stream * load_along(of_queries + slots, real, 1)

    softmax = empty_softmax(P)
    total = tl.full([P.own, P.width], 0.0, tl.float32)
    schedule = key_schedule(queries, keys, lowest, P)
    for edge in tl.static_range(2):
        tiles = count_tiles(schedule, edge)
        if tiles > 0:
            tl.assume(tiles > 0)
            for tile in range(tiles):
                corner, columns, present = visit(keys, schedule, tile, edge, P)
                others = load_points(keys, corner, present, 0)
                dots = product(q_tile, tl.trans(load_rows(k_rows, corner, present, P)), None, P)
                scores, _ = score_tile(dots, points, others, tables, relation.rates, scale, P)
                if P.masked:
                    pairs = _pairs(mask[1], sequence, head, slots[:, None], columns[None, :])
                    scores = _add_mask(scores, mask[0] + pairs, real[:, None] & present[None, :])
                if edge:
                    scores = hide(scores, present, slots[:, None], columns[None, :], keys.length - queries.length, P)
                softmax, weights, decay = extend_softmax(softmax, scores)
                if P.dropout:
                    weights = drop(weights, row_keys, of_keys + corner, present, dropout)
                total = product(weights, load_rows(v_rows, corner, present, P), total * decay[:, None], P)

    peak, mass = softmax
    live = real & (mass != 0)
    mass = tl.where(live, mass, 1.0)
    total = tl.where(live[:, None], total * (dropout.gain / mass)[:, None], 0.0)
    store_rows(open_rows(out, strides[3], queries, head, P), homes, stored, total, P)
    lse += head * queries.total + queries.start
    tl.store(lse + homes, tl.where(live, peak + tl.log2(mass), INFINITY), mask=stored)


@triton.jit(do_not_specialize_on_alignment=_VIEWS)
def query_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    dq: tl.tensor,
    strides: tl.tuple,
    lse: tl.tensor,
    delta: tl.tensor,
    partials: tl.tuple,
    relation: tl.tuple,
    layout: tl.tuple,
    dropout: tl.tuple,
    mask: tl.tuple,
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """delta[i] = grad[i].out[i],  dscore = weight * (dropout(grad v') - delta),  dq = scale * dscore k.

    A program owns a block of queries of one sequence and head, and one row of the curves' partial gradients.
    """
    sequence, head, block, packed = locate(layout, relation.queries, True, P)
    queries, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    lowest, slots, real, homes, stored = own_slots(queries, block, P)
    k_rows, v_rows = open_rows(k, strides[1], keys, head, P), open_rows(v, strides[2], keys, head, P)
    q_tile = load_rows(open_rows(q, strides[0], queries, head, P), lowest, real, P)
    out_tile = load_rows(open_rows(out, strides[3], queries, head, P), lowest, real, P)
    grad_tile = load_rows(open_rows(grad, strides[4], queries, head, P), lowest, real, P)
    offset = head * queries.total + queries.start
    row_lse = tl.load(lse + offset + slots, mask=real, other=INFINITY)
    # Dropout's gain is taken out of delta here, and put back once after the loops.
    row_delta = tl.sum(out_tile.to(tl.float32) * grad_tile.to(tl.float32), 1) / dropout.gain
    tl.store(delta + offset + homes, row_delta, mask=stored)
    points = load_points(queries, lowest, real, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)
    if P.dropout:
        of_queries, of_keys, stream = open_keys(dropout, relation, sequence * reveal(layout[0]) + head)
        row_keys = stream * load_along(of_queries + slots, real, 1)

    total = tl.full([P.own, P.width], 0.0, tl.float32)
    sums = zero_sums(P)
    schedule = key_schedule(queries, keys, lowest, P)
    for edge in tl.static_range(2):
        tiles = count_tiles(schedule, edge)
        if tiles > 0:
            tl.assume(tiles > 0)
            total += 0.0 * scale  # a copy for each loop, or the ptxas of Triton 3.6 and 3.7 waits after each product
            for tile in range(tiles):
                corner, columns, present = visit(keys, schedule, tile, edge, P)
                k_tile = load_rows(k_rows, corner, present, P)
                others = load_points(keys, corner, present, 0)
                dots = product(q_tile, tl.trans(k_tile), None, P)
                scores, positions = score_tile(dots, points, others, tables, relation.rates, scale, P)
                if P.masked:
                    pairs = _pairs(mask[1], sequence, head, slots[:, None], columns[None, :])
                    scores = _add_mask(scores, mask[0] + pairs, real[:, None] & present[None, :])
                if edge:
                    scores = hide(scores, present, slots[:, None], columns[None, :], keys.length - queries.length, P)
                dweights = product(grad_tile, tl.trans(load_rows(v_rows, corner, present, P)), None, P)
                if P.dropout:
                    dweights = drop(dweights, row_keys, of_keys + corner, present, dropout)
                dscores = tl.exp2(scores - row_lse[:, None]) * (dweights - row_delta[:, None])
                if P.masked > 1:
                    pairs = _pairs(mask[3], sequence, head, slots[:, None], columns[None, :])
                    tl.store(mask[2] + pairs, dscores * dropout.gain, mask=real[:, None] & present[None, :])
                sums = spread_gradient(sums, dscores, positions, edge, P)
                total = product(dscores, k_tile, total, P)

    total = tl.where(real[:, None], total * (scale * dropout.gain), 0.0)
    store_rows(open_rows(dq, strides[5], queries, head, P), homes, stored, total, P)
    store_sums(partials, sums, dropout.gain, P)


@triton.jit(do_not_specialize_on_alignment=_VIEWS)
def key_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    strides: tl.tuple,
    lse: tl.tensor,
    delta: tl.tensor,
    relation: tl.tuple,
    layout: tl.tuple,
    dropout: tl.tuple,
    mask: tl.tuple,
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """dk = scale * dscore' q,  dv = dropout(weight)' grad, with the `delta` that the query kernel left.

    A program owns a block of keys of one sequence and head. Its tiles are transposed: keys down, queries across.
    """
    sequence, head, block, packed = locate(layout, relation.keys, False, P)
    queries, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    lowest, slots, real, homes, stored = own_slots(keys, block, P)
    q_rows, grad_rows = open_rows(q, strides[0], queries, head, P), open_rows(grad, strides[3], queries, head, P)
    k_tile = load_rows(open_rows(k, strides[1], keys, head, P), lowest, real, P)
    v_tile = load_rows(open_rows(v, strides[2], keys, head, P), lowest, real, P)
    offset = head * queries.total + queries.start
    points = load_points(keys, lowest, real, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)
    if P.dropout:
        of_queries, of_keys, stream = open_keys(dropout, relation, sequence * reveal(layout[0]) + head)
        row_keys = stream * load_along(of_keys + slots, real, 1)

    across = tl.arange(0, P.step)
    k_total = tl.full([P.own, P.width], 0.0, tl.float32)
    v_total = tl.full([P.own, P.width], 0.0, tl.float32)
    schedule = query_schedule(queries, keys, lowest, P)
    for edge in tl.static_range(2):
        tiles = count_tiles(schedule, edge)
        if tiles > 0:
            tl.assume(tiles > 0)
            for tile in range(tiles):
                corner, columns, present = visit(queries, schedule, tile, edge, P)
                q_tile, grad_tile = load_rows(q_rows, corner, present, P), load_rows(grad_rows, corner, present, P)
                others = load_points(queries, corner, present, 0)
                dots = product(k_tile, tl.trans(q_tile), None, P)
                scores, _ = score_tile(dots, others, points, tables, relation.rates, scale, P)
                if P.masked:
                    pairs = _pairs(mask[1], sequence, head, columns[None, :], slots[:, None])
                    scores = _add_mask(scores, mask[0] + pairs, real[:, None] & present[None, :])
                if edge:
                    scores = hide(scores, present, columns[None, :], slots[:, None], keys.length - queries.length, P)
                weights = tl.exp2(scores - load_along(lse + (offset + corner) + across, present, 0))
                dweights = product(v_tile, tl.trans(grad_tile), None, P)
                surviving = weights
                if P.dropout:
                    surviving = drop(weights, row_keys, of_queries + corner, present, dropout)
                v_total = product(surviving, grad_tile, v_total, P)
                column_delta = load_along(delta + (offset + corner) + across, present, 0)
                dscores = surviving * dweights - weights * column_delta
                k_total = product(dscores, q_tile, k_total, P)

    k_total = tl.where(real[:, None], k_total * (scale * dropout.gain), 0.0)
    v_total = tl.where(real[:, None], v_total * dropout.gain, 0.0)
    store_rows(open_rows(dk, strides[4], keys, head, P), homes, stored, k_total, P)
    store_rows(open_rows(dv, strides[5], keys, head, P), homes, stored, v_total, P)


def _open(call: Any, q: Tensor, dmask: Tensor | None = None) -> tuple[Any, ...]:
    """(the plan, the kernels' last arguments, the grids of the three kernels)."""
    masks = [x for x in (call.mask, dmask) if x is not None]
    plan = softmax_plan(q, call.relation, causal=call.causal, dropout=call.dropout_keys is not None, masked=len(masks))
    mask = tuple(part for x in masks for part in (x, tuple(map(conceal, x.stride())))) or None
    keys = call.relation.key_planes if call.dropout_keys is None else call.dropout_keys
    dropout = Dropout(keys, conceal(int(call.dropout_p * 2**32)), 1 / (1 - call.dropout_p))
    tilings = zip(("query", "query", "key"), attention_tilings(plan, q.element_size()), strict=True)
    return plan, (dropout, mask, call.scale), [Grid(call.relation, q.shape[1], *owned) for owned in tilings]


def attention_forward(call: Any, out: Tensor, lse: Tensor) -> None:
    q, k, v = (readable(x) for x in (call.q, call.k, call.v))
    plan, last, (grid, _, _) = _open(call, q)
    with writable(q.shape[3], out) as results:
        grid.launch(forward_kernel, (*with_strides(call.relation, q, k, v, *results), lse), plan, *last)


def attention_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Mapping[str, Tensor]) -> None:
    q, k, v, out, grad = (readable(x) for x in (call.q, call.k, call.v, outputs[0], grad))
    plan, last, (_, by_query, by_key) = _open(call, q, grads["mask"].zero_() if "mask" in grads else None)
    lse, delta = outputs[1], torch.empty_like(outputs[1])
    with writable(q.shape[3], *(grads[name] for name in "qkv")) as (dq, dk, dv), by_query.partials(grads) as partials:
        buffers = *with_strides(call.relation, q, k, v, out, grad, dq), lse, delta, partials
        by_query.launch(query_gradient_kernel, buffers, plan, *last)
        buffers = *with_strides(call.relation, q, k, v, grad, dk, dv), lse, delta
        by_key.launch(key_gradient_kernel, buffers, plan, *last)
