"""The mask of fastpoi.ops.dropout, bit for bit, in wrapping 32-bit arithmetic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastpoi.kernels.geometry import load_along
from fastpoi.kernels.tiles import reveal


class Dropout(NamedTuple):
    keys: Any
    threshold: Any
    gain: Any


@triton.jit
def open_keys(dropout: tl.tuple, relation: tl.tuple, stream: tl.tensor) -> tuple:
    """(where the queries' keys lie, where the keys' do, the key of one sequence and head)."""
    of_keys = dropout.keys + reveal(relation.queries[3])
    return dropout.keys, of_keys, tl.load(of_keys + reveal(relation.keys[3]) + stream) | 1


@triton.jit
def drop(x: tl.tensor, row_keys: tl.tensor, column_keys: tl.tensor, present: tl.tensor, dropout: tl.tuple) -> tl.tensor:
    """`x` [rows, columns] where it survives, else zero. `column_keys` points to the first column's."""
    words = row_keys * load_along(column_keys + tl.arange(0, present.shape[0]), present, 0)
    # With a constant zero, LLVM would choose after rounding to half precision, and then has to pack each pair again.
    return tl.where(words.to(tl.uint32) >= reveal(dropout.threshold).to(tl.uint32), x, 0.0 * dropout.gain)
