"""MSAN's second task: the next check-in's category."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi import Curves
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences
from fastpoi.models.base import Intention
from fastpoi.models.parts.attention import AttentionSettings, encoder_layer
from fastpoi.nn import BinaryCrossEntropyLoss
from fastpoi.nn.batch import Batch
from fastpoi.nn.candidates import CandidateSampler
from fastpoi.nn.functional import linear, row_scores, row_sums
from fastpoi.settings import setting


@dataclass(frozen=True, kw_only=True)
class IntentionSettings(AttentionSettings):
    intention: bool = False  # the category task
    category_levels: int = setting(2, 1, 2)
    category_negatives: int = setting(1, 1, 4096)
    poi_loss_weight: float = setting(0.7, 0, 1)  # the intention loss gets the rest (equation 14)


class SemanticEncoder(nn.Module):
    """HSE (equations 2 and 3): each check-in as its hour and its category, at one or two levels.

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
        inputs = [row_sums(torch.cat([hours, self.category_map(table)]).to(times.dtype), ids) for table in tables]
        return inputs, tables[-1]


class IntentionTask(nn.Module):
    """HSE, then HIAM (equation 8): an encoder for each category level, their outputs added."""

    def __init__(self, config: IntentionSettings, corpus: Corpus, levels: int) -> None:
        super().__init__()
        self.corpus, self.negatives = corpus, config.category_negatives
        self.semantic_encoder = SemanticEncoder(config.dim, corpus.category_parent, levels)
        self.layers = nn.ModuleList(encoder_layer(config, with_distance=False) for _ in range(levels))
        self.output = nn.Linear(config.dim, config.dim, bias=False)
        self.criterion = BinaryCrossEntropyLoss("sum")

    def _visits(self) -> tuple[np.ndarray, np.ndarray]:
        users, pois = self.corpus.visits()
        categories = self.corpus.poi_category[pois]
        return users[categories >= 0], categories[categories >= 0]

    @cached_property
    def sampler(self) -> CandidateSampler:
        counts = np.bincount(self._visits()[1], minlength=len(self.corpus.category_parent))
        return CandidateSampler(None, counts, self.negatives, self._visits, popularity_weight=1.0, power=0.0)

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        """Categories are numbered from 1. In training, each target's stands before its negatives."""
        batch = {"categories": sequences.category.astype(np.int64)[:, None] + 1}
        if generator is None:
            return batch
        category = self.corpus.poi_category[sequences.target]
        rows = np.flatnonzero((sequences.target >= 0) & (category >= 0))
        ids, counted = np.zeros((len(category), 1 + self.negatives), np.int64), np.zeros(len(category), bool)
        known, users = category[rows].astype(np.int64), sequences.user[sequences.sequence[rows]]
        ids[rows], _, counted[rows] = self.sampler.draw(known, known, users, generator)
        return batch | {"category_candidates": ids + 1, "category_counted": counted}

    def forward(self, batch: Batch, times: Tensor, curves: Curves | None) -> Intention:
        inputs, categories = self.semantic_encoder(batch, times)
        first, *others = (
            layer(x, batch["trajectory"], curves=curves) for layer, x in zip(self.layers, inputs, strict=True)
        )
        features = sum(others, first)
        # The paper concatenates the two features and projects them, which is a sum of two products.
        return Intention(linear(features, self.output), features, categories)

    def loss(self, intention: Intention, batch: Batch) -> Tensor:
        """Equations 9 and 10."""
        scores = row_scores(intention.features, intention.categories, batch["category_candidates"])
        return self.criterion(scores[:, 0], scores[:, 1:], batch["category_counted"])


def make_intention(config: IntentionSettings, corpus: Corpus, notes: list[str]) -> IntentionTask | None:
    """As much of the task as the settings ask for and the data allows. What is left out is added to `notes`."""
    if not config.intention:
        return None
    if not (corpus.poi_category[corpus.poi_counts > 0] >= 0).any():
        notes.append("the data has no categories, so there is no intention task (MSAN-Intention)")
        return None
    levels = config.category_levels if (corpus.category_parent >= 0).any() else 1
    if levels < config.category_levels:
        notes.append("the data has no parent categories, so there is one category level (MSAN-HIAM)")
    return IntentionTask(config, corpus, levels)
