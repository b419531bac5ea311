"""Scores of every POI, reduced tile by tile, so that memory does not grow with rows times POIs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpoi.ops.backend import choose_backend, use_backend
from fastpoi.ops.bias import distance_bias
from fastpoi.ops.curves import Curve, check_curve
from fastpoi.ops.operator import Operator, launcher
from fastpoi.ops.trajectory import require_between

MAX_POIS = 2**31 - 1
_TILE_SCORES = 1 << 23


class Scan(NamedTuple):
    """What one pass over the catalogue found for each of R rows. A part that was not asked for has no elements."""

    scores: Tensor  # [R, k], best first; -inf where too few POIs are left
    ids: Tensor  # [R, k]; -1 there. The lower id wins a tie
    logsumexp: Tensor  # [R]
    counts: Tensor  # [R]: POIs that do not score below the row's threshold, or below its target


Distance = tuple[Curve, Tensor, Tensor]  # a one-row curve, and anchors [3, R] and points [3, P] as unit vectors
Compact = tuple[Tensor, Tensor]  # int16 [P, d padded to 16], and the step [d] of each column


class Scorer(NamedTuple):
    """What makes the scores, checked and in one dtype."""

    query: Tensor
    table: Tensor
    bias: Tensor | None
    anchors: Tensor | None
    points: Tensor | None
    curve: Tensor | None
    unit: float

    def arguments(self, rows: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor | None, Distance | None]:
        """Those of `score_catalogue`, for some rows."""
        if self.curve is None or self.anchors is None or self.points is None:
            return self.query[rows], self.table, self.bias, None
        return (
            self.query[rows],
            self.table,
            self.bias,
            (Curve(self.curve, self.unit), self.anchors[:, rows], self.points),
        )


class Catalogue(NamedTuple):
    scorer: Scorer
    thresholds: Tensor | None
    exclude: Tensor | None
    targets: Tensor | None
    offered: Tensor | None
    compact: Tensor | None
    steps: Tensor | None
    k: int
    logsumexp: bool
    backend: str


def scan_catalogue(
    query: Tensor,
    table: Tensor,
    bias: Tensor | None = None,
    distance: Distance | None = None,
    exclude: Tensor | None = None,
    *,
    k: int = 0,
    logsumexp: bool = False,
    targets: Tensor | None = None,
    thresholds: Tensor | None = None,
    offered: Tensor | None = None,
    compact: Compact | None = None,
) -> Scan:
    """Reduce score[r, p] = query[r] . table[p] + bias[p] + curve(km(anchors[r], points[p])). It has no gradient.

    Args:
        query, table, bias: [R, d], [P, d] and [P].
        exclude: [R, E] ids that score -inf for a row, padded with -1.
        targets, thresholds: [R] ids or scores to count against; at most one of them.
        offered: bool [1 or R, P], true for what the top k may hold. It changes no other result.
        compact: `compact_table(table)`, which the CPU reads in its place for a few rows.
    """
    with torch.no_grad():
        scorer = check_scorer(query, table, bias, distance, exclude, targets, thresholds)
        thresholds = None if thresholds is None else thresholds.to(scorer.table.dtype)
        if not 0 <= k <= table.shape[0]:
            raise ValueError(f"k is {k} for {table.shape[0]} POIs; there must be no fewer POIs than k")
        if targets is not None and thresholds is not None:
            raise ValueError("targets and thresholds are both given; pass one")
        shapes = (1, table.shape[0]), (query.shape[0], table.shape[0])
        if offered is not None and (
            offered.dtype != torch.bool or offered.shape not in shapes or offered.device != table.device
        ):
            raise ValueError(
                f"offered is {offered.dtype} {list(offered.shape)}; expected bool {shapes[0]} or {shapes[1]}"
            )
        small, steps = (None, None) if compact is None else compact
        if small is not None and small.shape != (table.shape[0], table.shape[1] + -table.shape[1] % 16):
            raise ValueError(f"compact is {list(small.shape)}, which is not made from this table")
        backend = choose_backend("auto", table.device, scorer.table.dtype)
        return Scan(
            *_scan(Catalogue(scorer, thresholds, exclude, targets, offered, small, steps, k, logsumexp, backend))
        )


@torch.no_grad()
def compact_table(table: Tensor) -> Compact:
    """Half the bytes, for a scan that waits for memory. Each value is right to 2e-5 of its column's largest."""
    steps = torch.maximum(table.amax(0), -table.amin(0)).clamp(min=1e-30) / 32_767
    # NumPy asks the system for huge pages.
    small = torch.from_numpy(np.zeros((len(table), table.shape[1] + -table.shape[1] % 16), np.int16))
    for rows, own in zip(small.split(4096), table.split(4096), strict=True):
        rows[:, : table.shape[1]] = (own / steps).round_()
    return small, steps


