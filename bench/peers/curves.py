"""The time and distance bias in plain PyTorch, in the forms that an expert would try."""

from collections.abc import Callable

import torch
from torch import Tensor

EARTH_KM = 6371.0088
Lookup = Callable[[Tensor, Tensor], Tensor]  # values [H, K] and x / unit [B, n, n] to [B, H, n, n]


def prepare(times: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
    """Once a batch, untimed like a Trajectory: int32 seconds [..., n] and float32 unit vectors [3, ..., n]."""
    latitude, longitude = torch.deg2rad(coords).unbind(-1)
    points = torch.stack([latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()])
    return (times - times.min()).int(), points.float()


def km(a: Tensor, b: Tensor) -> Tensor:
    """Between unit vectors [3, ...]. Two terms of the arcsine are right to 0.001% up to 1,300 km."""
    square = (a[0] - b[0]).square() + (a[1] - b[1]).square() + (a[2] - b[2]).square()
    return square.sqrt() * (EARTH_KM + square * (EARTH_KM / 24))


def intervals(seconds: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Signed seconds and km between all pairs: [B, n, n] each."""
    return (seconds[:, :, None] - seconds[:, None]).float(), km(points[..., None], points[:, :, None])


def read(values: Tensor, low: Tensor, weight: Tensor) -> Tensor:
    """`values` at `weight` of the way from knot `low` to the next. Gathering along rows spreads the backward pass."""
    batch, rows, columns = low.shape
    index = low.long()[:, None].expand(batch, len(values), rows, columns)
    start, slope = (part[None, :, None].expand(batch, -1, rows, -1) for part in (values[:, :-1], values.diff()))
    return torch.addcmul(start.gather(3, index), slope.gather(3, index), weight[:, None])


def by_gather(values: Tensor, x: Tensor) -> Tensor:
    last = values.shape[1] - 1
    if last == 1:
        return by_ramps(values, x)
    position = (1 + x).clamp(max=2.0**last)
    low = position.log2().floor().clamp(max=last - 1)
    return read(values, low, position / low.exp2() - 1)


def by_ramps(values: Tensor, x: Tensor) -> Tensor:
    """A sum of clipped ramps. Compiled, it needs no gather and no scatter; eager, it suits only two knots."""
    total, slopes = values[:, :1, None], values.diff()
    for k in range(values.shape[1] - 1):
        total = total + slopes[:, k, None, None] * ((x + 1) * 2.0**-k - 1).clamp(0, 1)[:, None]
    return total


def bias(
    lookup: Lookup, seconds: Tensor, points: Tensor, time: Tensor, distance: Tensor, units: tuple[float, float]
) -> Tensor:
    gap, far = intervals(seconds, points)
    return lookup(time, gap.abs() / units[0]) + lookup(distance, far / units[1])
