"""Scores of every POI, reduced tile by tile, so that memory does not grow with rows times POIs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpoi import _C
from fastpoi.ops.backend import choose_backend
from fastpoi.ops.cpu import view
from fastpoi.ops.curves import Curve, arc_km, check_curve, interpolate
from fastpoi.ops.operator import operator
from fastpoi.ops.trajectory import require

MAX_POIS = 2**31 - 1
_TILE_SCORES = 1 << 23


class Scan(NamedTuple):
    """What one pass over the catalogue found for each of R rows. A part that was not asked for has no elements."""

    scores: Tensor  # [R, k], best first; -inf where too few POIs are left
    ids: Tensor  # [R, k]; -1 there. The lower id wins a tie
    logsumexp: Tensor  # [R]
    counts: Tensor  # [R]: POIs that do not score below the row's bar, or below its target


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
    bars: Tensor | None = None,
) -> Scan:
    """Reduce score[r, p] = query[r] . table[p] + bias[p] + curve(km(anchors[r], points[p])). It has no gradient.

    Args:
        query, table, bias: [R, d], [P, d] and [P].
        distance: a one-row curve, with anchors [3, R] and points [3, P] as unit vectors.
        exclude: [R, E] ids that score -inf for a row, padded with -1.
        targets, bars: [R] ids or scores to count against; at most one of them.
    """
    if query.dim() != 2 or table.dim() != 2 or query.shape[1] != table.shape[1] or not query.shape[1]:
        raise ValueError(f"query is {list(query.shape)} and table {list(table.shape)}; expected [R, d] and [P, d]")
    rows, pois = query.shape[0], table.shape[0]
    if not 1 <= pois <= MAX_POIS or not 0 <= k <= pois:
        raise ValueError(f"k is {k} for {pois} POIs; there must be 1 to 2**31 - 1 POIs, and no fewer than k")
    if targets is not None and bars is not None:
        raise ValueError("targets and bars are both given; pass one")
    curve, anchors, points = (None, None, None) if distance is None else distance
    if curve is not None:
        check_curve("distance", curve, table.device)
    for name, given, expected, is_ids in (
        ("query", query, query.shape, False),
        ("table", table, table.shape, False),
        ("bias", bias, (pois,), False),
        ("anchors", anchors, (3, rows), False),
        ("points", points, (3, pois), False),
        ("bars", bars, (rows,), False),
        ("targets", targets, (rows,), True),
        ("exclude", exclude, None if exclude is None else (rows, *exclude.shape[-1:]), True),
    ):
        if given is not None and (given.shape != expected or given.device != table.device):
            raise ValueError(f"{name} is {list(given.shape)} on {given.device}; expected {expected} on {table.device}")
        if given is not None and not (given.dtype == torch.int64 if is_ids else given.is_floating_point()):
            raise TypeError(f"{name} is {given.dtype}; pass {'int64' if is_ids else 'a floating-point dtype'}")
    wide = torch.promote_types(torch.promote_types(query.dtype, table.dtype), torch.float32)
    values, unit = (None, 1.0) if curve is None else (curve.values[:1], float(curve.unit))
    floats = [None if x is None else x.detach().to(wide) for x in (query, table, bias, anchors, points, values, bars)]
    return Scan(*_scan(*floats, exclude, targets, unit, k, logsumexp))


def _buffers(query: Tensor, *rest: Any) -> list[Tensor]:
    bars, _, targets, _, k, logsumexp = rest[-6:]
    rows, counting = query.shape[0], targets is not None or bars is not None
    return [
        query.new_empty(rows, k),
        query.new_empty(rows, k, dtype=torch.int64),
        query.new_empty(rows if logsumexp else 0),
        query.new_empty(rows if counting else 0, dtype=torch.int64),
    ]


def _scan_kernel(*arguments: Any) -> list[Tensor]:
    *operands, bars, exclude, targets, unit, _, _ = arguments
    query, table = operands[:2]
    for name, ids, least in (("exclude", exclude, -1), ("targets", targets, 0)):
        if ids is not None:
            require((ids >= least) & (ids < len(table)), f"{name} has an id outside {least} to {len(table) - 1}")
    results = _buffers(*arguments)
    if choose_backend("auto", query.device, query.dtype) == "cpp":
        inputs = (*(view(x) for x in operands), unit, view(exclude), view(targets), view(bars))
        _C.scan_catalogue(*inputs, *(x.numpy() if x.numel() else None for x in results), torch.get_num_threads())
    else:
        with torch.autocast(query.device.type, enabled=False):
            _reference(_tiles(unit, *operands), Scan(*results), bars, exclude, targets)
    return results


def _tiles(
    unit: float,
    query: Tensor,
    table: Tensor,
    bias: Any = None,
    anchors: Any = None,
    points: Any = None,
    curve: Any = None,
) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, with their scores for every POI."""
    step = max(1, _TILE_SCORES // len(table))
    for start in range(0, len(query), step):
        rows = slice(start, start + step)
        scores = query[rows] @ table.T if bias is None else torch.addmm(bias, query[rows], table.T)
        if curve is not None:
            scores += interpolate(Curve(curve, unit), arc_km(anchors[:, rows, None], points[:, None]))[0]
        yield rows, scores


def _reference(
    tiles: Iterator[tuple[slice, Tensor]], out: Scan, bars: Any, exclude: Tensor | None, targets: Tensor | None
) -> None:
    k = out.ids.shape[1]
    for rows, scores in tiles:
        bar = (
            scores.gather(1, targets[rows, None]) if targets is not None else None if bars is None else bars[rows, None]
        )
        if exclude is not None:
            hidden = torch.zeros_like(exclude[rows], dtype=scores.dtype).masked_fill_(exclude[rows] >= 0, -torch.inf)
            scores.scatter_add_(1, exclude[rows].clamp(min=0), hidden)
        if k:
            best, ids = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).sort(descending=True, stable=True)
            out.scores[rows], out.ids[rows] = best[:, :k], ids[:, :k].where(best[:, :k] > -torch.inf, -1)
        if out.logsumexp.numel():
            out.logsumexp[rows] = scores.logsumexp(1)
        if bar is not None:
            out.counts[rows] = (~(scores < bar)).sum(1)


_scan = operator(
    "scan_catalogue",
    _scan_kernel,
    _buffers,
    "(Tensor query, Tensor table, Tensor? bias, Tensor? anchors, Tensor? points, Tensor? curve, Tensor? bars, "
    "Tensor? exclude, Tensor? targets, float unit, SymInt k, bool logsumexp) -> Tensor[]",
)
