"""Which slots a program owns, which tiles it visits, and how their rows are read and written."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
REAL_PLANE = tl.constexpr(5)
SPAN_FIELDS = tl.constexpr(5)
_TAG = 1 << 62
_UNTAG = tl.constexpr(_TAG - 1)


def conceal(number: int) -> int:
    """Hide a stride or size from Triton, which compiles anew when an integer is 1, a multiple of 16 or past 32 bits.

    `do_not_specialize` does not reach into tuples. The result is always a 64-bit multiple of 16.
    """
    return _TAG | number << 4


@triton.jit
def reveal(number: tl.tensor) -> tl.tensor:
    return (number & _UNTAG) >> 4


@triton.jit
def laid_out_like(x: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """`x`, tied to the layout of `tile` by a choice that only LLVM sees through, and so at no cost.

    Triton would otherwise compute `x` again in another layout, or pass it through shared memory.
    """
    return tl.where(tl.program_id(0) >= 0, x, tile)


class Side(NamedTuple):
    """The queries or the keys of one sequence."""

    planes: Any  # pointer to the sequence's first slot in the first plane
    total: Any  # slots in a plane
    start: Any  # of the sequence in a plane
    origin: Any  # what the outermost stride of q, k or v multiplies
    length: Any
    first: Any  # the real slots lie in [first, stop)
    stop: Any
    holes: Any  # whether padding lies there too


@triton.jit
def locate(layout: tl.tuple, owners: tl.tuple, REVERSED: tl.constexpr, P: tl.constexpr) -> tuple:
    """This program's (sequence, head, block, packed). Neighbours share a head, and so its rows in the cache.

    Packed sequences of uneven lengths share one row of blocks, in which sequence s starts at start // own + s.
    """
    heads, blocks, sharing = reveal(layout[0]).to(tl.int32), reveal(layout[1]).to(tl.int32), reveal(layout[3])
    program = tl.program_id(0)
    sequence, block = program // blocks // heads, program % blocks
    if REVERSED:
        block = blocks - 1 - block
    past, first = sharing.to(tl.int32), 0
    while past - sequence > 1:
        middle = (sequence + past) // 2
        start = (tl.maximum(tl.load(owners[1] + middle.to(tl.int64) * SPAN_FIELDS), 0) // P.own + middle).to(tl.int32)
        reached = (start >= 0) & (start <= block)
        sequence, past = tl.where(reached, middle, sequence), tl.where(reached, past, middle)
        first = tl.where(reached, start, first)
    return sequence, program // blocks % heads, block - first, reveal(layout[2]) != 0


@triton.jit
def open_side(trajectory: tl.tuple, sequence: tl.tensor, packed: tl.tensor) -> tuple:
    """Read a sequence's span. It is clamped, because on CUDA nobody waits for the check of the offsets."""
    span = trajectory[1] + sequence.to(tl.int64) * SPAN_FIELDS
    total = reveal(trajectory[2])
    start = tl.minimum(tl.maximum(tl.load(span), 0), total)
    length = tl.minimum(tl.maximum(tl.load(span + 1), 0), tl.minimum(total - start, reveal(trajectory[3])))
    stop = tl.minimum(tl.maximum(tl.load(span + 3), 0), length).to(tl.int32)
    first = tl.minimum(tl.maximum(tl.load(span + 2), 0), stop).to(tl.int32)
    origin = tl.where(packed, start, sequence)
    holes = tl.load(span + 4) != stop - first
    return Side(trajectory[0] + start, total, start, origin, length.to(tl.int32), first, stop, holes)


@triton.jit
def is_real(side: tl.tuple, slots: tl.tensor) -> tl.tensor:
    return tl.load(side.planes + REAL_PLANE * side.total + slots, mask=slots < side.stop, other=0.0) > 0


@triton.jit
def own_slots(side: tl.tuple, block: tl.tensor, P: tl.constexpr) -> tuple:
    """(lowest slot, slots, which are real, where each is stored, which are stored) of a program's block.

    Blocks count from the first real slot, so left padding shifts no tile off the diagonal. Slots past the end
    wrap round to that padding, whose zeros someone has to write.
    """
    index = block * P.own + tl.arange(0, P.own)
    slots = side.first + index
    homes = tl.where(slots < side.length, slots, slots - side.length)
    return side.first + block * P.own, slots, is_real(side, slots), homes, index < side.length


