"""GeoSAN (Lian and others, KDD 2020). docs/baselines.md lists where it differs from its authors' code."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences
from fastpoi.errors import InputError
from fastpoi.models.base import Encoding
from fastpoi.models.parts.attention import LayerSettings
from fastpoi.models.parts.published import PublishedConfig, PublishedModel, plain_layers
from fastpoi.nn import GeographyEncoder
from fastpoi.nn.batch import Batch, as_tensors
from fastpoi.nn.functional import linear, row_sums
from fastpoi.nn.scores import Catalogue

_TILES_AT_ONCE = 4096


@dataclass(frozen=True, kw_only=True)
class GeoSANConfig(PublishedConfig, LayerSettings):
    model: str = "geosan"
    dim: int = 48  # of each half of a POI's vector
    layers: int = 2
    dropout: float = 0.5
    loss: str = "weighted-bce"
    negatives: int = 5
    nearest: int = 2000
    learning_rate: float = 0.003
    embedding_learning_rate: float = 0.003
    embedding_weight_decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if 2 * self.dim > 256 * self.heads:
            raise InputError(f"dim is {self.dim}, and geosan's layers are twice as wide; past 128, set heads=2")


class GeoSAN(PublishedModel):
    """A causal Transformer over each POI's embedding joined to its geography's. Candidates are joined likewise."""

    config_type = GeoSANConfig

    def __init__(self, config: GeoSANConfig, corpus: Corpus) -> None:
        width = 2 * config.dim
        super().__init__(config, corpus, width=width)
        self.geography = GeographyEncoder(config.dim, norm_first=False, dropout=config.dropout)
        self.positions = nn.Parameter(0.02 * torch.randn(config.context, width))
        self.dropout, self.layers = nn.Dropout(config.dropout), plain_layers(config, width, norm_first=False)
        self.narrow = None if self.own_head else nn.Linear(width, config.dim)

    def prepare(self, sequences: Sequences, generator: torch.Generator | None = None) -> Batch:
        """Each distinct tile is encoded once: those of the check-ins, and of the table's rows that the loss reads."""
        batch, tiles = super().prepare(sequences, generator), self.embedding.tiles(sequences)
        if self.own_head and generator is not None:
            tiles = np.append(tiles, self._tiles_of(batch["rows"].numpy()))
        distinct, index = np.unique(tiles, return_inverse=True)
        return batch | as_tensors({"tiles": distinct, "tile_of": index[:, None]})

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        trajectory, checkins = batch["trajectory"], len(batch["poi_rows"])
        places = self._places(batch["tiles"])
        x = torch.cat([row_sums(table, batch["poi_rows"]), row_sums(places, batch["tile_of"][:checkins])], 1)
        x = linear(
            x * x.shape[1] ** 0.5 + row_sums(self.positions, trajectory.positions[:, None]), dropout=self.dropout
        )
        for layer in self.layers:
            x = layer(x, trajectory)
        if self.narrow is not None:
            return Encoding(linear(x, self.narrow))
        joined = torch.cat([table, row_sums(places, batch["tile_of"][checkins:])], 1) if "rows" in batch else None
        return Encoding(self.with_target_time(x, batch), table=joined)

    @torch.no_grad()
    def catalogue(self) -> Catalogue:
        if not self.own_head:
            return super().catalogue()
        tiles, index = np.unique(self._tiles_of(np.arange(len(self.embedding.weight))), return_inverse=True)
        parts = torch.from_numpy(tiles).to(self.positions.device).split(_TILES_AT_ONCE)
        return self.head.catalogue(torch.cat([self._places(own) for own in parts])[index])

    def _tiles_of(self, rows: np.ndarray) -> np.ndarray:
        return self.embedding.poi_tiles.take(rows - 1, mode="clip")

    def _places(self, tiles: Tensor) -> Tensor:
        """At the scale of the POIs' own embeddings."""
        return self.geography.encode(tiles).to(self.positions.dtype) * self.config.dim**-0.5
