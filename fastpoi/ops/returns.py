"""The return head's op: how much of a query's attention falls on earlier check-ins at its target POI."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpoi import _C
from fastpoi.ops.backend import is_cpu_float32
from fastpoi.ops.bias import relation_bias
from fastpoi.ops.cpu import curve_buffers, relation_fields, view
from fastpoi.ops.curves import Curve, Curves, check_curve, interpolate
from fastpoi.ops.operator import operator
from fastpoi.ops.relation import SCHEMA, TENSORS, Relation, empty_curve_gradients, make_relation, relation_gradients
from fastpoi.ops.trajectory import Trajectory

MAX_MATCHES = 16
_BLOCK = 64


class ReturnInputs(NamedTuple):
    """T packed check-ins, and what scores the pair of query i and key j <= i in each of H heads:

    q[i] . k[j] + the curves + steps(i - j) + sum over f of match_weights[i, f] * (query_codes[f, i] == key_codes[f, j])
    """

    q: Tensor  # [T, H, d]
    k: Tensor
    match_weights: Tensor  # [T, H, F]
    query_codes: Tensor  # int64 [F, T], within int32's range
    key_codes: Tensor
    trajectory: Trajectory  # packed
    query_trajectory: Trajectory  # with the same offsets
    curves: Curves
    steps: Tensor  # [H, K] values of a curve with unit 1


def pair_scores(inputs: ReturnInputs, queries: Tensor, keys: Tensor) -> Tensor:
    """The reference: scores [G, H, n_q, n] between the check-ins numbered `queries` [G, n_q] and `keys` [G, n].

    Keys that are later, or outside the query's sequence, get -inf. A key's number may be out of range.
    """
    starts = inputs.trajectory.spans[:, 0].contiguous()
    first = starts[torch.searchsorted(starts, queries.contiguous(), right=True) - 1]
    back = queries[:, :, None] - keys[:, None]
    seen = (back >= 0) & (keys[:, None] >= first[..., None])
    keys = keys.clamp(0, inputs.k.shape[0] - 1)
    scores = relation_bias(inputs.trajectory.take(keys), *inputs.curves, inputs.query_trajectory.take(queries))
    scores = scores + inputs.q[queries].transpose(1, 2) @ inputs.k[keys].permute(0, 2, 3, 1)
    scores = scores + interpolate(Curve(inputs.steps, 1.0), back.abs().to(scores.dtype)).transpose(0, 1)
    matches = inputs.query_codes.T[queries][..., None] == inputs.key_codes.T[keys].mT[:, None]
    weights = inputs.match_weights[queries]
    scores = scores + (weights @ matches.to(weights.dtype)).transpose(1, 2)
    return scores.where(seen[:, None], -torch.inf)


def return_log_share(inputs: ReturnInputs, pois: Tensor, targets: Tensor) -> Tensor:
    """[T, H]: the log of the softmax weight that query i gives to keys j <= i with pois[j] == targets[i].

    A negative target gives zero and costs nothing. Any other must occur among the query's keys.
    """
    _check(inputs, pois, targets)
    q, k, weights, query_codes, key_codes, keys, queries, curves, steps = inputs
    relation = make_relation(keys, queries, *curves, q.shape[1], torch.float32)
    if not is_cpu_float32(q, k, weights, steps):
        return _reference(inputs, pois, targets)
    q, k, weights = (x.transpose(0, 1)[None] for x in (q, k, weights))
    lse = _forward(q, k, weights, steps.contiguous(), query_codes, key_codes, pois, targets, *relation)
    return (lse[1] - lse[0]).T


def _check(inputs: ReturnInputs, pois: Tensor, targets: Tensor) -> None:
    if not inputs.trajectory.is_packed or inputs.q.dim() != 3 or inputs.match_weights.dim() != 3:
        raise ValueError("the return head takes a packed trajectory, q [T, H, d] and match_weights [T, H, F]")
    (total,), (_, heads, size), matches = inputs.trajectory.shape, inputs.q.shape, inputs.match_weights.shape[2]
    if not 1 <= matches <= MAX_MATCHES:
        raise ValueError(f"match_weights has {matches} flags; it must have 1 to {MAX_MATCHES}")
    check_curve("steps", Curve(inputs.steps, 1.0), inputs.q.device)
    for name, given, expected in (
        ("q", inputs.q, (total, heads, size)),
        ("k", inputs.k, (total, heads, size)),
        ("match_weights", inputs.match_weights, (total, heads, matches)),
        ("query_codes", inputs.query_codes, (matches, total)),
        ("key_codes", inputs.key_codes, (matches, total)),
        ("query_trajectory", inputs.query_trajectory, (total,)),
        ("steps", inputs.steps, (heads, inputs.steps.shape[1])),
        ("pois", pois, (total,)),
        ("targets", targets, (total,)),
    ):
        if given.shape != expected:
            raise ValueError(f"{name} has shape {list(given.shape)}; expected {list(expected)}")
    if any(ids.dtype != torch.int64 for ids in (inputs.query_codes, inputs.key_codes, pois, targets)):
        raise TypeError("codes, pois and targets must be int64")


def _reference(inputs: ReturnInputs, pois: Tensor, targets: Tensor) -> Tensor:
    """Blocks of queries against the band of keys behind them, so that no shape depends on the sequences' lengths."""
    total, reach = pois.shape[0], inputs.trajectory.max_length
    starts = torch.arange(0, total, _BLOCK, device=pois.device)[:, None]
    queries = (starts + torch.arange(_BLOCK, device=pois.device)).clamp(max=total - 1)
    keys = starts + torch.arange(-reach, _BLOCK, device=pois.device)
    scores = pair_scores(inputs, queries, keys)
    target = targets[queries][:, None, :, None]
    own = (target == pois[keys.clamp(0, total - 1)][:, None, None]) | (target < 0)
    share = scores.where(own, -torch.inf).logsumexp(-1) - scores.logsumexp(-1)
    return share.transpose(1, 2).flatten(0, 1)[:total]


