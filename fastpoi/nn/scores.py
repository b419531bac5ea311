"""The scores of every POI after each of B sequences, which are never all held at once.

Lists of POIs for the sequences are sorted `pair_keys` of sequence and POI. A POI numbered from P up is not in the
catalogue, and only a return head can score it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpoi.data.pairs import find, pair_keys, ragged, split_keys
from fastpoi.nn.catalogue import CatalogueScorer
from fastpoi.nn.embedding import POIEmbedding
from fastpoi.ops.catalogue import Scan, scan_catalogue, scan_scores, score_catalogue
from fastpoi.ops.curves import Curve

NO_KEYS = np.zeros(0, np.int64)


class _Part(NamedTuple):
    pois: np.ndarray | None  # in order; None for all
    vectors: Tensor
    prior: Tensor | None
    points: Tensor


class Catalogue:
    """A head's POIs for its current weights. Threads may share it.

    `offered` [P] marks the POIs that a list may hold. The others are kept apart, so that one pass still finds both
    the best that are offered and the log-sum-exp of all.
    """

    @torch.no_grad()
    def __init__(
        self,
        embedding: POIEmbedding,
        scorer: CatalogueScorer,
        prior: Tensor | None,
        offered: np.ndarray | None = None,
        joined: Tensor | None = None,
    ) -> None:
        self.embedding, self.scorer, self.prior, self.table = embedding, scorer, prior, embedding.filled()
        self._scored = self.table if joined is None else torch.cat([self.table, joined], 1)
        self.offered = np.ones(embedding.pois, bool) if offered is None else offered
        halves = [None] if self.offered.all() else [np.flatnonzero(self.offered), np.flatnonzero(~self.offered)]
        self.parts = [self._part(pois) for pois in halves]

    def _part(self, pois: np.ndarray | None) -> _Part:
        index = slice(None) if pois is None else self.tensor(pois)
        points = self.scorer.points.view(torch.float32)
        prior = None if self.prior is None else self.prior[index]
        return _Part(pois, self.vectors(pois), prior, points[:, index] if points.numel() else points)

    def vectors(self, pois: np.ndarray | None) -> Tensor:
        return self.embedding.vectors(self._scored, pois)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.table.device)


@dataclass
class Scores:
    """With a return head a score is a log-probability: the head's for one of the sequence's own POIs, and otherwise
    that of going somewhere new plus a log-softmax over the other POIs. Without one it is the catalogue's raw score.
    """

    catalogue: Catalogue
    query: Tensor  # [B, d]
    anchors: Tensor | None  # [B, 2]
    attention: Tensor | None = None  # with one question to each sequence, [B, n] the chance of going back to each
    log_new: np.ndarray | None = None  # [B]
    own: np.ndarray = field(default_factory=NO_KEYS.copy)  # keys
    own_scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    def top(
        self, k: int, exclude: np.ndarray = NO_KEYS, include: np.ndarray = NO_KEYS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and POIs [B, k], best first; -inf and -1 where too few are left.

        They are chosen from the offered POIs and the keys `include`, less the keys `exclude`, which changes no score.
        """
        offered = self.catalogue.offered
        added = include[~offered.take(split_keys(include)[1], mode="clip")]
        # Those that the pass must not choose, or cannot, are scored on their own.
        apart = np.union1d(exclude, added) if len(exclude) and len(added) else np.append(exclude, added)
        apart = apart[(find(self.own, apart) < 0) & (split_keys(apart)[1] < len(offered))]
        keys, raw = np.append(self.own, apart), self._raw(apart)
        order = np.argsort(keys, kind="stable")
        found, total = self._scan(keys[order], k)
        np.logaddexp.at(total, split_keys(apart)[0], raw)
        shift, own_scores = self._normalise(total)

        scores = np.append(own_scores, raw + shift[split_keys(apart)[0]])[order]
        poi = split_keys(keys := keys[order])[1]
        chosen = (offered.take(poi, mode="clip") & (poi < len(offered))) | (find(include, keys) >= 0)
        chosen &= find(exclude, keys) < 0
        return self._merge(found, shift, keys[chosen], scores[chosen], k)

    def _merge(
        self, found: Scan, shift: np.ndarray, keys: np.ndarray, scores: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best `k` among those of a pass, and the `keys` with their `scores`."""
        rows, (row, poi) = len(self.query), split_keys(keys)
        ids, pois = found.ids.cpu().numpy(), self.catalogue.parts[0].pois
        ids = ids if pois is None else np.where(ids >= 0, pois[ids], -1)
        ids = np.hstack([ragged(row, poi, rows, -1), ids, np.full((rows, k - ids.shape[1]), -1)])
        listed = ragged(row, scores, rows, -np.inf), found.scores.cpu().numpy() + shift[:, None]
        scores = np.hstack([*listed, np.full((rows, k - listed[1].shape[1]), -np.inf, np.float32)])
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(scores, best, 1), np.take_along_axis(ids, best, 1)

    def of(self, candidates: np.ndarray) -> np.ndarray:
        """The scores of POIs [B, C]; -inf for a negative number."""
        keys = pair_keys(np.arange(len(self.query))[:, None], np.maximum(candidates, 0))
        shift, own_scores = self._normalise(None if self.log_new is None else self._scan(self.own)[1])
        scores, own = self._score(np.maximum(candidates, 0)) + shift[:, None], find(self.own, keys)
        scores[own >= 0] = own_scores[own[own >= 0]]
        return np.where(candidates >= 0, scores, -np.inf)

    def dense(self) -> Tensor:
        """Every score [B, P], for a catalogue that offers all."""
        (part,), tensor = self.catalogue.parts, self.catalogue.tensor
        scores = score_catalogue(self.query.float(), part.vectors.float(), part.prior, self._distance(part))
        if self.log_new is not None:
            own = tuple(map(tensor, split_keys(self.own)))
            scores[own] = -torch.inf
            shift, own_scores = self._normalise(scores.logsumexp(1).cpu().numpy())
            scores += tensor(shift)[:, None]
            scores[own] = tensor(own_scores).to(scores.dtype)
        return scores

    def rank(self, targets: np.ndarray, k: int = 0, visited: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The rank [B] of each target POI, from 1, and the best POIs [B, k], in a catalogue that offers all.

        Ties and NaN count against a target. The keys `visited` are left out; they include `own`, and no target.
        """
        (part,), tensor, rows = self.catalogue.parts, self.catalogue.tensor, len(targets)
        found, total = self._scan(self.own if visited is None else visited, k, tensor(targets))
        counts = found.counts.cpu().numpy().copy()
        if self.log_new is None or visited is not None:
            return counts, found.ids.cpu().numpy()
        (shift, own_scores), own = self._normalise(total), find(self.own, pair_keys(np.arange(rows), targets))
        back, (row, poi) = own >= 0, split_keys(self.own)
        score = np.where(back, own_scores[own], self._score(targets[:, None])[:, 0] + shift)
        # To compare a return with the catalogue takes the log-sum-exp, so those rows need a second pass.
        again, exclude, thresholds = (
            tensor(back),
            tensor(ragged(row, poi, rows, -1)[back]),
            tensor((score - shift)[back]),
        )
        arguments = self.query[again], part.vectors, part.prior, self._distance(part, again), exclude
        counts[back] = scan_catalogue(*arguments, thresholds=thresholds).counts.cpu().numpy()
        counts += np.bincount(row[~(own_scores < score[row])], minlength=rows)
        if not k:
            return np.minimum(counts, len(part.vectors)), found.ids.cpu().numpy()
        contending = ~(own_scores < (found.scores[:, -1].cpu().numpy() + shift)[row])
        return np.minimum(counts, len(part.vectors)), self._merge(
            found, shift, self.own[contending], own_scores[contending], k
        )[1]

    def _distance(self, part: _Part, rows: Tensor | slice = slice(None)) -> tuple[Curve, Tensor, Tensor] | None:
        distance = self.catalogue.scorer.distance(self.anchors, self.query.shape[:1])
        return None if distance is None else (distance[0], distance[1][:, rows], part.points)

    def _scan(self, hidden: np.ndarray, k: int = 0, targets: Tensor | None = None) -> tuple[Scan, np.ndarray]:
        """A pass over the offered POIs, and if needed the log-sum-exp [B] of all, without the keys `hidden`."""
        rows, (row, poi), normalised = len(self.query), split_keys(hidden), self.log_new is not None
        nothing = self.query.new_zeros(rows, 0, dtype=torch.float32)
        found, total = Scan(nothing, nothing.long(), nothing, nothing), np.full(rows, -np.inf, np.float32)
        for number, part in enumerate(self.catalogue.parts[: 1 + normalised]):
            if not len(part.vectors):
                continue
            index = np.where(poi < len(part.vectors), poi, -1) if part.pois is None else find(part.pois, poi)
            exclude = self.catalogue.tensor(ragged(row[index >= 0], index[index >= 0], rows, -1))
            scan = self._reduce(
                part, exclude, k=0 if number else min(k, len(part.vectors)), logsumexp=normalised, targets=targets
            )
            found = found if number else scan
            total = np.logaddexp(total, scan.logsumexp.cpu().numpy()) if normalised else total
        return found, total

    def _reduce(self, part: _Part, exclude: Tensor, **wanted: Any) -> Scan:
        return scan_catalogue(self.query, part.vectors, part.prior, self._distance(part), exclude, **wanted)

    def _normalise(self, total: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """From the log-sum-exp of the new POIs: what turns a raw score into a final one, and the own POIs' scores."""
        if self.log_new is None or total is None:
            return np.zeros(len(self.query), np.float32), self.own_scores
        nowhere_new, row = total == -np.inf, split_keys(self.own)[0]
        shift = np.where(nowhere_new, 0, self.log_new - total)
        if not nowhere_new.any():
            return shift, self.own_scores
        back = np.log(np.bincount(row, np.exp(self.own_scores.astype(np.float64)))).astype(np.float32)
        return shift, self.own_scores - (back * nowhere_new)[row]

    def _score(self, pois: np.ndarray) -> np.ndarray:
        """The raw scores of POIs [B, C]."""
        catalogue, (distinct, index) = self.catalogue, np.unique(pois, return_inverse=True)
        vectors, rows = (
            catalogue.vectors(distinct),
            catalogue.tensor(index.reshape(pois.shape)),
        )
        scores = catalogue.scorer(self.query, vectors, catalogue.tensor(pois), catalogue.prior, self.anchors, rows=rows)
        return scores.float().cpu().numpy()

    def _raw(self, keys: np.ndarray) -> np.ndarray:
        if not len(keys):
            return np.zeros(0, np.float32)
        pois = ragged(*split_keys(keys), len(self.query), -1)
        return self._score(np.maximum(pois, 0))[pois >= 0]


@dataclass
class DenseScores(Scores):
    """Raw scores that are not inner products. `score(rows, vectors, pois)` gives those of a few rows."""

    score: Callable[[slice, Tensor, Tensor | None], Tensor] = field(kw_only=True)

    def dense(self) -> Tensor:
        return self.score(slice(None), self.catalogue.parts[0].vectors, None)

    def _reduce(self, part: _Part, exclude: Tensor, **wanted: Any) -> Scan:
        pois, shape = (
            None if part.pois is None else self.catalogue.tensor(part.pois),
            (len(self.query), len(part.vectors)),
        )
        return scan_scores(lambda rows: self.score(rows, part.vectors, pois), shape, exclude, **wanted)

    def _score(self, pois: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(pois, return_inverse=True)
        scores = self.score(slice(None), self.catalogue.vectors(distinct), self.catalogue.tensor(distinct))
        return np.take_along_axis(scores.float().cpu().numpy(), index.reshape(pois.shape), 1)
