"""STAN (Luo, Liu and Liu, WWW 2021). docs/baselines.md lists where it differs from its authors' code."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastpoi import relation_attention
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences
from fastpoi.data.signals import WEEK_HOURS
from fastpoi.errors import InputError
from fastpoi.models.base import Encoding
from fastpoi.models.parts.attention import IntervalBounds
from fastpoi.models.parts.published import PublishedConfig, PublishedModel
from fastpoi.nn import CandidateMatching
from fastpoi.nn.batch import Batch, query_trajectory_of
from fastpoi.nn.functional import linear, row_sums
from fastpoi.nn.scores import Catalogue, DenseScores, Scores


@dataclass(frozen=True, kw_only=True)
class STANConfig(PublishedConfig):
    model: str = "stan"
    dropout: float = 0.2
    negatives: int = 10
    learning_rate: float = 0.003
    embedding_learning_rate: float = 0.003

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head == "own" and (self.loss == "full-softmax" or self.distance_term):
            raise InputError(
                "stan's matching layer takes neither loss=full-softmax nor distance_term; set head=next-poi"
            )


class STAN(PublishedModel):
    """User, POI and hour embeddings; one attention layer over time gaps and distances; and the matching layer."""

    config_type = STANConfig

    def __init__(self, config: STANConfig, corpus: Corpus) -> None:
        super().__init__(config, corpus, extra_rows=corpus.users)
        self.hours = nn.Parameter(0.02 * torch.randn(WEEK_HOURS, config.dim))
        self.intervals, self.dropout = IntervalBounds(config.dim, corpus, config.context), nn.Dropout(config.dropout)
        self.project = nn.Linear(config.dim, 3 * config.dim, bias=False)
        self.matching = CandidateMatching(corpus.poi_coords.copy(), config.context) if self.own_head else None

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        batch = super().describe(sequences, generator) | {"user_rows": self.user_rows(sequences)}
        if not sequences.is_asked_elsewhere or self.matching is None:
            return batch
        return batch | {"query_trajectory": query_trajectory_of(sequences)}

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        x = row_sums(table, torch.cat([batch["poi_rows"], batch["user_rows"]], 1))
        x = linear(x + row_sums(self.hours, batch["times"][:, :1]), dropout=self.dropout)
        q, k, v = linear(x, self.project)[:, None].chunk(3, -1)
        time, distance, _ = self.intervals(True)
        return Encoding(relation_attention(q, k, v, batch["trajectory"], time, distance, scale=1.0)[:, 0])

    def losses(self, batch: Batch, table: Tensor) -> dict[str, Tensor]:
        if self.matching is None:
            return super().losses(batch, table)
        hidden, asking = self.encode(batch, table).hidden, batch["asking"]
        ids, rows = (
            own.new_zeros(len(hidden), own.shape[1]).index_copy_(0, asking, own)
            for own in (batch["candidates"], batch["candidate_rows"])
        )
        scores = self.matching(hidden, batch["trajectory"], table, ids, batch.get("query_trajectory"), rows=rows)
        loss = self.head.compare(row_sums(scores, asking[:, None]), batch)
        return {"total": loss, "poi": loss}

    def predict(self, sequences: Sequences, batch: Batch, catalogue: Catalogue) -> Scores:
        if (matching := self.matching) is None:
            return super().predict(sequences, batch, catalogue)
        hidden, asking = self.encode(batch, catalogue.table).hidden, batch["asking"]

        def score(rows: slice, vectors: Tensor, pois: Tensor | None) -> Tensor:
            times = batch.get("query_trajectory")
            return matching.score_all(hidden, batch["trajectory"], vectors, times, asking=asking[rows], pois=pois)

        return DenseScores(catalogue, hidden[asking], None, score=score)
