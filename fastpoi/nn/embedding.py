"""The POIs' vectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.data.pairs import find
from fastpoi.data.sequences import Sequences
from fastpoi.nn.functional import row_sums
from fastpoi.nn.geography import quadkeys
from fastpoi.ops.trajectory import require_degrees

TILE_LEVEL = 17
CELL_LEVELS = (16, 13)  # 460 m and 3.7 km wide in New York


def as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def cell(tiles: np.ndarray, level: int) -> np.ndarray:
    return tiles >> 2 * (TILE_LEVEL - level)


class POIEmbedding(nn.Module):
    """A POI's vector as the sum of four rows: its own, its category's, and those of its cells in two grids.

    So a POI with no training row, or one that was never listed, still has a vector. In `weight`, row 0 stands for
    anything unknown. Then come the POIs, the categories, the cells, and `extra_rows` for the caller.

    Args:
        coords: [P, 2] degrees, or None.
        counts: [P] visitors or visits in training. A POI with none has no row of its own.
        categories: [P] numbers from 0, and -1 for none.
        composed: without it a POI has only its own row.
        own_rows: without them a composed POI has only the three rows that it shares.
        std: of the initial weights. None leaves them unset, for weights that are about to be loaded.
    """

    def __init__(
        self,
        embed_dim: int,
        coords: Any,
        counts: Any,
        categories: Any = None,
        *,
        composed: bool = True,
        own_rows: bool = True,
        num_categories: int | None = None,
        extra_rows: int = 0,
        std: float | None = 0.02,
    ) -> None:
        super().__init__()
        self.counts, self.coords, self.category = _checked(counts, coords, categories)
        self.composed, self.pois, self.has_coords = composed, len(self.counts), coords is not None
        self.categories = int(self.category.max()) + 1 if num_categories is None else num_categories
        self.trained = self.counts > 0
        self.poi_tiles = quadkeys(torch.tensor(self.coords, device="cpu"), TILE_LEVEL).numpy()
        self.cells = [np.unique(cell(self.poi_tiles[self.trained], level)) for level in CELL_LEVELS]
        own = np.where(self.trained | (not composed), 1 + np.arange(self.pois), 0)
        self.own_rows = own_rows or not composed
        self.parts = self._parts(own, self.poi_tiles, self.category).astype(np.int32)
        self.first_extra_row = 1 + self.pois * self.own_rows + composed * (self.categories + sum(map(len, self.cells)))
        # NumPy asks the system for huge pages, which makes reading scattered rows of a large table faster.
        table = torch.from_numpy(np.empty((self.first_extra_row + extra_rows, embed_dim), np.float32))
        self.weight = nn.Parameter(table.to(torch.get_default_device()))
        if std is not None:
            self.reset_parameters(std)

    @torch.no_grad()
    def reset_parameters(self, std: float = 0.02) -> None:
        self.weight.normal_(std=std)[0] = 0

    def forward(self, pois: Tensor) -> Tensor:
        """POI numbers [...] to [..., embed_dim]."""
        if ((pois < 0) | (pois >= self.pois)).any():
            raise ValueError(f"pois has a number outside 0 to {self.pois - 1}")
        return self.vectors(self.weight, as_array(pois))

    def vectors(self, table: Tensor, pois: np.ndarray | None = None) -> Tensor:
        """The vectors of `pois`, by default of all, from `table`, which stands in for `weight`."""
        if pois is None and not self.composed:
            return table[1 : 1 + self.pois]
        parts = self.parts if pois is None else self.parts.take(pois, 0)
        return row_sums(table, torch.from_numpy(parts).to(table.device, torch.int64))

    def rows(self, sequences: Sequences) -> np.ndarray:
        """Each check-in's rows [T, parts]. An unknown POI has only those of its category and its cells."""
        parts = self.parts.take(sequences.poi, 0, mode="clip").astype(np.int64)
        if (new := sequences.poi >= self.pois).any():
            parts[new] = self._parts(np.zeros(new.sum(), np.int64), self.tiles(sequences)[new], sequences.category[new])
        return parts

    def tiles(self, sequences: Sequences) -> np.ndarray:
        """Each check-in's map tile [T]."""
        tiles = self.poi_tiles.take(sequences.poi, mode="clip")
        if (new := sequences.poi >= self.pois).any():
            tiles[new] = quadkeys(torch.from_numpy(sequences.coords[new]), TILE_LEVEL).numpy()
        return tiles

    def _parts(self, own: np.ndarray, tiles: np.ndarray, category: np.ndarray) -> np.ndarray:
        if not self.composed:
            return own[:, None]
        first = 1 + self.pois * self.own_rows
        parts, first = [own] * self.own_rows + [np.where(category >= 0, first + category, 0)], first + self.categories
        for number, known in enumerate(self.cells):
            found = self._find_cells(tiles, number)
            parts.append(np.where(found >= 0, first + found, 0))
            first += len(known)
        return np.stack(parts, 1)

    def _find_cells(self, tiles: np.ndarray, number: int) -> np.ndarray:
        return find(self.cells[number], cell(tiles, CELL_LEVELS[number]))

    def filled(self) -> Tensor:
        """`weight` for prediction: a POI with no training row is the mean of its category's mean and its cell's mean.

        Composed POIs need no filling: their category and cells are trained.
        """
        if self.composed or self.trained.all():
            return self.weight.detach()
        table = self.weight.detach().clone()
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

    def extra_repr(self) -> str:
        return f"{self.pois} POIs, weight={list(self.weight.shape)}"


def _checked(counts: Any, coords: Any, categories: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With no coordinates every POI is at one spot, and with no visits at all every POI has one."""
    counts = as_array(counts)
    if counts.ndim != 1 or not len(counts) or not (np.isfinite(counts) & (counts >= 0)).all():
        raise ValueError(f"counts has shape {list(counts.shape)}; expected [P] finite numbers, none below zero")
    coords = np.zeros((len(counts), 2)) if coords is None else as_array(coords).astype(np.float64, copy=False)
    if coords.shape != (len(counts), 2):
        raise ValueError(f"coords has shape {list(coords.shape)}; counts calls for {[len(counts), 2]}")
    require_degrees(torch.tensor(coords, device="cpu"))
    category = np.full(len(counts), -1) if categories is None else as_array(categories)
    if (
        category.shape != counts.shape
        or category.dtype.kind not in "iu"
        or not -1 <= category.min() <= category.max() < 2**24
    ):
        raise ValueError(
            f"categories is {category.dtype} {list(category.shape)}; "
            f"expected {list(counts.shape)} integers from -1 to 2**24 - 1"
        )
    return counts if counts.any() else np.ones(len(counts)), coords, category.astype(np.int32, copy=False)
