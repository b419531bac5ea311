"""Heads: from a model's hidden states to a loss, and to the scores of every POI."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.data import signals
from fastpoi.data.pairs import distinct_keys, pair_keys, renumber, split_keys
from fastpoi.data.sequences import Sequences
from fastpoi.nn.batch import Batch, as_tensors, integers, pack, to_device, trajectory_of
from fastpoi.nn.candidates import CandidateSampler
from fastpoi.nn.catalogue import CatalogueScorer
from fastpoi.nn.embedding import CELL_LEVELS, POIEmbedding, as_array, cell
from fastpoi.nn.functional import linear, row_sums
from fastpoi.nn.losses import BinaryCrossEntropyLoss, ImportanceWeightedLoss, SampledSoftmaxLoss
from fastpoi.nn.returns import ReturnHead
from fastpoi.nn.scores import NO_KEYS, Catalogue, Scores
from fastpoi.ops.operator import uncompiled
from fastpoi.ops.trajectory import Trajectory

Times = Tensor | int | None
_BLOCK = 16  # check-ins of one sequence that ask together, and so share their keys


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

    prior: Tensor | None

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
        self.register_buffer("prior", None, persistent=False)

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
        catalogue: Catalogue | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The best scores and POIs [B, k] after each sequence's last check-in; -inf and -1 where too few are left.

        `exclude` is [B, E] POIs, padded with -1. `catalogue` is a result of `catalogue()`, to share between calls.
        """
        if not isinstance(k, int | np.integer) or not 1 <= k <= self.embedding.pois:
            raise ValueError(f"k is {k!r}; pass a whole number from 1 to the {self.embedding.pois} POIs")
        scores, keys = self._scores(hidden, pois, trajectory, at, utc_offset_minutes, catalogue), NO_KEYS
        if exclude is not None:
            listed = self._listed("exclude", exclude, len(scores.query))
            keys = distinct_keys(np.nonzero(listed >= 0)[0], listed[listed >= 0])
        best, ids = map(scores.catalogue.tensor, scores.top(int(k), keys))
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

    def catalogue(self, offered: Any = None, joined: Tensor | None = None) -> Catalogue:
        """The POIs' vectors for the current weights. `offered` [P] marks those that `topk` may choose.

        `joined` has more columns for each row of the embedding's table.
        """
        if offered is not None and ((offered := as_array(offered)).dtype, offered.shape) != (
            bool,
            (self.embedding.pois,),
        ):
            raise ValueError(f"offered is {offered.dtype} {list(offered.shape)}; expected bool [{self.embedding.pois}]")
        return Catalogue(self.embedding, self.scorer, self.prior, offered, joined)

    def prepare(self, sequences: Sequences, generator: torch.Generator | None = None) -> Batch:
        """Arrays for `predict`, or with a generator for `loss`."""
        if generator is not None:
            return self._candidates(sequences, sequences.target >= 0, generator)
        return {"asking": sequences.asking} | ({"anchors": sequences.coords[sequences.asking]} if self.distance else {})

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
            bias = batch["unseen"] if self.prior is None else batch["unseen"] + self.prior
            weights = batch["counted"] * (batch["weights"][batch["asking"]] if "weights" in batch else 1)
            return self.scorer.cross_entropy(
                query, row_sums(table, rows), ids[:, 0], bias, batch.get("anchors"), weights=weights
            )
        if self.embedding.composed:
            table, rows = row_sums(table, rows), batch["candidate_index"]
        return self.compare(self.scorer(query, table, ids, self.prior, batch.get("anchors"), rows=rows), batch)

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


