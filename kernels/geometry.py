"""Time gaps, distances and times of day for a tile of pairs, from the planes of a prepared trajectory."""

import math

import triton
import triton.language as tl

DAY_SECONDS = tl.constexpr(86_400.0)
EARTH_RADIUS_KM = tl.constexpr(6371.0088)
PI = tl.constexpr(math.pi)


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
def _arc_over_chord(square: tl.tensor, factor: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """factor * 2 asin(c / 2) / c by its series in `square` = c * c. The coefficients are hoisted out of the loops."""
    total = factor * _coefficient(TERMS - 1)
    for power in tl.static_range(TERMS - 2, -1, -1):
        total = total * square + factor * _coefficient(power)
    return total


@triton.constexpr_function
def _coefficient(power: int) -> float:
    return math.comb(2 * power, power) / (16**power * (2 * power + 1))


@triton.jit
def scaled_km(query: tl.tuple, key: tl.tuple, per_km: tl.tensor, FAR: tl.constexpr) -> tl.tensor:
    """per_km * the great-circle distance. Unless FAR, it is only a rising lower bound past NEAR_KM."""
    x, y, z = query[2] - key[2], query[3] - key[3], query[4] - key[4]
    square = x * x + y * y + z * z
    chord = tl.sqrt(square)
    per_radian = per_km * EARTH_RADIUS_KM
    if FAR:
        # The series is slow past a chord of 1. There, arc(c) = pi - 2 arc(sqrt(2 - c)).
        wide = square > 1
        square = tl.where(wide, tl.maximum(2 - chord, 0.0), square)
        arc = tl.sqrt(square) * _arc_over_chord(square, 1.0, 8)
        scaled = tl.where(wide, PI - 2 * arc, arc) * per_radian
    else:
        scaled = chord * _arc_over_chord(square, per_radian, 3)
    return scaled
