"""Work on chosen rows of an embedding table, with no [N, k, d] tensor and no atomic additions."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastpoi.ops.backend import choose_backend
from fastpoi.ops.operator import FusedOp, launcher


class RowSums(NamedTuple):
    table: Tensor  # [P, d]
    ids: Tensor  # [N, k]
    backend: str


class RowScores(NamedTuple):
    query: Tensor  # [N, d]
    table: Tensor
    ids: Tensor
    backend: str


def _backend(table: Tensor, ids: Tensor, dtype: torch.dtype) -> str:
    return choose_backend("auto", table.device, dtype) if ids.numel() and table.numel() else "reference"


def _check(table: Tensor, ids: Tensor) -> None:
    if table.dim() != 2 or not table.is_floating_point():
        raise ValueError(f"table is {table.dtype} {list(table.shape)}; expected floating-point [P, d]")
    if ids.dtype != torch.int64 or ids.dim() < 1 or ids.device != table.device:
        raise ValueError(f"ids is {ids.dtype} {list(ids.shape)} on {ids.device}; expected int64 [..., k] beside table")


def row_sums(table: Tensor, ids: Tensor) -> Tensor:
    """table[ids].sum(-2): [P, d] and [..., k] give [..., d]."""
    _check(table, ids)
    if ids.dim() == 2:
        return _sums(RowSums(table, ids, _backend(table, ids, table.dtype)))
    flat = ids.reshape(ids.shape[:-1].numel(), ids.shape[-1])
    return _sums(RowSums(table, flat, _backend(table, ids, table.dtype))).view(*ids.shape[:-1], table.shape[1])


def row_scores(query: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    """The inner products of query [..., d] with table[ids], for ids [..., k]."""
    _check(table, ids)
    if query.shape != (*ids.shape[:-1], table.shape[1]) or query.device != table.device:
        raise ValueError(
            f"query is {list(query.shape)} on {query.device}; "
            f"ids and table call for {[*ids.shape[:-1], table.shape[1]]} on {table.device}"
        )
    rows, dtype = ids.shape[:-1].numel(), torch.promote_types(query.dtype, table.dtype)
    if ids.dim() == 2:
        return _scores(RowScores(query, table, ids, _backend(table, ids, dtype)))
    flat = query.reshape(rows, table.shape[1]), table, ids.reshape(rows, ids.shape[-1])
    return _scores(RowScores(*flat, _backend(table, ids, dtype))).view(ids.shape)


@torch.no_grad()
def row_adam(
    table: Tensor, moments: Tensor, rows: Tensor, grad: Tensor, step: int, rate: float, weight_decay: float
) -> None:
    """One AdamW step, in place, on the distinct `rows` [R] of `table` [P, d]; the others and their moments rest.

    `moments` is [P, 2, d], `grad` is [R, d], and `step` counts from 1. A row that is zero and gets a zero gradient
    stays zero, so such a row may repeat as padding.
    """
    _check(table, rows)
    size = table.shape[1]
    if moments.shape != (len(table), 2, size) or grad.shape != (*rows.shape, size) or rows.dim() != 1:
        raise ValueError(f"moments {list(moments.shape)} and grad {list(grad.shape)} do not fit the table and rows")
    beta1, beta2, eps = 0.9, 0.999, 1e-8
    step_size, variance_scale, shrink = rate / (1 - beta1**step), 1 / (1 - beta2**step), 1 - rate * weight_decay
    in_place = all(x.dtype == torch.float32 and x.is_contiguous() for x in (table, moments))
    backend = _backend(table, rows, grad.dtype) if in_place else "reference"
    if backend != "reference":
        settings = step_size, beta1, beta2, variance_scale, eps, shrink
        launcher(backend, "rows", "row_adam")(RowSums(table, rows[:, None], backend), moments, grad, settings)
        return
    mean, square = moments[rows].unbind(1)
    mean, square = mean.lerp(grad, 1 - beta1), square.lerp(grad * grad, 1 - beta2)
    moments[rows] = torch.stack([mean, square], 1)
    table[rows] = table[rows] * shrink - step_size * mean / ((square * variance_scale).sqrt() + eps)


_sums = FusedOp(
    "row_sums",
    RowSums,
    lambda call: functional.embedding(call.ids, call.table).sum(-2, dtype=call.table.dtype),
    lambda call: [call.table.new_empty(call.ids.shape[0], call.table.shape[1])],
    ("table",),
    family="rows",
)
_scores = FusedOp(
    "row_scores",
    RowScores,
    lambda call: (functional.embedding(call.ids, call.table) * call.query[:, None]).sum(-1),
    lambda call: [call.table.new_empty(call.ids.shape, dtype=torch.promote_types(call.query.dtype, call.table.dtype))],
    ("query", "table"),
    family="rows",
)
