"""Fused attention with the relation bias, forward and backward.

    score[i, j] = scale * q[i].k[j] + time(gap) + distance(km) + daily(gap mod 24 h)
    weight = softmax(score) over the keys that query i sees,  out = dropout(weight) v

q, out and grad are [B, H, n_q, d], and k and v are [B, H, n, d]. Scores are kept in base 2. `lse` and `delta` are
[H, query slots of the batch]; `lse` is log2 of a row's sum, and infinite for a row with no weights, which makes them
zero when they are recomputed. Each kernel runs one loop body twice: unmasked on inner tiles, masked on edge tiles.
A loop is entered only if it has a tile, and says so: when it may run no times, ptxas waits after each product on sm_90.

The tuples are described in launch.py.
"""

import math

import triton
import triton.language as tl

from fastpoi.kernels.curves import add_bias, find_positions, load_tables, spread_gradient, store_sums, zero_sums
from fastpoi.kernels.dropout import KEY, QUERY, kept, open_stream, slot_keys
from fastpoi.kernels.geometry import load_points
from fastpoi.kernels.tiles import (
    count_tiles,
    key_schedule,
    load_rows,
    locate,
    open_rows,
    open_side,
    own_slots,
    product,
    query_schedule,
    store_rows,
    visit,
)

LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)
# Views into a fused projection can start anywhere; `open_rows` states the alignment that the launcher ensures.
_VIEWS = ["q", "k", "v", "out", "grad"]


@triton.jit
def _scores(
    dots: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    tables: tl.tuple,
    rates: tl.tuple,
    scale: tl.tensor,
    P: tl.constexpr,
) -> tuple:
    """A tile's scores, and its pairs' positions on the curves."""
    positions = find_positions(query, key, rates, dots, P)
    return add_bias(dots * (scale * LOG2_E), tables, positions, P), positions


