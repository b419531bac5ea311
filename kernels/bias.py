"""The dense relation bias, forward and backward.

    bias[b, h, i, j] = time(gap) + distance(km) + daily(gap mod 24 h), and zero where i or j is padding

The bias and its gradient are [B, H, n_q, n] with adjacent columns. A program owns a block of keys of one sequence and
head. Its tiles are transposed, with a key to each thread: accesses coalesce, and a key's sums stay in its thread.

The tuples are described in launch.py.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastpoi.kernels.curves import add_bias, find_positions, load_tables, spread_gradient, store_sums, zero_sums
from fastpoi.kernels.geometry import load_points
from fastpoi.kernels.launch import Grid, curves_plan
from fastpoi.kernels.plan import BIAS_TILING
from fastpoi.kernels.tiles import conceal, is_real, locate, open_side, reveal


@triton.jit
def _open_block(dense: tl.tensor, strides: tl.tuple, relation: tl.tuple, layout: tl.tuple, P: tl.constexpr) -> tuple:
    """(head, queries, end of those that matter, key slots, which are real, their points, their row 0 in `dense`)."""
    sequence, head, block, packed = locate(layout, relation.keys, False, P)
    queries, keys = open_side(relation.queries, sequence, packed), open_side(relation.keys, sequence, packed)
    slots = block * P.own + tl.arange(0, P.own)
    real = is_real(keys, slots)
    stop = tl.where(tl.max(real.to(tl.int32), 0) > 0, queries.stop, 0)
    top = dense + sequence * reveal(strides[0]) + head * reveal(strides[1]) + slots[:, None]
    return head, queries, stop, slots, real, load_points(keys, block * P.own, real, 1), top


@triton.jit
def forward_kernel(out: tl.tensor, strides: tl.tuple, relation: tl.tuple, layout: tl.tuple, P: tl.constexpr) -> None:
    """Fill the block's columns of `out`."""
    head, queries, stop, slots, real, points, top = _open_block(out, strides, relation, layout, P)
    tables = load_tables(relation.curves, head, 1.0, P)
    height, length = reveal(relation.queries[3]).to(tl.int32), reveal(relation.keys[3]).to(tl.int32)
    for start in range(0, height, P.step):
        rows = start + tl.arange(0, P.step)
        bias = tl.full([P.own, P.step], 0.0, tl.float32)
        if (start < stop) & (start + P.step > queries.first):
            present = is_real(queries, rows)
            positions = find_positions(load_points(queries, start, present, 0), points, relation.rates, bias, P)
            bias = tl.where(real[:, None] & present[None, :], add_bias(bias, tables, positions, P), 0.0)
        inside = (slots < length)[:, None] & (rows < height)[None, :]
        tl.store(top + rows[None, :] * reveal(strides[2]), bias.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize_on_alignment=["grad"])
def backward_kernel(
    grad: tl.tensor, strides: tl.tuple, partials: tl.tuple, relation: tl.tuple, layout: tl.tuple, P: tl.constexpr
) -> None:
    """Fill the block's row of the curves' partial gradients."""
    _, queries, stop, _, real, points, top = _open_block(grad, strides, relation, layout, P)
    sums = zero_sums(P)
    for start in range(queries.first, stop, P.step):
        rows = start + tl.arange(0, P.step)
        present = is_real(queries, rows)
        tile = tl.load(top + rows[None, :] * reveal(strides[2]), mask=real[:, None] & present[None, :], other=0.0)
        tile = tile.to(tl.float32)
        positions = find_positions(load_points(queries, start, present, 0), points, relation.rates, tile, P)
        sums = spread_gradient(sums, tile, positions, True, P)
    store_sums(partials, sums, 1.0, P)


def bias_forward(call: Any, out: Tensor) -> None:
    grid = Grid(call.relation, out.shape[1], "key", BIAS_TILING, padded=True)
    plan = curves_plan(call.relation.curves, call.relation.distance_unit)
    grid.launch(forward_kernel, (out, tuple(map(conceal, out.stride()))), plan)


def bias_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Mapping[str, Tensor]) -> None:
    grad = grad if grad.stride(3) == 1 else grad.contiguous()
    grid = Grid(call.relation, grad.shape[1], "key", BIAS_TILING)
    plan = curves_plan(call.relation.curves, call.relation.distance_unit)
    with grid.partials(grads) as partials:
        grid.launch(backward_kernel, (grad, tuple(map(conceal, grad.stride())), partials), plan)
