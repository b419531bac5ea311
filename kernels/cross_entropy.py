"""The gradients of the sum of weight[r] * (logsumexp(score[r]) - score[r, target[r]]), for the scores of catalogue.py:

    dscore[r, p] = weight[r] * (exp(score[r, p] - lse[r]) - (p == target[r]))

Both kernels compute each tile again, so that neither needs an atomic addition. A program owns `width` columns of its
result; for wider vectors, several programs share a tile.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpoi.kernels.catalogue import open_catalogue, open_queries, score_tile
from fastpoi.kernels.curves import spread_gradient, store_sums, zero_sums
from fastpoi.kernels.geometry import load_along
from fastpoi.kernels.launch import aligned, start
from fastpoi.kernels.plan import CROSS_ENTROPY_TILINGS
from fastpoi.kernels.scores import LOG2_E
from fastpoi.kernels.tiles import conceal, load_columns, product, reveal, store_columns

_PROGRAMS = 512  # few rows share the POIs between so many programs, which bounds their partial sums


@triton.jit
def _open_rows(upstream: tl.tuple, rows: tl.tuple) -> tuple:
    """Each row's (lse, weight, target), as columns."""
    lse, weight = load_along(upstream[0] + rows[0], rows[1], 1), load_along(upstream[1] + rows[0], rows[1], 1)
    return lse, weight, load_along(upstream[2] + rows[0], rows[1], 1)


@triton.jit
def _differentiate(scores: tl.tensor, own: tl.tuple, rows: tl.tuple, pois: tl.tuple) -> tl.tensor:
    chances = tl.exp2((scores - own[0]) * LOG2_E)
    dscores = own[1] * tl.where(pois[0][None, :] == own[2], chances - 1, chances)
    return tl.where(rows[1][:, None] & pois[1][None, :], dscores, 0.0)


@triton.jit
def query_gradient_kernel(
    query: tl.tensor,
    operands: tl.tuple,
    upstream: tl.tuple,
    dquery: tl.tensor,
    dcurve: tl.tensor,
    length: tl.tensor,
    P: tl.constexpr,
) -> None:
    """A program owns a block of rows and a stretch of `length` POIs. `dquery` is [stretches, R, d]."""
    count, total, length = reveal(operands.rows), reveal(operands.pois), reveal(length)
    slabs: tl.constexpr = (P.size + P.width - 1) // P.width
    column, program, blocks = tl.program_id(0) % slabs * P.width, tl.program_id(0) // slabs, tl.cdiv(count, P.own)
    stretch, numbers = program // blocks, program % blocks * P.own + tl.arange(0, P.own)
    rows = (numbers, numbers < count)
    opened, own = open_queries(operands, numbers, rows[1], P), _open_rows(upstream, rows)
    sums, knots = tl.full([P.own, P.width], 0.0, tl.float32), zero_sums(P)
    for first in range(stretch * length, tl.minimum((stretch + 1) * length, total), P.step):
        ids = first + tl.arange(0, P.step).to(tl.int64)
        pois = (ids, ids < total)
        scores, positions = score_tile(query, operands, rows, pois, opened, P)
        dscores = _differentiate(scores, own, rows, pois)
        knots = spread_gradient(knots, dscores, positions, True, P)
        sums = product(dscores, load_columns(operands.table, ids, pois[1], column, P), sums, P)
    store_columns(dquery, stretch * count + numbers, rows[1], column, sums, P)
    store_sums((dcurve, dcurve, dcurve, dcurve), knots, tl.where(column == 0, 1.0, 0.0), P)


@triton.jit
def table_gradient_kernel(
    query: tl.tensor, operands: tl.tuple, upstream: tl.tuple, dtable: tl.tensor, dbias: tl.tensor, P: tl.constexpr
) -> None:
    """A program owns a block of POIs, and visits all rows."""
    slabs: tl.constexpr = (P.size + P.width - 1) // P.width
    column, count = tl.program_id(0) % slabs * P.width, reveal(operands.rows)
    ids = (tl.program_id(0) // slabs).to(tl.int64) * P.step + tl.arange(0, P.step)
    pois = (ids, ids < reveal(operands.pois))
    sums, biases = tl.full([P.step, P.width], 0.0, tl.float32), tl.full([P.step], 0.0, tl.float32)
    for first in range(0, count, P.own):
        numbers = first + tl.arange(0, P.own).to(tl.int64)
        rows = (numbers, numbers < count)
        scores, _ = score_tile(query, operands, rows, pois, open_queries(operands, numbers, rows[1], P), P)
        dscores = _differentiate(scores, _open_rows(upstream, rows), rows, pois)
        biases += tl.sum(dscores, 0)
        sums = product(tl.trans(dscores), load_columns(query, numbers, rows[1], column, P), sums, P)
    store_columns(dtable, ids, pois[1], column, sums, P)
    if dbias is not None:
        tl.store(dbias + ids, biases, mask=ids < tl.where(column == 0, reveal(operands.pois), 0))


def cross_entropy_gradients(call: Any, lse: Tensor, weights: Tensor, grads: Mapping[str, Tensor]) -> None:
    (query, operands, plan), (by_rows, by_pois) = open_catalogue(call.scorer, slice(None)), CROSS_ENTROPY_TILINGS
    upstream, pois = tuple(map(aligned, (lse, weights, call.targets))), len(call.scorer.table)
    slabs, blocks = -(-plan.size // plan.width), -(-len(query) // by_rows.own)
    if "query" in grads or "curve" in grads:
        length = by_rows.step * -(-pois // (by_rows.step * max(_PROGRAMS // max(blocks * slabs, 1), 1)))
        stretches = -(-pois // length)
        dquery, dcurve = (
            query.new_empty(stretches, *query.shape),
            query.new_empty(stretches * blocks * slabs, plan.knots[1]),
        )
        arguments = query, operands, upstream, dquery, dcurve if plan.knots[1] else query, conceal(length)
        start(query_gradient_kernel, len(dcurve), arguments, plan, by_rows)
        for name, partial in (("query", dquery), ("curve", dcurve[:, None])):
            if name in grads:
                torch.sum(partial, 0, out=grads[name])
    if "table" in grads or "bias" in grads:
        buffers = query, operands, upstream, grads["table"], grads["bias"]
        start(table_gradient_kernel, -(-pois // by_pois.step) * slabs, buffers, plan, by_pois)
