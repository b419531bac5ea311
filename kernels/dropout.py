"""The generator of fastpoi.ops.dropout, bit for bit, in wrapping 32-bit arithmetic."""

import triton
import triton.language as tl

from fastpoi.kernels.tiles import reveal

GOLDEN, FIRST, SECOND = tl.constexpr(0x9E3779B9), tl.constexpr(0x7FEB352D), tl.constexpr(0x846CA68B)
QUERY, KEY = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = x * FIRST
    return (x ^ (x >> 15)) * SECOND


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = _scramble(x ^ (x >> 16))
    return x ^ (x >> 16)


@triton.jit
def open_stream(seed: tl.tensor, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The key of one sequence and head. `seed` points to an int64."""
    bits = tl.load(seed)
    key = _mix(bits.to(tl.uint32) + sequence.to(tl.uint32) * GOLDEN)
    return _mix(key + (bits >> 32).to(tl.uint32) + head.to(tl.uint32) * GOLDEN)


@triton.jit
def slot_keys(stream: tl.tensor, slots: tl.tensor, ROLE: tl.constexpr) -> tl.tensor:
    """The key of each slot, as a QUERY or as a KEY."""
    return _mix(stream + (2 * slots + ROLE).to(tl.uint32) * GOLDEN)


@triton.jit
def kept(row_keys: tl.tensor, column_keys: tl.tensor, dropout: tl.tuple) -> tl.tensor:
    """[rows, columns], true where a weight survives. Either side may be the queries."""
    return _scramble(row_keys[:, None] ^ column_keys[None, :]) >= reveal(dropout.threshold).to(tl.uint32)
