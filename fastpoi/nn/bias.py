"""The module that owns the curves."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastpoi.ops.bias import relation_bias
from fastpoi.ops.curves import HOURS, Curve, Curves, check_curve
from fastpoi.ops.trajectory import Trajectory


class RelationBias(nn.Module):
    """Learnable curves over time gap, distance and time-of-day gap, one for each head. They start at zero.

    Args:
        num_heads: rows of each curve; 1 shares them between any number of heads.
        time_knots, distance_knots: 2 to 16, or 0 for no such curve. Knot k lies at unit * (2**k - 1).
        daily: also learn 24 values over the gap modulo 24 hours.
        gain: each curve is `gain` times its parameter, so Adam moves it that much faster than the other weights.
            Useful curves span several units, which takes thousands of steps at a learning rate of 1e-3.
        cumulative: the time and distance parameters are the steps from knot to knot. A curve then stays flat past
            the largest interval seen in training, where it would otherwise go back to zero.
    """

    def __init__(
        self,
        num_heads: int = 1,
        time_knots: int = 16,
        time_unit_seconds: float = 900.0,
        distance_knots: int = 16,
        distance_unit_km: float = 0.05,
        daily: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gain: float = 1.0,
        cumulative: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < gain < math.inf:
            raise ValueError(f"gain is {gain}; pass a positive number")
        self.gain, self.cumulative = gain, cumulative

        def zeros(knots: int) -> nn.Parameter | None:
            return nn.Parameter(torch.zeros(num_heads, knots, device=device, dtype=dtype)) if knots else None

        self.time, self.distance, self.daily = zeros(time_knots), zeros(distance_knots), zeros(HOURS * daily)
        self.time_unit_seconds, self.distance_unit_km = time_unit_seconds, distance_unit_km
        for name, curve in zip(("time", "distance"), self.curves()[:2], strict=True):
            if curve is not None:
                check_curve(name, curve, curve.values.device)

    def curves(self, has_coords: bool = True) -> Curves:
        """The ops' arguments. Without coordinates the distance curve is left out."""
        time, distance, daily = (self._scaled(values) for values in (self.time, self.distance, self.daily))
        if self.cumulative:
            time, distance = (None if steps is None else steps.cumsum(1) for steps in (time, distance))
        if not has_coords and distance is not None:
            # DistributedDataParallel fails on a parameter that gets no gradient.
            time, distance = 0 * distance if time is None else time + 0 * distance.sum(), None
        return Curves(
            None if time is None else Curve(time, self.time_unit_seconds),
            None if distance is None else Curve(distance, self.distance_unit_km),
            daily,
        )

    def _scaled(self, values: Tensor | None) -> Tensor | None:
        return values if values is None or self.gain == 1 else self.gain * values

    def forward(
        self, trajectory: Trajectory | None = None, query_trajectory: Trajectory | None = None, *, dense: bool = True
    ) -> Any:
        """The dense [B, H, n_q, n] bias: not causal, and zero at padding.

        Without `dense` it is the `curves`, which layers ask for in this way so that hooks and pruning apply.
        """
        if trajectory is None and not dense:
            return self.curves()
        curves = self.curves(has_coords(trajectory))
        return relation_bias(cast(Trajectory, trajectory), *curves, query_trajectory) if dense else curves

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(values.shape)}" for name, values in self.named_parameters())


def has_coords(trajectory: object) -> bool:
    if not isinstance(trajectory, Trajectory):
        raise TypeError(f"trajectory is a {type(trajectory).__name__}; pass Trajectory(times, coords)")
    return trajectory.has_coords
