"""The return head's op: how much of a query's attention falls on earlier check-ins at its target POI."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastpoi.ops.backend import choose_backend
from fastpoi.ops.bias import Bias, dense_bias
from fastpoi.ops.curves import Curve, Curves, check_curve, interpolate
from fastpoi.ops.operator import FusedOp, launcher
from fastpoi.ops.relation import CURVES, Relation, make_relation
from fastpoi.ops.relation_reference import padded_groups
from fastpoi.ops.trajectory import Trajectory

MAX_MATCHES, MAX_HEAD_SIZE = 16, 256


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


class Returns(NamedTuple):
    q: Tensor  # [1, H, T, d]
    k: Tensor
    match_weights: Tensor  # [1, H, T, F]
    query_codes: Tensor
    key_codes: Tensor
    pois: Tensor
    targets: Tensor
    relation: Relation
    backend: str


def _call(inputs: ReturnInputs, pois: Tensor, targets: Tensor) -> Returns:
    _check(inputs, pois, targets)
    q, k, weights = (x.transpose(0, 1)[None] for x in (inputs.q, inputs.k, inputs.match_weights))
    wide = torch.promote_types(q.dtype, torch.float32)
    relation = make_relation(inputs.trajectory, inputs.query_trajectory, *inputs.curves, q.shape[1], wide)
    relation = relation._replace(steps=inputs.steps.to(wide).contiguous())
    backend = choose_backend("auto", q.device, q.dtype)
    return Returns(q, k.to(q.dtype), weights, inputs.query_codes, inputs.key_codes, pois, targets, relation, backend)


def return_log_share(inputs: ReturnInputs, pois: Tensor, targets: Tensor) -> Tensor:
    """[T, H]: the log of the softmax weight that query i gives to keys j <= i with pois[j] == targets[i].

    A negative target gives zero and costs nothing. Any other must occur among the query's keys.
    """
    return _returns(_call(inputs, pois, targets)).T


def pair_scores(inputs: ReturnInputs, queries: Tensor, keys: Tensor) -> Tensor:
    """Scores [G, H, n_q, n] between the check-ins numbered `queries` [G, n_q] and `keys` [G, n].

    Keys that are later, or outside the query's sequence, get -inf. A key's number may be out of range.
    """
    unread = queries.new_empty(inputs.q.shape[0])
    return _pair_scores(_call(inputs, unread, unread), queries, keys)


@torch.no_grad()
def recent_scores(inputs: ReturnInputs, asking: Tensor) -> Tensor:
    """Scores [Q, H, max_length] of the distinct check-ins `asking`, each row ending with that of its own key.

    Slots before the start of its sequence get -inf.
    """
    (total,), n = inputs.trajectory.shape, max(inputs.trajectory.max_length, 1)
    rows = asking.new_full((total,), -1).index_put_((asking,), torch.arange(len(asking), device=asking.device))
    call = _call(inputs, rows, rows)
    if call.backend != "cpp":
        keys = asking[:, None] + torch.arange(1 - n, 1, device=asking.device)
        return _pair_scores(call, asking[:, None], keys)[:, :, 0]
    scores = call.q.new_full((len(asking), call.q.shape[1], n), -torch.inf, dtype=torch.float32)
    launcher("cpp", "returns", "return_scores")(call, scores)
    return scores


def _pair_scores(call: Returns, queries: Tensor, keys: Tensor) -> Tensor:
    relation, starts = call.relation, call.relation.key_spans[:, 0].contiguous()
    assert relation.steps is not None
    first = starts[torch.searchsorted(starts, queries.contiguous(), right=True) - 1]
    back = queries[:, :, None] - keys[:, None]
    seen = (back >= 0) & (keys[:, None] >= first[..., None])
    keys, wide = keys.clamp(0, call.k.shape[2] - 1), relation.steps.dtype
    q, k, weights = (x[0].transpose(0, 1) for x in (call.q, call.k, call.match_weights))
    matches = call.query_codes.T[queries].int()[..., None] == call.key_codes.int()[:, keys].transpose(0, 1)[:, None]
    scores = (q[queries].transpose(1, 2) @ k[keys].permute(0, 2, 3, 1)).to(wide)
    scores += (weights[queries] @ matches.to(weights.dtype)).transpose(1, 2)
    if any(values is not None for values in (relation.time, relation.distance, relation.daily)):
        scores += dense_bias(Bias(relation._replace(steps=None).take(queries, keys), wide, call.backend))
    # The steps curve at each whole number of steps, and then -inf for a key that is not seen.
    steps = interpolate(Curve(relation.steps, 1.0), torch.arange(relation.key_length, dtype=wide, device=keys.device))
    steps = functional.pad(steps, (0, 1), value=-torch.inf).index_select(1, back.where(seen, steps.shape[1]).flatten())
    return scores.add_(steps.unflatten(1, back.shape).transpose(0, 1))


def _reference(call: Returns) -> Tensor:
    total = call.pois.shape[0]
    # Made from q, so that it has a gradient even if there are no check-ins.
    out = functional.pad(call.q[0, :, :, 0].T, (0, 0, 0, 1)).to(torch.promote_types(call.q.dtype, torch.float32))
    for _, homes, _ in padded_groups(call.relation) if total else ():
        # A padded query repeats its sequence's first check-in, and its result goes to the spare row.
        numbers = homes.where(homes < total, homes[:, :1]).clamp(max=total - 1)
        scores = _pair_scores(call, numbers, numbers[:, :1] + torch.arange(homes.shape[1], device=homes.device))
        target = call.targets[numbers].where(homes < total, -1)[:, None, :, None]
        own = (target == call.pois[numbers][:, None, None]) | (target < 0)
        share = scores.where(own, -torch.inf).logsumexp(-1) - scores.logsumexp(-1)
        out = out.index_put((homes,), share.transpose(1, 2))
    return out[:-1].T


def _check(inputs: ReturnInputs, pois: Tensor, targets: Tensor) -> None:
    if not inputs.trajectory.is_packed or inputs.q.dim() != 3 or inputs.match_weights.dim() != 3:
        raise ValueError("the return head takes a packed trajectory, q [T, H, d] and match_weights [T, H, F]")
    (total,), (_, heads, size), matches = inputs.trajectory.shape, inputs.q.shape, inputs.match_weights.shape[2]
    if not 1 <= matches <= MAX_MATCHES:
        raise ValueError(f"match_weights has {matches} flags; it must have 1 to {MAX_MATCHES}")
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"q has head size {size}; it must be from 1 to {MAX_HEAD_SIZE}")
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


def _buffers(call: Returns) -> list[Tensor]:
    """The share [H, T], and the log-sum-exps over all keys and over the target's."""
    shape = call.q.shape[1:3]
    return [call.q.new_empty(shape, dtype=torch.float32), call.q.new_empty(2, *shape, dtype=torch.float32)]


_returns = FusedOp(
    "returns", Returns, _reference, _buffers, ("q", "k", "match_weights", *CURVES), first_read=lambda call: 0
)
