"""Launchers of the C++ kernels, and the way tensors reach the extension. A `call` is an op's arguments, by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpoi import _C
from fastpoi.ops.operator import Gradients
from fastpoi.ops.relation import CURVES, Relation


def view(tensor: Tensor | None) -> np.ndarray | None:
    """`tensor` as the kernels read it: half precision widened, and a last stride of 1."""
    if tensor is None:
        return None
    if tensor.dtype in (torch.float16, torch.bfloat16):
        tensor = tensor.float()
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).numpy(force=True)


@contextmanager
def _filling(*tensors: Tensor) -> Iterator[list[np.ndarray]]:
    """Float32 arrays to write results to. Those of half-precision tensors are narrowed at the end."""
    wide = [x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32) for x in tensors]
    yield [x.numpy() for x in wide]
    for tensor, result in zip(tensors, wide, strict=True):
        if result is not tensor:
            tensor.copy_(result)


def _relation(relation: Relation) -> tuple[Any, ...]:
    return (
        view(relation.query_planes.flatten(1)),
        view(relation.query_spans),
        view(relation.key_planes.flatten(1)),
        view(relation.key_spans),
        [view(values) for values in relation.curves],
        relation.time_unit,
        relation.distance_unit,
        relation.query_length,
        relation.key_length,
        relation.packed,
    )


def _curve_buffers(grads: Gradients) -> list[np.ndarray | None]:
    return [view(grads.get(name)) for name in CURVES]


def _attention(call: Any) -> tuple[Any, ...]:
    rows = view(call.q), view(call.k), view(call.v)
    terms = view(call.mask), view(call.key_table), view(call.value_table), _flat(call.units)
    return *rows, _relation(call.relation), view(call.dropout_keys), call.causal, call.scale, call.dropout_p, *terms


def attention_forward(call: Any, out: Tensor, lse: Tensor) -> None:
    with _filling(out, lse) as results:
        _C.attention_forward((*_attention(call), *results), torch.get_num_threads())


def attention_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    fields = (*_attention(call), *map(view, outputs))
    terms = map(view, (grads["mask"].zero_() if "mask" in grads else None, grads["key_table"], grads["value_table"]))
    with _filling(grads["q"], grads["k"], grads["v"]) as results:
        _C.attention_backward(fields, view(grad), [*results, *terms], _curve_buffers(grads), torch.get_num_threads())


def bias_forward(call: Any, out: Tensor) -> None:
    with _filling(out) as (result,):
        _C.bias_forward(_relation(call.relation), result, torch.get_num_threads())


def bias_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    _C.bias_backward(_relation(call.relation), view(grad), _curve_buffers(grads), torch.get_num_threads())


def _returns(call: Any, lse: Tensor) -> tuple[Any, ...]:
    ids = map(view, (call.query_codes, call.key_codes, call.pois, call.targets))
    return view(call.q), view(call.k), _relation(call.relation), 1.0, view(call.match_weights), *ids, view(lse)


def returns_forward(call: Any, share: Tensor, lse: Tensor) -> None:
    _C.returns_forward(_returns(call, lse), torch.get_num_threads())
    torch.sub(lse[1], lse[0], out=share)


def returns_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    fields, both = _returns(call, outputs[1]), view(torch.stack([-grad, grad]))
    with _filling(grads["q"], grads["k"], grads["match_weights"]) as (dq, dk, dweights):
        _C.returns_backward(fields, both, dq, dk, dweights, _curve_buffers(grads), torch.get_num_threads())


def _rows(x: Tensor | None) -> np.ndarray | None:
    return None if x is None else view(x.reshape(-1, x.shape[-1]))


def _dense(call: Any, out: Tensor | None) -> tuple[Any, ...]:
    weights = map(view, (call.weight, call.bias, call.gain, call.shift))
    return (
        _rows(call.x),
        *weights,
        _rows(call.residual),
        _rows(out),
        call.eps,
        call.relu,
        view(call.dropout_keys),
        call.dropout_p,
    )


def dense_forward(call: Any, out: Tensor) -> None:
    _C.dense_forward(_dense(call, out), torch.get_num_threads())


def dense_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    results = [_rows(grads["x"]), *(view(grads[name]) for name in ("weight", "bias", "gain", "shift"))]
    _C.dense_backward(_dense(call, outputs[0] if outputs else None), _rows(grad), results, torch.get_num_threads())


def _flat(x: Tensor | None) -> np.ndarray | None:
    return None if x is None else view(x.reshape(-1))


def row_sums_forward(call: Any, out: Tensor, weights: Tensor | None = None) -> None:
    with _filling(out) as (result,):
        _C.gather_rows(view(call.table), _flat(call.ids), _flat(weights), result, torch.get_num_threads())


def _scatter(call: Any, source: Tensor, weights: Tensor | None, table: Tensor) -> None:
    with _filling(table) as (result,):
        _C.scatter_rows(view(source), _flat(call.ids), _flat(weights), result, torch.get_num_threads())


def row_sums_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    _scatter(call, grad, None, grads["table"])


def row_scores_forward(call: Any, out: Tensor) -> None:
    with _filling(out) as (result,):
        _C.dot_rows(view(call.query), view(call.table), _flat(call.ids), result, torch.get_num_threads())


def row_scores_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    if "query" in grads:
        row_sums_forward(call, grads["query"], grad)
    if "table" in grads:
        _scatter(call, call.query, grad, grads["table"])


def _scorer(scorer: Any) -> tuple[Any, ...]:
    return *map(view, scorer[:-1]), scorer.unit


def scan_catalogue(call: Any, found: Any) -> None:
    inputs = map(view, (call.exclude, call.targets, call.thresholds, call.offered, call.compact, call.steps))
    _C.scan_catalogue(
        _scorer(call.scorer), *inputs, *(x.numpy() if x.numel() else None for x in found), torch.get_num_threads()
    )


def cross_entropy_gradients(call: Any, lse: Tensor, weights: Tensor, grads: Mapping[str, Tensor]) -> None:
    results = [view(grads.get(name)) for name in ("query", "table", "bias", "curve")]
    inputs = _scorer(call.scorer), view(call.targets), view(lse), any(call.early), view(weights)
    _C.cross_entropy_gradients(*inputs, results, torch.get_num_threads())


def row_adam(call: Any, moments: Tensor, grad: Tensor, settings: tuple[float, ...]) -> None:
    _C.row_adam(view(call.table), view(moments), view(grad), view(call.ids[:, 0]), settings, torch.get_num_threads())


def _matching(call: Any) -> tuple[Any, ...]:
    return (
        view(call.values),
        view(call.table),
        _flat(call.rows),
        _flat(call.ids),
        view(call.points),
        _relation(call.relation),
    )


def matching_forward(call: Any, out: Tensor) -> None:
    _C.matching_forward(_matching(call), view(out.flatten(1)), torch.get_num_threads())


def matching_backward(call: Any, outputs: list[Tensor], grad: Tensor, grads: Gradients) -> None:
    vectors, threads = view(call.table.new_empty(call.rows.numel(), call.table.shape[1])), torch.get_num_threads()
    _C.matching_backward(_matching(call), view(grad.flatten(1)), view(grads["values"]), vectors, threads)
    if "table" in grads:
        _C.scatter_rows(vectors, _flat(call.rows), None, view(grads["table"]), threads)


def match_catalogue(call: Any, asking: Tensor, out: Tensor) -> None:
    _C.match_catalogue(_matching(call), view(asking), view(out), torch.get_num_threads())
