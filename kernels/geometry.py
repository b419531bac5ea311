"""Time gaps, distances and times of day for a tile of pairs, from the planes of a prepared trajectory."""

import numpy as np
import triton
import triton.language as tl
from numpy.polynomial import Chebyshev, Polynomial

DAY_SECONDS = tl.constexpr(86_400.0)
EARTH_RADIUS_KM = tl.constexpr(6371.0088)

# Arc over chord on the unit sphere, highest power first. Nearby it is the arcsine's series in the chord's square.
NEAR_RATIO = tl.constexpr((3 / 640, 1 / 24, 1.0))
# The series crawls for long arcs. As a function of the chord to the antipode, the ratio is smooth everywhere, and
# its Chebyshev interpolant is right to 0.0001%.
_FAR_FIT = Chebyshev.interpolate(lambda other: 2 * np.arccos(other / 2) / np.sqrt(4 - other**2), 7, domain=[0, 2])
FAR_RATIO = tl.constexpr(tuple(_FAR_FIT.convert(kind=Polynomial).coef[::-1].tolist()))


@triton.jit
def load_points(side: tl.tuple, slots: tl.tensor, real: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """(day, second, x, y, z), each with a new AXIS to broadcast along. The compiler drops the planes nobody uses."""
    pointers, mask = tl.expand_dims(side.planes + slots, AXIS), tl.expand_dims(real, AXIS)
    return (
        tl.load(pointers, mask=mask, other=0.0),
        tl.load(pointers + side.total, mask=mask, other=0.0),
        tl.load(pointers + 2 * side.total, mask=mask, other=0.0),
        tl.load(pointers + 3 * side.total, mask=mask, other=0.0),
        tl.load(pointers + 4 * side.total, mask=mask, other=0.0),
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
def scaled_km(query: tl.tuple, key: tl.tuple, per_km: tl.tensor, tile: tl.tensor, FAR: tl.constexpr) -> tl.tensor:
    """per_km * the great-circle distance. Unless FAR, it is only a rising lower bound past NEAR_KM."""
    x, y, z = query[2] - key[2], query[3] - key[3], query[4] - key[4]
    square = tl.fma(x, x, tl.fma(y, y, z * z))
    if FAR:
        # Never selects `tile`, but adopts its layout. Triton would pass work this long through shared memory instead.
        square = tl.where(per_km > 0, square, tile)
        ratio = _polynomial(tl.sqrt(tl.abs(4 - square)), per_km * EARTH_RADIUS_KM, FAR_RATIO, 8)
    else:
        ratio = _polynomial(square, per_km * EARTH_RADIUS_KM, NEAR_RATIO, 3)
    return tl.sqrt(square) * ratio
