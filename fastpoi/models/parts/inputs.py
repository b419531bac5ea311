"""Each check-in as a vector."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.config import ModelSettings
from fastpoi.data import signals
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences
from fastpoi.nn import GeographyEncoder
from fastpoi.nn.batch import Batch
from fastpoi.nn.embedding import POIEmbedding
from fastpoi.nn.functional import linear, row_sums
from fastpoi.settings import setting


@dataclass(frozen=True, kw_only=True)
class InputSettings(ModelSettings):
    geography: str = setting("grid", choices=("quadkey", "grid", "none"))  # how a POI's vector knows where it is
    history_features: bool = True  # the last gap and hop, and how often and how recently the user was here


def time_table(config: ModelSettings) -> nn.Parameter:
    """A vector for each of `signals.time_ids`."""
    return nn.Parameter(torch.randn(signals.TIME_SLOTS if config.takes_time else signals.WEEK_HOURS, config.dim) * 0.1)


class CheckinEncoder(nn.Module):
    """MSAN's STE (equation 11): the sum of a check-in's hour, POI and location, and perhaps its history features."""

    def __init__(self, config: InputSettings) -> None:
        super().__init__()
        dim, features = config.dim, signals.FEATURES * signals.FEATURE_BUCKETS
        self.times, self.dropout = time_table(config), nn.Dropout(config.dropout)
        self.time_map, self.poi_map = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim)
        self.geography = GeographyEncoder(dim) if config.geography == "quadkey" else None
        self.features = nn.Parameter(torch.randn(features, dim) * 0.02) if config.history_features else None

    def describe(self, sequences: Sequences, corpus: Corpus, embedding: POIEmbedding) -> Batch:
        batch = {"times": signals.time_ids(sequences)}
        if self.features is not None:
            batch["features"] = signals.history_features(sequences, corpus.poi_users)
        if self.geography is not None:
            batch["tiles"], index = np.unique(embedding.tiles(sequences), return_inverse=True)
            batch["tile_of"] = index[:, None]
        return batch

    def forward(self, batch: Batch, table: Tensor) -> Tensor:
        times = self.times
        tables, ids = [self.time_map(times)], [batch["times"]]
        if self.features is not None:
            ids.append(batch["features"] + times.shape[0])
            tables.append(self.features)
        if self.geography is not None:
            ids.append(batch["tile_of"] + sum([own.shape[0] for own in tables]))
            # Scaled down: at full size the location soon drowns the POI's own vector, and fewer returns are found.
            tables.append(self.geography.encode(batch["tiles"]) / times.shape[1])
        rest = row_sums(torch.cat(tables).to(times.dtype), torch.cat(ids, 1))
        return linear(row_sums(table, batch["poi_rows"]), self.poi_map, dropout=self.dropout, residual=rest)
