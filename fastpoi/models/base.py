"""What MSAN and Bi-LSTM-Attention share: the table of rows, the negatives, and the loss on the catalogue."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.batches import Sequences, pad_to_bucket, renumber
from fastpoi.data.corpus import Corpus
from fastpoi.models.negatives import Negatives
from fastpoi.models.places import Places
from fastpoi.models.signals import FEATURE_BUCKETS, WEEK_HOURS, gap_bucket, hour_of_week
from fastpoi.nn import BinaryCrossEntropyLoss, BPRLoss, BPRMaxLoss, CatalogueScorer, SampledSoftmaxLoss
from fastpoi.ops.curves import Curves
from fastpoi.ops.rows import row_scores, row_sums
from fastpoi.ops.trajectory import Trajectory

# Tensors and trajectories by name, made on the CPU. Names that end in "_rows" index the table.
Batch = dict[str, Any]


class Prediction(NamedTuple):
    """What a model says after each of B sequences. The n slots are its last check-ins, padded on the left."""

    query: Tensor  # [B, d], to be multiplied with the catalogue
    attention: Tensor | None = None  # [B, n]; with a return head, the chance of going back to each check-in
    log_new: Tensor | None = None  # [B] with a return head: the log-probability of going somewhere new
    intention: Tensor | None = None  # [B, C] scores of the next category


class Recommender(nn.Module):
    """A step works on the few rows of `table` that its batch names, so that nothing in it grows with the catalogue.

    `table` is therefore a buffer: the training loop hands in its rows, and updates them itself.
    """

    table: Tensor

    def __init__(self, config: Config, corpus: Corpus, composed: bool, extra_rows: int = 0) -> None:
        super().__init__()
        self.config, self.corpus = config, corpus
        self.places = Places(corpus, composed)
        # NumPy asks the system for huge pages, which makes reading scattered rows of a large table faster.
        self.register_buffer(
            "table", torch.from_numpy(np.empty((self.places.rows + extra_rows, config.dim), np.float32))
        )
        self.scorer = CatalogueScorer(corpus.poi_coords if config.distance_term else None)
        self.criterion = {
            "softmax": SampledSoftmaxLoss("sum"),
            "bce": BinaryCrossEntropyLoss("sum"),
            "bpr": BPRLoss("sum"),
            "bpr-max": BPRMaxLoss(config.bpr_regularization, "sum"),
        }[config.loss]
        # Beside a return head the catalogue predicts first visits, whose rate is a POI's number of visitors.
        self.prior = np.log(np.maximum(corpus.poi_users, 0.5), dtype=np.float32) if config.return_heads else None
        self.time_slots = WEEK_HOURS + config.target_time * (WEEK_HOURS + 24 + FEATURE_BUCKETS)
        self.notes: list[str] = []

    def reset_table(self) -> None:
        """Apart from the constructor, because a loaded model would only overwrite it."""
        self.table.normal_(std=0.02 if self.places.composed else 0.07)
        self.table[0] = 0

    @cached_property
    def negatives(self) -> Negatives:
        config, corpus = self.config, self.corpus
        return Negatives(
            corpus.poi_users if config.return_heads else corpus.poi_counts,
            corpus.poi_coords,
            (config.popularity_weight, config.power, config.decay_km),
            config.exclude,
            corpus.visits() if config.exclude == "visited" else None,
            corpus.users,
        )

    def describe(self, sequences: Sequences, generator: torch.Generator | None, fixed_sizes: bool) -> Batch:
        """The model's inputs as arrays; with a generator, those for training too."""
        raise NotImplementedError

    def losses(self, batch: Batch, rows: Tensor) -> dict[str, Tensor]:
        """Each task's loss, summed over the targets, and their weighted "total". `rows` is table[batch["rows"]]."""
        raise NotImplementedError

    def predict(self, batch: Batch, table: Tensor, explain: bool = False) -> Prediction:
        """With `explain`, also the attention and the intention."""
        raise NotImplementedError

    def learned_curves(self) -> dict[str, Curves]:
        """By the name of the part that uses them."""
        return {"catalogue": self.scorer.relation.curves()} if self.config.distance_term else {}

    def prepare(
        self, sequences: Sequences, generator: torch.Generator | None = None, fixed_sizes: bool = False
    ) -> Batch:
        """All the work that needs no weight. With a generator it makes a training batch."""
        batch = self.describe(sequences, generator, fixed_sizes)
        if generator is not None:
            names = [name for name in batch if name.endswith("_rows")]
            rows, local = renumber(len(self.table), *(batch[name] for name in names))
            batch |= {"rows": pad_to_bucket(rows) if fixed_sizes else rows, **dict(zip(names, local, strict=True))}
        return {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in batch.items()}

    def trajectory(self, sequences: Sequences, times: np.ndarray) -> Trajectory:
        seconds, coords, offsets = map(torch.from_numpy, (times, sequences.coords, sequences.offsets))
        return Trajectory.packed(seconds, coords, offsets, self.config.context)

    def time_ids(self, sequences: Sequences) -> np.ndarray:
        """[T, 1 or 4] numbers below `time_slots`: the hour of the week, and under target_time the next one's time."""
        columns = [hour_of_week(sequences.clock)]
        if self.config.target_time:
            hour, gap = hour_of_week(sequences.next_clock), gap_bucket(sequences.next_time - sequences.time)
            columns += [WEEK_HOURS + hour, 2 * WEEK_HOURS + hour % 24, 2 * WEEK_HOURS + 24 + gap]
        return np.stack(columns, 1)

    def poi_rows(self, sequences: Sequences, generator: torch.Generator | None) -> tuple[np.ndarray, np.ndarray]:
        """Places.of, with some POIs' own rows hidden in training."""
        parts, tiles = self.places.of(sequences)
        if generator is not None and self.config.poi_dropout:
            parts[torch.rand(len(parts), generator=generator).numpy() < self.config.poi_dropout, 0] = 0
        return parts, tiles

    def candidates(
        self, sequences: Sequences, wanted: np.ndarray, generator: torch.Generator, fixed_sizes: bool
    ) -> Batch:
        """The targets at the `wanted` check-ins, each before its negatives."""
        asking = np.flatnonzero(wanted)
        users = sequences.user[sequences.sequence[asking]]
        anchors, targets = sequences.poi[asking], sequences.target[asking]
        ids, log_weights, counted = self.negatives.draw(anchors, targets, users, self.config.negatives, generator)
        batch = {"asking": asking, "candidates": ids, "log_weights": log_weights, "counted": counted}
        if self.prior is not None:
            batch["log_weights"] = log_weights - self.prior[ids]
        if self.config.distance_term:
            batch["anchors"] = sequences.coords[asking]
        if self.places.composed:
            distinct, (batch["candidate_places"],) = renumber(self.corpus.pois, ids)
            batch["candidate_rows"] = self.places.parts.take(distinct, 0)
        else:
            batch["candidate_rows"] = ids + 1
        return {name: pad_to_bucket(x) for name, x in batch.items()} if fixed_sizes else batch

    def catalogue_loss(self, batch: Mapping[str, Any], rows: Tensor, query: Tensor) -> Tensor:
        """`query` is [N, d], for the check-ins in batch["asking"]."""
        if self.places.composed:
            scores = row_scores(query, row_sums(rows, batch["candidate_rows"]), batch["candidate_places"])
        else:
            scores = row_scores(query, rows, batch["candidate_rows"])
        ids, log_weights = batch["candidates"], batch["log_weights"]
        if (term := self.scorer.distance_term(batch.get("anchors"), ids)) is not None:
            scores = scores + term
        correction = (
            (log_weights[:, 0], log_weights[:, 1:], ids[:, 1:] == ids[:, :1]) if self.config.loss == "softmax" else ()
        )
        if self.config.loss == "bce":
            # The odds of one positive among k negatives. Without them the first epochs only push all scores down.
            scores = scores - math.log(self.config.negatives)
        positive, negatives = scores.split([1, ids.shape[1] - 1], 1)
        return self.criterion(positive.squeeze(1), negatives, *correction, mask=batch["counted"])
