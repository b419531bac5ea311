"""Which rows of a model's table make up each POI's vector."""

import numpy as np
import torch
from torch import Tensor

from fastpoi.data.batches import Sequences
from fastpoi.data.corpus import Corpus
from fastpoi.nn.geography import quadkeys

TILE_LEVEL = 17
CELL_LEVELS = (16, 13)  # 460 m and 3.7 km wide in New York


class Places:
    """Row 0 is zero and stands for anything unknown. Then come the POIs, and when `composed` the categories and the
    cells of two grids. A composed POI is the sum of its own row, its category's and its two cells'."""

    def __init__(self, corpus: Corpus, composed: bool) -> None:
        self.composed, self.pois, self.category = composed, corpus.pois, corpus.poi_category
        self.categories = corpus.category_parent.size
        self.trained = corpus.poi_counts > 0
        self.poi_tiles = quadkeys(torch.tensor(corpus.poi_coords), TILE_LEVEL).numpy()
        self.cells = [np.unique(cell(self.poi_tiles[self.trained], level)) for level in CELL_LEVELS]
        own = np.where(self.trained | (not composed), 1 + np.arange(self.pois), 0)
        self.parts = self._parts(own, self.poi_tiles, self.category).astype(np.int32)
        self.rows = 1 + self.pois + composed * (self.categories + sum(map(len, self.cells)))

    def _parts(self, own: np.ndarray, tiles: np.ndarray, category: np.ndarray) -> np.ndarray:
        if not self.composed:
            return own[:, None]
        parts, first = [own, np.where(category >= 0, 1 + self.pois + category, 0)], 1 + self.pois + self.categories
        for number, known in enumerate(self.cells):
            found = self._find_cells(tiles, number)
            parts.append(np.where(found >= 0, first + found, 0))
            first += len(known)
        return np.stack(parts, 1)

    def _find_cells(self, tiles: np.ndarray, number: int) -> np.ndarray:
        known, wanted = self.cells[number], cell(tiles, CELL_LEVELS[number])
        found = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        return np.where(known[found] == wanted, found, -1)

    def of(self, sequences: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """Each check-in's rows [T, parts] and map tile [T]. An unknown POI has only its place and category."""
        known = np.minimum(sequences.poi, self.pois - 1)
        parts, tiles = self.parts.take(known, 0).astype(np.int64), self.poi_tiles[known]
        if (new := sequences.poi >= self.pois).any():
            tiles[new] = quadkeys(torch.tensor(sequences.coords[new]), TILE_LEVEL).numpy()
            parts[new] = self._parts(np.zeros(new.sum(), np.int64), tiles[new], sequences.category[new])
        return parts, tiles

    def fill_untrained(self, table: Tensor) -> Tensor:
        """`table`, in which a POI with no training row is the mean of its category's mean and its cell's mean.

        Composed POIs need no filling: their category and cells are trained.
        """
        if self.composed or self.trained.all():
            return table
        table = table.clone()
        vectors = table[1 : 1 + self.pois]
        trained = torch.from_numpy(self.trained).to(table.device)

        def mean_by(group: np.ndarray, fallback: Tensor) -> Tensor:
            index = torch.from_numpy(group.astype(np.int64) + 1).to(table.device)
            sums = table.new_zeros(int(group.max()) + 2, table.shape[1]).index_add_(0, index[trained], vectors[trained])
            counts = torch.bincount(index[trained], minlength=len(sums))[index[~trained], None]
            return (sums[index[~trained]] / counts).where(counts > 0, fallback)

        overall = vectors[trained].mean(0)
        nearby = mean_by(self._find_cells(self.poi_tiles, 0), mean_by(self._find_cells(self.poi_tiles, 1), overall))
        vectors[~trained] = (mean_by(self.category, overall) + nearby) / 2
        return table


def cell(tiles: np.ndarray, level: int) -> np.ndarray:
    return tiles >> 2 * (TILE_LEVEL - level)
