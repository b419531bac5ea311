"""Work on chosen rows of an embedding table, with no [N, k, d] tensor on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastpoi import _C
from fastpoi.ops.backend import is_cpu_float32
from fastpoi.ops.cpu import view
from fastpoi.ops.operator import operator


def _check(table: Tensor, ids: Tensor) -> None:
    if table.dim() != 2 or not table.is_floating_point():
        raise ValueError(f"table is {table.dtype} {list(table.shape)}; expected floating-point [P, d]")
    if ids.dtype != torch.int64 or ids.dim() < 1 or ids.device != table.device:
        raise ValueError(f"ids is {ids.dtype} {list(ids.shape)} on {ids.device}; expected int64 [..., k] beside table")


def row_sums(table: Tensor, ids: Tensor) -> Tensor:
    """table[ids].sum(-2): [P, d] and [..., k] give [..., d]."""
    _check(table, ids)
    if not is_cpu_float32(table) or not ids.numel():
        return functional.embedding(ids, table).sum(-2)
    return _gather(table, ids.reshape(-1, ids.shape[-1]), None).view(*ids.shape[:-1], table.shape[1])


def row_scores(query: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    """The inner products of query [..., d] with table[ids], for ids [..., k]."""
    _check(table, ids)
    if query.shape != (*ids.shape[:-1], table.shape[1]) or query.device != table.device:
        raise ValueError(
            f"query is {list(query.shape)} on {query.device}; "
            f"ids and table call for {[*ids.shape[:-1], table.shape[1]]} on {table.device}"
        )
    if not is_cpu_float32(query, table) or not ids.numel():
        return (functional.embedding(ids, table) * query[..., None, :]).sum(-1)
    return _dot(query.reshape(-1, table.shape[1]), table, ids.reshape(-1, ids.shape[-1])).view(ids.shape)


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
    if is_cpu_float32(table, moments, grad) and table.is_contiguous() and moments.is_contiguous():
        settings = step_size, beta1, beta2, variance_scale, eps, shrink
        _C.row_adam(view(table), view(moments), view(grad), view(rows), settings, torch.get_num_threads())
        return
    mean, square = moments[rows].unbind(1)
    mean, square = mean.lerp(grad, 1 - beta1), square.lerp(grad * grad, 1 - beta2)
    moments[rows] = torch.stack([mean, square], 1)
    table[rows] = table[rows] * shrink - step_size * mean / ((square * variance_scale).sqrt() + eps)


def _flat(tensor: Tensor | None) -> Any:
    return None if tensor is None else view(tensor.reshape(-1))


def _dot_kernel(query: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    out = query.new_empty(ids.shape)
    _C.dot_rows(view(query), view(table), _flat(ids), out.numpy(), torch.get_num_threads())
    return out


def _gather_kernel(table: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
    out = table.new_empty(ids.shape[0], table.shape[1])
    _C.gather_rows(view(table), _flat(ids), _flat(weights), out.numpy(), torch.get_num_threads())
    return out


def _scatter_kernel(source: Tensor, ids: Tensor, weights: Tensor | None, rows: int) -> Tensor:
    table = source.new_empty(rows, source.shape[1])
    _C.scatter_rows(view(source), _flat(ids), _flat(weights), table.numpy(), torch.get_num_threads())
    return table


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_dot(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    query, table, ids = ctx.saved_tensors
    return (
        _gather(table, ids, grad) if ctx.needs_input_grad[0] else None,
        _scatter(query, ids, grad, table.shape[0]) if ctx.needs_input_grad[1] else None,
        None,
    )


def _differentiate_gather(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
    table, ids, weights = ctx.saved_tensors
    return _scatter(grad, ids, weights, table.shape[0]), None, None if weights is None else _dot(grad, table, ids)


_dot = operator(
    "dot_rows",
    _dot_kernel,
    lambda query, table, ids: query.new_empty(ids.shape),
    gradient=(_remember, _differentiate_dot),
)
_gather = operator(
    "gather_rows",
    _gather_kernel,
    lambda table, ids, weights: table.new_empty(ids.shape[0], table.shape[1]),
    gradient=(_remember, _differentiate_gather),
)
_scatter = operator(
    "scatter_rows", _scatter_kernel, lambda source, ids, weights, rows: source.new_empty(rows, source.shape[1])
)
