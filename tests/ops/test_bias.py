"""relation_bias against float64: the bias and the curves' gradients, on every back end."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fastpoi import Curve, Trajectory, relation_bias
from tests.ops.oracle import assert_identical, assert_matches, compute, draw_case, every_instruction_set, make_mask

draw = partial(draw_case, size=None)

CASES = {
    "full": lambda: draw(make_mask(133, range(133))),
    "padding": lambda: draw(make_mask(40, range(19, 40), range(15), "holes", []), heads=2),
    "a block of padding": lambda: draw(make_mask(140, range(130, 140))),
    "queries": lambda: draw(make_mask(9, range(9), range(2, 9)), make_mask(20, "holes", range(20)), ordered=False),
    "packed": lambda: draw(make_mask(35, range(3), [], range(33)), heads=2, packed=True),
    "packed queries": lambda: draw(make_mask(20, range(20), range(4)), make_mask(7, [0], range(7)), packed=True),
    "two knots": lambda: draw(make_mask(30, range(30)), knots=(2, 2, 0), units=(1e6, 10.0)),
    "time alone": lambda: draw(make_mask(30, range(30)), knots=(3, 0, 0)),
    "distance alone, worldwide": lambda: draw(
        make_mask(30, range(30)), knots=(0, 16, 0), units=(1, 1), spread_degrees=90
    ),
    "daily alone": lambda: draw(make_mask(30, range(30)), knots=(0, 0, 24)),
    "float16": lambda: draw(make_mask(30, "holes"), dtype=torch.float16),
    "bfloat16": lambda: draw(make_mask(30, "holes"), dtype=torch.bfloat16),
    "no sequences": lambda: draw(make_mask(5)),
    "no keys": lambda: draw(make_mask(0, []), make_mask(3, range(3))),
    "no queries": lambda: draw(make_mask(3, range(3)), make_mask(0, [])),
}


@pytest.mark.parametrize("case", CASES)
def test_the_bias_matches_float64(backend, case):
    assert_matches(CASES[case](), backend)


@every_instruction_set
def test_a_long_bias_matches_float64(backend):
    assert_matches(draw(make_mask(700, range(5, 700)), make_mask(515, "holes")), backend)


@pytest.mark.parametrize(
    "restride",
    [lambda x: x.mT, lambda x: x[:1, :1, :1, :1].expand_as(x), lambda x: x[:, :1, :1].expand_as(x)],
    ids=["transposed", "one value", "one row"],
)
def test_strides_of_the_gradient_do_not_matter(backend, restride):
    case = draw(make_mask(12, range(12), "holes"), heads=2, knots=(16, 2, 0))
    assert_matches(replace(case, grad=restride(case.grad)), backend)


def test_a_curve_of_one_row_serves_every_head(backend):
    assert_matches(draw(make_mask(12, range(12)), heads=3).changed(distance=torch.randn(1, 5)), backend)


def test_padding_is_zero_and_its_gradient_is_never_read(backend):
    mask = make_mask(20, "holes", range(7))
    case, padding = draw(mask), ~(mask[:, None, :, None] & mask[:, None, None])
    found = compute(replace(case, grad=case.grad.masked_fill(padding, torch.nan)), backend)
    assert_identical(found, compute(case, backend))
    assert not found["out"].masked_select(padding).any()


def test_knots_that_no_pair_reaches_get_no_gradient(backend):
    case = draw(make_mask(20, range(20)), knots=(0, 16, 0), units=(1.0, 100.0))
    gradient = compute(case, backend)["distance"]
    assert gradient[:, :2].all()
    assert not gradient[:, 2:].any()


def test_a_call_with_no_curve_is_refused():
    with pytest.raises(ValueError, match="at least one curve"):
        relation_bias(Trajectory(torch.arange(4)[None]))


def test_curves_must_agree_on_the_heads():
    with pytest.raises(ValueError, match="time has 2 rows for 3 heads"):
        relation_bias(Trajectory(torch.arange(4)[None]), Curve(torch.zeros(2, 2), 1.0), daily=torch.zeros(3, 24))


def test_a_bias_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="use relation_attention"):
        relation_bias(Trajectory(torch.arange(65_536)[None]), Curve(torch.zeros(5, 2), 1.0))
