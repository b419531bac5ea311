"""A geography encoder after GeoSAN's (Lian et al., KDD 2020)."""

import math

import torch
from torch import Tensor, nn

from fastpoi.nn.bias import RelationBias
from fastpoi.nn.encoder import IntervalEncoderLayer
from fastpoi.nn.functional import linear, row_sums
from fastpoi.ops.operator import Operator
from fastpoi.ops.trajectory import Trajectory, require_degrees

MAX_LEVEL = 30


def quadkeys(coords: Tensor, level: int) -> Tensor:
    """The Web Mercator tile of [..., 2] degrees, as the integer whose base-4 digits are its quadkey."""
    latitude, longitude = coords.double().unbind(-1)
    x = ((longitude + 180) / 360).remainder(1)
    y = 0.5 - torch.deg2rad(latitude.clamp(-85.06, 85.06)).sin().atanh() / (2 * math.pi)
    column, row = ((share * 2**level).long().clamp(0, 2**level - 1) for share in (x, y))
    return _spread(column) | (_spread(row) << 1)


def _spread(x: Tensor) -> Tensor:
    """Move bit i to bit 2i."""
    for shift in (16, 8, 4, 2, 1):
        x = (x | (x << shift)) & ((2**64 - 1) // (2**shift + 1))
    return x


def _checked_tiles_kernel(coords: Tensor, level: int) -> Tensor:
    """An op, so that a compiled graph keeps the check."""
    require_degrees(coords)
    return quadkeys(coords, level).contiguous()


_checked_tiles = Operator(
    "tiles", _checked_tiles_kernel, lambda coords, level: coords.new_empty(coords.shape[:-1], dtype=torch.int64)
)


class GeographyEncoder(nn.Module):
    """A place as a vector: self-attention over the overlapping n-grams of its map tile's quadkey, then their mean.

    Args:
        level: the map's zoom level. Tiles of level 17 are 306 m wide at the equator.
        gram: digits in an n-gram.
        norm_first, dropout: the layers'. GeoSAN's are False and 0.5. Places of one tile share their dropout.
    """

    def __init__(
        self,
        embed_dim: int,
        level: int = 17,
        gram: int = 6,
        num_layers: int = 2,
        *,
        norm_first: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not (1 <= gram <= min(level, 10) and level <= MAX_LEVEL and num_layers >= 1):
            raise ValueError(
                f"level is {level}, gram {gram} and num_layers {num_layers}; "
                f"expected 1 <= gram <= 10, gram <= level <= {MAX_LEVEL} and at least one layer"
            )
        self.level, self.gram = level, gram
        self.grams = nn.Parameter(torch.randn(4**gram, embed_dim) * embed_dim**-0.5)
        self.positions = nn.Parameter(torch.randn(level - gram + 1, embed_dim) * embed_dim**-0.5)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            IntervalEncoderLayer(
                embed_dim,
                1,
                embed_dim,
                dropout,
                norm_first=norm_first,
                causal=False,
                relation=RelationBias(1, 0, distance_knots=0),
            )
            for _ in range(num_layers)
        )

    def forward(self, coords: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., 2] latitude and longitude to [..., embed_dim]; zero where `mask` is false."""
        if coords.dtype not in (torch.float32, torch.float64) or coords.shape[-1:] != (2,):
            raise ValueError(f"coords is {coords.dtype} {list(coords.shape)}; pass float64 or float32 [..., 2] degrees")
        if mask is not None and (mask.dtype != torch.bool or mask.shape != coords.shape[:-1]):
            raise ValueError(f"mask is {mask.dtype} {list(mask.shape)}; expected bool {list(coords.shape[:-1])}")
        tiles = _checked_tiles((coords if mask is None else coords.where(mask[..., None], 0)).detach(), self.level)
        if torch.compiler.is_compiling():  # a graph cannot hold a size that depends on values
            out = self.encode(tiles.flatten()).view(*tiles.shape, self.grams.shape[1])
        else:
            distinct, inverse = tiles.unique(return_inverse=True)
            out = row_sums(self.encode(distinct), inverse[..., None])
        return out if mask is None else out.where(mask[..., None], 0)

    def encode(self, tiles: Tensor) -> Tensor:
        """[N] results of `quadkeys` to [N, embed_dim]."""
        count = self.positions.shape[0]
        position = torch.arange(count, device=tiles.device)
        grams = (tiles[:, None] >> (2 * (count - 1 - position))) & (4**self.gram - 1)
        ids = torch.stack([grams, (position + 4**self.gram).expand_as(grams)], -1)
        x = linear(row_sums(torch.cat([self.grams, self.positions]), ids.flatten(0, 1)), dropout=self.dropout)
        offsets = torch.arange(tiles.shape[0] + 1, device=tiles.device) * count
        unordered = Trajectory.packed(torch.zeros_like(grams).flatten(), None, offsets, count)
        for layer in self.layers:
            x = layer(x, unordered)
        return row_sums(x, offsets[:-1, None] + position) / count
