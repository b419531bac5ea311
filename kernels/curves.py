"""The three curves on a tile of pairs: their values, and the gradients of their knots.

A pair's *position* on a curve is what both need:

    two knots     min(x / unit, 1)                       the interpolation weight itself
    more knots    min(2 + 2 x / unit, 2 ** knots)        segment k is [2 ** (k + 1), 2 ** (k + 2)): its exponent bits
    daily         hours                                  segment k is [k, k + 1)

Everything that comes in threes is ordered time, distance, daily.
"""

import triton
import triton.language as tl

from fastpoi.kernels.geometry import daily_seconds, gap_seconds, scaled_km

HOURS = tl.constexpr(24)  # no other curve has this many knots, so the count tells the kind


@triton.constexpr_function
def _entries(knots: int) -> int:
    """The length of a curve's table, which `_segment` cannot leave."""
    return 2 if knots <= 2 else 16 if knots <= 16 else 32


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return tl.cast((exponent + 127) << 23, tl.float32, bitcast=True)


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
            intercept, slope = left - rise, rise * _power_of_two(-1 - knot)
        low = (intercept * factor).to(tl.uint32, bitcast=True).to(tl.uint64)
        table = low | ((slope * factor).to(tl.uint32, bitcast=True).to(tl.uint64) << 32)
    return table


@triton.jit
def load_tables(curves: tl.tuple, head: tl.tensor, factor: tl.constexpr, P: tl.constexpr) -> tuple:
    return (
        _load_table(curves[0], head, factor, P.time_knots),
        _load_table(curves[1], head, factor, P.distance_knots),
        _load_table(curves[2], head, factor, P.daily_knots),
    )


@triton.jit
def _saturate(x: tl.tensor) -> tl.tensor:
    """Free: the GPU folds it into the instruction that made x."""
    return tl.minimum(tl.maximum(x, 0.0), 1.0)


@triton.jit
def _position(units: tl.tensor, KNOTS: tl.constexpr) -> tl.tensor:
    """`units` is x / unit for two knots, twice that for more, and seconds for the daily curve."""
    if KNOTS == 2:
        position = _saturate(units)
    else:
        # The gather needs a flat tile. Unless all uses share one flattening, Triton computes the geometry for each.
        flat = units.reshape(units.numel)
        position = (flat * (1 / 3600) if KNOTS == HOURS else tl.minimum(flat + 2.0, 2.0**KNOTS)).reshape(units.shape)
    return position


@triton.jit
def find_positions(query: tl.tuple, key: tl.tuple, rates: tl.tuple, tile: tl.tensor, P: tl.constexpr) -> tuple:
    """Each pair's positions. `rates` is 1 / unit of the time and distance curves; `tile` lends its layout."""
    time, distance, daily = 0.0, 0.0, 0.0
    if P.time_knots > 0:
        time = _position(gap_seconds(query, key) * (rates[0] * (1 if P.time_knots == 2 else 2)), P.time_knots)
    if P.distance_knots > 0:
        units = scaled_km(query, key, rates[1] * (1 if P.distance_knots == 2 else 2), tile, P.far)
        distance = _position(units, P.distance_knots)
    if P.daily_knots > 0:
        daily = _position(daily_seconds(query, key), HOURS)
    return time, distance, daily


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
        total += table[1] * position
        if not P.softmax:
            total += table[0]
    elif KNOTS > 2:
        # A flat gather is one read of shared memory a pair, in the tile's own layout.
        line = tl.gather(table, _segment(position.reshape(position.numel), KNOTS), 0).reshape(position.shape)
        total += line.to(tl.uint32).to(tl.float32, bitcast=True)
        total += (line >> 32).to(tl.uint32).to(tl.float32, bitcast=True) * position
    return total