_INPUTS = (
    "Tensor q, Tensor k, Tensor weights, Tensor steps, Tensor query_codes, Tensor key_codes, Tensor pois, "
    f"Tensor targets, {SCHEMA}"
)


def _fields(lse: Tensor, q: Tensor, k: Tensor, weights: Tensor, steps: Tensor, *rest: Any) -> tuple[Any, ...]:
    relation = relation_fields(Relation(*rest[4:]), steps)
    return view(q), view(k), relation, 1.0, view(weights), *(view(ids) for ids in rest[:4]), view(lse)


def _forward_buffer(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(2, *q.shape[1:3])


def _backward_buffers(grad: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    rows = [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in inputs[:3]]
    return [*rows, *empty_curve_gradients(Relation(*inputs[8:])), torch.empty_like(inputs[3])]


def _forward_kernel(*inputs: Any) -> Tensor:
    lse = _forward_buffer(*inputs)
    _C.returns_forward(_fields(lse, *inputs), torch.get_num_threads())
    return lse


def _backward_kernel(grad: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    grads = _backward_buffers(grad, lse, *inputs)
    dq, dk, dweights = (g.numpy() for g in grads[:3])
    curves = curve_buffers(grads[3:])
    _C.returns_backward(_fields(lse, *inputs), view(grad), dq, dk, dweights, curves, torch.get_num_threads())
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[: 8 + TENSORS])
    ctx.scalars = inputs[8 + TENSORS :]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = (*ctx.saved_tensors, *ctx.scalars)
    grads = _backward(grad, *saved)
    return *grads[:3], grads[6], *(None,) * 4, *relation_gradients(Relation(*saved[9:]), grads[3:6])


_forward = operator("returns", _forward_kernel, _forward_buffer, f"({_INPUTS}) -> Tensor", (_remember, _differentiate))
_backward = operator(
    "returns_backward", _backward_kernel, _backward_buffers, f"(Tensor grad, Tensor lse, {_INPUTS}) -> Tensor[]"
)
