"""Time gaps, distances and times of day for a tile of pairs, from the planes of a prepared trajectory."""

import numpy as np
import triton
import triton.language as tl
from numpy.polynomial import Chebyshev, Polynomial

from fastpoi.kernels.plan import NEAR_KM
from fastpoi.kernels.tiles import laid_out_like

DAY_SECONDS = tl.constexpr(86_400.0)
EARTH_RADIUS_KM = tl.constexpr(6371.0088)

# Arc over chord on the unit sphere, highest power first. Nearby it is almost a line in the chord's square.
_NEAR_FIT = Chebyshev.interpolate(
    lambda square: 2 * np.arcsin(np.sqrt(square) / 2) / np.sqrt(square), 1, domain=[0, (NEAR_KM / 6371.0088) ** 2]
)
NEAR_RATIO = tl.constexpr(tuple(_NEAR_FIT.convert(kind=Polynomial).coef[::-1].tolist()))
# As a function of the chord to the antipode, the ratio is smooth everywhere, and
# its Chebyshev interpolant is right to 0.0001%.
_FAR_FIT = Chebyshev.interpolate(lambda other: 2 * np.arccos(other / 2) / np.sqrt(4 - other**2), 7, domain=[0, 2])
FAR_RATIO = tl.constexpr(tuple(_FAR_FIT.convert(kind=Polynomial).coef[::-1].tolist()))


@triton.jit
def load_along(pointers: tl.tensor, real: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """With a new AXIS to broadcast along."""
    return tl.expand_dims(tl.load(pointers, mask=real, other=0), AXIS)


@triton.jit
def load_place(first: tl.tensor, offsets: tl.tensor, stride: tl.tensor, real: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """The x, y and z of unit vectors, in planes that lie `stride` apart."""
    x, y = load_along(first + offsets, real, AXIS), load_along(first + stride + offsets, real, AXIS)
    return x, y, load_along(first + 2 * stride + offsets, real, AXIS)


@triton.jit
def load_points(side: tl.tuple, lowest: tl.tensor, real: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """(day, second, place, slot) from slot `lowest` on. The compiler drops what nobody uses."""
    first, offsets = side.planes + lowest, tl.arange(0, real.shape[0])
    return (
        load_along(first + offsets, real, AXIS),
        load_along(first + side.total + offsets, real, AXIS),
        load_place(first + 2 * side.total, offsets, side.total, real, AXIS),
        tl.expand_dims(lowest + offsets, AXIS).to(tl.float32),
    )


@triton.jit
def gap_seconds(query: tl.tuple, key: tl.tuple) -> tl.tensor:
    """Both differences are exact, so this is the integer gap rounded once."""
    return tl.abs(tl.fma(query[0] - key[0], DAY_SECONDS, query[1] - key[1]))


@triton.jit
def daily_seconds(query: tl.tuple, key: tl.tuple) -> tl.tensor:
    """(query time - key time) mod 24 h."""
    seconds = query[1] - key[1]
    return tl.where(seconds < 0, seconds + DAY_SECONDS, seconds)


@triton.jit
def _polynomial(x: tl.tensor, factor: tl.tensor, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    """`factor` goes into the coefficients, outside the loops, so it costs a pair nothing."""
    total = factor * COEFFICIENTS[0]
    for index in tl.static_range(1, TERMS):
        total = tl.fma(total, x, factor * COEFFICIENTS[index])
    return total


@triton.jit
def scaled_km(a: tl.tuple, b: tl.tuple, per_km: tl.tensor, tile: tl.tensor, FAR: tl.constexpr) -> tuple:
    """Two factors of per_km * the distance between places. Unless FAR, past NEAR_KM that is only a rising bound."""
    x, y, z = a[0] - b[0], a[1] - b[1], a[2] - b[2]
    square = tl.fma(x, x, tl.fma(y, y, z * z))
    if FAR:
        square = laid_out_like(square, tile)
        ratio = _polynomial(tl.sqrt(tl.abs(4 - square)), per_km * EARTH_RADIUS_KM, FAR_RATIO, 8)
    else:
        ratio = _polynomial(square, per_km * EARTH_RADIUS_KM, NEAR_RATIO, 2)
    return tl.sqrt(square), ratio