@triton.jit
def add_bias(total: tl.tensor, tables: tl.tuple, positions: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """total + the curves at `positions`, [own, step]."""
    total = _add_curve(total, tables[0], positions[0], P.time_knots, P)
    total = _add_curve(total, tables[1], positions[1], P.distance_knots, P)
    return _add_curve(total, tables[2], positions[2], P.daily_knots, P)


@triton.jit
def zero_sums(P: tl.constexpr) -> tuple:
    """Each row's gradient of each knot. Rows stay apart until the end, so that warps need not meet for a sum."""
    return (
        tl.full([P.own, _entries(P.time_knots)], 0.0, tl.float32),
        tl.full([P.own, _entries(P.distance_knots)], 0.0, tl.float32),
        tl.full([P.own, _entries(P.daily_knots)], 0.0, tl.float32),
    )


@triton.jit
def _add_to_knot(sums: tl.tensor, knot: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, sums.shape[1])[None, :] == knot, sums + amounts[:, None], sums)


@triton.jit
def _spread(sums: tl.tensor, grad: tl.tensor, position: tl.tensor, KNOTS: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Add a tile's share to `sums`, with no scatter.

    Let ramp k rise from 0 to 1 along segment k. Knot k's weight is ramp k - 1 minus ramp k, so a segment costs two
    instructions a pair, and only the segments that the tile reaches are visited.
    """
    if KNOTS == 2:
        ramp = tl.sum(grad * position, 1)
        # A whole row of a softmax's gradient sums to zero.
        sums = _add_to_knot(_add_to_knot(sums, 1, ramp), 0, -ramp if P.softmax else tl.sum(grad, 1) - ramp)
    elif KNOTS > 2:
        # Masked pairs must not widen the range. Positive floats sort as their bits do, and -1 loses both contests.
        bits = tl.where(grad != 0, position.to(tl.int32, bitcast=True), -1)
        low = _segment(tl.min(tl.min(bits.to(tl.uint32), 1), 0).to(tl.float32, bitcast=True), KNOTS)
        high = _segment(tl.max(tl.max(bits, 1), 0).to(tl.float32, bitcast=True), KNOTS)
        stop = tl.minimum(high + 1, KNOTS if KNOTS == HOURS else KNOTS - 1)
        previous = tl.sum(grad, 1)
        # Triton prefetches no tiles for a loop that directly holds another; behind an `if`, it does.
        if low < stop:
            for segment in range(low, stop):
                along = position - segment if KNOTS == HOURS else position * _power_of_two(-1 - segment) - 1.0
                ramp = tl.sum(grad * _saturate(along), 1)
                sums = _add_to_knot(sums, segment, previous - ramp)
                previous = ramp
        sums = _add_to_knot(sums, stop % KNOTS, previous)
    return sums


@triton.jit
def spread_gradient(sums: tl.tuple, grad: tl.tensor, positions: tl.tuple, P: tl.constexpr) -> tuple:
    """`sums` plus the knots' gradients from the bias's `grad` [own, step], which is zero at pairs that do not count."""
    return (
        _spread(sums[0], grad, positions[0], P.time_knots, P),
        _spread(sums[1], grad, positions[1], P.distance_knots, P),
        _spread(sums[2], grad, positions[2], P.daily_knots, P),
    )


@triton.jit
def _store_sum(partial: tl.tensor, sums: tl.tensor, factor: tl.tensor, KNOTS: tl.constexpr) -> None:
    if KNOTS > 0:
        knot = tl.arange(0, _entries(KNOTS))
        tl.store(partial + tl.program_id(0).to(tl.int64) * KNOTS + knot, tl.sum(sums, 0) * factor, mask=knot < KNOTS)


@triton.jit
def store_sums(partials: tl.tuple, sums: tl.tuple, factor: tl.tensor, P: tl.constexpr) -> None:
    """Write this program's row of each [programs, knots] partial gradient. The launcher sums them in a fixed order."""
    _store_sum(partials[0], sums[0], factor, P.time_knots)
    _store_sum(partials[1], sums[1], factor, P.distance_knots)
    _store_sum(partials[2], sums[2], factor, P.daily_knots)
