import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fastpoi.nn import CatalogueScorer
from fastpoi.ops import catalogue, cross_entropy
from tests.nn.batches import shaken
from tests.ops.cpu_cases import (
    assert_near,
    both_kernels,
    every_backend,
    every_cpu,
    inset,
    opcheck,
    quick,
    running_on,
    spread,
)
from tests.ops.oracle import _doubling, draw_visits, haversine_km, only

UNIT_KM = 5.0


def draw(rows, pois, size, degrees=1.0):
    torch.manual_seed(0)
    anchors, places = (draw_visits(torch.ones(1, n, dtype=torch.bool), degrees).coords[0] for n in (rows, pois))
    leaves = {
        "query": torch.randn(rows, size),
        "table": torch.randn(pois, size) * size**-0.5,
        "bias": torch.randn(pois),
    }
    return (
        shaken(CatalogueScorer(places, distance_unit_km=UNIT_KM)),
        places,
        leaves,
        torch.randint(-1, pois, (rows,)),
        anchors,
    )


def results(loss, leaves):
    grads = torch.autograd.grad(-1.5 * loss, list(leaves.values()), materialize_grads=True)
    return {"loss": loss.detach()} | dict(zip(leaves, grads, strict=True))


def check(scorer, places, leaves, targets, anchors, frozen=(), weights=None):
    found = {name: x.detach().requires_grad_(name not in frozen) for name, x in leaves.items()}
    exact = {
        name: x.detach().double().requires_grad_() for name, x in (leaves | {"curve": scorer.relation.distance}).items()
    }
    km = haversine_km(anchors[:, None], places)[None]
    scores = exact["query"] @ exact["table"].T + exact["bias"] + _doubling(exact["curve"].cumsum(1), UNIT_KM, km)[0, 0]
    each = functional.cross_entropy(scores, targets, ignore_index=-1, reduction="none")
    wanted = results(
        each.sum() / (targets >= 0).sum().clamp(min=1) if weights is None else each @ weights.double(), exact
    )
    loss = scorer.cross_entropy(found["query"], found["table"], targets, found["bias"], anchors, weights=weights)
    found = {name: x for name, x in found.items() if name not in frozen} | {"curve": scorer.relation.distance}
    found = results(loss, found)
    assert_near(found, {"curve": wanted.pop("curve")}, 1e-3)  # places are stored to a metre, and a knot is 5 km
    assert_near(found, {name: x for name, x in wanted.items() if name not in frozen}, 1e-4)


cases = pytest.mark.parametrize(
    ("rows", "pois", "size", "degrees"), [(1, 1, 1, 1), (70, 97, 50, 1), (19, 70, 150, 90), (0, 9, 4, 1)]
)


@pytest.fixture(params=["with the loss", "afterwards"])
def when(request, monkeypatch):
    """The CPU finds the gradients in the forward pass, unless the catalogue is large."""
    if request.param == "afterwards":
        monkeypatch.setattr(cross_entropy, "_EARLY_POIS", 0)


@every_cpu
@cases
def test_the_kernel_matches_float64(cpu, when, rows, pois, size, degrees):
    with running_on(*cpu):
        check(*draw(rows, pois, size, degrees))


@every_cpu
@pytest.mark.parametrize("size", [16, 250])
def test_several_panels_and_stretches_match_float64(cpu, when, size):
    with running_on(*cpu):
        check(*draw(600, 6500 if size > 16 else 4000, size))


@only("reference", "triton")
@cases
def test_the_other_back_ends_match_float64(preferred, monkeypatch, rows, pois, size, degrees):
    monkeypatch.setattr(catalogue, "_TILE_SCORES", 1000)
    check(*draw(rows, pois, size, degrees))


@quick
@given(
    st.integers(1, 140), st.integers(1, 900), st.integers(1, 40), st.sets(st.sampled_from(["query", "table", "bias"]))
)
def test_any_size_and_any_frozen_inputs_match_float64(when, rows, pois, size, frozen):
    check(*draw(rows, pois, size), frozen, torch.randn(rows))


@both_kernels
@pytest.mark.parametrize("layout", [spread, inset])
def test_strides_change_nothing(preferred, layout):
    scorer, places, leaves, targets, anchors = draw(20, 60, 16)
    check(scorer, places, {name: layout(x) for name, x in leaves.items()}, layout(targets), anchors)


@every_backend
def test_large_scores_and_pois_that_are_left_out_match_float64(preferred, when):
    scorer, places, leaves, targets, anchors = draw(20, 500, 4)
    leaves["query"] *= 20
    leaves["bias"][:400] = -torch.inf
    check(scorer, places, leaves, targets.where(targets < 0, targets % 100 + 400), anchors)


@every_backend
@pytest.mark.parametrize("compiled", [False, True])
def test_nothing_in_an_ignored_row_reaches_a_result(preferred, compiled):
    scorer, _, leaves, targets, anchors = draw(6, 9, 4)
    targets[1], leaves["bias"][0] = -1, -torch.inf
    targets[targets == 0] = 1
    loss = (
        torch.compile(scorer.cross_entropy, backend="aot_eager", fullgraph=True) if compiled else scorer.cross_entropy
    )
    query, table, bias = (x.requires_grad_() for x in leaves.values())
    wanted = results(scorer.cross_entropy(query, table, targets, bias, anchors), leaves)
    query.detach()[1] = anchors[1] = torch.nan
    assert_near(
        results(loss(query.view(2, 3, 4), table, targets.view(2, 3), bias, anchors.view(2, 3, 2)), leaves), wanted
    )


def test_the_loss_can_be_differentiated_twice_and_more_than_once():
    query, table = torch.randn(5, 3, requires_grad=True), torch.randn(7, 3, requires_grad=True)
    found = []
    for loss in (
        CatalogueScorer().cross_entropy(query, table, torch.arange(5)),
        functional.cross_entropy(query @ table.T, torch.arange(5)),
    ):
        plain = [torch.autograd.grad(3 * loss, table, retain_graph=True)[0] for _ in range(2)]
        (first,) = torch.autograd.grad(loss, query, create_graph=True)
        found.append([*plain, *torch.autograd.grad(first.square().sum(), table)])
    torch.testing.assert_close(*found)


def test_half_precision_and_autocast_are_scored_in_float32():
    query, table = torch.ones(1, 2).bfloat16(), torch.tensor([[256, 0], [256, 1]]).bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = CatalogueScorer().cross_entropy(query, table, torch.tensor([0]))
    loss.backward()
    assert loss.item() == pytest.approx(1.3133, abs=1e-3) and table.grad.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("targets", "message"),
    [([0, 9], "id outside"), ([0, -100], "-1 is ignored"), ([0], "query calls"), ([0.0, 1.0], "int64")],
)
def test_bad_targets_are_named(targets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CatalogueScorer().cross_entropy(torch.ones(2, 3), torch.ones(9, 3), torch.tensor(targets))


@both_kernels
def test_the_op_passes_opcheck(preferred):
    opcheck(lambda: check(*draw(4, 9, 5)), ["cross_entropy"], ["cross_entropy_backward", "checked_targets"])
