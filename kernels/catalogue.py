"""One pass over the catalogue for the top k, the log-sum-exp and a rank.

    score[r, p] = query[r].table[p] + bias[p] + curve(km(anchors[r], points[p])),  or -inf where r excludes p

query is [R, d] and table [P, d]. The POIs are cut into about sqrt(k P) stretches. A program of `reduce_kernel` owns a
block of rows and one stretch, and writes each row's best score, log-sum-exp and count there. A row's top k lie in its
k best stretches, so `stretch_kernel` scores only those again, and nothing of size R x P is stored or sorted.

Both kernels score a pair through `score_tile`, at the same spot of a tile, so that its score has the same bits in both.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpoi.kernels.curves import add_bias, find_positions, load_tables
from fastpoi.kernels.geometry import load_along, load_place
from fastpoi.kernels.launch import aligned, curves_plan, start, tensor_core_width
from fastpoi.kernels.plan import CATALOGUE_TILING, Plan
from fastpoi.kernels.scores import INFINITY, LOG2_E, empty_softmax, extend_softmax, log2_sum
from fastpoi.kernels.tiles import conceal, load_columns, product, reveal

_SCRATCH_KEYS = 1 << 21  # rows are taken a few at a time, to keep within these
_LAST_ID = tl.constexpr(2**31 - 1)


class Operands(NamedTuple):
    """Contiguous. An absent tensor is None."""

    table: Any
    bias: Any
    anchors: Any  # [3, R]
    points: Any  # [3, P]
    curve: Any
    exclude: Any  # [R, E], each row in order
    offered: Any  # [1 or R, P]
    rows: Any
    pois: Any
    excluded: Any  # E
    offered_stride: Any
    rate: Any  # 1 / the curve's unit


@triton.jit
def open_queries(operands: tl.tuple, rows: tl.tensor, real: tl.tensor, P: tl.constexpr) -> tuple:
    """What `score_tile` needs of a block's rows, besides their queries: (anchors, the curve's table)."""
    anchors, tables = 0.0, 0.0
    if P.knots[1] > 0:
        anchors = load_place(operands.anchors, rows, reveal(operands.rows), real, 1)
        tables = load_tables((operands.curve, operands.curve, operands.curve, operands.curve), 0, 1.0, P)
    return anchors, tables


@triton.jit
def score_tile(
    query: tl.tensor, operands: tl.tuple, rows: tl.tuple, pois: tl.tuple, opened: tl.tuple, P: tl.constexpr
) -> tuple:
    """(scores, positions on the curves). `rows` and `pois` are (numbers, which are real)."""
    scores = tl.full([P.own, P.step], 0.0, tl.float32)
    for column in range(0, P.size, P.width):
        vectors = load_columns(operands.table, pois[0], pois[1], column, P)
        scores = product(load_columns(query, rows[0], rows[1], column, P), tl.trans(vectors), scores, P)
    if operands.bias is not None:
        scores += load_along(operands.bias + pois[0], pois[1], 0)
    positions = (0.0, 0.0, 0.0, 0.0)
    if P.knots[1] > 0:
        places = load_place(operands.points, pois[0], reveal(operands.pois), pois[1], 0)
        positions = find_positions((0.0, 0.0, opened[0]), (0.0, 0.0, places), (1.0, operands.rate), scores, P)
        scores = add_bias(scores, opened[1], positions, P)
    return scores, positions


@triton.jit
def _next_excluded(operands: tl.tuple, rows: tl.tuple, cursor: tl.tensor) -> tl.tensor:
    count = reveal(operands.excluded)
    return tl.load(operands.exclude + rows[0] * count + cursor, mask=rows[1] & (cursor < count), other=_LAST_ID)


@triton.jit
def _exclude(scores: tl.tensor, operands: tl.tuple, rows: tl.tuple, first: tl.tensor, cursor: tl.tensor) -> tuple:
    """Hide the tile's excluded POIs. `cursor` is each row's place in its exclusions, and moves past the tile."""
    if operands.exclude is not None:
        upcoming = _next_excluded(operands, rows, cursor) - first
        while tl.min(upcoming, 0) < scores.shape[1]:
            scores = tl.where(upcoming[:, None] == tl.arange(0, scores.shape[1])[None, :], -INFINITY, scores)
            cursor += (upcoming < scores.shape[1]).to(cursor.dtype)
            upcoming = _next_excluded(operands, rows, cursor) - first
    return scores, cursor


@triton.jit
def _offer(scores: tl.tensor, operands: tl.tuple, rows: tl.tuple, pois: tl.tuple) -> tl.tensor:
    """Hide the POIs that the top k may not hold."""
    if operands.offered is not None:
        pointers = operands.offered + rows[0][:, None] * reveal(operands.offered_stride) + pois[0][None, :]
        scores = tl.where(tl.load(pointers, mask=rows[1][:, None] & pois[1][None, :], other=0) != 0, scores, -INFINITY)
    return scores


@triton.jit
def _sort_key(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """An int64 that rises with the score, which is not NaN, and among equal scores falls with the id."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return (tl.where(bits < 0, bits ^ _LAST_ID, bits).to(tl.int64) << 32) | (_LAST_ID - ids)


