"""SASRec (Kang and McAuley, ICDM 2018). docs/baselines.md lists where it differs from its authors' code."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastpoi.data.corpus import Corpus
from fastpoi.models.base import Encoding
from fastpoi.models.parts.attention import LayerSettings
from fastpoi.models.parts.published import PublishedConfig, PublishedModel, plain_layers
from fastpoi.nn.batch import Batch
from fastpoi.nn.functional import linear, row_sums


@dataclass(frozen=True, kw_only=True)
class SASRecConfig(PublishedConfig, LayerSettings):
    model: str = "sasrec"
    layers: int = 2
    dropout: float = 0.5
    loss: str = "full-softmax"
    learning_rate: float = 0.001
    embedding_learning_rate: float = 0.001
    embedding_weight_decay: float = 0.1


class SASRec(PublishedModel):
    """POI and position embeddings, a causal Transformer, and the same POI embeddings as its output."""

    config_type = SASRecConfig

    def __init__(self, config: SASRecConfig, corpus: Corpus) -> None:
        super().__init__(config, corpus, width=config.dim)
        self.positions = nn.Parameter(0.02 * torch.randn(config.context, config.dim))
        self.dropout, self.norm = nn.Dropout(config.dropout), nn.LayerNorm(config.dim)
        self.layers = plain_layers(config, config.dim, norm_first=True)

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        trajectory = batch["trajectory"]
        x = row_sums(table, batch["poi_rows"]) * self.config.dim**0.5
        x = linear(x + row_sums(self.positions, trajectory.positions[:, None]), dropout=self.dropout)
        for layer in self.layers:
            x = layer(x, trajectory)
        return Encoding(self.with_target_time(self.norm(x), batch))
