"""Scores of every POI, reduced tile by tile, so that memory does not grow with rows times POIs."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpoi.ops.backend import choose_backend, use_backend
from fastpoi.ops.bias import distance_bias
from fastpoi.ops.curves import Curve, check_curve
from fastpoi.ops.operator import Operator, launcher
from fastpoi.ops.trajectory import require

MAX_POIS = 2**31 - 1
_TILE_SCORES = 1 << 23


class Scan(NamedTuple):
    """What one pass over the catalogue found for each of R rows. A part that was not asked for has no elements."""

    scores: Tensor  # [R, k], best first; -inf where too few POIs are left
    ids: Tensor  # [R, k]; -1 there. The lower id wins a tie
    logsumexp: Tensor  # [R]
    counts: Tensor  # [R]: POIs that do not score below the row's threshold, or below its target


class Catalogue(NamedTuple):
    query: Tensor
    table: Tensor
    bias: Tensor | None
    anchors: Tensor | None
    points: Tensor | None
    curve: Tensor | None
    thresholds: Tensor | None
    exclude: Tensor | None
    targets: Tensor | None
    unit: float
    k: int
    logsumexp: bool
    backend: str


def scan_catalogue(
    query: Tensor,
    table: Tensor,
    bias: Tensor | None = None,
    distance: tuple[Curve, Tensor, Tensor] | None = None,
    exclude: Tensor | None = None,
    *,
    k: int = 0,
    logsumexp: bool = False,
    targets: Tensor | None = None,
    thresholds: Tensor | None = None,
) -> Scan:
    """Reduce score[r, p] = query[r] . table[p] + bias[p] + curve(km(anchors[r], points[p])). It has no gradient.

    Args:
        query, table, bias: [R, d], [P, d] and [P].
        distance: a one-row curve, with anchors [3, R] and points [3, P] as unit vectors.
        exclude: [R, E] ids that score -inf for a row, padded with -1.
        targets, thresholds: [R] ids or scores to count against; at most one of them.
    """
    if query.dim() != 2 or table.dim() != 2 or query.shape[1] != table.shape[1] or not query.shape[1]:
        raise ValueError(f"query is {list(query.shape)} and table {list(table.shape)}; expected [R, d] and [P, d]")
    rows, pois = query.shape[0], table.shape[0]
    if not 1 <= pois <= MAX_POIS or not 0 <= k <= pois:
        raise ValueError(f"k is {k} for {pois} POIs; there must be 1 to 2**31 - 1 POIs, and no fewer than k")
    if targets is not None and thresholds is not None:
        raise ValueError("targets and thresholds are both given; pass one")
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
    floats = [
        None if x is None else x.detach().to(wide) for x in (query, table, bias, anchors, points, values, thresholds)
    ]
    backend = choose_backend("auto", table.device, wide)
    return Scan(*_scan(Catalogue._make([*floats, exclude, targets, unit, k, logsumexp, backend])))


def _buffers(call: Catalogue) -> list[Tensor]:
    query, rows, counting = call.query, call.query.shape[0], call.targets is not None or call.thresholds is not None
    return [
        query.new_empty(rows, call.k),
        query.new_empty(rows, call.k, dtype=torch.int64),
        query.new_empty(rows if call.logsumexp else 0),
        query.new_empty(rows if counting else 0, dtype=torch.int64),
    ]


def _scan_kernel(call: Catalogue) -> list[Tensor]:
    pois = len(call.table)
    for name, ids, least in (("exclude", call.exclude, -1), ("targets", call.targets, 0)):
        if ids is not None:
            require((ids >= least) & (ids < pois), f"{name} has an id outside {least} to {pois - 1}")
    found = Scan(*_buffers(call))
    (_reference if call.backend == "reference" else launcher(call.backend, "catalogue", "scan_catalogue"))(call, found)
    return list(found)


def score_catalogue(
    query: Tensor, table: Tensor, bias: Tensor | None, distance: tuple[Curve, Tensor, Tensor] | None
) -> Tensor:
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


def _reference(call: Catalogue, found: Scan) -> None:
    """A few rows at a time, with their scores for every POI."""
    step = max(1, _TILE_SCORES // len(call.table))
    for rows in (slice(start, start + step) for start in range(0, len(call.query), step)):
        distance = None
        if call.curve is not None and call.anchors is not None and call.points is not None:
            distance = Curve(call.curve, call.unit), call.anchors[:, rows], call.points
        with use_backend("reference"):
            scores = score_catalogue(call.query[rows], call.table, call.bias, distance)
        threshold = None if call.thresholds is None else call.thresholds[rows, None]
        if call.targets is not None:
            threshold = scores.gather(1, call.targets[rows, None])
        if call.exclude is not None:
            ids = call.exclude[rows]
            hidden = torch.zeros_like(scores, dtype=torch.int32).scatter_add_(1, ids.clamp(min=0), (ids >= 0).int())
            scores.masked_fill_(hidden > 0, -torch.inf)
        if call.k:
            found.scores[rows], found.ids[rows] = _best(scores, call.k)
        if call.logsumexp:
            found.logsumexp[rows] = scores.logsumexp(1)
        if threshold is not None:
            found.counts[rows] = (~(scores < threshold)).sum(1)


_scan = Operator("scan_catalogue", _scan_kernel, _buffers)
