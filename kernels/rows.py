"""Sums and inner products of chosen rows of a table, and their gradients, with no atomic addition.

    gather     out[n] = sum over j of weights[n, j] * table[ids[n, j]]
    dot        out[n, j] = query[n].table[ids[n, j]]
    scatter    the transpose of gather, from the ids in sorted order
    adam       one AdamW step on the rows ids [N, 1], in place

table is [P, d] and ids [N, k], all contiguous; `sizes` is (N, k, P). Absent weights are 1. An id outside the table
reads zeros, because on CUDA nobody waits for its check.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpoi.kernels.launch import start, tensor_core_width
from fastpoi.kernels.plan import ROWS_TILING, Plan
from fastpoi.kernels.tiles import conceal, load_columns, product, reveal, store_columns


@triton.jit
def _own_rows(count: tl.tensor, P: tl.constexpr) -> tuple:
    """(rows, which are real, first column) of a program's block of `count` rows of the result."""
    across: tl.constexpr = (P.size + P.width - 1) // P.width
    rows = (tl.program_id(0) // across).to(tl.int64) * P.own + tl.arange(0, P.own)
    return rows, rows < count, tl.program_id(0) % across * P.width


@triton.jit
def _look_up(
    table: tl.tensor, ids: tl.tensor, real: tl.tensor, column: tl.tensor, sizes: tl.tuple, P: tl.constexpr
) -> tl.tensor:
    chosen = tl.load(ids, mask=real, other=-1)
    return load_columns(table, chosen, (chosen >= 0) & (chosen < reveal(sizes[2])), column, P).to(tl.float32)


@triton.jit
def gather_kernel(
    table: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, sizes: tl.tuple, P: tl.constexpr
) -> None:
    """A program owns a block of `out` [N, d]."""
    rows, real, column = _own_rows(reveal(sizes[0]), P)
    total, k = tl.full([P.own, P.width], 0.0, tl.float32), reveal(sizes[1])
    for j in range(k):
        vectors = _look_up(table, ids + rows * k + j, real, column, sizes, P)
        if weights is not None:
            vectors *= tl.load(weights + rows * k + j, mask=real, other=0.0).to(tl.float32)[:, None]
        total += vectors
    store_columns(out, rows, real, column, total, P)


@triton.jit
def dot_kernel(
    table: tl.tensor, ids: tl.tensor, query: tl.tensor, out: tl.tensor, sizes: tl.tuple, P: tl.constexpr
) -> None:
    """A program owns `step` consecutive entries of `out` [N, k]."""
    entries = tl.program_id(0).to(tl.int64) * P.step + tl.arange(0, P.step)
    real = entries < reveal(sizes[0]) * reveal(sizes[1])
    total = tl.full([P.step, P.width], 0.0, tl.float32)
    for column in range(0, P.size, P.width):
        own = load_columns(query, entries // reveal(sizes[1]), real, column, P).to(tl.float32)
        total += own * _look_up(table, ids + entries, real, column, sizes, P)
    tl.store(out + entries, tl.sum(total, 1).to(out.dtype.element_ty), mask=real)


@triton.jit
def scatter_kernel(
    source: tl.tensor,
    ordered: tl.tuple,
    weights: tl.tensor,
    table: tl.tensor,
    sizes: tl.tuple,
    P: tl.constexpr,
) -> None:
    """A program owns a block of `table`. A product with a matrix of the weights adds up a tile of its entries.

    `ordered` is (the ids in order, the entry of each, where each block's start).
    """
    rows, real, column = _own_rows(reveal(sizes[2]), P)
    bounds = ordered[2] + tl.program_id(0) // ((P.size + P.width - 1) // P.width)
    total, stop = tl.full([P.own, P.width], 0.0, tl.float32), tl.load(bounds + 1)
    for first in range(tl.load(bounds), stop, P.step):
        places = first + tl.arange(0, P.step)
        present = places < stop
        ids, entries = tl.load(ordered[0] + places, mask=present, other=-1), tl.load(ordered[1] + places, mask=present)
        weight = 1.0 if weights is None else tl.load(weights + entries, mask=present).to(tl.float32)[None, :]
        vectors = load_columns(source, entries // reveal(sizes[1]), present, column, P).to(tl.float32)
        total = product(tl.where(rows[:, None] == ids[None, :], weight, 0.0), vectors, total, P)
    store_columns(table, rows, real, column, total, P)


@triton.jit
def adam_kernel(
    table: tl.tensor,
    ids: tl.tensor,
    moments: tl.tensor,
    grad: tl.tensor,
    settings: tl.tuple,
    sizes: tl.tuple,
    P: tl.constexpr,
) -> None:
    """A program owns a block of `grad` [N, d]. `moments` is [P, 2, d]."""
    step_size, beta1, beta2, variance_scale, eps, shrink = settings
    numbers, real, column = _own_rows(reveal(sizes[0]), P)
    rows = tl.load(ids + numbers, mask=real, other=-1)
    real = (rows >= 0) & (rows < reveal(sizes[2]))
    own = load_columns(grad, numbers, real, column, P).to(tl.float32)
    mean = load_columns(moments, 2 * rows, real, column, P) * beta1 + own * (1 - beta1)
    square = load_columns(moments, 2 * rows + 1, real, column, P) * beta2 + own * own * (1 - beta2)
    change = step_size * mean / (tl.sqrt(square * variance_scale) + eps)
    store_columns(table, rows, real, column, load_columns(table, rows, real, column, P) * shrink - change, P)
    store_columns(moments, 2 * rows, real, column, mean, P)
    store_columns(moments, 2 * rows + 1, real, column, square, P)


def _launch(kernel: Any, call: Any, rows: int | None, *buffers: Any) -> None:
    """With programs for the blocks of a result of so many `rows`, or else for the ids."""
    (pois, size), tiling = call.table.shape, ROWS_TILING
    plan = Plan((0, 0, 0, 0), False, size=size, width=min(tensor_core_width(size), 64), precision="tf32x3")
    programs = -(-call.ids.numel() // tiling.step) if rows is None else -(-rows // tiling.own) * -(-size // plan.width)
    arguments = (x.contiguous() if isinstance(x, Tensor) else x for x in buffers)
    start(kernel, programs, (*arguments, tuple(map(conceal, (*call.ids.shape, pois)))), plan, tiling)


def _scatter(call: Any, source: Tensor, weights: Tensor | None, table: Tensor) -> None:
    ids, entries = call.ids.flatten().int().sort(stable=True)
    firsts = torch.arange(0, len(table) + ROWS_TILING.own, ROWS_TILING.own, dtype=torch.int32, device=ids.device)
    _launch(scatter_kernel, call, len(table), source, (ids, entries, torch.searchsorted(ids, firsts)), weights, table)


def _check_ids(call: Any) -> None:
    least, greatest = call.ids.aminmax()
    message = f"ids has an id outside the table's rows, 0 to {len(call.table) - 1}"
    torch._assert_async((least >= 0) & (greatest < len(call.table)), message)


def row_sums_forward(call: Any, out: Tensor) -> None:
    _check_ids(call)
    _launch(gather_kernel, call, len(out), call.table, call.ids, None, out)


def row_sums_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Mapping[str, Tensor]) -> None:
    _scatter(call, grad, None, grads["table"])


def row_scores_forward(call: Any, out: Tensor) -> None:
    _check_ids(call)
    _launch(dot_kernel, call, None, call.table, call.ids, call.query, out)


def row_scores_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Mapping[str, Tensor]) -> None:
    if "query" in grads:
        _launch(gather_kernel, call, len(grad), call.table, call.ids, grad, grads["query"])
    if "table" in grads:
        _scatter(call, call.query, grad, grads["table"])


def row_adam(call: Any, moments: Tensor, grad: Tensor, settings: tuple[float, ...]) -> None:
    _check_ids(call)
    _launch(adam_kernel, call, len(grad), call.table, call.ids, moments, grad, settings)
