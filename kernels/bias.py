"""The dense relation bias, forward and backward.

    bias[b, h, i, j] = time(gap) + distance(km) + daily(gap mod 24 h), and zero where i or j is padding

The bias and its gradient are [B, H, n_q, n] with any strides. A program owns a block of its rows, of one sequence and
head. The tuples are described in launch.py.
"""

import triton
import triton.language as tl

from fastpoi.kernels.curves import add_bias, find_positions, load_tables, spread_gradient, store_sums, zero_sums
from fastpoi.kernels.geometry import load_points
from fastpoi.kernels.tiles import is_real, locate, open_side, reveal


@triton.jit
def _open_block(dense: tl.tensor, strides: tl.tuple, relation: tl.tuple, layout: tl.tuple, P: tl.constexpr) -> tuple:
    """(head, keys, row slots, which are real, their points, pointers to their first column)."""
    sequence, head, block, packed = locate(layout, False)
    queries, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    slots = block * P.own + tl.arange(0, P.own)
    real = is_real(queries, slots)
    rows = dense + sequence * reveal(strides[0]) + head * reveal(strides[1]) + slots[:, None] * reveal(strides[2])
    return head, keys, slots, real, load_points(queries, slots, real, 1), rows


@triton.jit
def forward_kernel(out: tl.tensor, strides: tl.tuple, relation: tl.tuple, layout: tl.tuple, P: tl.constexpr) -> None:
    """Fill the block's rows, whose columns are adjacent."""
    head, keys, slots, real, points, rows = _open_block(out, strides, relation, layout, P)
    tables = load_tables(relation.curves, head, 1.0, P)
    height, length = reveal(relation.queries[3]).to(tl.int32), reveal(relation.keys[3]).to(tl.int32)
    any_real = tl.max(real.to(tl.int32)) > 0
    for start in range(0, length, P.step):
        columns = start + tl.arange(0, P.step)
        bias = tl.full([P.own, P.step], 0.0, tl.float32)
        if any_real & (start < keys.stop) & (start + P.step > keys.first):
            present = is_real(keys, columns)
            positions = find_positions(points, load_points(keys, columns, present, 0), relation.rates, P)
            bias = tl.where(real[:, None] & present[None, :], add_bias(bias, tables, positions, P), 0.0)
        inside = (slots < height)[:, None] & (columns < length)[None, :]
        tl.store(rows + columns[None, :], bias.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize_on_alignment=["grad"])
def backward_kernel(
    grad: tl.tensor, strides: tl.tuple, partials: tl.tuple, relation: tl.tuple, layout: tl.tuple, P: tl.constexpr
) -> None:
    """Fill the block's row of the curves' partial gradients."""
    _, keys, _, real, points, rows = _open_block(grad, strides, relation, layout, P)
    sums = zero_sums(P)
    for start in range(keys.first, tl.where(tl.max(real.to(tl.int32)) > 0, keys.stop, 0), P.step):
        columns = start + tl.arange(0, P.step)
        present = is_real(keys, columns)
        positions = find_positions(points, load_points(keys, columns, present, 0), relation.rates, P)
        tile = tl.load(rows + columns[None, :] * reveal(strides[3]), mask=real[:, None] & present[None, :], other=0.0)
        sums = spread_gradient(sums, tile.to(tl.float32), positions, P)
    store_sums(partials, sums, 1.0, P)
