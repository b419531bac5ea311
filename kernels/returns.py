"""The return head, forward and backward.

    score[i, j] = q[i].k[j] + the four curves + sum over f of weights[i, f] * (query_codes[f, i] == key_codes[f, j])
    share[i] = logsumexp of score[i, j] over j <= i with pois[j] == targets[i],  minus that over all j <= i

q and k are [1, H, T, d] and weights [1, H, T, F], for packed sequences. `lse` is [2, H, T], in base 2: over all keys,
and over the target's. Few tiles lie off the diagonal of a history, so every tile is masked.

The tuples are described in launch.py; `matches` is a Matches.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastpoi.kernels.curves import add_to_column, load_tables, spread_gradient, store_sums, zero_sums
from fastpoi.kernels.geometry import load_along, load_points
from fastpoi.kernels.launch import Grid, aligned, readable, softmax_plan, with_strides, writable
from fastpoi.kernels.plan import returns_tiling
from fastpoi.kernels.scores import INFINITY, LOG2_E, empty_softmax, extend_softmax, hide, log2_sum, score_tile
from fastpoi.kernels.tiles import (
    conceal,
    load_rows,
    locate,
    open_rows,
    open_side,
    own_slots,
    product,
    reveal,
    store_rows,
)

MOST_FLAGS = tl.constexpr(16)


class Matches(NamedTuple):
    weights: Any
    head_stride: Any
    row_stride: Any
    query_codes: Any  # [F, T]
    key_codes: Any
    pois: Any  # [T]
    targets: Any


@triton.jit
def _flag(
    matches: tl.tuple, flag: tl.tensor, queries: tl.tuple, keys: tl.tuple, total: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """Where a flag is raised. `queries` and `keys` are (numbers, which are real); the queries broadcast along AXIS."""
    asked = load_along(matches.query_codes + flag * total + queries[0], queries[1], AXIS).to(tl.int32)
    return asked == load_along(matches.key_codes + flag * total + keys[0], keys[1], 1 - AXIS).to(tl.int32)


@triton.jit
def _add_flags(
    dots: tl.tensor,
    matches: tl.tuple,
    head: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    total: tl.tensor,
    AXIS: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    weights = matches.weights + head * reveal(matches.head_stride) + queries[0] * reveal(matches.row_stride)
    for flag in range(P.flags):
        weight = load_along(weights + flag, queries[1], AXIS).to(tl.float32)
        dots = tl.where(_flag(matches, flag, queries, keys, total, AXIS), dots + weight, dots)
    return dots


@triton.jit
def _at_target(matches: tl.tuple, queries: tl.tuple, keys: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    target = load_along(matches.targets + queries[0], queries[1], AXIS).to(tl.int32)
    return target == load_along(matches.pois + keys[0], keys[1], 1 - AXIS).to(tl.int32)


@triton.jit
def _asking(matches: tl.tuple, side: tl.tuple, slots: tl.tensor) -> tl.tensor:
    return tl.load(matches.targets + side.start + slots, mask=slots < side.stop, other=-1) >= 0


@triton.jit
def _score_gradient(
    scores: tl.tensor,
    at_target: tl.tensor,
    saved: tl.tuple,
    head: tl.tensor,
    queries: tl.tuple,
    total: tl.tensor,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """grad * (the weight among the target's keys - that among all keys). `saved` is (lse, H T, grad)."""
    at, asking = head * total + queries[0], queries[1]
    among_all = tl.exp2(scores - load_along(saved[0] + at, asking, AXIS))
    among_own = tl.exp2(
        tl.where(at_target, scores - load_along(saved[0] + reveal(saved[1]) + at, asking, AXIS), -INFINITY)
    )
    return tl.where(
        tl.expand_dims(asking, AXIS), load_along(saved[2] + at, asking, AXIS) * (among_own - among_all), 0.0
    )


@triton.jit(do_not_specialize_on_alignment=["q", "k"])
def query_kernel(
    q: tl.tensor,
    k: tl.tensor,
    dq: tl.tensor,
    strides: tl.tuple,
    matches: tl.tuple,
    saved: tl.tuple,
    dweights: tl.tensor,
    partials: tl.tuple,
    relation: tl.tuple,
    layout: tl.tuple,
    BACKWARD: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """A program owns a block of queries of one sequence and head, and stops at the last that has a target.

    Forward it fills `saved`, which is (lse, H T, share). BACKWARD, with the share's gradient in its place, it
    writes dq, dweights [T, H, F] and one row of the curves' partial gradients.
    """
    sequence, head, block, packed = locate(layout, relation.queries, True, P)
    side, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    lowest, slots, _, homes, stored = own_slots(side, block, P)
    asking = _asking(matches, side, slots)
    queries = (side.start + slots, asking)
    k_rows = open_rows(k, strides[1], keys, head, P)
    q_tile = load_rows(open_rows(q, strides[0], side, head, P), lowest, asking, P)
    points = load_points(side, lowest, asking, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)

    over_all, over_own = empty_softmax(P), empty_softmax(P)
    q_total, weight_total = tl.full([P.own, P.width], 0.0, tl.float32), tl.full([P.own, MOST_FLAGS], 0.0, tl.float32)
    sums = zero_sums(P)
    for corner in range(0, tl.max(tl.where(asking, slots + 1, 0), 0), P.step):
        columns = corner + tl.arange(0, P.step)
        present = columns < keys.stop
        others = (keys.start + columns, present)
        k_tile = load_rows(k_rows, corner, present, P)
        dots = _add_flags(product(q_tile, tl.trans(k_tile), None, P), matches, head, queries, others, side.total, 1, P)
        scores, positions = score_tile(
            dots, points, load_points(keys, corner, present, 0), tables, relation.rates, 1.0, P
        )
        scores = hide(scores, present, slots[:, None], columns[None, :], 0, P)
        at_target = _at_target(matches, queries, others, 1)
        if BACKWARD:
            dscores = _score_gradient(scores, at_target, saved, head, queries, side.total, 1)
            sums = spread_gradient(sums, dscores, positions, True, P)
            q_total = product(dscores, k_tile, q_total, P)
            for flag in range(P.flags):
                raised = _flag(matches, flag, queries, others, side.total, 1)
                weight_total = add_to_column(weight_total, flag, tl.sum(tl.where(raised, dscores, 0.0), 1))
        else:
            over_all = extend_softmax(over_all, scores)[0]
            over_own = extend_softmax(over_own, tl.where(at_target, scores, -INFINITY))[0]

    if BACKWARD:
        store_rows(open_rows(dq, strides[2], side, head, P), homes, stored, q_total, P)
        flags = tl.arange(0, MOST_FLAGS)[None, :]
        dweights += ((side.start + homes[:, None]) * reveal(layout[0]) + head) * P.flags + flags
        tl.store(dweights, weight_total.to(dweights.dtype.element_ty), mask=stored[:, None] & (flags < P.flags))
        store_sums(partials, sums, 1.0, P)
    else:
        at = head * side.total + side.start + homes
        lse_all, lse_own = tl.where(asking, log2_sum(over_all), 0.0), tl.where(asking, log2_sum(over_own), 0.0)
        tl.store(saved[0] + at, lse_all, mask=stored)
        tl.store(saved[0] + reveal(saved[1]) + at, lse_own, mask=stored)
        tl.store(saved[2] + at, (lse_own - lse_all) * (1 / LOG2_E), mask=stored)


@triton.jit(do_not_specialize_on_alignment=["q", "k"])
def key_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    dk: tl.tensor,
    strides: tl.tuple,
    matches: tl.tuple,
    saved: tl.tuple,
    relation: tl.tuple,
    layout: tl.tuple,
    P: tl.constexpr,
) -> None:
    """dk = dscore' q. A program owns a block of keys of one sequence and head; its tiles have the queries across."""
    sequence, head, block, packed = locate(layout, relation.keys, False, P)
    side, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    lowest, slots, real, homes, stored = own_slots(keys, block, P)
    own = (keys.start + slots, real)
    q_rows = open_rows(q, strides[0], side, head, P)
    k_tile = load_rows(open_rows(k, strides[1], keys, head, P), lowest, real, P)
    points = load_points(keys, lowest, real, 1)
    tables = load_tables(relation.curves, head, LOG2_E, P)

    total = tl.full([P.own, P.width], 0.0, tl.float32)
    for corner in range(lowest, side.stop, P.step):
        columns = corner + tl.arange(0, P.step)
        asking = _asking(matches, side, columns)
        if tl.max(asking.to(tl.int32), 0) > 0:
            queries = (side.start + columns, asking)
            q_tile = load_rows(q_rows, corner, asking, P)
            dots = _add_flags(product(k_tile, tl.trans(q_tile), None, P), matches, head, queries, own, side.total, 0, P)
            scores, _ = score_tile(dots, load_points(side, corner, asking, 0), points, tables, relation.rates, 1.0, P)
            scores = hide(scores, asking, columns[None, :], slots[:, None], 0, P)
            at_target = _at_target(matches, queries, own, 0)
            total = product(_score_gradient(scores, at_target, saved, head, queries, side.total, 0), q_tile, total, P)
    store_rows(open_rows(dk, strides[2], keys, head, P), homes, stored, total, P)


def _open(call: Any) -> tuple[Any, ...]:
    q, k, weights = readable(call.q), readable(call.k), call.match_weights
    weights = weights if weights.stride(3) == 1 and weights.data_ptr() % 16 == 0 else aligned(weights)
    ids = map(aligned, (call.query_codes, call.key_codes, call.pois, call.targets))
    matches = Matches(weights, conceal(weights.stride(1)), conceal(weights.stride(2)), *ids)
    plan = softmax_plan(q, call.relation, causal=True, flags=weights.shape[3])
    return q, k, matches, plan, Grid(call.relation, q.shape[1], "query", returns_tiling(plan))


def returns_forward(call: Any, share: Tensor, lse: Tensor) -> None:
    q, k, matches, plan, grid = _open(call)
    saved = lse, conceal(share.numel()), share
    grid.launch(query_kernel, (*with_strides(call.relation, q, k, q), matches, saved, None, None), plan, False)


def returns_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Mapping[str, Tensor]) -> None:
    q, k, matches, plan, grid = _open(call)
    saved = outputs[1], conceal(grad.numel()), aligned(grad)
    with writable(q.shape[3], grads["q"], grads["k"]) as (dq, dk), grid.partials(grads) as partials:
        buffers = *with_strides(call.relation, q, k, dq), matches, saved, grads["match_weights"], partials
        grid.launch(query_kernel, buffers, plan, True)
        grid.launch(key_gradient_kernel, (*with_strides(call.relation, q, k, dk), matches, saved), plan)
