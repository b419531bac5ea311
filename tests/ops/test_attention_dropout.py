"""Dropout inside attention: one mask for every back end, replayed by the backward pass, and a fair one."""

import pytest
import torch

from fastpoi.ops.dropout import draw_keys, keep_mask
from tests.ops.oracle import assert_matches, compute, draw_case, make_mask


@pytest.mark.parametrize(
    "draw",
    [
        lambda: draw_case(make_mask(110, range(9, 110), "holes"), heads=2, dropout_p=0.3, knots=(16, 2, 0)),
        lambda: draw_case(make_mask(40, range(7), range(40)), packed=True, dropout_p=0.9),
        lambda: draw_case(make_mask(40, range(40)), make_mask(6, range(6)), dropout_p=0.5, causal=False),
    ],
    ids=["padded", "packed", "queries"],
)
def test_forward_and_backward_use_the_reference_mask(backend, draw):
    assert_matches(draw(), backend)


def test_survivors_are_scaled_and_the_seed_chooses_them(backend):
    n, probability = 64, 0.25
    case = draw_case(make_mask(n, range(n)), size=n, knots=(0, 0, 0), causal=False, dropout_p=probability)
    # With equal scores and v the identity, the output is the weights.
    case = case.changed(q=torch.zeros(1, 1, n, n), v=torch.eye(n)[None, None])
    first, second = (compute(case, backend, seed=seed)["out"] * n * (1 - probability) for seed in (1, 2))
    torch.testing.assert_close(first, (first > 0).float())
    assert first.mean() == pytest.approx(1 - probability, abs=0.03)
    assert (first * second).mean() == pytest.approx((1 - probability) ** 2, abs=0.03)


@pytest.mark.parametrize("probability", [0.01, 0.2, 0.5])
@pytest.mark.parametrize("seed", [0, 2**62 - 1])
def test_the_mask_has_the_right_rate_and_no_pattern(probability, seed):
    torch.manual_seed(seed)
    rows, columns, streams = draw_keys(probability, 528, torch.device("cpu")).split(256)
    kept = keep_mask(streams.view(4, 4), rows, columns, probability).double()
    noise = (kept - (1 - probability)) / (probability * (1 - probability)) ** 0.5

    def assert_centred(x):
        assert x.mean().abs() * x.numel() ** 0.5 < 4.5

    assert_centred(noise)
    assert_centred((noise * noise.mT)[..., *torch.triu_indices(256, 256, 1)])
    for axis in range(4):
        assert_centred(noise * noise.roll(1, axis))
    # The four corners of a rectangle share two row keys and two column keys, which a weak mix would betray.
    assert_centred(noise[..., ::2, ::2] * noise[..., 1::2, ::2] * noise[..., ::2, 1::2] * noise[..., 1::2, 1::2])
    for axis in (2, 3):
        assert (noise.sum(axis) / 16).var() == pytest.approx(1, abs=0.12)
