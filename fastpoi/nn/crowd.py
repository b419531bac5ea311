"""What other users' check-ins say of a place that is new to a sequence."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi import _C
from fastpoi.data.geometry import unit_vectors
from fastpoi.data.sequences import Sequences
from fastpoi.nn.embedding import POIEmbedding, as_array
from fastpoi.nn.functional import linear, row_sums

FEATURES, _WIDTH = 20, 32
_ROWS_AT_ONCE = 4096  # so that the hidden layer stays in the cache


class Crowd:
    """Counts over the training check-ins, which are indexed at their first use. csrc/crowd.h says what is counted.

    Args:
        users, pois, times: [N] integers, in any order; users are numbered from 0, and times are Unix seconds.
    """

    def __init__(self, embedding: POIEmbedding, users: Any, pois: Any, times: Any) -> None:
        users, pois, times = columns = [as_array(own) for own in (users, pois, times)]
        if any(own.dtype.kind not in "iu" or own.shape != users.shape for own in columns) or users.ndim != 1:
            raise ValueError("checkins must be three integer arrays of one length: users, POIs and Unix seconds")
        if len(users) and not (
            0 <= users.min() <= users.max() < 2**28 and 0 <= pois.min() <= pois.max() < embedding.pois
        ):
            raise ValueError(f"checkins has a user outside 0 to 2**28 - 1, or a POI outside 0 to {embedding.pois - 1}")
        if not ((users[1:] > users[:-1]) | ((users[1:] == users[:-1]) & (times[1:] >= times[:-1]))).all():
            order = np.lexsort((times, users))
            pois, times = pois[order], times[order]
        offsets, points = np.append(0, np.cumsum(np.bincount(users))), unit_vectors(embedding.coords)
        arrays = zip((offsets, pois, times, points, embedding.category), ("i8", "i4", "i8", "f4", "i4"), strict=True)
        self.arrays = [np.ascontiguousarray(own, kind) for own, kind in arrays]

    @cached_property
    def _native(self) -> _C.Crowd:
        offsets, pois, times, points, categories = self.arrays
        return _C.Crowd(offsets, pois, times, points, categories, torch.get_num_threads())

    def __getstate__(self) -> dict[str, Any]:
        return {"arrays": self.arrays}

    def describe(self, sequences: Sequences, asking: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """[Q, C, FEATURES] for the `candidates` [Q, C] of the check-ins `asking`; zero for one that is not listed."""
        out = np.empty((*candidates.shape, FEATURES), np.float32)
        self._native.describe(_asking(sequences, asking), candidates, out, torch.get_num_threads())
        return out

    def listed(self, sequences: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys of each asking check-in's listed POIs, and their features."""
        keys, features = self._native.list(_asking(sequences, sequences.asking), torch.get_num_threads())
        return keys, features.reshape(-1, FEATURES)


def _asking(sequences: Sequences, asking: np.ndarray) -> tuple[np.ndarray, ...]:
    columns = sequences.offsets, sequences.user, sequences.poi, sequences.time, sequences.category
    points = unit_vectors(sequences.coords).astype(np.float32)
    anchors = points[asking] if sequences.here is None else unit_vectors(sequences.here).astype(np.float32)
    return *(np.ascontiguousarray(own, np.int64) for own in columns), points, asking, anchors


class CrowdTerm(nn.Module):
    """A small network from a listed POI's features, and the query's hidden state, to a term of its score.

    `gain` is RelationBias's, for the module's own parameters.
    """

    def __init__(self, embed_dim: int, gain: float) -> None:
        super().__init__()
        self.gain, self.norm, self.context = gain, nn.LayerNorm(embed_dim), nn.Linear(embed_dim, _WIDTH, bias=False)
        # The last feature is 1 for a listed POI, and so serves as the bias.
        self.hidden = nn.Parameter(torch.empty(_WIDTH, FEATURES).uniform_(-1, 1) * FEATURES**-0.5 / gain)
        self.output, self.direct, self.prior = (nn.Parameter(torch.zeros(size)) for size in (_WIDTH, FEATURES, 1))
        with torch.no_grad():
            self.context.weight.mul_(0.1)

    @property
    def prior_weight(self) -> Tensor:
        return 1 + self.gain * self.prior

    def forward(self, hidden: Tensor, features: Tensor, rows: Tensor | None = None) -> Tensor:
        """Terms [Q, C] for `hidden` [Q, d] and `features` [Q, C, FEATURES]; or [N] for [N, FEATURES] and `rows`."""
        context = linear(hidden, self.context, norm=self.norm)
        if rows is None:
            return self._terms(features, context[:, None].expand(-1, features.shape[1], -1))
        if len(context) == 1:
            return self._terms(features, context)
        parts = zip(features.split(_ROWS_AT_ONCE), rows[:, None].split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([self._terms(own, row_sums(context, index)) for own, index in parts])

    def _terms(self, features: Tensor, context: Tensor) -> Tensor:
        mixed = (features @ (self.gain * self.hidden).T).add_(context).relu_()
        return (mixed @ self.output + features @ self.direct) * (self.gain * features[..., -1])
