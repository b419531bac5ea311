"""The scores of every POI after each of B sequences, which are never all held at once.

Lists of POIs for the sequences are sorted `pair_keys` of sequence and POI. A POI numbered from P up is not in the
catalogue, and only a return head can score it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpoi.data.pairs import find, pair_keys, ragged, split_keys
from fastpoi.nn.catalogue import CatalogueScorer
from fastpoi.ops.bias import distance_bias
from fastpoi.ops.catalogue import Compact, Distance, Scan, compact_table, scan_catalogue, scan_scores, score_catalogue
from fastpoi.ops.rows import row_scores

NO_KEYS = np.zeros(0, np.int64)
_COMPACT_VALUES = 1 << 23  # a larger table is not in the cache, so a few rows wait for memory


class Listed(NamedTuple):
    keys: np.ndarray = NO_KEYS
    values: np.ndarray = np.zeros(0, np.float32)


@dataclass
class Catalogue:
    """A head's POIs for its current weights. Threads may share it."""

    table: Tensor  # the embedding's, for the model's inputs
    vectors: Tensor  # [P, d]
    prior: Tensor | None
    scorer: CatalogueScorer

    @cached_property
    def compact(self) -> Compact | None:
        large = self.vectors.is_cpu and self.vectors.dtype == torch.float32 and self.vectors.numel() > _COMPACT_VALUES
        return compact_table(self.vectors) if large else None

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
    own: Listed = field(default_factory=Listed)  # with their final scores
    terms: Listed = field(default_factory=Listed)  # added to some other POIs' raw scores

    def top(
        self, k: int, exclude: np.ndarray = NO_KEYS, include: np.ndarray = NO_KEYS, offered: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and POIs [B, k], best first; -inf and -1 where too few are left.

        They are chosen from the POIs that `offered` [1 or B, P] marks and the keys `include`, less the keys `exclude`.
        None of these changes a score.
        """
        pois = len(self.catalogue.vectors)

        def is_offered(keys: np.ndarray) -> np.ndarray:
            row, poi = split_keys(keys)
            return (poi < pois) & (offered is None or offered[row % len(offered), np.minimum(poi, pois - 1)])

        # Those that the pass must not choose, or cannot, are scored on their own.
        others = np.append(exclude, include[~is_offered(include)])
        apart = self._apart(others[(find(self.own.keys, others) < 0) & (split_keys(others)[1] < pois)])
        mask, few = None if offered is None else self.catalogue.tensor(offered), len(self.query) < 8
        found, shift, (keys, scores) = self._pass(apart, k=min(k, pois), offered=mask, compact=few)
        chosen = (is_offered(keys) | (find(include, keys) >= 0)) & (find(exclude, keys) < 0)
        return self._merge(found, shift, Listed(keys[chosen], scores[chosen]), k)

    def of(self, candidates: np.ndarray) -> np.ndarray:
        """The scores of POIs [B, C]; -inf for a negative number."""
        _, shift, listed = self._pass(self._apart())
        scores = self._score(np.maximum(candidates, 0)) + shift[:, None]
        index = find(listed.keys, pair_keys(np.arange(len(self.query))[:, None], np.maximum(candidates, 0)))
        scores[index >= 0] = listed.values[index[index >= 0]]
        return np.where(candidates >= 0, scores, -np.inf)

    def dense(self) -> Tensor:
        """Every score [B, P]."""
        tensor, scores = self.catalogue.tensor, self._dense()
        scores[tuple(map(tensor, split_keys(self.terms.keys)))] += tensor(self.terms.values)
        if self.log_new is not None:
            own = tuple(map(tensor, split_keys(self.own.keys)))
            scores[own] = -torch.inf
            shift, own_scores = self._normalise(scores.logsumexp(1).cpu().numpy())
            scores += tensor(shift)[:, None]
            scores[own] = tensor(own_scores).to(scores.dtype)
        return scores

    def rank(self, targets: np.ndarray, k: int = 0, visited: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The rank [B] of each target POI, from 1, and the best POIs [B, k].

        Ties and NaN count against a target. The keys `visited` are left out; they include `own`, and no target.
        """
        tensor, rows, apart = self.catalogue.tensor, len(targets), self._apart()
        hidden = NO_KEYS if visited is None else np.sort(visited)
        found, shift, listed = self._pass(apart, hidden, k=k, targets=tensor(targets))
        counts, left_out = (
            found.counts.cpu().numpy().copy(),
            np.union1d(listed.keys, hidden) if len(hidden) else listed.keys,
        )
        listed = Listed(*(column[find(hidden, listed.keys) < 0] for column in listed))
        if len(listed.keys):
            index, score = (
                find(listed.keys, pair_keys(np.arange(rows), targets)),
                self._score(targets[:, None])[:, 0] + shift,
            )
            again, row = index >= 0, split_keys(listed.keys)[0]
            score[again] = listed.values[index[again]]
            # To compare a listed target with the catalogue takes the log-sum-exp, so those rows need a second pass.
            exclude, thresholds = self._padded(left_out)[again], (score - shift)[again]
            counts[again] = (
                self._scan(tensor(exclude), tensor(again), thresholds=tensor(thresholds)).counts.cpu().numpy()
            )
            counts += np.bincount(row[~(listed.values < score[row])], minlength=rows)
        best = self._merge(found, shift, listed, k)[1] if k else np.zeros((rows, 0), np.int64)
        return np.minimum(counts, len(self.catalogue.vectors)), best

    def _apart(self, others: np.ndarray = NO_KEYS) -> Listed:
        """The POIs that have a term, and the keys `others`, with their raw scores."""
        keys, terms = self.terms
        if len(others):
            keys = np.union1d(keys, others)
            terms = np.append(terms, np.float32(0))[find(self.terms.keys, keys)]
        if not len(keys):
            return Listed()
        pois = self._padded(keys)
        return Listed(keys, self._score(np.maximum(pois, 0))[pois >= 0] + terms)

    def _pass(self, apart: Listed, hidden: np.ndarray = NO_KEYS, **wanted: Any) -> tuple[Scan, np.ndarray, Listed]:
        """A scan of all other POIs; what turns a raw score into a final one [B]; and the listed POIs' final scores."""
        keys, row = np.append(self.own.keys, apart.keys), split_keys(apart.keys)[0]
        order = np.argsort(keys, kind="stable")
        exclude = self._padded(np.union1d(keys, hidden) if len(hidden) else keys[order])
        found = self._scan(self.catalogue.tensor(exclude), None, logsumexp=self.log_new is not None, **wanted)
        total = None if self.log_new is None else found.logsumexp.cpu().numpy()
        if total is not None and len(row):
            top = np.maximum(total, apart.values.max()).astype(np.float64)
            with np.errstate(divide="ignore"):
                sums = np.exp(total - top) + np.bincount(row, np.exp(apart.values - top[row]), len(total))
                total = (top + np.log(sums)).astype(np.float32)
        shift, own_scores = self._normalise(total)
        return found, shift, Listed(keys[order], np.append(own_scores, apart.values + shift[row])[order])

    def _padded(self, keys: np.ndarray) -> np.ndarray:
        """[B, any] the catalogue's POIs among `keys`, padded with -1."""
        row, poi = split_keys(keys)
        return ragged(row, np.where(poi < len(self.catalogue.vectors), poi, -1), len(self.query), -1)

    def _merge(self, found: Scan, shift: np.ndarray, listed: Listed, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The best `k` among those of a scan and the `listed` ones."""
        rows, (row, poi), scanned = (
            len(self.query),
            split_keys(listed.keys),
            found.scores.cpu().numpy() + shift[:, None],
        )
        contending = ~(listed.values < scanned[row, -1]) if scanned.shape[1] == k else slice(None)
        row, spare = row[contending], (rows, k - scanned.shape[1])
        ids = np.hstack([ragged(row, poi[contending], rows, -1), found.ids.cpu().numpy(), np.full(spare, -1)])
        scores = np.hstack(
            [ragged(row, listed.values[contending], rows, -np.inf), scanned, np.full(spare, -np.inf, np.float32)]
        )
        best = np.arange(rows)[:, None], np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return scores[best], ids[best]

    def _normalise(self, total: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """From the log-sum-exp of the new POIs: what turns a raw score into a final one, and the own POIs' scores."""
        if self.log_new is None or total is None:
            return np.zeros(len(self.query), np.float32), self.own.values
        nowhere_new, row = total == -np.inf, split_keys(self.own.keys)[0]
        shift = np.where(nowhere_new, 0, self.log_new - total)
        if not nowhere_new.any():
            return shift, self.own.values
        back = np.log(np.bincount(row, np.exp(self.own.values.astype(np.float64)))).astype(np.float32)
        return shift, self.own.values - (back * nowhere_new)[row]

    @cached_property
    def _distance(self) -> Distance | None:
        return self.catalogue.scorer.distance(self.anchors, self.query.shape[:1])

    def _scan(self, exclude: Tensor, rows: Tensor | None, compact: bool = False, **wanted: Any) -> Scan:
        catalogue, query, distance = self.catalogue, self.query, self._distance
        if rows is not None:
            query, distance = query[rows], distance and (distance[0], distance[1][:, rows], distance[2])
        table = catalogue.vectors, catalogue.prior, distance, exclude
        return scan_catalogue(query, *table, compact=catalogue.compact if compact else None, **wanted)

    def _dense(self) -> Tensor:
        return score_catalogue(self.query.float(), self.catalogue.vectors.float(), self.catalogue.prior, self._distance)

    def _score(self, pois: np.ndarray) -> np.ndarray:
        """The raw scores of POIs [B, C], without their terms."""
        catalogue, ids = self.catalogue, self.catalogue.tensor(pois)
        scores = row_scores(self.query, catalogue.vectors, ids).float()
        if catalogue.prior is not None:
            scores += catalogue.prior.take(ids)
        if (distance := self._distance) is not None:
            points = distance[2].index_select(1, ids.flatten()).view(3, *ids.shape)
            scores += distance_bias(distance[0], distance[1][..., None], points)[:, 0]
        return scores.cpu().numpy()


@dataclass
class DenseScores(Scores):
    """Raw scores that are not inner products. `score(rows, vectors, pois)` gives those of a few rows."""

    score: Callable[[slice, Tensor, Tensor | None], Tensor] = field(kw_only=True)

    def _scan(self, exclude: Tensor, rows: Tensor | None, compact: bool = False, **wanted: Any) -> Scan:
        assert rows is None  # only listed targets take a second pass
        vectors = self.catalogue.vectors
        return scan_scores(
            lambda own: self.score(own, vectors, None), (len(self.query), len(vectors)), exclude, **wanted
        )

    def _dense(self) -> Tensor:
        return self.score(slice(None), self.catalogue.vectors, None)

    def _score(self, pois: np.ndarray) -> np.ndarray:
        distinct, index = map(self.catalogue.tensor, np.unique(pois, return_inverse=True))
        scores = self.score(slice(None), self.catalogue.vectors[distinct], distinct)
        return scores.gather(1, index.view(pois.shape)).float().cpu().numpy()
