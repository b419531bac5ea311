from math import log

import pytest
import torch

from fastpoi.nn import BinaryCrossEntropyLoss, BPRLoss, BPRMaxLoss, NegativeSampler, SampledSoftmaxLoss

every_loss = pytest.mark.parametrize("kind", [BinaryCrossEntropyLoss, BPRLoss, BPRMaxLoss, SampledSoftmaxLoss])


def apply(loss, positive, negatives, mask=None):
    if not isinstance(loss, SampledSoftmaxLoss):
        return loss(positive, negatives, mask)
    return loss(positive, negatives, positive.detach() * 0, negatives.detach() * 0, negatives.isinf(), mask)


@pytest.mark.parametrize(
    ("loss", "wanted"),
    [
        # The scores are log 3 against log 1 and log 2, so sigmoid(positive - negatives) is 3/4 and 3/5.
        (BinaryCrossEntropyLoss(), -log(3 / 4) - log(1 / 2) - log(1 / 3)),
        (BPRLoss(), -(log(3 / 4) + log(3 / 5)) / 2),
        (BPRMaxLoss(), -log(1 / 3 * 3 / 4 + 2 / 3 * 3 / 5)),
        (BPRMaxLoss(0.5), -log(13 / 20) + 0.5 * 2 / 3 * log(2) ** 2),
        (SampledSoftmaxLoss(), -log(3 / 6)),
    ],
)
def test_values_worked_on_paper(loss, wanted):
    assert apply(loss, torch.tensor([3.0]).log(), torch.tensor([[1.0, 2.0]]).log()).item() == pytest.approx(wanted)


def test_sampled_softmax_divides_by_the_weights_and_counts_a_hit_for_the_positive():
    scores, weights = torch.tensor([3.0, 1.0, 2.0, torch.nan]).log(), torch.tensor([0.5, 0.25, 1.0, 0.5]).log()
    loss = SampledSoftmaxLoss()(scores[0], scores[1:], weights[0], weights[1:], torch.tensor([False, False, True]))
    assert loss.item() == pytest.approx(-log((6 + 6) / (6 + 6 + 4 + 2)))


def test_sampled_softmax_learns_the_full_softmax_with_repeats_of_the_current_poi():
    coords = [[40.0, -74.0 + 0.01 * step] for step in range(5)]
    sampler = NegativeSampler(coords, [50, 1, 5, 20, 2], popularity_weight=0.3)
    truth = torch.stack([torch.tensor([0.1, 0.4, 0.25, 0.2, 0.05]).roll(anchor) for anchor in range(5)])
    pairs = torch.arange(25).repeat_interleave((truth.flatten() * 4000).round().long())
    anchors, targets = pairs // 5, pairs % 5
    ids, log_weight = sampler(anchors, 4)
    rest = sampler.log_weight(anchors, targets), log_weight, ids == targets[:, None]
    logits = torch.zeros(5, 5, requires_grad=True)
    optimizer = torch.optim.LBFGS([logits], max_iter=30, line_search_fn="strong_wolfe")

    def step():
        optimizer.zero_grad()
        loss = SampledSoftmaxLoss()(logits[anchors, targets], logits[anchors[:, None], ids], *rest)
        loss.backward()
        return loss

    optimizer.step(step)
    torch.testing.assert_close(logits.softmax(1), truth, rtol=0, atol=0.02)


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_masked_positions_count_for_nothing_even_if_nan(kind, reduction):
    scores, mask = torch.randn(2, 3, 5), torch.tensor([[True, False, True], [False, False, True]])
    each = apply(kind(reduction="none"), scores[mask][:, 0], scores[mask][:, 1:])
    scores = scores.where(mask[..., None], torch.nan).requires_grad_()
    found = apply(kind(reduction=reduction), scores[..., 0], scores[..., 1:], mask)
    wanted = {"mean": each.mean(), "sum": each.sum(), "none": torch.zeros(2, 3).masked_scatter(mask, each)}
    torch.testing.assert_close(found, wanted[reduction])
    found.sum().backward()
    assert scores.grad.isfinite().all()
    assert not scores.grad[~mask].any()


@every_loss
def test_no_positions_give_a_loss_of_zero(kind):
    assert apply(kind(), torch.ones(0), torch.ones(0, 3)) == 0
    assert apply(kind(), torch.ones(2), torch.ones(2, 3), torch.zeros(2, dtype=torch.bool)) == 0


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_extreme_scores_give_finite_losses_and_gradients(kind, dtype):
    scores = torch.tensor([[-6e4, 6e4, 0], [6e4, -6e4, -6e4]], dtype=dtype, requires_grad=True)
    loss = apply(kind(), scores[:, 0], scores[:, 1:])
    loss.backward()
    assert loss.dtype == torch.float32
    assert 1e4 < loss < 1e5
    assert scores.grad.isfinite().all()


@every_loss
def test_mistakes_are_named(kind):
    positive, negatives = torch.ones(3), torch.ones(3, 2)
    for message, call in (
        ("negatives", lambda: apply(kind(), positive[:, None], negatives)),
        ("negatives", lambda: apply(kind(), positive, negatives[:, :0])),
        ("mask", lambda: apply(kind(), positive, negatives, positive)),
        ("reduction", lambda: kind(reduction="median")),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ["positive_log_weight", "negative_log_weight", "hits"])
def test_sampled_softmax_names_a_misshapen_correction(name):
    positive, negatives = torch.ones(3), torch.ones(3, 2)
    rest = {"positive_log_weight": positive, "negative_log_weight": negatives, "hits": negatives > 1}
    with pytest.raises(ValueError, match=name):
        SampledSoftmaxLoss()(positive, negatives, **rest | {name: rest[name][..., None]})