def check_scorer(
    query: Tensor,
    table: Tensor,
    bias: Tensor | None,
    distance: Distance | None,
    exclude: Tensor | None = None,
    targets: Tensor | None = None,
    thresholds: Tensor | None = None,
) -> Scorer:
    """Check the shapes, devices and dtypes of the arguments of `scan_catalogue`."""
    if query.dim() != 2 or table.dim() != 2 or query.shape[1] != table.shape[1] or not query.shape[1]:
        raise ValueError(f"query is {list(query.shape)} and table {list(table.shape)}; expected [R, d] and [P, d]")
    rows, pois = query.shape[0], table.shape[0]
    if not 1 <= pois <= MAX_POIS:
        raise ValueError(f"table has {pois} rows; there must be 1 to 2**31 - 1 POIs")
    curve, anchors, points = (None, None, None) if distance is None else distance
    if curve is not None:
        check_curve("distance", curve, table.device)
    for name, given, expected, is_ids in (
        ("query", query, query.shape, False),
        ("table", table, table.shape, False),
        ("bias", bias, (pois,), False),
        ("anchors", anchors, (3, rows), False),
        ("points", points, (3, pois), False),
        ("thresholds", thresholds, (rows,), False),
        ("targets", targets, (rows,), True),
        ("exclude", exclude, None if exclude is None else (rows, *exclude.shape[-1:]), True),
    ):
        if given is not None and (given.shape != expected or given.device != table.device):
            raise ValueError(f"{name} is {list(given.shape)} on {given.device}; expected {expected} on {table.device}")
        if given is not None and not (given.dtype == torch.int64 if is_ids else given.is_floating_point()):
            raise TypeError(f"{name} is {given.dtype}; pass {'int64' if is_ids else 'a floating-point dtype'}")
    wide = torch.promote_types(torch.promote_types(query.dtype, table.dtype), torch.float32)
    values, unit = (None, 1.0) if curve is None else (curve.values[:1], float(curve.unit))
    return Scorer._make(
        [
            *(x if x is None or x.dtype is wide else x.to(wide) for x in (query, table, bias, anchors, points, values)),
            unit,
        ]
    )


def _buffers(call: Catalogue) -> list[Tensor]:
    query, counting = call.scorer.query, call.targets is not None or call.thresholds is not None
    rows = query.shape[0]
    return [
        query.new_empty(rows, call.k),
        query.new_empty(rows, call.k, dtype=torch.int64),
        query.new_empty(rows if call.logsumexp else 0),
        query.new_empty(rows if counting else 0, dtype=torch.int64),
    ]


def _scan_kernel(call: Catalogue) -> list[Tensor]:
    pois = len(call.scorer.table)
    for name, ids, least in (("exclude", call.exclude, -1), ("targets", call.targets, 0)):
        if ids is not None:
            require_between(ids, least, pois, f"{name} has an id outside {least} to {pois - 1}")
    if call.backend == "reference":
        with use_backend("reference"):
            options = call.exclude, call.k, call.logsumexp, call.targets, call.thresholds, call.offered
            shape = len(call.scorer.query), pois
            return list(scan_scores(lambda rows: score_catalogue(*call.scorer.arguments(rows)), shape, *options))
    found = Scan(*_buffers(call))
    launcher(call.backend, "catalogue", "scan_catalogue")(call, found)
    return list(found)


def score_catalogue(query: Tensor, table: Tensor, bias: Tensor | None, distance: Distance | None) -> Tensor:
    """Every score [R, P], for the arguments of `scan_catalogue`."""
    with torch.autocast(query.device.type, enabled=False):
        scores = query @ table.T
    if bias is not None:
        scores += bias
    if distance is not None:
        scores += distance_bias(distance[0], distance[1][:, None], distance[2][:, None])[0]
    return scores


def _best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k with the lower id first among equals, which `topk` does not promise. Only those k are sorted."""
    scores = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    least = scores.topk(k).values[:, -1:]
    order = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    ids = order.where(scores == least, MAX_POIS).masked_fill_(scores > least, -1).topk(k, largest=False).indices
    ids = ids.sort().values
    best, order = scores.gather(1, ids).sort(descending=True, stable=True)
    return best, ids.gather(1, order).where(best > -torch.inf, -1)


def row_chunks(rows: int, pois: int) -> list[slice]:
    """So few rows at a time that their scores for every POI can be held. No rows give one empty chunk."""
    step = max(1, _TILE_SCORES // pois)
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


def scan_scores(
    score: Callable[[slice], Tensor],
    shape: tuple[int, int],
    exclude: Tensor | None = None,
    k: int = 0,
    logsumexp: bool = False,
    targets: Tensor | None = None,
    thresholds: Tensor | None = None,
    offered: Tensor | None = None,
) -> Scan:
    """`scan_catalogue` for any scores of `shape` [R, P], which `score` makes a few rows at a time."""
    found = []
    for rows in row_chunks(*shape):
        scores = score(rows)
        threshold = None if thresholds is None else thresholds[rows, None]
        if targets is not None:
            threshold = scores.gather(1, targets[rows, None])
        if exclude is not None:
            ids = exclude[rows]
            hidden = scores.new_full(ids.shape, torch.inf).masked_fill_(ids >= 0, -torch.inf)
            scores.scatter_reduce_(1, ids.clamp(min=0), hidden, "amin")
        allowed = (
            scores if offered is None else scores.where(offered[rows] if len(offered) > 1 else offered, -torch.inf)
        )
        best = _best(allowed, k) if k else (scores[:, :0].clone(), scores[:, :0].long())
        total = scores.logsumexp(1) if logsumexp else scores.new_empty(0)
        counts = scores.new_empty(0, dtype=torch.int64) if threshold is None else (~(scores < threshold)).sum(1)
        found.append((*best, total, counts))
    return Scan(*map(torch.cat, zip(*found, strict=True)))


_scan = Operator("scan_catalogue", _scan_kernel, _buffers)
