"""TiSASRec's key and value tables (Li, Wang and McAuley, WSDM 2020)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpoi.nn.bias import has_coords
from fastpoi.nn.functional import linear, row_sums
from fastpoi.ops.attention import GapTables
from fastpoi.ops.trajectory import MAX_SECONDS, Trajectory


class Tables(NamedTuple):
    """What IntervalTables makes of one batch, for any number of layers."""

    gaps: GapTables
    keys: Tensor | None  # [..., embed_dim] added to each check-in's key
    values: Tensor | None


class IntervalTables(nn.Module):
    """A key and a value for each whole number of time units between two check-ins, and for each position.

    Query i sees key j as k[j] + position_keys[j] + keys[r], and value j likewise, where
    r = min(gap // unit[i], max_interval). Pass the result to an attention layer as `tables`.

    Args:
        max_length: the most slots of a sequence; 0 leaves the positions' tables out.
        dropout: of the positions' vectors.
    """

    def __init__(self, embed_dim: int, max_interval: int = 256, max_length: int = 0, dropout: float = 0.0) -> None:
        super().__init__()
        if embed_dim < 1 or max_interval < 1 or max_length < 0:
            raise ValueError(
                f"embed_dim is {embed_dim}, max_interval {max_interval} and max_length {max_length}; pass 1 or more"
            )
        self.keys, self.values = (nn.Parameter(0.02 * torch.randn(max_interval + 1, embed_dim)) for _ in range(2))
        self.position_keys, self.position_values = (
            nn.Parameter(0.02 * torch.randn(max_length, embed_dim)) if max_length else None for _ in range(2)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, trajectory: Trajectory, unit_seconds: Tensor | int | None = None) -> Tables:
        """`unit_seconds` is one number, or int64 that broadcasts to the queries' shape.

        By default it is the least positive gap between neighbours up to each check-in, so it reads nothing later.
        """
        has_coords(trajectory)
        units = (
            smallest_gaps(trajectory)
            if unit_seconds is None
            else torch.as_tensor(unit_seconds, device=trajectory.device)
        )
        gaps = GapTables(self.keys, self.values, units)
        if self.position_keys is None or self.position_values is None:
            return Tables(gaps, None, None)
        if trajectory.max_length > self.position_keys.shape[0]:
            raise ValueError(
                f"trajectory has {trajectory.max_length} slots, past max_length, {len(self.position_keys)}"
            )
        positions = trajectory.positions[..., None]
        rows = (row_sums(table, positions) for table in (self.position_keys, self.position_values))
        return Tables(gaps, *(linear(own, dropout=self.dropout) for own in rows))


def smallest_gaps(trajectory: Trajectory) -> Tensor:
    """int64, in the trajectory's shape: the least positive gap up to each check-in, and 1 until there is one."""
    times, real, position = (x.flatten() for x in (trajectory.times, trajectory.mask, trajectory.positions))
    slots, none = torch.arange(times.shape[0], device=times.device), 2 * MAX_SECONDS + 1
    previous = functional.pad(slots.where(real, 0).cummax(0).values, (1, 0))[:-1]
    gaps = (times - times[previous]).abs().where(real & (position > 0), 0)
    # Each sequence lies below all before it, so that one running minimum starts afresh at each.
    shift = (position == 0).cumsum(0) * (none + 1)
    least = (gaps.where(gaps > 0, none) - shift).cummin(0).values + shift
    return least.where(least < none, 1).view(trajectory.shape)