@triton.jit(do_not_specialize_on_alignment=["thresholds"])
def reduce_kernel(
    query: tl.tensor,
    operands: tl.tuple,
    cursors: tl.tensor,
    thresholds: tl.tensor,
    best: tl.tensor,
    lse: tl.tensor,
    counts: tl.tensor,
    length: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Fill whichever of `best`, `lse` and `counts` [R, stretches] are given. A stretch has `length` POIs."""
    total, length = reveal(operands.pois), reveal(length)
    blocks = tl.cdiv(reveal(operands.rows), P.own)
    stretch = tl.program_id(0) // blocks  # neighbours share a stretch, and so its vectors in the cache
    numbers = tl.program_id(0) % blocks * P.own + tl.arange(0, P.own)
    real = numbers < reveal(operands.rows)
    rows, at = (numbers, real), numbers * tl.cdiv(total, length) + stretch
    opened = open_queries(operands, numbers, real, P)
    cursor = 0 if cursors is None else tl.load(cursors + at, mask=real, other=0)
    threshold = 0.0 if thresholds is None else load_along(thresholds + numbers, real, 1)

    peaks, above = tl.full([P.own, P.step], -INFINITY, tl.float32), tl.full([P.own, P.step], 0, tl.int32)
    softmax = empty_softmax(P)
    for first in range(stretch * length, tl.minimum((stretch + 1) * length, total), P.step):
        pois = first + tl.arange(0, P.step).to(tl.int64)
        present = pois < total
        scores, _ = score_tile(query, operands, rows, (pois, present), opened, P)
        scores, cursor = _exclude(tl.where(present[None, :], scores, -INFINITY), operands, rows, first, cursor)
        allowed = _offer(scores, operands, rows, (pois, present))
        peaks = tl.where(allowed > peaks, allowed, peaks)
        # "Not below", so that a NaN on either side counts against the target.
        above += tl.where(scores < threshold, 0, present[None, :].to(tl.int32))
        softmax = extend_softmax(softmax, scores * LOG2_E)[0]
    if best is not None:
        tl.store(best + at, _sort_key(tl.max(peaks, 1), stretch), mask=real)
    if lse is not None:
        tl.store(lse + at, log2_sum(softmax) * (1 / LOG2_E), mask=real)
    if counts is not None:
        tl.store(counts + at, tl.sum(above, 1), mask=real)


@triton.jit(do_not_specialize_on_alignment=["firsts"])
def stretch_kernel(
    query: tl.tensor,
    operands: tl.tuple,
    cursors: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    P: tl.constexpr,
) -> None:
    """`out` [R, chosen, length] for the POIs from `firsts` [R, chosen] on: scores, or sort keys if it is int64.

    `sizes` is (chosen, length). A program owns one row's stretch, and uses one row of its tiles.
    """
    total, length, program = reveal(operands.pois), reveal(sizes[1]), tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, P.own)
    numbers = program // reveal(sizes[0]) + 0 * lanes
    mine = lanes == numbers % P.own
    rows = (numbers, mine)
    opened = open_queries(operands, numbers, mine, P)
    cursor = 0 if cursors is None else tl.load(cursors + program + 0 * lanes)
    origin = tl.load(firsts + program)
    for offset in range(0, length, P.step):
        places = offset + tl.arange(0, P.step)
        pois = origin + places
        present = pois < total
        scores, _ = score_tile(query, operands, rows, (pois, present), opened, P)
        scores, cursor = _exclude(scores, operands, rows, origin + offset, cursor)
        if out.dtype.element_ty == tl.int64:
            scores = _offer(scores, operands, rows, (pois, present))
            scores = tl.where(present[None, :] & (scores == scores), scores, -INFINITY)
            scores = _sort_key(scores, tl.minimum(pois, _LAST_ID)[None, :])
        pointers = out + program * length + places[None, :] + 0 * lanes[:, None]
        tl.store(pointers, scores, mask=mine[:, None])


def open_catalogue(
    scorer: Any, rows: slice, exclude: Tensor | None = None, offered: Tensor | None = None
) -> tuple[Tensor, Operands, Plan]:
    """The kernels' arguments for some rows of a call's scorer."""
    query, anchors = aligned(scorer.query[rows]), None if scorer.anchors is None else scorer.anchors[:, rows]
    given = scorer.table, scorer.bias, anchors, scorer.points, scorer.curve
    tensors = (None if x is None else aligned(x) for x in given)
    sizes = len(query), len(scorer.table), 0 if exclude is None else exclude.shape[1]
    stride = 0 if offered is None or len(offered) == 1 else len(scorer.table)
    offered = None if offered is None else aligned(offered[rows] if stride else offered).view(torch.int8)
    operands = Operands._make([*tensors, exclude, offered, *map(conceal, (*sizes, stride)), 1 / scorer.unit])
    size = query.shape[1]
    features = {"size": size, "width": min(tensor_core_width(size), 64), "precision": "tf32x3"}
    return query, operands, curves_plan((None, scorer.curve, None, None), scorer.unit, **features)


def scan_catalogue(call: Any, found: Any) -> None:
    pois, step = len(call.scorer.table), CATALOGUE_TILING.step
    length = step * math.ceil(math.sqrt(pois / max(call.k, 1)) / step)
    stretches = -(-pois // length)
    rows = max(1, _SCRATCH_KEYS // (stretches + min(call.k, stretches) * length))
    call = call._replace(scorer=call.scorer._replace(table=aligned(call.scorer.table)))
    for first in range(0, len(call.scorer.query), rows):
        _scan_rows(call, found, slice(first, first + rows), length)


def _scan_rows(call: Any, found: Any, rows: slice, length: int) -> None:
    excluding = call.exclude is not None and call.exclude.shape[1] > 0
    exclude = call.exclude[rows].contiguous().sort().values if excluding else None
    query, operands, plan = open_catalogue(call.scorer, rows, exclude, call.offered)
    firsts = torch.arange(0, len(call.scorer.table), length, device=query.device).repeat(len(query), 1)

    def cursors(at: Tensor) -> Tensor | None:
        return None if exclude is None else torch.searchsorted(exclude, at)

    def score(own: Operands, at: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        out, sizes = query.new_empty(len(at), at.shape[1] * count, dtype=dtype), (conceal(at.shape[1]), conceal(count))
        arguments = query, own, None if own.exclude is None else cursors(at), at, out, sizes
        start(stretch_kernel, at.numel(), arguments, plan, CATALOGUE_TILING)
        return out

    thresholds = None if call.thresholds is None else call.thresholds[rows].contiguous()
    if call.targets is not None:  # clamped, because on CUDA nobody waits for their check
        targets, step = call.targets[rows, None].clamp(min=0), CATALOGUE_TILING.step
        tiles = score(operands._replace(exclude=None), targets - targets % step, step, torch.float32)
        thresholds = tiles.gather(1, targets % step)
    best, lse, counts = (
        torch.empty_like(firsts, dtype=dtype) if wanted else None
        for wanted, dtype in (
            (call.k, torch.int64),
            (call.logsumexp, torch.float32),
            (thresholds is not None, torch.int32),
        )
    )
    arguments = query, operands, cursors(firsts), thresholds, best, lse, counts, conceal(length)
    start(reduce_kernel, -(-len(query) // CATALOGUE_TILING.own) * firsts.shape[1], arguments, plan, CATALOGUE_TILING)
    if lse is not None:
        found.logsumexp[rows] = lse.logsumexp(1)
    if counts is not None:
        found.counts[rows] = counts.sum(1)
    if best is not None:
        chosen = best.topk(min(call.k, best.shape[1]), sorted=False).indices.contiguous() * length
        keys = score(operands, chosen, length, torch.int64).topk(call.k).values
        bits = (keys >> 32).int()
        found.scores[rows] = scores = bits.where(bits >= 0, bits ^ _LAST_ID.value).view(torch.float32)
        found.ids[rows] = (_LAST_ID.value - (keys & _LAST_ID.value)).where(scores > -torch.inf, -1)
