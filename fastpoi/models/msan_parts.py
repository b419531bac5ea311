"""The boxes of MSAN's figure 3."""

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.models.base import Batch
from fastpoi.models.places import TILE_LEVEL
from fastpoi.models.signals import FEATURE_BUCKETS, FEATURES
from fastpoi.nn import GeographyEncoder, IntervalEncoderLayer, RelationBias
from fastpoi.ops.curves import Curve, Curves, arc_km
from fastpoi.ops.dense import dense
from fastpoi.ops.rows import row_sums
from fastpoi.ops.trajectory import Trajectory, unit_vectors


def encoder_layer(config: Config, with_distance: bool) -> IntervalEncoderLayer:
    """Equations 4 to 7. With two knots the curves are IntervalEncoder's; with more, each layer has its own."""
    knots = 0 if config.knots == 2 else config.knots
    # Fewer knots keep the reach of sixteen.
    stretch = (2**15 - 1) / (2**config.knots - 1)
    relation = RelationBias(config.heads, knots, 900 * stretch, knots * with_distance, 0.05 * stretch, cumulative=True)
    return IntervalEncoderLayer(
        config.dim, config.heads, config.dim, config.dropout, norm_first=True, relation=relation
    )


class IntervalEncoder(nn.Module):
    """STIE, equation 1: a vector for the least and for the greatest interval, of time and of distance.

    Attention adds the sum of the interpolated vector, so each pair of vectors is a 2-knot curve.
    """

    def __init__(self, dim: int, corpus: Corpus, context: int) -> None:
        super().__init__()
        self.bounds = nn.Parameter(torch.zeros(2, 1, 2, dim))
        self.longest_seconds, self.farthest_km = _largest_intervals(corpus, context)

    def forward(self, with_distance: bool) -> Curves:
        time, distance = self.bounds.sum(-1) * self.bounds.shape[-1] ** -0.5
        return Curves(Curve(time, self.longest_seconds), Curve(distance, self.farthest_km) if with_distance else None)


def _largest_intervals(corpus: Corpus, context: int) -> tuple[float, float]:
    """The longest time that a training window can span, and the distance across the training POIs."""
    stop = np.repeat(corpus.train_stop, np.diff(corpus.user_offsets))
    last = np.minimum(np.arange(len(stop)) + context, stop) - 1
    seconds = (corpus.time[last] - corpus.time)[np.arange(len(stop)) < stop].max(initial=1)
    points = unit_vectors(torch.tensor(corpus.poi_coords[corpus.poi_counts > 0]))
    edge = points[:, arc_km(points, points[:, :1]).argmax(), None]
    return float(seconds), max(float(arc_km(points, edge).max()), 0.001)


class SemanticEncoder(nn.Module):
    """HSE, equations 2 and 3: each check-in as its hour and its category, at one or two levels.

    The linear maps act on the small tables, before the look-up. Row 0 is "no category".
    """

    parent: Tensor

    def __init__(self, dim: int, parent: np.ndarray, levels: int) -> None:
        super().__init__()
        self.register_buffer("parent", torch.tensor(np.append(0, parent + 1), dtype=torch.int64), persistent=False)
        self.categories = nn.Parameter(torch.randn(len(parent) + 1, dim) * 0.1)
        self.parents = nn.Parameter(torch.randn(int(parent.max()) + 2, dim) * 0.1) if levels == 2 else None
        self.join = nn.Linear(2 * dim, dim) if levels == 2 else None
        self.time_map, self.category_map = nn.Linear(dim, dim), nn.Linear(dim, dim, bias=False)

    def forward(self, batch: Batch, times: Tensor) -> tuple[list[Tensor], Tensor]:
        """The input [T, d] of each level, and the subcategories' vectors."""
        tables: list[Tensor] = [self.categories]
        if self.parents is not None and self.join is not None:
            parents = row_sums(self.parents, self.parent[:, None])
            tables = [parents, self.join(torch.cat([self.categories, parents], 1))]
        hours, ids = self.time_map(times), torch.cat([batch["times"], batch["categories"] + times.shape[0]], 1)
        return [
            row_sums(torch.cat([hours, self.category_map(table)]).to(times.dtype), ids) for table in tables
        ], tables[-1]


class IntentionModule(nn.Module):
    """HIAM, equation 8: an encoder for each category level, their outputs added."""

    def __init__(self, config: Config, levels: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(encoder_layer(config, with_distance=False) for _ in range(levels))

    def forward(self, inputs: list[Tensor], trajectory: Trajectory, curves: Curves | None) -> Tensor:
        first, *others = (layer(x, trajectory, curves=curves) for layer, x in zip(self.layers, inputs, strict=True))
        return sum(others, first)


class SequenceEncoder(nn.Module):
    """STE, equation 11: each check-in as its hour, its POI and its place; in msan-plus, its history features too."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim, self.dropout = config.dim, config.dropout
        self.time_map, self.poi_map = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim)
        self.geography = GeographyEncoder(dim, TILE_LEVEL) if config.geography == "quadkey" else None
        self.features = (
            nn.Parameter(torch.randn(FEATURES * FEATURE_BUCKETS, dim) * 0.02) if config.history_features else None
        )

    def forward(self, batch: Batch, rows: Tensor, times: Tensor) -> Tensor:
        tables, ids = [self.time_map(times)], [batch["times"]]
        if self.features is not None:
            ids.append(batch["features"] + times.shape[0])
            tables.append(self.features)
        if self.geography is not None:
            ids.append(batch["tile_of"] + sum([table.shape[0] for table in tables]))
            # Scaled down: at full size the place soon drowns the POI's own vector, and fewer returns are found.
            tables.append(self.geography.encode(batch["tiles"]) / times.shape[1])
        rest = row_sums(torch.cat(tables).to(times.dtype), torch.cat(ids, 1))
        dropout_p = self.dropout if self.training else 0.0
        return dense(
            row_sums(rows, batch["poi_rows"]),
            self.poi_map.weight,
            self.poi_map.bias,
            dropout_p=dropout_p,
            residual=rest,
        )
