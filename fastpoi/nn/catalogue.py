"""Scores of POIs: a few sampled ones, or all of them for the exact loss and for ranking."""

from typing import Any

import torch
from torch import Tensor, nn

from fastpoi.nn.bias import RelationBias
from fastpoi.ops.bias import distance_bias
from fastpoi.ops.catalogue import Distance, scan_catalogue
from fastpoi.ops.cross_entropy import cross_entropy
from fastpoi.ops.rows import row_scores
from fastpoi.ops.trajectory import Trajectory, X, Z, require_degrees, unit_vectors


def as_points(coords: Any) -> Tensor:
    """[P, 2] degrees as unit vectors [3, P]: float32 bits in int32, which a module's `.half()` leaves alone."""
    places = torch.as_tensor(coords, dtype=torch.float64)
    if places.dim() != 2 or places.shape[1] != 2:
        raise ValueError(f"coords has shape {list(places.shape)}; expected [P, 2]")
    require_degrees(places)
    return unit_vectors(places).float().view(torch.int32)


class CatalogueScorer(nn.Module):
    """score[r, p] = query[r] . table[p] + bias[p] + distance(km(anchors[r], POI p)).

    The caller owns `table` [P, d] and `bias` [P]. With `coords` [P, 2] this module learns the distance curve, and
    every call needs `anchors`: the degrees [..., 2] that each query measures from, usually its last check-in's.
    `exclude` is [R, E] POI ids, padded with -1. Ranking works in tiles, and has no gradient.
    """

    points: Tensor

    def __init__(
        self, coords: Any = None, distance_knots: int = 16, distance_unit_km: float = 0.05, *, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.register_buffer("points", as_points(torch.zeros(0, 2) if coords is None else coords), persistent=False)
        knots = 0 if coords is None else distance_knots
        self.relation = RelationBias(
            1,
            0,
            distance_knots=knots,
            distance_unit_km=distance_unit_km,
            device=self.points.device,
            gain=gain,
            cumulative=True,
        )

    def forward(
        self,
        query: Tensor,
        table: Tensor,
        ids: Tensor,
        bias: Tensor | None = None,
        anchors: Tensor | None = None,
        *,
        rows: Tensor | None = None,
    ) -> Tensor:
        """The scores of POIs `ids` [..., k] for `query` [..., d], with gradients.

        With `rows`, shaped like `ids`, `table` need hold only those POIs' vectors, at those rows.
        """
        scores = row_scores(query, table, ids if rows is None else rows)
        if rows is None and bias is not None and bias.shape != table.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)}; the table calls for {list(table.shape[:1])}")
        if rows is None and anchors is not None and self.points.shape[1] not in (0, table.shape[0]):
            raise ValueError(f"table has {table.shape[0]} rows, but coords placed {self.points.shape[1]} POIs")
        # Not bias[ids], whose gradient torch's threads add up in any order.
        scores = scores if bias is None else scores + bias.gather(0, ids.flatten()).view(ids.shape)
        if (distance := self.distance(anchors, ids.shape[:-1])) is None:
            return scores
        curve, origins, points = distance
        chosen = points.index_select(1, ids.flatten()).view(3, origins.shape[1], ids.shape[-1])
        return scores + distance_bias(curve, origins[..., None], chosen).view(ids.shape)

    def cross_entropy(
        self,
        query: Tensor,
        table: Tensor,
        targets: Tensor,
        bias: Tensor | None = None,
        anchors: Tensor | None = None,
        *,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The mean of the exact softmax loss over all POIs, for `query` [..., d] and `targets` [...].

        A target of -1 is ignored, whatever its query and anchor hold. A bias of -inf leaves a POI out.
        With `weights` [...], which get no gradient, it is the weighted sum.
        """
        if not isinstance(targets, Tensor) or targets.dtype != torch.int64:
            raise TypeError(f"targets is {getattr(targets, 'dtype', type(targets).__name__)}; pass an int64 tensor")
        for name, given in (("targets", targets), ("weights", weights)):
            if given is not None and (
                query.dim() < 1 or (given.shape, given.device) != (query.shape[:-1], query.device)
            ):
                raise ValueError(
                    f"{name} is {list(given.shape)} on {given.device}; "
                    f"query calls for {list(query.shape[:-1])} on {query.device}"
                )
        eager = query.is_cpu and not torch.compiler.is_compiling()  # elsewhere no size may depend on values
        if eager and weights is None and targets.dim() == 1 and len(targets) and targets.min().item() >= 0:
            shares = query.new_full(
                targets.shape, 1 / len(targets), dtype=torch.promote_types(query.dtype, torch.float)
            )
            return cross_entropy(query, table, targets, shares, bias, self.distance(anchors, targets.shape))
        real = targets != -1
        if anchors is not None and anchors.shape == (*targets.shape, 2):
            anchors = anchors.where(real[..., None], 0)
        distance, real, targets = self.distance(anchors, targets.shape), real.flatten(), targets.flatten()
        query = query.reshape(real.shape[0], query.shape[-1])
        weights = real.double() / real.sum().clamp(min=1) if weights is None else weights.flatten().where(real, 0)
        if not eager:
            spare = 0 if bias is None else bias.argmax()  # a POI that is not left out
            query, targets = query.where(real[:, None], 0), targets.where(real, spare)
        elif not real.all():
            distance = None if distance is None else (distance[0], distance[1][:, real], distance[2])
            query, targets, weights = query[real], targets[real], weights[real]
        return cross_entropy(query, table, targets, weights, bias, distance)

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
        found = scan_catalogue(query, table, bias, self.distance(anchors, query.shape[:1]), exclude, k=k)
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
        distance = self.distance(anchors, query.shape[:1])
        counts = scan_catalogue(query, table, bias, distance, exclude, targets=targets).counts
        return counts if exclude is None else counts.masked_fill((exclude == targets[:, None]).any(1), len(table))

    def distance(self, anchors: Tensor | None, shape: torch.Size) -> Distance | None:
        """The curve, and the anchors and POIs as unit vectors [3, R] and [3, P]; None without a curve."""
        curve = self.relation(dense=False).distance if self.points.shape[1] else None
        if (curve is None) != (anchors is None):
            raise ValueError("anchors goes with coords: pass both, to the call and to the constructor, or neither")
        if curve is None or anchors is None:
            return None
        if anchors.shape != (*shape, 2):
            raise ValueError(f"anchors has shape {list(anchors.shape)}; expected {[*shape, 2]} degrees")
        places = anchors.reshape(-1, 1, 2)
        own = Trajectory(places.new_zeros(places.shape[:2], dtype=torch.int64), places).planes[X : Z + 1, :, 0]
        return curve, own, self.points.view(torch.float32)
