"""From a model's prediction to the best POIs, or to a target's rank among all POIs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpoi.data.batches import Sequences
from fastpoi.models.base import Batch, Prediction, Recommender
from fastpoi.ops.catalogue import Scan
from fastpoi.ops.rows import row_sums


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch
    return tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), batch)


class _Asked(NamedTuple):
    """With a return head, `own` [B, n] is each window's distinct POIs, padded with -1, and `own_scores` the log of
    the chance of going back to each. Without one, n is 0."""

    prediction: Prediction
    anchors: Tensor | None
    own: np.ndarray
    own_scores: np.ndarray


class Ranker:
    """A model's catalogue, made once for its current weights. Calls change nothing, so threads may share it.

    With a return head a score is a log-probability: the head's for a POI in the window, else the chance of going
    somewhere new times a softmax over the other POIs. Without one it is the model's raw score.
    """

    @torch.no_grad()
    def __init__(self, model: Recommender) -> None:
        self.model, self.device, places = model, model.table.device, model.places
        self.table = places.fill_untrained(model.table)
        self.vectors = self.table[1 : 1 + places.pois]
        if places.composed:
            self.vectors = row_sums(self.table, self._tensor(places.parts).long())
        self.prior = None if model.prior is None else self._tensor(model.prior)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @torch.inference_mode()
    def predict(self, sequences: Sequences, explain: bool = False) -> Prediction:
        return self.model.predict(to_device(self.model.prepare(sequences), self.device), self.table, explain)

    def _ask(self, sequences: Sequences) -> _Asked:
        prediction, rows = self.predict(sequences), len(sequences.user)
        ends = sequences.offsets[1:]
        anchors = self._tensor(sequences.coords[ends - 1]) if self.model.config.distance_term else None
        if prediction.log_new is None or prediction.attention is None:
            return _Asked(prediction, anchors, np.zeros((rows, 0), np.int64), np.zeros((rows, 0)))
        known = np.flatnonzero(sequences.poi < len(self.vectors))
        sequence = sequences.sequence[known]
        chances = prediction.attention.cpu().numpy()[sequence, known - ends[sequence]]
        keys, inverse = np.unique(sequence << 32 | sequences.poi[known], return_inverse=True)
        log_chances = np.log(np.maximum(np.bincount(inverse, chances), 1e-37)).astype(np.float32)
        own = ragged(keys >> 32, keys & 0xFFFFFFFF, rows, -1)
        return _Asked(prediction, anchors, own, ragged(keys >> 32, log_chances, rows, -np.inf))

    def _scan(
        self, asked: _Asked, exclude: np.ndarray, k: int = 0, targets: np.ndarray | None = None
    ) -> tuple[Scan, np.ndarray]:
        """A pass over the catalogue, and what turns its scores into final ones."""
        query, log_new = asked.prediction.query, asked.prediction.log_new
        found = self.model.scorer.scan(
            query,
            self.vectors,
            self.prior,
            asked.anchors,
            self._tensor(exclude),
            k=k,
            logsumexp=log_new is not None,
            targets=None if targets is None else self._tensor(targets),
        )
        if log_new is None:
            return found, np.zeros(len(query))
        # The log-sum-exp is -inf for a user who has been everywhere.
        return found, (log_new - found.logsumexp.clamp(min=-1e30)).cpu().numpy()

    @torch.inference_mode()
    def top(self, sequences: Sequences, k: int, exclude: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Ids and scores [B, k], best first, with -1 where too few POIs are left.

        `exclude` [B, E], padded with -1, must hold all of the windows' own POIs.
        """
        asked = self._ask(sequences)
        found, shift = self._scan(asked, asked.own if exclude is None else exclude, k)
        ids, scores = found.ids.cpu().numpy(), found.scores.cpu().numpy() + shift[:, None]
        if exclude is not None or not asked.own.size:
            return ids, scores
        ids, scores = np.hstack([asked.own, ids]), np.hstack([asked.own_scores, scores])
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(ids, best, 1), np.take_along_axis(scores, best, 1)

    @torch.inference_mode()
    def ranks(self, sequences: Sequences, targets: np.ndarray) -> np.ndarray:
        """The rank [B] of each target POI, from 1. Ties, and NaN, count against it."""
        asked = self._ask(sequences)
        found, shift = self._scan(asked, asked.own, targets=targets)
        counts = found.counts.cpu().numpy().copy()
        if not asked.own.size:
            return counts
        query, anchors, scorer = asked.prediction.query, asked.anchors, self.model.scorer
        is_target = asked.own == targets[:, None]
        back = is_target.any(1)
        score = (
            scorer(query, self.vectors, self._tensor(targets[:, None]), self.prior, anchors)[:, 0].cpu().numpy() + shift
        )
        score[back] = asked.own_scores[is_target]
        # A return's bar in the catalogue needs the log-sum-exp, so those rows take a second pass.
        rows, bars = self._tensor(back), self._tensor((score - shift)[back])
        exclude = self._tensor(asked.own[back])
        again = scorer.scan(
            query[rows], self.vectors, self.prior, None if anchors is None else anchors[rows], exclude, bars=bars
        )
        counts[back] = again.counts.cpu().numpy()
        return np.minimum(counts + (~(asked.own_scores < score[:, None]) & (asked.own >= 0)).sum(1), len(self.vectors))


def ragged(row: np.ndarray, values: np.ndarray, rows: int, padding: float) -> np.ndarray:
    """`values`, sorted by `row`, as [rows, the most in one row]."""
    counts = np.bincount(row, minlength=rows)
    out = np.full((rows, counts.max(initial=0)), padding, values.dtype)
    out[np.arange(out.shape[1]) < counts[:, None]] = values
    return out