class NextPOIHead(CatalogueHead):
    """Turns any causal model's hidden states into a probability for every POI: msan-plus's head.

    A gate shares the probability between going back to one of the sequence's own POIs, which a ReturnHead chooses, and
    going somewhere new, which is a softmax over the others by vector, distance and popularity.

    `hidden` is [B, n, embed_dim], padded on either side as the trajectory's mask says, or packed. `pois` and `targets`
    have the trajectory's shape. `at` is the Unix time of the check-in to be predicted; pass it always or never. Without
    `utc_offset_minutes`, local time is the sun's at each POI.

    Args:
        coords, counts, categories: POIEmbedding's. `counts` is best each POI's number of visitors.
        features: add vectors of the hour and of the history so far to `hidden`. Leave them out if the model reads them.
        embedding: a POIEmbedding of those POIs to use, such as the one that makes the model's inputs.
        curve_gain, vector_gain: the defaults let one Adam at 1e-3 to 5e-3 train all parts at their own pace.
        options: CatalogueHead's `sampler`, `full_softmax` and `distance`.
    """

    def __init__(
        self,
        embed_dim: int,
        coords: Any,
        counts: Any,
        categories: Any = None,
        *,
        return_heads: int = 8,
        dropout: float = 0.1,
        features: bool = True,
        embedding: POIEmbedding | None = None,
        curve_gain: float = 4.0,
        vector_gain: float = 0.08,
        **options: Any,
    ) -> None:
        if embed_dim < 1 or return_heads < 1:
            raise ValueError(f"embed_dim is {embed_dim} and return_heads {return_heads}; both must be 1 or more")
        if embedding is None:
            embedding = POIEmbedding(embed_dim, coords, counts, categories, std=0.02 / vector_gain)
        super().__init__(embedding, curve_gain=curve_gain, vector_gain=vector_gain, **options)
        # The catalogue predicts first visits, whose rate is a POI's number of visitors.
        self.prior = torch.tensor(np.log(np.maximum(embedding.counts, 0.5), dtype=np.float32))
        rows = signals.TIME_SLOTS + signals.FEATURES * signals.FEATURE_BUCKETS
        self.features = nn.Parameter(torch.randn(rows, embed_dim) * 0.02) if features else None
        self.returns = ReturnHead(embed_dim, return_heads, signals.MATCHES, dropout=dropout, gain=curve_gain)

    def prepare(self, sequences: Sequences, generator: torch.Generator | None = None) -> Batch:
        codes = signals.match_codes(sequences, cell(self.embedding.tiles(sequences), CELL_LEVELS[0]))
        batch = {"trajectory": trajectory_of(sequences, sequences.time), "codes": codes}
        if sequences.next_time is not None:
            batch["query_trajectory"] = trajectory_of(sequences, sequences.next_time)
        if self.features is not None:
            history = signals.history_features(sequences, self.embedding.counts) + signals.TIME_SLOTS
            batch["head_features"] = np.hstack([signals.time_ids(sequences), history])
        if generator is None:
            return batch | super().prepare(sequences) | {"blocks": _blocks(sequences)}
        returning = sequences.returning()
        batch |= {"pois": sequences.poi, "returns": np.where(returning, sequences.target, -1)}
        return batch | self._candidates(sequences, (sequences.target >= 0) & ~returning, generator)

    def loss(self, hidden: Tensor, batch: Batch, table: Tensor, shift: Tensor | None = None) -> Tensor:
        hidden = self._with_features(hidden, batch)
        inputs = batch["trajectory"], batch["codes"], batch["pois"], batch["returns"], batch.get("query_trajectory")
        log_chances = self.returns(hidden, *inputs)
        log_chances = log_chances * batch["weights"] if "weights" in batch else log_chances
        return super().loss(hidden, batch, table, shift) - log_chances.where(batch["real"], 0).sum()

    def predict(
        self, hidden: Tensor, sequences: Sequences, batch: Batch, catalogue: Catalogue, shift: Tensor | None = None
    ) -> Scores:
        hidden = self._with_features(hidden, batch)
        scores = super().predict(hidden, sequences, batch, catalogue, shift)
        queries, n = batch["blocks"], max(sequences.max_length, 1)
        keys = queries[:, -1:] + torch.arange(1 - n, 1, device=queries.device)
        inputs = batch["trajectory"], batch["codes"], keys, batch.get("query_trajectory")
        chances, log_new = (x.float().cpu() for x in self.returns.predict(hidden, *inputs, queries=queries))

        # Add up the chances of each sequence's check-ins at one POI, which are numbered within the sequence.
        queries, sequence = as_array(queries), sequences.sequence
        visits, first, number = np.unique(pair_keys(sequence, sequences.poi), return_index=True, return_inverse=True)
        starts = np.searchsorted(split_keys(visits)[0], np.arange(len(sequences.user) + 1))
        index = torch.from_numpy((number - starts[sequence]).take(as_array(keys), mode="clip"))[:, None].expand_as(
            chances
        )
        summed = chances.new_zeros(*queries.shape, int(np.diff(starts).max(initial=0))).scatter_add_(2, index, chances)
        real = np.diff(queries, axis=1, prepend=-1) > 0
        asking = queries[real]
        own = starts[sequence[asking], None] + np.arange(summed.shape[2])
        visited = (own < starts[sequence[asking] + 1, None]) & (first.take(own, mode="clip") <= asking[:, None])
        scores.own = pair_keys(np.nonzero(visited)[0], split_keys(visits)[1][own[visited]])
        scores.own_scores = np.log(np.maximum(summed.numpy()[real][visited], np.float32(1e-37)))
        scores.attention, scores.log_new = chances[:, -1], log_new.numpy()[real]
        return scores

    def _with_features(self, hidden: Tensor, batch: Batch) -> Tensor:
        return hidden if self.features is None else hidden + row_sums(self.features, batch["head_features"])


def _blocks(sequences: Sequences) -> np.ndarray:
    """The asking check-ins [G, q], each row from one sequence, and padded with its last."""
    asking = sequences.asking
    sequence = sequences.sequence[asking]
    before = np.arange(len(asking)) - np.searchsorted(sequence, sequence)
    starts = np.flatnonzero(before % _BLOCK == 0)
    width = min(_BLOCK, before.max(initial=0) + 1)
    return asking[
        np.minimum(starts[:, None] + np.arange(width), np.append(starts[1:], len(asking))[: len(starts), None] - 1)
    ]
