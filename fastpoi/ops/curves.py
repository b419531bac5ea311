"""Learnable piecewise-linear curves over time gaps and distances, and their PyTorch reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpoi.data.geometry import EARTH_RADIUS_KM

MAX_KNOTS = 16
HOURS = 24
# Outside these, 1 / unit times a gap can leave float32.
MIN_UNIT, MAX_UNIT = 1e-12, 1e18


class Curve(NamedTuple):
    """A curve that is linear between knots and flat after the last. Knot k lies at `unit * (2**k - 1)`.

    Attributes:
        values: [H, K] or [1, K], with 2 <= K <= 16.
        unit: seconds for a time curve, km for a distance curve.
    """

    values: Tensor
    unit: float


class Curves(NamedTuple):
    """The `time`, `distance` and `daily` arguments of the ops."""

    time: Curve | None = None
    distance: Curve | None = None
    daily: Tensor | None = None


def check_values(name: str, values: Tensor, knots: range, device: torch.device) -> None:
    """Raise unless `values` is a floating-point [H, K] on `device`, with K in `knots`."""
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise TypeError(f"the values of {name} must be a floating-point tensor")
    if values.dim() != 2 or values.shape[0] < 1 or not knots.start <= values.shape[1] < knots.stop:
        allowed = f"{knots.start} <= K <= {knots.stop - 1}" if len(knots) > 1 else f"K = {knots.start}"
        raise ValueError(f"{name} has shape {list(values.shape)}; expected [H, K] or [1, K] with {allowed}")
    if values.device != device:
        raise ValueError(f"{name} is on {values.device} and the other inputs on {device}; move them to one device")


def check_curve(name: str, curve: Curve, device: torch.device) -> None:
    """Raise unless `curve` is a usable Curve on `device`."""
    if not isinstance(curve, Curve):
        raise TypeError(f"{name} is a {type(curve).__name__}; pass Curve(values, unit)")
    check_values(name, curve.values, range(2, MAX_KNOTS + 1), device)
    if not isinstance(curve.unit, int | float):
        raise TypeError(f"the unit of {name} is a {type(curve.unit).__name__}; pass a Python float")
    if not MIN_UNIT <= curve.unit <= MAX_UNIT:
        raise ValueError(f"the unit of {name} is {curve.unit}; pass a positive number from 1e-12 to 1e18")


def _between(values: Tensor, low: Tensor, weight: Tensor) -> Tensor:
    """[H, K] `values` read `weight` of the way from knot `low` to the next: [H, *low.shape]."""
    index = low.long().reshape(1, -1).expand(values.shape[0], -1)
    values = values.to(weight.dtype)
    read = torch.lerp(values[:, :-1].gather(1, index), values[:, 1:].gather(1, index), weight.reshape(1, -1))
    return read.reshape(values.shape[0], *low.shape)


def interpolate(curve: Curve, x: Tensor) -> Tensor:
    """`curve` at x >= 0: [H, *x.shape], in the dtype of x."""
    last = curve.values.shape[1] - 1
    position = (1 + x / curve.unit).clamp(max=2.0**last)
    low = position.log2().floor().clamp(0, last - 1)
    return _between(curve.values, low, position / low.exp2() - 1)


def interpolate_daily(values: Tensor, hours: Tensor) -> Tensor:
    """[H, 24] `values` at 0 <= hours < 24, wrapping: [H, *hours.shape]."""
    low = hours.floor().clamp(0, HOURS - 1)
    return _between(torch.cat([values, values[:, :1]], 1), low, hours - low)


def arc_km(a: Tensor, b: Tensor) -> Tensor:
    """Great-circle distance between unit vectors [3, ...] that broadcast."""
    chord = ((a[0] - b[0]).square() + (a[1] - b[1]).square() + (a[2] - b[2]).square()).sqrt()
    return 2 * EARTH_RADIUS_KM * (chord / 2).clamp(max=1).asin()
