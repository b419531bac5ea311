"""Launchers of the C++ kernels. A `call` is an op's arguments, by name.

The extension reads tensors in place, and copies those whose dtype or strides do not suit it.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, get_num_threads

from fastpoi import _C
from fastpoi.ops.operator import Gradients
from fastpoi.ops.relation import CURVES


def _filling(*tensors: Any) -> AbstractContextManager[Any]:
    """Float32 tensors to write results to. Those of half precision, which come first, are narrowed at the end."""
    return nullcontext(tensors) if tensors[0].dtype is torch.float32 else _widened(tensors)


@contextmanager
def _widened(tensors: tuple[Tensor | None, ...]) -> Iterator[list[Tensor | None]]:
    wide = [x if x is None or x.dtype is torch.float32 else torch.empty_like(x, dtype=torch.float32) for x in tensors]
    yield wide
    for tensor, result in zip(tensors, wide, strict=True):
        if tensor is not None and result is not None and result is not tensor:
            tensor.copy_(result)


def _curves(grads: Gradients) -> list[Tensor | None]:
    return [grads.get(name) for name in CURVES]


def attention_forward(call: Any, out: Tensor, lse: Tensor) -> None:
    with _filling(out) as (result,):
        _C.attention_forward(call, result, lse, get_num_threads())


def attention_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    terms = grads["mask"].zero_() if "mask" in grads else None, grads["key_table"], grads["value_table"]
    wanted = [grads[name] for name in "qk" if name in grads]
    if not call.scale:
        while wanted:
            wanted.pop().zero_()
    with _filling(grads["v"], *((grads["q"], grads["k"]) if wanted else (None, None))) as (dv, dq, dk):
        _C.attention_backward(call, *outputs, grad, [dq, dk, dv, *terms], _curves(grads), get_num_threads())


def bias_forward(call: Any, out: Tensor) -> None:
    with _filling(out) as (result,):
        _C.bias_forward(call.relation, result, get_num_threads())


def bias_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    _C.bias_backward(call.relation, grad, _curves(grads), get_num_threads())


def _returns(call: Any, lse: Tensor | None) -> tuple[Any, ...]:
    ids = call.query_codes, call.key_codes, call.pois, call.targets
    return call.q, call.k, call.relation, 1.0, call.match_weights, *ids, lse


def returns_forward(call: Any, share: Tensor, lse: Tensor) -> None:
    _C.returns_forward(_returns(call, lse), get_num_threads())
    torch.sub(lse[1], lse[0], out=share)


def return_scores(call: Any, scores: Tensor) -> None:
    _C.return_scores(_returns(call, None), scores, get_num_threads())


def returns_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    with _widened((grads["q"], grads["k"], grads["match_weights"])) as results:
        both = torch.stack([-grad, grad])
        _C.returns_backward(_returns(call, outputs[1]), both, *results, _curves(grads), get_num_threads())


def dense_forward(call: Any, out: Tensor) -> None:
    _C.dense_forward(call, out, get_num_threads())


def dense_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    weights = [grads[name] for name in ("weight", "bias", "gain", "shift")]
    _C.dense_backward(call, outputs[0], grad, grads["x"], weights, get_num_threads())


def layer_forward(call: Any, *outputs: Tensor) -> None:
    _C.layer_forward(call, outputs, get_num_threads())


def layer_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    weights = [grads[name] for name in call.weights._fields]
    _C.layer_backward(call, outputs, grad, grads["x"], weights, _curves(grads), get_num_threads())


def _recurrence(call: Any, *outputs: Tensor) -> tuple[Any, ...]:
    weights = call.weight_ih, call.weight_hh, call.bias_ih + call.bias_hh
    return call.x, *weights, call.starts, call.stops, call.others, call.query, call.reverse, *outputs


def recurrence_forward(call: Any, out: Tensor, gates: Tensor) -> None:
    _C.recurrence_forward(_recurrence(call, out, gates), get_num_threads())


def recurrence_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    results = [grads[name] for name in ("x", "weight_ih", "weight_hh", "bias_ih", "others", "query")]
    _C.recurrence_backward(_recurrence(call, *outputs), grad, results, get_num_threads())
    if "bias_hh" in grads:
        grads["bias_hh"].copy_(results[3])


def row_sums_forward(call: Any, out: Tensor, weights: Tensor | None = None) -> None:
    with _filling(out) as (result,):
        _C.gather_rows(call.table, call.ids, weights, result, get_num_threads())


def _scatter(call: Any, source: Tensor, weights: Tensor | None, table: Tensor) -> None:
    with _filling(table) as (result,):
        _C.scatter_rows(source, call.ids, weights, result, get_num_threads())


def row_sums_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    _scatter(call, grad, None, grads["table"])


def row_scores_forward(call: Any, out: Tensor) -> None:
    with _filling(out) as (result,):
        _C.dot_rows(call.query, call.table, call.ids, result, get_num_threads())


def row_scores_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    if "query" in grads:
        row_sums_forward(call, grads["query"], grad)
    if "table" in grads:
        _scatter(call, call.query, grad, grads["table"])


def scan_catalogue(call: Any, found: Any) -> None:
    inputs = call.exclude, call.targets, call.thresholds, call.offered, call.compact, call.steps
    _C.scan_catalogue(call.scorer, *inputs, *(x if x.numel() else None for x in found), get_num_threads())


def cross_entropy_gradients(call: Any, lse: Tensor, weights: Tensor, grads: Mapping[str, Tensor]) -> None:
    results = [grads.get(name) for name in ("query", "table", "bias", "curve")]
    _C.cross_entropy_gradients(call.scorer, call.targets, lse, any(call.early), weights, results, get_num_threads())


def row_adam(call: Any, moments: Tensor, grad: Tensor, settings: tuple[float, ...]) -> None:
    _C.row_adam(call.table, moments, grad, call.ids, settings, get_num_threads())


def _matching(call: Any) -> tuple[Any, ...]:
    return call.values, call.table, call.rows, call.ids, call.points, call.relation


def matching_forward(call: Any, out: Tensor) -> None:
    _C.matching_forward(_matching(call), out, get_num_threads())


def matching_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    vectors = call.table.new_empty(call.rows.numel(), call.table.shape[1])
    _C.matching_backward(_matching(call), grad, grads["values"], vectors, get_num_threads())
    if "table" in grads:
        _C.scatter_rows(vectors, call.rows, None, grads["table"], get_num_threads())


def match_catalogue(call: Any, asking: Tensor, out: Tensor) -> None:
    _C.match_catalogue(_matching(call), asking, out, get_num_threads())
