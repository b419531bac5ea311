"""Losses over one positive score [...] and k negative scores [..., k]."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class _SampledLoss(nn.Module):
    """`mask` [...] is true at the positions that count; nothing elsewhere, NaN included, reaches a result.

    `reduction` is "mean" (over those positions), "sum" or "none". Half precision is computed in float32.
    """

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is {reduction!r}; pass 'mean', 'sum' or 'none'")
        self.reduction = reduction

    def forward(self, positive: Tensor, negatives: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._reduce(self._each(*self._clear(positive, negatives, mask)), mask)

    def _each(self, positive: Tensor, negatives: Tensor) -> Tensor:
        """The loss at each position, from [..., 1] and [..., k]."""
        raise NotImplementedError

    @staticmethod
    def _clear(positive: Tensor, negatives: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if negatives.dim() < 1 or negatives.shape[:-1] != positive.shape or not negatives.shape[-1]:
            raise ValueError(f"negatives has shape {list(negatives.shape)}; expected {list(positive.shape)} + [k >= 1]")
        if mask is not None and (mask.shape != positive.shape or mask.dtype != torch.bool):
            raise ValueError(f"mask is {mask.dtype} {list(mask.shape)}; expected bool {list(positive.shape)}")
        wide = torch.promote_types(positive.dtype, torch.float32)
        positive, negatives = positive[..., None].to(wide), negatives.to(wide)
        if mask is None:
            return positive, negatives
        return positive.where(mask[..., None], 0), negatives.where(mask[..., None], 0)

    def _reduce(self, losses: Tensor, mask: Tensor | None) -> Tensor:
        losses = losses if mask is None else losses.where(mask, 0)
        if self.reduction != "mean":
            return losses.sum() if self.reduction == "sum" else losses
        return losses.sum() / (max(losses.numel(), 1) if mask is None else mask.sum().clamp(min=1))


class BinaryCrossEntropyLoss(_SampledLoss):
    """-log sigmoid(positive) - sum(log(1 - sigmoid(negatives))): MSAN's equations 10 and 13."""

    def _each(self, positive: Tensor, negatives: Tensor) -> Tensor:
        return functional.softplus(-positive[..., 0]) + functional.softplus(negatives).sum(-1)


class BPRLoss(_SampledLoss):
    """-mean(log sigmoid(positive - negatives))."""

    def _each(self, positive: Tensor, negatives: Tensor) -> Tensor:
        return functional.softplus(negatives - positive).mean(-1)


class BPRMaxLoss(_SampledLoss):
    """-log(sum(s * sigmoid(positive - negatives))) + regularization * sum(s * negatives**2), s = softmax(negatives).

    From Hidasi and Karatzoglou, 2018.
    """

    def __init__(self, regularization: float = 0.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.regularization = regularization

    def _each(self, positive: Tensor, negatives: Tensor) -> Tensor:
        log_share = negatives.log_softmax(-1)
        ranking = -(log_share + functional.logsigmoid(positive - negatives)).logsumexp(-1)
        return ranking + self.regularization * (log_share.exp() * negatives.square()).sum(-1)


class ImportanceWeightedLoss(_SampledLoss):
    """-log sigmoid(positive) - sum(w * log(1 - sigmoid(negatives))), w = softmax(negatives / temperature - log_weight).

    GeoSAN's loss (Lian et al., KDD 2020). As in its authors' code, gradients also pass through w.
    """

    def __init__(self, temperature: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        if not temperature > 0:
            raise ValueError(f"temperature is {temperature}; pass a positive number")
        self.temperature = temperature

    def forward(  # type: ignore[override]
        self, positive: Tensor, negatives: Tensor, negative_log_weight: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """`negative_log_weight` is the sampler's."""
        if negative_log_weight.shape != negatives.shape:
            raise ValueError(
                f"negative_log_weight is {list(negative_log_weight.shape)}; expected {list(negatives.shape)}"
            )
        log_weight = self._clear(positive, negative_log_weight, mask)[1]
        positive, negatives = self._clear(positive, negatives, mask)
        shares = (negatives / self.temperature - log_weight).softmax(-1)
        losses = functional.softplus(-positive[..., 0]) + (shares * functional.softplus(negatives)).sum(-1)
        return self._reduce(losses, mask)


class SampledSoftmaxLoss(_SampledLoss):
    """Cross-entropy among the positive and its negatives, corrected so that it learns the full softmax.

    Every possible positive must be drawable, so use a sampler with neither `exclude_anchor` nor `visited`.
    """

    def forward(  # type: ignore[override]
        self,
        positive: Tensor,
        negatives: Tensor,
        positive_log_weight: Tensor,
        negative_log_weight: Tensor,
        hits: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The log-weights are the sampler's. `hits` [..., k] is true where a negative is the positive's own POI."""
        if hits.dtype != torch.bool or not hits.shape == negative_log_weight.shape == negatives.shape:
            raise ValueError(f"hits must be bool, and it and negative_log_weight must be {list(negatives.shape)}")
        if positive_log_weight.shape != positive.shape:
            raise ValueError(
                f"positive_log_weight is {list(positive_log_weight.shape)}; expected {list(positive.shape)}"
            )
        positive, negatives = self._clear(positive, negatives, mask)
        own, others = self._clear(positive_log_weight, negative_log_weight, mask)
        # A hit is masked as a negative and counted for the positive. Only dropping it would inflate likely POIs.
        positive = positive - own + hits.sum(-1, keepdim=True).to(positive.dtype).log1p()
        logits = torch.cat([positive, (negatives - others).masked_fill(hits, -torch.inf)], -1)
        return self._reduce(-logits.log_softmax(-1)[..., 0], mask)