@triton.jit
def _schedule(
    side: tl.tuple, start: tl.tensor, stop: tl.tensor, low: tl.tensor, high: tl.tensor, P: tl.constexpr
) -> tuple:
    """Tile [start, stop), of which [low, high) needs no mask: (start, edge tiles before, inner tiles, all tiles)."""
    tiles = (tl.maximum(stop - start, 0) + P.step - 1) // P.step
    before = (tl.maximum(low - start, 0) + P.step - 1) // P.step
    inner = tl.maximum(tl.maximum(tl.minimum(high, stop) - start, 0) // P.step - before, 0)
    return start, before, tl.where(side.holes, 0, inner), tiles


@triton.jit
def key_schedule(queries: tl.tuple, keys: tl.tuple, lowest: tl.tensor, P: tl.constexpr) -> tuple:
    """The tiles of keys that the block of queries from slot `lowest` can see."""
    stop, high = keys.stop, keys.stop
    if P.causal:
        lead = keys.length - queries.length
        stop = tl.minimum(stop, tl.minimum(lowest + P.own, queries.stop) + lead)
        high = lowest + lead + 1
    return _schedule(keys, keys.first, tl.where(lowest < queries.stop, stop, 0), keys.first, high, P)


@triton.jit
def query_schedule(queries: tl.tuple, keys: tl.tuple, lowest: tl.tensor, P: tl.constexpr) -> tuple:
    """The tiles of queries that can see the block of keys from slot `lowest`."""
    start, low = queries.first, queries.first
    if P.causal:
        lead = keys.length - queries.length
        start = tl.maximum(start, lowest - lead)
        low = lowest + P.own - 1 - lead
    return _schedule(queries, start, tl.where(lowest < keys.stop, queries.stop, 0), low, queries.stop, P)


@triton.jit
def count_tiles(schedule: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    return schedule[3] - schedule[2] if EDGE else schedule[2]


@triton.jit
def visit(side: tl.tuple, schedule: tl.tuple, tile: tl.tensor, EDGE: tl.constexpr, P: tl.constexpr) -> tuple:
    """(lowest slot, slots, which are real) of the `tile`-th edge or inner tile. An inner tile's mask folds away."""
    start, before, inner, _ = schedule
    lowest = start + (tl.where(tile < before, tile, tile + inner) if EDGE else before + tile) * P.step
    slots = lowest + tl.arange(0, P.step)
    return lowest, slots, is_real(side, slots) if EDGE else tl.full([P.step], True, tl.int1)


@triton.jit
def open_rows(tensor: tl.tensor, strides: tl.tuple, side: tl.tuple, head: tl.tensor, P: tl.constexpr) -> tuple:
    """(tensor, offset, row stride) of one sequence and head. Strides come in vectors, which proves their alignment."""
    offset = (side.origin * reveal(strides[0]) + head * reveal(strides[1])) * P.vector
    return tensor, offset, reveal(strides[2]) * P.vector


@triton.jit
def _row_pointer(rows: tl.tuple, slot: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """With the alignment that the launcher ensures. The hint is lost unless it is on the last scalar addition."""
    pointer = rows[0] + (rows[1] + slot * rows[2])
    return tl.multiple_of(pointer, P.vector * pointer.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _tile_mask(wanted: tl.tensor, P: tl.constexpr) -> tl.tensor:
    mask = wanted[:, None]
    if P.size < P.width:
        mask = mask & (tl.arange(0, P.width) < P.size)[None, :]
    return mask


@triton.jit
def load_rows(rows: tl.tuple, lowest: tl.tensor, real: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The rows from slot `lowest`, [len(real), width]. Padding is never read, so a NaN there goes nowhere."""
    # Only the tile's corner needs 64 bits: the launcher bounds the row stride.
    within = tl.arange(0, real.shape[0])[:, None] * rows[2].to(tl.int32) + tl.arange(0, P.width)[None, :]
    return tl.load(_row_pointer(rows, lowest, P) + within, mask=_tile_mask(real, P), other=0.0)


@triton.jit
def store_rows(rows: tl.tuple, slots: tl.tensor, stored: tl.tensor, values: tl.tensor, P: tl.constexpr) -> None:
    pointers = _row_pointer(rows, 0, P) + slots[:, None] * rows[2] + tl.arange(0, P.width)[None, :]
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=_tile_mask(stored, P))


@triton.jit
def _matrix_tile(matrix: tl.tensor, rows: tl.tensor, real: tl.tensor, column: tl.tensor, P: tl.constexpr) -> tuple:
    columns = column + tl.arange(0, P.width)[None, :]
    return matrix + rows[:, None].to(tl.int64) * P.size + columns, real[:, None] & (columns < P.size)


@triton.jit
def load_columns(matrix: tl.tensor, rows: tl.tensor, real: tl.tensor, column: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`width` columns, from `column` on, of any rows of a contiguous matrix that has `size` of them."""
    pointers, mask = _matrix_tile(matrix, rows, real, column, P)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_columns(
    matrix: tl.tensor, rows: tl.tensor, real: tl.tensor, column: tl.tensor, values: tl.tensor, P: tl.constexpr
) -> None:
    pointers, mask = _matrix_tile(matrix, rows, real, column, P)
    tl.store(pointers, values.to(matrix.dtype.element_ty), mask=mask)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """total + a b in float32, with `a` rounded to the dtype of `b`. `total` may be None."""
    a = a.to(b.dtype)
    if INTERPRETED:
        # The interpreter multiplies bfloat16's bit patterns as integers, with no error.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=P.precision)
