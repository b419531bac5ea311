"""STAN's matching layer (Luo, Liu and Liu, WWW 2021)."""

from typing import Any

import torch
from torch import Tensor, nn

from fastpoi.nn.attention import clear_padding
from fastpoi.nn.catalogue import as_points
from fastpoi.ops.matching import Matching, match_catalogue, matching_sums, open_matching
from fastpoi.ops.trajectory import Trajectory


class CandidateMatching(nn.Module):
    """score[i, p] = sum over j <= i of w[j] * (table[p] . hidden[j]) * (a * km(p, j) + b * |t[i] - t[j]| + c).

    It learns w, for each position among a sequence's real check-ins, and `slopes`, which are a, b and c in units of
    `reach_km` and `reach_seconds`. The caller owns `table` [P, d]. t[i] is the time of `query_trajectory`, such as that
    of the check-in to be predicted, or else of check-in i.

    Args:
        coords: [P, 2] degrees.
        max_length: the most slots of a sequence.
    """

    points: Tensor

    def __init__(
        self, coords: Any, max_length: int, reach_km: float = 10.0, reach_seconds: float = 30 * 86_400.0
    ) -> None:
        super().__init__()
        if not (max_length >= 1 and reach_km > 0 and reach_seconds > 0):
            raise ValueError(
                f"max_length is {max_length}, and the reaches {reach_km} and {reach_seconds}; all must be positive"
            )
        self.reach_km, self.reach_seconds = reach_km, reach_seconds
        self.register_buffer("points", as_points(coords), persistent=False)
        self.slot_weights = nn.Parameter(torch.full((max_length,), max_length**-0.5, device=self.points.device))
        self.slopes = nn.Parameter(torch.tensor([0.0, 0.0, 1.0], device=self.points.device))

    def forward(
        self,
        hidden: Tensor,
        trajectory: Trajectory,
        table: Tensor,
        ids: Tensor,
        query_trajectory: Trajectory | None = None,
        *,
        rows: Tensor | None = None,
    ) -> Tensor:
        """The scores of each check-in's candidates `ids` [B, n, C], or [T, C] when packed; zero at padding.

        With `rows`, shaped like `ids`, `table` need hold only those POIs' vectors, at those rows.
        """
        if rows is None:
            self._check_table(table, self.points)
        call = self._open(hidden, trajectory, table, ids, rows, self.points, query_trajectory)
        scores = (matching_sums(call) * self._slopes(call)[:, None, None]).sum(0).view(ids.shape)
        return scores.where(trajectory.mask[..., None], 0) if trajectory.has_mask else scores

    @torch.no_grad()
    def score_all(
        self,
        hidden: Tensor,
        trajectory: Trajectory,
        table: Tensor,
        query_trajectory: Trajectory | None = None,
        *,
        asking: Tensor | None = None,
        pois: Tensor | None = None,
    ) -> Tensor:
        """The scores [B, P] of every POI after each sequence's last check-in, with no gradient.

        `asking` [Q] numbers other slots to score after, in the flattened batch and in order. With `pois`, `table` holds
        only those.
        """
        points = self.points if pois is None else self.points[:, pois]
        self._check_table(table, points)
        none = hidden.new_zeros(*hidden.shape[:-1], 0, dtype=torch.int64)
        call = self._open(hidden, trajectory, table, none, None, points, query_trajectory)
        if asking is None:
            if not trajectory.spans[:, 4].all():
                raise ValueError("a sequence has no check-in, so nothing can follow it; leave it out")
            asking = trajectory.spans[:, 0] + trajectory.spans[:, 3] - 1
        elif (
            asking.dtype != torch.int64
            or asking.dim() != 1
            or (asking.diff() < 0).any()
            or ((asking < 0) | (asking >= len(call.values))).any()
        ):
            raise ValueError(f"asking must be int64 [Q] slots from 0 to {len(call.values) - 1}, in order")
        with torch.autocast(hidden.device.type, enabled=False):
            return match_catalogue(call, asking, self._slopes(call))

    def _open(
        self,
        hidden: Tensor,
        trajectory: Trajectory,
        table: Tensor,
        ids: Tensor,
        rows: Tensor | None,
        points: Tensor,
        query_trajectory: Trajectory | None,
    ) -> Matching:
        hidden = clear_padding("hidden", hidden, trajectory, None)
        if trajectory.max_length > self.slot_weights.shape[0]:
            raise ValueError(f"trajectory has {trajectory.max_length} slots, past max_length, {len(self.slot_weights)}")
        rows = ids if rows is None else rows
        if trajectory.has_mask and ids.shape == rows.shape == (*trajectory.shape, *ids.shape[-1:]):
            ids, rows = (x.where(trajectory.mask[..., None], 0) for x in (ids, rows))
        weights = self.slot_weights.gather(0, trajectory.positions.flatten()).view(*trajectory.shape, 1)
        return open_matching(
            hidden * weights, table, rows, ids, points.view(torch.float32), trajectory, query_trajectory
        )

    def _slopes(self, call: Matching) -> Tensor:
        a, b, c = self.slopes.to(call.values.dtype)
        return torch.stack([a / self.reach_km, b / self.reach_seconds, c])

    @staticmethod
    def _check_table(table: Tensor, points: Tensor) -> None:
        if table.shape[:1] != points.shape[1:]:
            raise ValueError(f"table has shape {list(table.shape)}, but there are {points.shape[1]} POIs")
