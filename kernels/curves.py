"""The curves on a tile of pairs: their values, and the gradients of their knots.

A pair's *position* on a curve is what both need:

    two knots     min(x / unit, 1)                   the interpolation weight itself
    more knots    min((1 + x / unit) / 2 ** 15, 1)   segment k is [2 ** (k - 15), 2 ** (k - 14)): its exponent bits
    daily         hours                              segment k is [k, k + 1)

The GPU clamps to 1 for free, within the instruction that makes a value. Everything that comes in fours is ordered
time, distance, daily, steps.
"""

import triton
import triton.language as tl

from fastpoi.kernels.geometry import daily_seconds, gap_seconds, scaled_km
from fastpoi.kernels.tiles import laid_out_like

HOURS = tl.constexpr(24)  # no other curve has this many knots, so the count tells the kind
DISTANCE = tl.constexpr(1)
FIRST_KNOT = tl.constexpr(2.0**-15)


@triton.constexpr_function
def _entries(knots: int) -> int:
    """The length of a curve's table, which `_segment` cannot leave."""
    return 2 if knots <= 2 else 16 if knots <= 16 else 32


@triton.constexpr_function
def _one_unit(knots: int) -> float:
    """How far one unit moves a position."""
    return 1.0 if knots == 2 else 2.0**-15


@triton.jit
def _per_position(segment: tl.tensor) -> tl.tensor:
    """One over the width of a doubling curve's segment: 2 ** (15 - segment)."""
    return tl.cast((127 + 15 - segment) << 23, tl.float32, bitcast=True)


@triton.jit
def _load_table(values: tl.tensor, head: tl.tensor, factor: tl.constexpr, KNOTS: tl.constexpr) -> tuple:
    """`factor` times a curve, as intercept + slope * position: the two scalars, or an int64 of both per segment."""
    values += head * KNOTS
    if KNOTS == 0:
        table = (0.0, 0.0)
    elif KNOTS == 2:
        table = (tl.load(values) * factor, (tl.load(values + 1) - tl.load(values)) * factor)
    else:
        knot = tl.minimum(tl.arange(0, _entries(KNOTS)), KNOTS - 1)
        left = tl.load(values + knot)
        if KNOTS == HOURS:
            slope = tl.load(values + (knot + 1) % HOURS) - left
            intercept = left - slope * knot
        else:
            rise = tl.load(values + tl.minimum(knot + 1, KNOTS - 1)) - left
            intercept, slope = left - rise, rise * _per_position(knot)
        low = (intercept * factor).to(tl.uint32, bitcast=True).to(tl.uint64)
        table = low | ((slope * factor).to(tl.uint32, bitcast=True).to(tl.uint64) << 32)
    return table


@triton.jit
def load_tables(curves: tl.tuple, head: tl.tensor, factor: tl.constexpr, P: tl.constexpr) -> tuple:
    return (
        _load_table(curves[0], head, factor, P.knots[0]),
        _load_table(curves[1], head, factor, P.knots[1]),
        _load_table(curves[2], head, factor, P.knots[2]),
        _load_table(curves[3], head, factor, P.knots[3]),
    )


@triton.jit
def _saturate(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0.0), 1.0)


@triton.jit
def _position(x: tl.tensor, factor: tl.tensor, KNOTS: tl.constexpr) -> tl.tensor:
    """From x * factor, which counts hours, or units of `_one_unit`."""
    if KNOTS == 2:
        position = _saturate(x * factor)
    else:
        # The gather needs a flat tile. Unless all uses share one flattening, Triton computes the geometry for each.
        flat = (x * factor if KNOTS == HOURS else tl.fma(x, factor, FIRST_KNOT)).reshape(x.numel)
        position = (tl.abs(flat) if KNOTS == HOURS else _saturate(flat)).reshape(x.shape)
    return position


@triton.jit
def find_positions(query: tl.tuple, key: tl.tuple, rates: tl.tuple, tile: tl.tensor, P: tl.constexpr) -> tuple:
    """Each pair's positions. `rates` is 1 / unit of the time and distance curves; `tile` lends its layout."""
    time, distance, daily, steps = 0.0, 0.0, 0.0, 0.0
    if P.knots[0] > 0:
        time = _position(gap_seconds(query, key), rates[0] * _one_unit(P.knots[0]), P.knots[0])
    if P.knots[1] > 0:
        chord, ratio = scaled_km(query[2], key[2], rates[1] * _one_unit(P.knots[1]), tile, P.far)
        distance = _position(chord, ratio, P.knots[1])
    if P.knots[2] > 0:
        daily = _position(daily_seconds(query, key), 1 / 3600, HOURS)
    if P.knots[3] > 0:
        steps = _position(tl.abs(query[3] - key[3]), _one_unit(P.knots[3]), P.knots[3])
    return time, distance, daily, steps


@triton.jit
def _segment(position: tl.tensor, KNOTS: tl.constexpr) -> tl.tensor:
    """Read from the float's bits, as conversions are slow, and masked, so that even a NaN indexes the table."""
    if KNOTS == HOURS:
        bits = (position + 32.0).to(tl.int32, bitcast=True) >> 18
    else:
        bits = position.to(tl.int32, bitcast=True) >> 23
    return bits & (_entries(KNOTS) - 1)