@triton.jit
def _hide(
    scores: tl.tensor, real: tl.tensor, query_slots: tl.tensor, key_slots: tl.tensor, lead: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """Mask an edge tile. `real` is for its columns: a padded row spoils only itself, and is cleared at the end."""
    seen = real[None, :]
    if P.causal:
        seen = seen & (key_slots <= query_slots + lead)
    return tl.where(seen, scores, -INFINITY)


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
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """out and lse, by an online softmax. A program owns a block of queries of one sequence and head."""
    sequence, head, block, packed = locate(layout, True)  # late queries see the most keys, so they start first
    queries, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    lowest, slots, real, homes, stored = own_slots(queries, block, P)
    k_rows, v_rows = open_rows(k, strides[1], keys, head, P), open_rows(v, strides[2], keys, head, P)
    q_tile = load_rows(open_rows(q, strides[0], queries, head, P), lowest, real, P)
    points = load_points(queries, slots, real, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)
    if P.dropout:
        stream = open_stream(dropout.seed, sequence, head)
        row_keys = slot_keys(stream, slots, QUERY)

    # A finite floor, so that a row that has seen no key yet never computes inf - inf.
    peak = tl.full([P.own], -3e38, tl.float32)
    mass = tl.full([P.own], 0.0, tl.float32)
    total = tl.full([P.own, P.width], 0.0, tl.float32)
    schedule = key_schedule(queries, keys, lowest, P)
    for edge in tl.static_range(2):
        tiles = count_tiles(schedule, edge)
        if tiles > 0:
            tl.assume(tiles > 0)
            for tile in range(tiles):
                corner, columns, present = visit(keys, schedule, tile, edge, P)
                others = load_points(keys, columns, present, 0)
                dots = product(q_tile, tl.trans(load_rows(k_rows, corner, present, P)), None, P)
                scores, _ = _scores(dots, points, others, tables, relation.rates, scale, P)
                if edge:
                    scores = _hide(scores, present, slots[:, None], columns[None, :], keys.length - queries.length, P)
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
                if P.dropout:
                    weights = tl.where(kept(row_keys, slot_keys(stream, columns, KEY), dropout), weights, 0.0)
                total = product(weights, load_rows(v_rows, corner, present, P), total * decay[:, None], P)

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
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """delta[i] = grad[i].out[i],  dscore = weight * (dropout(grad v') - delta),  dq = scale * dscore k.

    A program owns a block of queries of one sequence and head, and one row of the curves' partial gradients.
    """
    sequence, head, block, packed = locate(layout, True)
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
    points = load_points(queries, slots, real, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)
    if P.dropout:
        stream = open_stream(dropout.seed, sequence, head)
        row_keys = slot_keys(stream, slots, QUERY)

    total = tl.full([P.own, P.width], 0.0, tl.float32)
    sums = zero_sums(P)
    schedule = key_schedule(queries, keys, lowest, P)
    for edge in tl.static_range(2):
        tiles = count_tiles(schedule, edge)
        if tiles > 0:
            tl.assume(tiles > 0)
            for tile in range(tiles):
                corner, columns, present = visit(keys, schedule, tile, edge, P)
                k_tile = load_rows(k_rows, corner, present, P)
                others = load_points(keys, columns, present, 0)
                dots = product(q_tile, tl.trans(k_tile), None, P)
                scores, positions = _scores(dots, points, others, tables, relation.rates, scale, P)
                if edge:
                    scores = _hide(scores, present, slots[:, None], columns[None, :], keys.length - queries.length, P)
                dweights = product(grad_tile, tl.trans(load_rows(v_rows, corner, present, P)), None, P)
                if P.dropout:
                    dweights = tl.where(kept(row_keys, slot_keys(stream, columns, KEY), dropout), dweights, 0.0)
                dscores = tl.exp2(scores - row_lse[:, None]) * (dweights - row_delta[:, None])
                sums = spread_gradient(sums, dscores, positions, P)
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
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """dk = scale * dscore' q,  dv = dropout(weight)' grad, with the `delta` that the query kernel left.

    A program owns a block of keys of one sequence and head. Its tiles are transposed: keys down, queries across.
    """
    sequence, head, block, packed = locate(layout, False)
    queries, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    lowest, slots, real, homes, stored = own_slots(keys, block, P)
    q_rows, grad_rows = open_rows(q, strides[0], queries, head, P), open_rows(grad, strides[3], queries, head, P)
    k_tile = load_rows(open_rows(k, strides[1], keys, head, P), lowest, real, P)
    v_tile = load_rows(open_rows(v, strides[2], keys, head, P), lowest, real, P)
    offset = head * queries.total + queries.start
    points = load_points(keys, slots, real, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)
    if P.dropout:
        stream = open_stream(dropout.seed, sequence, head)
        row_keys = slot_keys(stream, slots, KEY)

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
                others = load_points(queries, columns, present, 0)
                dots = product(k_tile, tl.trans(q_tile), None, P)
                scores, _ = _scores(dots, others, points, tables, relation.rates, scale, P)
                if edge:
                    scores = _hide(scores, present, columns[None, :], slots[:, None], keys.length - queries.length, P)
                weights = tl.exp2(scores - tl.load(lse + offset + columns, mask=present, other=0.0)[None, :])
                dweights = product(v_tile, tl.trans(grad_tile), None, P)
                surviving = weights
                if P.dropout:
                    keep = kept(row_keys, slot_keys(stream, columns, QUERY), dropout)
                    surviving, dweights = tl.where(keep, weights, 0.0), tl.where(keep, dweights, 0.0)
                v_total = product(surviving, grad_tile, v_total, P)
                dscores = weights * (dweights - tl.load(delta + offset + columns, mask=present, other=0.0)[None, :])
                k_total = product(dscores, q_tile, k_total, P)

    k_total = tl.where(real[:, None], k_total * (scale * dropout.gain), 0.0)
    v_total = tl.where(real[:, None], v_total * dropout.gain, 0.0)
    store_rows(open_rows(dk, strides[4], keys, head, P), homes, stored, k_total, P)
    store_rows(open_rows(dv, strides[5], keys, head, P), homes, stored, v_total, P)
