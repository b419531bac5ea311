"""A head: from a model's hidden states to a loss, and to the scores of every POI."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.data.pairs import distinct_keys, renumber
from fastpoi.data.sequences import Sequences
from fastpoi.nn.batch import Batch, as_tensors, integers, pack, to_device
from fastpoi.nn.candidates import CandidateSampler
from fastpoi.nn.catalogue import CatalogueScorer
from fastpoi.nn.embedding import POIEmbedding, as_array
from fastpoi.nn.functional import linear, row_sums
from fastpoi.nn.losses import BinaryCrossEntropyLoss, ImportanceWeightedLoss, SampledSoftmaxLoss
from fastpoi.nn.scores import NO_KEYS, Catalogue, Scores
from fastpoi.ops.operator import uncompiled
from fastpoi.ops.trajectory import Trajectory

Times = Tensor | int | None


class CatalogueHead(nn.Module):
    """Scores a POI by its vector's inner product with the hidden state, and learns from sampled negatives.

    Its calls are NextPOIHead's. A trainer may split them in two: `prepare` needs no weight, and so can run ahead on
    the CPU, and `loss` or `predict` then needs only the rows of the table that the batch names.

    Args:
        sampler: by default 16 negatives, by popularity and by distance from the current POI.
        criterion: one of fastpoi's losses, with reduction="none"; by default sampled softmax.
        full_softmax: learn from the exact softmax over all POIs that training has seen, with no sampler or criterion.
        distance: add a learned curve of the distance from the current POI.
        project: pass the hidden state through a layer norm and a linear layer.
        curve_gain, vector_gain: the curves, and the POIs' vectors, are so many times their parameters.
    """

    def __init__(
        self,
        embedding: POIEmbedding,
        *,
        sampler: CandidateSampler | None = None,
        criterion: nn.Module | None = None,
        full_softmax: bool = False,
        distance: bool = True,
        project: bool = True,
        curve_gain: float = 1.0,
        vector_gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.embedding, self.embed_dim, self.vector_gain = embedding, embedding.weight.shape[1], vector_gain
        self.sampler = CandidateSampler(embedding.coords, embedding.counts) if sampler is None else sampler
        self.criterion = SampledSoftmaxLoss("none") if criterion is None else criterion
        self.full_softmax, self.distance = full_softmax, distance and embedding.has_coords
        self.scorer = CatalogueScorer(embedding.coords.copy() if self.distance else None, gain=curve_gain)
        self.norm = nn.LayerNorm(self.embed_dim) if project else None
        self.output = nn.Linear(self.embed_dim, self.embed_dim) if project else None

    def forward(
        self,
        hidden: Tensor,
        pois: Tensor,
        trajectory: Trajectory,
        targets: Tensor,
        *,
        at: Times = None,
        utc_offset_minutes: Times = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The mean loss over the real slots whose target is not negative, each times its entry of `weights`."""
        _, batch = self._open(hidden, pois, trajectory, targets, at, utc_offset_minutes)
        if weights is not None:
            if weights.shape != trajectory.shape:
                raise ValueError(f"weights has shape {list(weights.shape)}; expected {list(trajectory.shape)}")
            batch["weights"] = weights.flatten()[batch["kept"]]
        return self.loss(self._packed(hidden, batch), batch, self.embedding.weight) / batch["real"].sum().clamp(min=1)

    @uncompiled
    @torch.no_grad()
    def topk(
        self,
        hidden: Tensor,
        pois: Tensor,
        trajectory: Trajectory,
        k: int,
        *,
        at: Times = None,
        utc_offset_minutes: Times = None,
        exclude: Tensor | None = None,
        offered: Any = None,
        catalogue: Catalogue | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The best scores and POIs [B, k] after each sequence's last check-in; -inf and -1 where too few are left.

        `exclude` is [B, E] POIs, padded with -1. `offered` is bool [P] or [B, P], true for those that may be chosen.
        `catalogue` is a result of `catalogue()`, to share between calls.
        """
        if not isinstance(k, int | np.integer) or not 1 <= k <= self.embedding.pois:
            raise ValueError(f"k is {k!r}; pass a whole number from 1 to the {self.embedding.pois} POIs")
        scores, keys = self._scores(hidden, pois, trajectory, at, utc_offset_minutes, catalogue), NO_KEYS
        if exclude is not None:
            listed = self._listed("exclude", exclude, len(scores.query))
            keys = distinct_keys(np.nonzero(listed >= 0)[0], listed[listed >= 0])
        offered = None if offered is None else np.atleast_2d(as_array(offered))
        best, ids = map(scores.catalogue.tensor, scores.top(int(k), keys, offered=offered))
        return best, ids

    @uncompiled
    @torch.no_grad()
    def log_prob(
        self,
        hidden: Tensor,
        pois: Tensor,
        trajectory: Trajectory,
        candidates: Tensor | None = None,
        *,
        at: Times = None,
        utc_offset_minutes: Times = None,
    ) -> Tensor:
        """The scores of `candidates` [B, C], by default of all POIs, after each sequence's last check-in."""
        scores = self._scores(hidden, pois, trajectory, at, utc_offset_minutes, None)
        if candidates is None:
            return scores.dense()
        return scores.catalogue.tensor(scores.of(self._listed("candidates", candidates, len(scores.query))))

    @torch.no_grad()
    def catalogue(self, joined: Tensor | None = None) -> Catalogue:
        """The POIs' vectors for the current weights. `joined` has more columns for each of the table's rows."""
        table = self.embedding.filled()
        vectors = self.embedding.vectors(table if joined is None else torch.cat([table, joined], 1))
        return Catalogue(table, vectors, self._bias(), self.scorer)

    def prepare(self, sequences: Sequences, generator: torch.Generator | None = None) -> Batch:
        """Arrays for `predict`, or with a generator for `loss`."""
        if generator is not None:
            return self._candidates(sequences, sequences.target >= 0, generator)
        anchors = sequences.coords[sequences.asking] if sequences.here is None else sequences.here
        return {"asking": sequences.asking} | ({"anchors": anchors} if self.distance else {})

    def bounds(self, checkins: int) -> dict[str, int]:
        """The most rows of each of a training batch's arrays whose length depends on the data."""
        bounds = dict.fromkeys(("asking", "candidates", "log_weights", "counted", "anchors"), checkins)
        if self.full_softmax:
            return bounds
        if not self.embedding.composed:
            return bounds | {"candidate_rows": checkins}
        distinct = min(self.embedding.pois, 1 + checkins * (1 + self.sampler.num_negatives))
        return bounds | {"candidate_index": checkins, "candidate_rows": distinct}

    def loss(self, hidden: Tensor, batch: Batch, table: Tensor, shift: Tensor | None = None) -> Tensor:
        """The sum over the targets, for packed `hidden` [T, d]. `shift` [T, d] is added to the query."""
        query, ids, rows = self._query(hidden, batch, shift), batch["candidates"], batch["candidate_rows"]
        if self.full_softmax:
            bias = batch["unseen"] if (bias := self._bias()) is None else batch["unseen"] + bias
            weights = batch["counted"] * (batch["weights"][batch["asking"]] if "weights" in batch else 1)
            return self.scorer.cross_entropy(
                query, row_sums(table, rows), ids[:, 0], bias, batch.get("anchors"), weights=weights
            )
        if self.embedding.composed:
            table, rows = row_sums(table, rows), batch["candidate_index"]
        scores = self.scorer(query, table, ids, None, batch.get("anchors"), rows=rows)
        return self.compare(self._with_terms(scores, hidden, batch), batch)

    def _with_terms(self, scores: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """The sampled candidates' scores, with what a subclass adds to them."""
        return scores

    def _bias(self) -> Tensor | None:
        """What a subclass adds to the score of each POI."""
        return None

    def compare(self, scores: Tensor, batch: Batch) -> Tensor:
        """That sum, from any `scores` of the batch's "candidates": each target, and then its negatives."""
        ids, log_weights = batch["candidates"], batch["log_weights"]
        correction: tuple[Tensor, ...] = ()
        if isinstance(self.criterion, SampledSoftmaxLoss):
            correction = log_weights[:, 0], log_weights[:, 1:], ids[:, 1:] == ids[:, :1]
        elif isinstance(self.criterion, ImportanceWeightedLoss):
            correction = (log_weights[:, 1:],)
        elif isinstance(self.criterion, BinaryCrossEntropyLoss):
            # The odds of one positive among k negatives. Without them the first epochs only push all scores down.
            scores = scores - math.log(ids.shape[1] - 1)
        positive, negatives = scores.split([1, ids.shape[1] - 1], 1)
        losses = self.criterion(positive.squeeze(1), negatives, *correction, mask=batch["counted"])
        return (losses * batch["weights"][batch["asking"]] if "weights" in batch else losses).sum()

    def predict(
        self, hidden: Tensor, sequences: Sequences, batch: Batch, catalogue: Catalogue, shift: Tensor | None = None
    ) -> Scores:
        return Scores(catalogue, self._query(hidden, batch, shift), batch.get("anchors"))

    def _candidates(self, sequences: Sequences, wanted: np.ndarray, generator: torch.Generator) -> Batch:
        asking = np.flatnonzero(wanted)
        batch, targets = {"asking": asking, "real": sequences.target >= 0}, sequences.target[asking]
        if self.distance:
            batch["anchors"] = sequences.coords[asking]
        if self.full_softmax:
            unseen = np.where(self.embedding.trained, 0, -np.inf).astype(np.float32)
            unseen[targets] = 0
            every = {"unseen": unseen, "candidate_rows": self.embedding.parts.astype(np.int64)}
            return batch | every | {"candidates": targets[:, None], "counted": np.ones(len(asking), bool)}
        users = sequences.user[sequences.sequence[asking]]
        ids, log_weights, counted = self.sampler.draw(sequences.poi[asking], targets, users, generator)
        batch |= {"candidates": ids, "log_weights": log_weights, "counted": counted}
        if not self.embedding.composed:
            return batch | {"candidate_rows": ids + 1}
        distinct, (index,) = renumber(self.embedding.pois, ids)
        return batch | {
            "candidate_index": index,
            "candidate_rows": self.embedding.parts.take(distinct, 0).astype(np.int64),
        }

    def _query(self, hidden: Tensor, batch: Batch, shift: Tensor | None) -> Tensor:
        asking = batch["asking"][:, None]
        query, shift = row_sums(hidden, asking), None if shift is None else row_sums(shift, asking)
        if self.output is not None:
            query = linear(query, self.output, norm=self.norm, residual=shift)
        elif shift is not None:
            query = query + shift
        return query if self.vector_gain == 1 else query * self.vector_gain

    @uncompiled
    def _open(
        self, hidden: Tensor, pois: Tensor, trajectory: Trajectory, targets: Tensor | None, at: Times, offsets: Times
    ) -> tuple[Sequences, Batch]:
        sequences, kept = pack(self.embedding, pois, trajectory, targets, at, offsets)
        shape, device = (*trajectory.shape, self.embed_dim), self.embedding.weight.device
        if hidden.shape != shape or hidden.device != device:
            raise ValueError(f"hidden is {list(hidden.shape)} on {hidden.device}; expected {list(shape)} on {device}")
        batch = self.prepare(sequences, None if targets is None else torch.default_generator)
        return sequences, to_device(as_tensors(batch | {"kept": kept}), device)

    def _packed(self, hidden: Tensor, batch: Batch) -> Tensor:
        return row_sums(hidden.flatten(0, -2), batch["kept"][:, None]).to(self.embedding.weight.dtype)

    def _scores(
        self,
        hidden: Tensor,
        pois: Tensor,
        trajectory: Trajectory,
        at: Times,
        offsets: Times,
        catalogue: Catalogue | None,
    ) -> Scores:
        sequences, batch = self._open(hidden, pois, trajectory, None, at, offsets)
        with torch.autocast(hidden.device.type, enabled=False):
            return self.predict(self._packed(hidden, batch), sequences, batch, catalogue or self.catalogue())

    def _listed(self, name: str, given: Tensor, rows: int) -> np.ndarray:
        listed = integers(name, given)
        if listed.ndim != 2 or len(listed) != rows or (listed >= self.embedding.pois).any():
            raise ValueError(
                f"{name} has shape {list(listed.shape)}; expected [{rows}, any] POIs below {self.embedding.pois}"
            )
        return listed
