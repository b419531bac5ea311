"""Layers of attention over a history, with curves of time and distance."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi import Curve, Curves, Trajectory, relation_bias
from fastpoi.config import ModelSettings
from fastpoi.data.corpus import Corpus
from fastpoi.data.geometry import distance_km
from fastpoi.errors import InputError
from fastpoi.nn import IntervalEncoderLayer, RelationBias
from fastpoi.settings import setting


@dataclass(frozen=True, kw_only=True)
class LayerSettings(ModelSettings):
    heads: int = setting(1, 1, 32)
    layers: int = setting(1, 1, 32)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % self.heads:
            raise InputError(f"dim is {self.dim}; it must be a multiple of heads, {self.heads}")


@dataclass(frozen=True, kw_only=True)
class AttentionSettings(LayerSettings):
    knots: int = setting(16, 0, 16)  # of the curves; 2 is MSAN's form, and 0 leaves them out

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.knots == 1:
            raise InputError("knots is 1; a curve needs 2 to 16, and 0 leaves the curves out")


def encoder_layer(config: AttentionSettings, with_distance: bool) -> IntervalEncoderLayer:
    """Equations 4 to 7. With two knots the curves are IntervalBounds'; with more, each layer has its own."""
    knots = 0 if config.knots == 2 else config.knots
    # Fewer knots keep the reach of sixteen.
    stretch = (2**15 - 1) / (2 ** max(config.knots, 2) - 1)
    relation = RelationBias(config.heads, knots, 900 * stretch, knots * with_distance, 0.05 * stretch, cumulative=True)
    return IntervalEncoderLayer(
        config.dim, config.heads, config.dim, config.dropout, norm_first=True, relation=relation
    )


class IntervalBounds(nn.Module):
    """MSAN's STIE (equation 1): a vector for the least and for the greatest interval, of time and of distance.

    Attention adds the sum of the interpolated vector, so each pair of vectors is a 2-knot curve.
    """

    def __init__(self, dim: int, corpus: Corpus, context: int) -> None:
        super().__init__()
        self.bounds = nn.Parameter(torch.zeros(2, 1, 2, dim))
        self.longest_seconds, self.farthest_km = _largest_intervals(corpus.training, context)

    def forward(self, with_distance: bool) -> Curves:
        time, distance = self.bounds.sum(-1) * self.bounds.shape[-1] ** -0.5
        return Curves(Curve(time, self.longest_seconds), Curve(distance, self.farthest_km) if with_distance else None)


def _largest_intervals(corpus: Corpus, context: int) -> tuple[float, float]:
    """The longest time that a training window can span, and the distance across the training POIs."""
    stop = np.repeat(corpus.train_stop, np.diff(corpus.user_offsets))
    last = np.minimum(np.arange(len(stop)) + context, stop) - 1
    seconds = (corpus.time[last] - corpus.time)[np.arange(len(stop)) < stop].max(initial=1)
    coords = corpus.poi_coords[corpus.poi_counts > 0]
    edge = coords[distance_km(coords, coords[0]).argmax()]
    return float(seconds), max(float(distance_km(coords, edge).max()), 0.001)


class AttentionEncoder(nn.Module):
    """MSAN's STAM (equations 4 to 7): causal layers that know the intervals between check-ins."""

    def __init__(self, config: AttentionSettings, corpus: Corpus) -> None:
        super().__init__()
        self.intervals = IntervalBounds(config.dim, corpus, config.context) if config.knots == 2 else None
        self.layers = nn.ModuleList(encoder_layer(config, with_distance=True) for _ in range(config.layers))

    def shared_curves(self, with_distance: bool = True) -> Curves | None:
        return None if self.intervals is None else self.intervals(with_distance)

    def forward(self, x: Tensor, trajectory: Trajectory) -> Tensor:
        curves = self.shared_curves()
        for layer in self.layers:
            x = layer(x, trajectory, curves=curves)
        return x

    def last_attention(self, x: Tensor, trajectory: Trajectory) -> Tensor:
        """The last layer's weights [1, n] for the last check-in of one packed sequence, averaged over the heads."""
        (*others, last), curves = self.layers, self.shared_curves()
        for layer in others:
            x = layer(x, trajectory, curves=curves)
        assert isinstance(last, IntervalEncoderLayer)
        q, k, _ = last.self_attn.project(x, norm=last.norm1)
        keys = torch.arange(len(x), device=x.device)[None]
        own = curves or last.self_attn.relation.curves()
        bias = (
            0
            if own.time is None
            else relation_bias(trajectory.take(keys), *own, trajectory.take(keys[:, -1:]))[0, :, 0]
        )
        return (torch.einsum("hd,nhd->hn", q[-1], k) * q.shape[-1] ** -0.5 + bias).softmax(-1).mean(0, keepdim=True)
