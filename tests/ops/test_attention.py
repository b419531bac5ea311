"""relation_attention against float64: the output and every gradient, on every back end."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ops.oracle import (
    assert_identical,
    assert_matches,
    compute,
    device_of,
    draw_case,
    every_instruction_set,
    exact,
    make_mask,
    only,
)

# Triton's tiles are 16 to 128 slots, so these lengths reach its unmasked tiles as well as the edges.
LAYOUTS = {
    "full": lambda: draw_case(make_mask(140, range(140)), heads=2),
    "left and right padding": lambda: draw_case(make_mask(140, range(37, 140), range(97), range(70, 75))),
    "holes": lambda: draw_case(make_mask(110, "holes")),
    "a fully padded row": lambda: draw_case(make_mask(20, [], range(20), [7])),
    "one slot": lambda: draw_case(make_mask(1, [0], [0]), heads=2),
    "not causal": lambda: draw_case(make_mask(75, range(3, 75), "holes", []), causal=False),
    "times in any order": lambda: draw_case(make_mask(70, range(70)), ordered=False),
    "a few queries": lambda: draw_case(make_mask(140, range(140), range(138, 140)), make_mask(5, range(5), range(5))),
    "many queries": lambda: draw_case(make_mask(150, range(9, 150)), make_mask(99, range(2, 95))),
    "queries with holes": lambda: draw_case(make_mask(90, range(90)), make_mask(90, "holes")),
    "more queries than keys": lambda: draw_case(
        make_mask(9, range(9), []), make_mask(70, *[range(70)] * 2), causal=False
    ),
    "packed": lambda: draw_case(make_mask(110, range(3), [], range(101), range(64), []), heads=2, packed=True),
    "packed, not causal": lambda: draw_case(make_mask(40, range(40), range(7)), packed=True, causal=False),
    "packed queries": lambda: draw_case(
        make_mask(100, range(100), range(5), range(30)), make_mask(33, range(33), range(5), []), packed=True
    ),
    "a given scale": lambda: draw_case(make_mask(20, range(20)), scale=-0.7),
    "no content term": lambda: draw_case(make_mask(70, range(70), range(9, 50)), scale=0.0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_match_float64(backend, layout):
    assert_matches(LAYOUTS[layout](), backend)


@pytest.mark.parametrize(
    ("knots", "units", "spread_degrees"),
    [
        ((0, 0, 0), (1.0, 1.0), 0.1),
        ((2, 2, 0), (3e6, 30.0), 0.1),
        ((2, 0, 0), (1000.0, 1.0), 0.1),
        ((0, 3, 0), (1.0, 0.5), 0.1),
        ((0, 0, 24), (1.0, 1.0), 0.1),
        ((9, 2, 24), (1.0, 20_000.0), 90.0),
        ((2, 16, 0), (1e6, 1.0), 90.0),
    ],
    ids=str,
)
def test_curves_match_float64(backend, knots, units, spread_degrees):
    case = draw_case(make_mask(70, range(2, 70)), knots=knots, units=units, spread_degrees=spread_degrees)
    assert_matches(case, backend)


@pytest.mark.parametrize("size", [1, 3, 8, 50, 64, 100, 129, 256])
def test_head_sizes_match_float64(backend, size):
    assert_matches(draw_case(make_mask(37, range(1, 37)), heads=2, size=size, knots=(4, 2, 0)), backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "knots"), [(64, (2, 2, 0)), (50, (16, 16, 24)), (127, (16, 0, 0))], ids=str)
def test_half_precision_is_as_good_as_pytorch(backend, dtype, size, knots):
    assert_matches(draw_case(make_mask(135, range(2, 135)), size=size, knots=knots, dtype=dtype), backend)


@only("reference")
def test_the_reference_keeps_float64(backend):
    case = draw_case(make_mask(30, "holes"), dtype=torch.float64, knots=(16, 0, 24))
    torch.testing.assert_close(compute(case, backend), exact(case), rtol=0, atol=1e-11)


@every_instruction_set
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: draw_case(make_mask(1100, range(13, 1100)), size=24),
        lambda: draw_case(make_mask(515, "holes", range(385)), size=50, causal=False, dropout_p=0.2, knots=(2, 2, 0)),
        lambda: draw_case(make_mask(640, range(640), range(129)), make_mask(530, range(530), [0]), packed=True),
        lambda: draw_case(make_mask(257, range(257), range(128), range(129, 257)), heads=3, size=7),
    ],
    ids=["long", "dropout", "packed queries", "many heads"],
)
def test_long_sequences_match_float64(backend, draw, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches(draw(), backend)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("batch", "rows", "n", "packed"),
    [(0, 5, 5, False), (2, 0, 0, False), (2, 0, 5, False), (2, 5, 0, False), (2, 0, 0, True)],
)
def test_empty_inputs_give_zeros(backend, batch, rows, n, packed):
    keys, queries = (torch.ones(batch, length, dtype=torch.bool) for length in (n, rows))
    found = assert_matches(draw_case(keys, queries, packed=packed, causal=False), backend)
    assert not any(x.any() for x in found.values())


def _stored_as(x, *order):
    return x.permute(order).contiguous().permute(*(order.index(axis) for axis in range(4)))


def _inset(x, offset, stride):
    room = torch.full((*x.shape[:3], offset + stride * x.shape[3] + 1), torch.nan)
    return room[..., offset::stride][..., : x.shape[3]].copy_(x)


STRIDES = {
    "heads inside": lambda x: _stored_as(x, 0, 2, 1, 3),
    "slots outside": lambda x: _stored_as(x, 2, 0, 1, 3),
    "transposed": lambda x: _stored_as(x, 0, 1, 3, 2),
    "misaligned": lambda x: _inset(x, 1, 1),
    "every other channel": lambda x: _inset(x, 0, 2),
    "shared by the heads": lambda x: x[:, :1].expand_as(x),
    "one value, as from sum()": lambda x: x[:1, :1, :1, :1].expand_as(x),
}


@pytest.mark.parametrize("strides", STRIDES)
def test_strides_of_inputs_and_gradient_do_not_matter(backend, strides):
    case, restride = (
        draw_case(make_mask(12, range(12), range(3, 12)), heads=2, size=8, knots=(2, 0, 0)),
        STRIDES[strides],
    )
    case = case.changed(**{name: restride(case.leaves[name]) for name in "qkv"})
    assert_matches(replace(case, grad=restride(case.grad)), backend)


def test_a_curve_of_one_row_serves_every_head(backend):
    case = draw_case(make_mask(12, range(12)), heads=3)
    assert_matches(case.changed(time=torch.randn(1, 16), daily=torch.randn(24, 3).T), backend)


def test_large_scores_do_not_overflow(backend):
    case = draw_case(make_mask(70, range(4, 70)), knots=(3, 0, 0), units=(1e5, 1.0))
    for shift in (-300, 300):
        shifted = case.changed(time=case.leaves["time"] + shift)
        torch.testing.assert_close(compute(shifted, backend), exact(shifted), rtol=0, atol=2e-3, check_dtype=False)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nothing_in_padding_reaches_a_result(backend, poison):
    mask = make_mask(70, range(9, 70), range(40), "holes", [])
    clean, padding = draw_case(mask, knots=(16, 2, 0)), ~mask[:, None, :, None]
    keys = replace(
        clean.keys,
        times=clean.keys.times.double().masked_fill(~mask, poison),
        coords=clean.keys.coords.masked_fill(~mask[..., None], poison),
    )
    dirty = replace(clean, keys=keys, grad=clean.grad.masked_fill(padding, poison))
    found = compute(dirty.changed(**{name: clean.leaves[name].masked_fill(padding, poison) for name in "qkv"}), backend)
    assert_identical(found, compute(clean, backend))
    assert not any(found[name].masked_select(padding).any() for name in ("out", "q", "k", "v"))


def test_a_later_check_in_or_another_sequence_changes_no_output(backend):
    mask = make_mask(70, range(70), range(70))
    case, other = draw_case(mask, knots=(16, 2, 0)), draw_case(mask)
    changed = ~make_mask(70, range(41), [])
    keys = replace(
        case.keys,
        times=other.keys.times.where(changed, case.keys.times),
        coords=(-other.keys.coords).where(changed[..., None], case.keys.coords),
    )
    leaves = {name: other.leaves[name].where(changed[:, None, :, None], case.leaves[name]) for name in "qkv"}
    before, after = (compute(x, backend)["out"][0, 0] for x in (case, replace(case, keys=keys).changed(**leaves)))
    assert torch.equal(before[:41], after[:41])
    assert (before[41:] != after[41:]).any(1).all()


def test_the_batch_size_changes_no_output(backend):
    case = draw_case(make_mask(30, range(30), range(5, 30), "holes"), knots=(16, 2, 0))
    keys = replace(case.keys, **{name: getattr(case.keys, name)[1:2] for name in ("times", "coords", "mask")})
    alone = replace(case, keys=keys, grad=case.grad[1:2]).changed(**{name: case.leaves[name][1:2] for name in "qkv"})
    torch.testing.assert_close(compute(alone, backend)["out"], compute(case, backend)["out"][1:2], rtol=0, atol=1e-6)


def test_runs_repeat_exactly(backend):
    case = draw_case(make_mask(70, range(70)), heads=2, dropout_p=0.1, knots=(16, 2, 0))
    assert_identical(compute(case, backend), compute(case, backend))


def test_autocast_lowers_the_products_but_not_the_times_or_curves(backend):
    case = draw_case(make_mask(30, range(30)))
    lowered = replace(case, grad=case.grad.bfloat16()).changed(**{name: case.leaves[name].bfloat16() for name in "qkv"})
    with torch.autocast(device_of(backend), torch.bfloat16):
        found = compute(replace(case, grad=lowered.grad), backend)
    assert found["out"].dtype == torch.bfloat16
    assert_identical(found, compute(lowered, backend))


@st.composite
def cases(draw):
    n, packed = draw(st.integers(1, 80)), draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 2**16)))
    rows = draw(st.none() | st.integers(1, n))
    if packed:
        lengths = torch.randint(n + 1, (2, 1))
        mask = torch.arange(n) < lengths
        query_mask = rows and torch.arange(rows) < lengths - torch.randint(3, (2, 1))
    else:
        share = draw(st.sampled_from([0.1, 0.97, 1.0]))
        mask, query_mask = torch.rand(2, n) < share, rows and torch.rand(2, rows) < share
    knots = st.sampled_from([0, 2, 5, 16])
    return draw_case(
        mask,
        query_mask,
        size=draw(st.integers(1, 40)),
        knots=(draw(knots), draw(knots), draw(st.sampled_from([0, 24]))),
        units=(draw(st.floats(0.5, 1e6)), draw(st.floats(0.05, 1e3))),
        ordered=draw(st.booleans()),
        packed=packed,
        causal=draw(st.booleans()),
        dropout_p=draw(st.sampled_from([0.0, 0.3])),
    )


def test_any_combination_matches_float64(backend):
    examples = 10 if backend == "triton" else 40

    @settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(cases())
    def check(case):
        assert_matches(case, backend)

    check()
