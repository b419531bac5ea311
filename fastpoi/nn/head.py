"""The head that predicts returns and new places."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.data import signals
from fastpoi.data.pairs import pair_keys, split_keys
from fastpoi.data.sequences import Sequences
from fastpoi.nn.batch import Batch, query_trajectory_of, trajectory_of
from fastpoi.nn.catalogue_head import CatalogueHead
from fastpoi.nn.crowd import Crowd, CrowdTerm
from fastpoi.nn.embedding import CELL_LEVELS, POIEmbedding, as_array, cell
from fastpoi.nn.functional import row_sums
from fastpoi.nn.returns import ReturnHead
from fastpoi.nn.scores import Catalogue, Listed, Scores

_BLOCK = 16  # check-ins of one sequence that ask together, and so share their keys


class NextPOIHead(CatalogueHead):
    """Turns any causal model's hidden states into a probability for every POI: msan-plus's head.

    A gate shares the probability between going back to one of the sequence's own POIs, which a ReturnHead chooses, and
    going somewhere new, which is a softmax over the others by vector, distance and popularity.

    `hidden` is [B, n, embed_dim], padded on either side as the trajectory's mask says, or packed. `pois` and `targets`
    have the trajectory's shape. `at` is the Unix time of the check-in to be predicted; pass it always or never, unless
    `sometimes_timed`. Without `utc_offset_minutes`, local time is the sun's at each POI.

    Args:
        coords, counts, categories: POIEmbedding's. `counts` is best each POI's number of visitors.
        checkins: the training check-ins' users, POIs and Unix times, [N] each. With them, a new POI's score also says
            where other users went from here, and where similar users go.
        features: add vectors of the hour and of the history so far to `hidden`. Leave them out if the model reads them.
        sometimes_timed: `at` may be given in some calls and not in others, so each kind gets a ReturnHead of its own.
        embedding: a POIEmbedding of those POIs to use, such as the one that makes the model's inputs.
        curve_gain, vector_gain: the defaults let one Adam at 1e-3 to 5e-3 train all parts at their own pace.
        options: CatalogueHead's `sampler`, `full_softmax` and `distance`.
    """

    prior: Tensor

    def __init__(
        self,
        embed_dim: int,
        coords: Any,
        counts: Any,
        categories: Any = None,
        *,
        checkins: tuple[Any, Any, Any] | None = None,
        return_heads: int = 8,
        dropout: float = 0.1,
        features: bool = True,
        sometimes_timed: bool = False,
        embedding: POIEmbedding | None = None,
        curve_gain: float = 4.0,
        vector_gain: float = 0.08,
        **options: Any,
    ) -> None:
        if embed_dim < 1 or return_heads < 1:
            raise ValueError(f"embed_dim is {embed_dim} and return_heads {return_heads}; both must be 1 or more")
        if checkins is not None and options.get("full_softmax"):
            raise ValueError("what `checkins` adds is learned from sampled negatives; leave it out, or full_softmax")
        if embedding is None:
            embedding = POIEmbedding(
                embed_dim, coords, counts, categories, own_rows=checkins is None, std=0.02 / vector_gain
            )
        super().__init__(embedding, curve_gain=curve_gain, vector_gain=vector_gain, **options)
        # The catalogue predicts first visits, whose rate is a POI's number of visitors.
        counts, unseen = embedding.counts, 0.5
        if checkins is not None:  # however many POIs have no visit, they share about what those with one visitor have
            unseen = min(unseen, (np.count_nonzero(counts == 1) + 1) / (np.count_nonzero(counts == 0) + 1))
        self.register_buffer(
            "prior",
            torch.tensor(np.log(np.where(counts > 0, np.maximum(counts, 0.5), unseen), dtype=np.float32)),
            persistent=False,
        )
        rows = signals.TIME_SLOTS + signals.FEATURES * signals.FEATURE_BUCKETS
        self.features = nn.Parameter(torch.randn(rows, embed_dim) * 0.02) if features else None
        self.returns = ReturnHead(embed_dim, return_heads, signals.MATCHES, dropout=dropout, gain=curve_gain)
        self.timed_returns = copy.deepcopy(self.returns) if sometimes_timed else None
        self.crowd = None if checkins is None else Crowd(embedding, *checkins)
        self.crowd_term = None if checkins is None else CrowdTerm(embed_dim, curve_gain)
        with torch.no_grad():
            if (distance := self.scorer.relation.distance) is not None:
                distance[0, 2:10] = -0.6 / curve_gain  # about 1 / km, from 50 m to 25 km

    def prepare(self, sequences: Sequences, generator: torch.Generator | None = None) -> Batch:
        codes = signals.match_codes(sequences, cell(self.embedding.tiles(sequences), CELL_LEVELS[0]))
        batch: Batch = {
            "trajectory": trajectory_of(sequences, sequences.time),
            "codes": codes,
            "timed": sequences.next_time is not None,
        }
        if sequences.is_asked_elsewhere:
            batch["query_trajectory"] = query_trajectory_of(sequences)
        if self.features is not None:
            history = signals.history_features(sequences, self.embedding.counts) + signals.TIME_SLOTS
            batch["head_features"] = np.hstack([signals.time_ids(sequences), history])
        if generator is None:
            if self.crowd is not None:
                batch["listed"], batch["crowd"] = self.crowd.listed(sequences)
            return batch | super().prepare(sequences) | {"blocks": _blocks(sequences)}
        returning = sequences.returning()
        batch |= {"pois": sequences.poi, "returns": np.where(returning, sequences.target, -1)}
        batch |= self._candidates(sequences, (sequences.target >= 0) & ~returning, generator)
        if self.full_softmax:
            return batch
        asking, ids = batch["asking"], batch["candidates"]
        # As in prediction, a sequence's own POIs are no rivals of a new one, whose visitors are all other people.
        batch["log_weights"][sequences.has_visited(asking[:, None], ids)] = np.inf
        batch["priors"] = np.log(np.maximum(self.embedding.counts[ids] - (ids == ids[:, :1]), 0.5), dtype=np.float32)
        return batch if self.crowd is None else batch | {"crowd": self.crowd.describe(sequences, asking, ids)}

    def bounds(self, checkins: int) -> dict[str, int]:
        return super().bounds(checkins) | dict.fromkeys(("priors", "crowd"), checkins)

    def loss(self, hidden: Tensor, batch: Batch, table: Tensor, shift: Tensor | None = None) -> Tensor:
        hidden = self._with_features(hidden, batch)
        inputs = batch["trajectory"], batch["codes"], batch["pois"], batch["returns"], batch.get("query_trajectory")
        log_chances = self._return_head(batch)(hidden, *inputs)
        log_chances = log_chances * batch["weights"] if "weights" in batch else log_chances
        return super().loss(hidden, batch, table, shift) - log_chances.where(batch["real"], 0).sum()

    def predict(
        self, hidden: Tensor, sequences: Sequences, batch: Batch, catalogue: Catalogue, shift: Tensor | None = None
    ) -> Scores:
        hidden = self._with_features(hidden, batch)
        scores = super().predict(hidden, sequences, batch, catalogue, shift)
        queries, n = batch["blocks"], max(sequences.max_length, 1)
        keys = queries[:, -1:] + torch.arange(1 - n, 1, device=queries.device)
        inputs = (
            batch["trajectory"],
            batch["codes"],
            keys if queries.shape[1] > 1 else None,
            batch.get("query_trajectory"),
        )
        chances, log_new = (x.float().cpu() for x in self._return_head(batch).predict(hidden, *inputs, queries=queries))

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
        own_keys = pair_keys(np.nonzero(visited)[0], split_keys(visits)[1][own[visited]])
        scores.own = Listed(own_keys, np.log(np.maximum(summed.numpy()[real][visited], np.float32(1e-37))))
        if self.crowd_term is not None:
            terms = self.crowd_term(hidden[batch["asking"]], batch["crowd"], batch["listed"] >> 32)
            scores.terms = Listed(as_array(batch["listed"]), as_array(terms.float()))
        scores.attention, scores.log_new = chances[:, -1], log_new.numpy()[real]
        return scores

    def _return_head(self, batch: Batch) -> ReturnHead:
        return self.returns if self.timed_returns is None or not batch["timed"] else self.timed_returns

    def _with_features(self, hidden: Tensor, batch: Batch) -> Tensor:
        return hidden if self.features is None else hidden + row_sums(self.features, batch["head_features"])

    def _bias(self) -> Tensor:
        return self.prior if self.crowd_term is None else self.prior * self.crowd_term.prior_weight

    def _with_terms(self, scores: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        if (term := self.crowd_term) is None:
            return scores + batch["priors"]
        return (
            scores
            + batch["priors"] * term.prior_weight
            + term(row_sums(hidden, batch["asking"][:, None]), batch["crowd"])
        )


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
