"""Scores of POIs: a few sampled ones for training, all of them for ranking."""

from typing import Any

import torch
from torch import Tensor, nn

from fastpoi.nn.bias import RelationBias
from fastpoi.ops.catalogue import Scan, scan_catalogue
from fastpoi.ops.curves import Curve, arc_km, interpolate
from fastpoi.ops.rows import row_scores
from fastpoi.ops.trajectory import Trajectory, X, Z, require_degrees, unit_vectors


class CatalogueScorer(nn.Module):
    """score[r, p] = query[r] . table[p] + bias[p] + distance(km(anchors[r], POI p)).

    The caller owns `table` [P, d] and `bias` [P]. With `coords` [P, 2] this module learns the distance curve, and
    every call needs `anchors`: the degrees [..., 2] that each query measures from, usually its last check-in's.
    `exclude` is [R, E] POI ids, padded with -1. Ranking works in tiles, and has no gradient.
    """

    points: Tensor

    def __init__(self, coords: Any = None, distance_knots: int = 16, distance_unit_km: float = 0.05) -> None:
        super().__init__()
        places = torch.zeros(0, 2) if coords is None else torch.as_tensor(coords, dtype=torch.float64)
        if places.dim() != 2 or places.shape[1] != 2:
            raise ValueError(f"coords has shape {list(places.shape)}; expected [P, 2]")
        require_degrees(places)
        knots = 0 if coords is None else distance_knots
        self.relation = RelationBias(
            1, 0, distance_knots=knots, distance_unit_km=distance_unit_km, device=places.device, cumulative=True
        )
        # Float32 bits in an integer buffer, which `.half()` leaves alone.
        self.register_buffer("points", unit_vectors(places).float().view(torch.int32), persistent=False)

    def forward(
        self, query: Tensor, table: Tensor, ids: Tensor, bias: Tensor | None = None, anchors: Tensor | None = None
    ) -> Tensor:
        """The scores of POIs `ids` [..., k] for `query` [..., d], with gradients."""
        scores = row_scores(query, table, ids)
        if bias is not None and bias.shape != table.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)}; the table calls for {list(table.shape[:1])}")
        if anchors is not None and self.points.shape[1] not in (0, table.shape[0]):
            raise ValueError(f"table has {table.shape[0]} rows, but coords placed {self.points.shape[1]} POIs")
        # Not bias[ids], whose gradient torch's threads add up in any order.
        scores = scores if bias is None else scores + bias.gather(0, ids.flatten()).view(ids.shape)
        return scores if (term := self.distance_term(anchors, ids)) is None else scores + term

    def distance_term(self, anchors: Tensor | None, ids: Tensor) -> Tensor | None:
        """The distance curve's part of the scores of `ids`, or None if there is no curve."""
        distance = self._distance(anchors, ids.shape[:-1])
        if distance is None:
            return None
        curve, own, points = distance
        return interpolate(curve, arc_km(own.view(3, *ids.shape[:-1], 1), points[:, ids]))[0]

    def scan(
        self,
        query: Tensor,
        table: Tensor,
        bias: Tensor | None = None,
        anchors: Tensor | None = None,
        exclude: Tensor | None = None,
        *,
        k: int = 0,
        logsumexp: bool = False,
        targets: Tensor | None = None,
        bars: Tensor | None = None,
    ) -> Scan:
        """Any of the top k, the log-sum-exp and the count at or above targets or bars, in one pass."""
        distance = self._distance(anchors, query.shape[:1])
        return scan_catalogue(
            query, table, bias, distance, exclude, k=k, logsumexp=logsumexp, targets=targets, bars=bars
        )

    def topk(
        self,
        query: Tensor,
        table: Tensor,
        k: int,
        bias: Tensor | None = None,
        anchors: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Scores and ids [R, k], best first; -inf and -1 where too few POIs are left."""
        found = self.scan(query, table, bias, anchors, exclude, k=k)
        return found.scores, found.ids

    def rank(
        self,
        query: Tensor,
        table: Tensor,
        targets: Tensor,
        bias: Tensor | None = None,
        anchors: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Tensor:
        """The rank [R] of each target, from 1. Ties count against it, and an excluded target comes last."""
        counts = self.scan(query, table, bias, anchors, exclude, targets=targets).counts
        return counts if exclude is None else counts.masked_fill((exclude == targets[:, None]).any(1), len(table))

    def _distance(self, anchors: Tensor | None, shape: torch.Size) -> tuple[Curve, Tensor, Tensor] | None:
        curve = self.relation.curves().distance
        if (curve is None) != (anchors is None):
            raise ValueError("anchors goes with coords: pass both, to the call and to the constructor, or neither")
        if curve is None or anchors is None:
            return None
        if anchors.shape != (*shape, 2):
            raise ValueError(f"anchors has shape {list(anchors.shape)}; expected {[*shape, 2]} degrees")
        places = anchors.reshape(-1, 1, 2)
        own = Trajectory(places.new_zeros(places.shape[:2], dtype=torch.int64), places).planes[X : Z + 1, :, 0]
        return curve, own, self.points.view(torch.float32)