@triton.jit
def _add_curve(
    total: tl.tensor, table: tl.tuple, position: tl.tensor, KNOTS: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    if KNOTS == 2:
        total = tl.fma(table[1], position, total)
        if not P.softmax:
            total += table[0]
    elif KNOTS > 2:
        # A flat gather is one read of shared memory a pair, in the tile's own layout.
        line = tl.gather(table, _segment(position.reshape(position.numel), KNOTS), 0).reshape(position.shape)
        total += line.to(tl.uint32).to(tl.float32, bitcast=True)
        total = tl.fma((line >> 32).to(tl.uint32).to(tl.float32, bitcast=True), position, total)
    return total


@triton.jit
def add_bias(total: tl.tensor, tables: tl.tuple, positions: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """total + the curves at `positions`, [own, step]."""
    for curve in tl.static_range(4):
        total = _add_curve(total, tables[curve], positions[curve], P.knots[curve], P)
    return total


@triton.jit
def zero_sums(P: tl.constexpr) -> tuple:
    """Each row's gradient of each knot. Rows stay apart until the end, so that warps need not meet for a sum."""
    return (
        tl.full([P.own, _entries(P.knots[0])], 0.0, tl.float32),
        tl.full([P.own, _entries(P.knots[1])], 0.0, tl.float32),
        tl.full([P.own, _entries(P.knots[2])], 0.0, tl.float32),
        tl.full([P.own, _entries(P.knots[3])], 0.0, tl.float32),
    )


@triton.jit
def add_to_column(sums: tl.tensor, column: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, sums.shape[1])[None, :] == column, sums + amounts[:, None], sums)


@triton.jit
def _reach(position: tl.tensor, grad: tl.tensor, MASKED: tl.constexpr, KNOTS: tl.constexpr) -> tuple:
    """The first and the last segment of a tile's pairs."""
    # Positive floats sort as their bits do. A masked pair must not widen the range, and -1 loses both contests.
    bits = laid_out_like(position, grad).to(tl.int32, bitcast=True)
    bits = (tl.where(grad != 0, bits, -1) if MASKED else bits).reshape(bits.numel)
    least, greatest = tl.min(bits.to(tl.uint32), 0), tl.max(bits, 0)
    return _segment(least.to(tl.float32, bitcast=True), KNOTS), _segment(greatest.to(tl.float32, bitcast=True), KNOTS)


@triton.jit
def _spread(
    sums: tl.tensor, grad: tl.tensor, position: tl.tensor, MASKED: tl.constexpr, CURVE: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Add a tile's share to `sums`, with no scatter.

    Let ramp k rise from 0 to 1 along segment k. Knot k's weight is ramp k - 1 minus ramp k, so a segment costs two
    instructions a pair, and only the segments that the tile reaches are visited.
    """
    KNOTS: tl.constexpr = P.knots[CURVE]
    if KNOTS == 2:
        ramp = tl.sum(grad * position, 1)
        # A whole row of a softmax's gradient sums to zero.
        sums = add_to_column(add_to_column(sums, 1, ramp), 0, -ramp if P.softmax else tl.sum(grad, 1) - ramp)
    elif KNOTS > 2:
        low, high = _reach(position, grad, MASKED, KNOTS)
        if CURVE == DISTANCE:
            low = 0  # people return, so nearly every tile has a distance of zero, and the search would not pay
        stop = tl.minimum(high + 1, KNOTS if KNOTS == HOURS else KNOTS - 1)
        previous = tl.sum(grad, 1)
        # Triton prefetches no tiles for a loop that directly holds another; behind an `if`, it does.
        if low < stop:
            for segment in range(low, stop):
                along = position - segment if KNOTS == HOURS else position * _per_position(segment) - 1.0
                ramp = tl.sum(grad * _saturate(along), 1)
                sums = add_to_column(sums, segment, previous - ramp)
                previous = ramp
        sums = add_to_column(sums, stop % KNOTS, previous)
    return sums


@triton.jit
def spread_gradient(
    sums: tl.tuple, grad: tl.tensor, positions: tl.tuple, MASKED: tl.constexpr, P: tl.constexpr
) -> tuple:
    """`sums` plus the knots' gradients from the bias's `grad` [own, step], which is zero at pairs that do not count."""
    return (
        _spread(sums[0], grad, positions[0], MASKED, 0, P),
        _spread(sums[1], grad, positions[1], MASKED, 1, P),
        _spread(sums[2], grad, positions[2], MASKED, 2, P),
        _spread(sums[3], grad, positions[3], MASKED, 3, P),
    )


@triton.jit
def _store_sum(partial: tl.tensor, sums: tl.tensor, factor: tl.tensor, KNOTS: tl.constexpr) -> None:
    if KNOTS > 0:
        knot = tl.arange(0, _entries(KNOTS))
        tl.store(partial + tl.program_id(0).to(tl.int64) * KNOTS + knot, tl.sum(sums, 0) * factor, mask=knot < KNOTS)


@triton.jit
def store_sums(partials: tl.tuple, sums: tl.tuple, factor: tl.tensor, P: tl.constexpr) -> None:
    """Write this program's row of each [programs, knots] partial gradient. The launcher sums them in a fixed order."""
    for curve in tl.static_range(4):
        _store_sum(partials[curve], sums[curve], factor, P.knots[curve])
