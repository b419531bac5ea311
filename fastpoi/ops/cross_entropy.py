"""The exact softmax loss over every POI, with nothing of size rows x POIs stored."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastpoi.ops.backend import choose_backend, use_backend
from fastpoi.ops.bias import distance_bias
from fastpoi.ops.catalogue import Distance, Scorer, check_scorer, row_chunks, scan_catalogue, score_catalogue
from fastpoi.ops.operator import FusedOp, Operator, empty_like, launcher
from fastpoi.ops.rows import row_scores
from fastpoi.ops.trajectory import require_between

_GRADIENTS = ("query", "table", "bias", "curve")
# Up to here the CPU finds the gradients with the loss, since a block of 64 rows' scores fits in 28 MB.
_EARLY_POIS = 105_000


class CrossEntropy(NamedTuple):
    scorer: Scorer
    targets: Tensor
    weights: Tensor
    early: list[bool]  # which of the gradients the forward pass finds
    backend: str


def cross_entropy(
    query: Tensor, table: Tensor, targets: Tensor, weights: Tensor, bias: Tensor | None, distance: Distance | None
) -> Tensor:
    """The sum of weights[r] * (logsumexp(score[r]) - score[r, targets[r]]), for the scores of `scan_catalogue`."""
    scorer = check_scorer(query, table, bias, distance, targets=targets)
    backend = choose_backend("auto", table.device, scorer.table.dtype)
    small = (
        backend == "cpp" and torch.is_grad_enabled() and max(64, table.shape[1]) * table.shape[0] <= 64 * _EARLY_POIS
    )
    early = [bool(small and x is not None and x.requires_grad) for x in (getattr(scorer, name) for name in _GRADIENTS)]
    targets, weights = _checked_targets(targets, table.shape[0]), weights.detach().to(scorer.table.dtype)
    return _cross_entropy(CrossEntropy(scorer, targets, weights, early, backend))


def _checked_targets_kernel(targets: Tensor, pois: int) -> Tensor:
    """An op, so that a compiled graph keeps the check. Clamped, because on CUDA nobody waits for it."""
    require_between(targets, 0, pois, f"targets has an id outside -1 to {pois - 1}; -1 is ignored")
    return targets.clamp(0, pois - 1)


def _early(call: CrossEntropy) -> list[str]:
    return [name for name, early in zip(_GRADIENTS, call.early, strict=True) if early]


def _buffers(call: CrossEntropy) -> list[Tensor]:
    """The loss, each row's log-sum-exp, and the early gradients."""
    grads = (empty_like(getattr(call.scorer, name)) for name in _early(call))
    return [call.weights.new_empty(()), empty_like(call.weights), *grads]


def _gradients(call: CrossEntropy, lse: Tensor, weights: Tensor, grads: Mapping[str, Tensor]) -> None:
    launcher(call.backend, "cross_entropy", "cross_entropy_gradients")(call, lse, weights, grads)


@torch.no_grad()
def _forward(call: CrossEntropy, loss: Tensor, lse: Tensor, *grads: Tensor) -> None:
    (query, table, bias, distance), targets = call.scorer.arguments(), call.targets
    with use_backend(call.backend):
        if grads:
            _gradients(call, lse, call.weights, dict(zip(_early(call), grads, strict=True)))
        else:
            lse.copy_(scan_catalogue(query, table, bias, distance, logsumexp=True).logsumexp)
        own = row_scores(query, table, targets[:, None])[:, 0]
        if bias is not None:
            own += bias[targets]
        if distance is not None:
            own += distance_bias(distance[0], distance[1][..., None], distance[2][:, targets, None])[:, 0, 0]
    torch.sum((lse - own).clamp(min=0) * call.weights, 0, out=loss)


def _backward(call: CrossEntropy, outputs: list[Tensor], grad: Tensor, grads: Mapping[str, Tensor]) -> None:
    found = dict(zip(_early(call), outputs[2:], strict=True))
    if not grads.keys() <= found.keys():
        return _gradients(call._replace(early=[]), outputs[1], call.weights * grad, grads)
    for name, buffer in grads.items():
        torch.mul(found[name], grad, out=buffer)


def _reference(call: CrossEntropy) -> Tensor:
    """A few rows at a time. The backward pass scores them again."""

    def losses(rows: slice) -> Tensor:
        with use_backend("reference"):
            scores = score_catalogue(*call.scorer.arguments(rows))
        return -(scores.log_softmax(1).gather(1, call.targets[rows, None])[:, 0] * call.weights[rows]).sum()

    chunks = row_chunks(call.targets.shape[0], call.scorer.table.shape[0])
    if len(chunks) <= 1 or torch._C._are_functorch_transforms_active():  # those refuse checkpoints
        return losses(slice(None))
    return torch.stack([checkpoint(losses, rows, use_reentrant=False) for rows in chunks]).sum()


_checked_targets = Operator(
    "checked_targets", _checked_targets_kernel, lambda targets, _: targets.new_empty(targets.shape)
)
_cross_entropy = FusedOp(
    "cross_entropy",
    CrossEntropy,
    _reference,
    _buffers,
    _GRADIENTS,
    first_read=lambda call: 0,
    launchers=(_forward, _backward),
)
