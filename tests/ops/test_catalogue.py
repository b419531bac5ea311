import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi import Curve
from fastpoi.ops import catalogue
from fastpoi.ops.catalogue import scan_catalogue
from fastpoi.ops.trajectory import unit_vectors
from tests.ops.cpu_cases import both_kernels, every_backend, every_cpu, inset, opcheck, quick, running_on, spread
from tests.ops.oracle import _doubling, draw_visits, haversine_km, only

UNIT_KM, TOLERANCE = 5.0, 2e-3


def draw(rows, pois, size, degrees=1.0):
    """The op's arguments, and every score in float64 before exclusion."""
    torch.manual_seed(0)
    query, table, bias, values = (torch.randn(s) for s in ((rows, size), (pois, size), (pois,), (1, 16)))
    own, places = (draw_visits(torch.ones(1, n, dtype=torch.bool), degrees).coords for n in (rows, pois))
    scores = query.double() @ table.double().T + bias
    scores += _doubling(values.double(), UNIT_KM, haversine_km(own[:, :, None], places[:, None]))[0, 0]
    distance = Curve(values, UNIT_KM), unit_vectors(own[0]), unit_vectors(places[0])
    exclude = torch.cat([torch.randint(-1, pois, (rows, 3)), scores.argmax(1, True), torch.full((rows, 1), -1)], 1)
    return {"query": query, "table": table, "bias": bias, "distance": distance, "exclude": exclude}, scores


def check(arguments, scores, k, dtype=torch.float32):
    rows, pois = scores.shape
    targets = torch.randint(pois, (rows,))
    threshold = scores.gather(1, targets[:, None])
    scores = scores.masked_fill((arguments["exclude"][:, :, None] == torch.arange(pois)).any(1), -torch.inf)
    arguments = arguments | {"query": arguments["query"].to(dtype)}
    offered = [None, torch.rand(1, pois) < 0.7, torch.rand(rows, pois) < 0.3][(rows + k) % 3]
    found = scan_catalogue(**arguments, k=k, logsumexp=True, targets=targets, offered=offered)
    # Near ties may swap, so the ids are judged by their true scores.
    chosen = scores.gather(1, found.ids.clamp(min=0)).where(found.ids >= 0, -torch.inf)
    best = (scores if offered is None else scores.where(offered, -torch.inf)).topk(k).values
    for value, truth in ((found.scores, best), (chosen, best), (found.logsumexp, scores.logsumexp(1))):
        torch.testing.assert_close(value.double(), truth, rtol=0, atol=TOLERANCE)
    assert torch.equal(found.ids < 0, best == -torch.inf)
    ordered = found.ids.sort().values
    assert ((ordered.diff() > 0) | (ordered[:, 1:] < 0)).all()
    least, most = ((scores >= threshold + margin).sum(1) for margin in (TOLERANCE, -TOLERANCE))
    reaches_itself = scores.gather(1, targets[:, None])[:, 0] > -torch.inf
    assert ((least + reaches_itself <= found.counts) & (found.counts <= most)).all()
    counts = scan_catalogue(**arguments, thresholds=threshold[:, 0]).counts
    assert ((least <= counts) & (counts <= most)).all()


cases = pytest.mark.parametrize(
    ("rows", "pois", "size", "k", "degrees"),
    [
        (1, 1, 1, 1, 1),
        (19, 97, 50, 97, 1),
        (3, 8300, 9, 20, 1),
        (33, 50, 17, 3, 90),
        (2, 70, 150, 3, 1),
        (1, 70, 8, 60, 90),
    ],
)


@every_cpu
@cases
def test_the_kernel_matches_float64(cpu, rows, pois, size, k, degrees):
    with running_on(*cpu):
        check(*draw(rows, pois, size, degrees), k)


@every_cpu
def test_many_blocks_of_rows_match_float64(cpu):
    with running_on(*cpu):
        check(*draw(530, 50, 17, 90), 3)


@every_cpu
@pytest.mark.parametrize("rows", [1, 20, 70])
@pytest.mark.parametrize(("values", "outlier"), [(1, 0), (40, 0), (5000, 0), (5000, -3e38), (5000, torch.inf)])
def test_long_lists_are_in_order_with_the_lower_id_first(cpu, rows, values, outlier):
    bias = (torch.randint(values, (9000,)) - values // 2).float()
    bias[7] = outlier
    for k in (49, 700, 4700):
        with running_on(*cpu):
            found = scan_catalogue(torch.ones(rows, 1), torch.zeros(9000, 1), bias, k=k)
        assert (found.ids == bias.sort(descending=True, stable=True).indices[:k]).all()


@every_cpu
def test_the_compact_table_is_read_and_gives_the_same_scores(cpu):
    arguments, scores = draw(1, 9000, 50)
    compact = catalogue.compact_table(arguments["table"])
    with running_on(*cpu):
        check(arguments | {"compact": compact, "table": arguments["table"] * 0}, scores, 20)


@only("reference", "triton")
@cases
def test_the_other_back_ends_match_float64(preferred, rows, pois, size, k, degrees):
    check(*draw(rows, pois, size, degrees), k)


@both_kernels
@quick
@given(st.integers(1, 80), st.integers(1, 150), st.integers(1, 40), st.integers(0, 70))
def test_any_size_matches_float64(preferred, rows, pois, size, k):
    rows = rows % 7 + 1 if preferred == "triton" else rows  # its interpreter is slow
    check(*draw(rows, pois, size), min(k, pois))


def test_the_pytorch_path_matches_over_several_tiles(monkeypatch):
    monkeypatch.setattr(catalogue, "_TILE_SCORES", 300)
    check(*draw(20, 40, 7), 40, torch.float64)


@both_kernels
@pytest.mark.parametrize("layout", [spread, inset])
def test_strides_change_nothing(preferred, layout):
    arguments, scores = draw(20, 60, 7)
    curve, *places = arguments.pop("distance")
    distance = Curve(layout(curve.values), UNIT_KM), *(layout(x.float()) for x in places)
    check({name: layout(x) for name, x in arguments.items()} | {"distance": distance}, scores, 5)


@every_backend
def test_no_rows_give_no_results(preferred):
    check(*draw(0, 9, 4), 3)


@every_backend
def test_parts_that_were_not_asked_for_are_empty(preferred):
    found = scan_catalogue(torch.ones(2, 1), torch.tensor([[1.0], [3.0], [2.0]]), k=2)
    assert found.ids.tolist() == [[1, 2], [1, 2]]
    assert found.logsumexp.numel() == found.counts.numel() == 0


@every_backend
@pytest.mark.parametrize("threads", [1, 2])
def test_the_lower_id_wins_a_tie_and_ties_count_against_a_target(preferred, threads):
    table = torch.ones(9000, 3)
    table[8999] = 2
    with running_on(threads=threads):
        found = scan_catalogue(table[:1], table, k=4, targets=torch.tensor([5]))
    assert found.ids.tolist() == [[8999, 0, 1, 2]]
    assert found.counts.tolist() == [9000]


def test_the_best_poi_reaches_its_own_score_exactly(preferred):
    arguments, _ = draw(20 if preferred == "triton" else 200, 100, 50)
    best = scan_catalogue(**arguments, k=1)
    assert (scan_catalogue(**arguments, targets=best.ids[:, 0]).counts == 1).all()
    assert (scan_catalogue(**arguments, thresholds=best.scores[:, 0]).counts == 1).all()


@only("triton")
def test_long_stretches_and_rows_taken_a_few_at_a_time_match_float64(preferred, monkeypatch):
    monkeypatch.setattr("fastpoi.kernels.catalogue._SCRATCH_KEYS", 400)
    arguments, scores = draw(3, 9000, 4)
    arguments["exclude"] = torch.cat([scores.topk(40).indices, torch.arange(60, 140).expand(3, -1)], 1)
    check(arguments, scores, 1)


@every_backend
def test_a_nan_query_recommends_nothing_and_ranks_last(preferred):
    query = torch.tensor([[torch.nan], [1.0]])
    found = scan_catalogue(query, torch.arange(5.0)[:, None], k=2, targets=torch.tensor([4, 4]))
    assert found.ids.tolist() == [[-1, -1], [4, 3]]
    assert found.counts.tolist() == [5, 1]


def test_half_precision_and_autocast_are_scored_in_float32():
    query, table = torch.ones(1, 2, dtype=torch.bfloat16), torch.tensor([[256, 0], [256, 1]], dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert scan_catalogue(query, table, k=2).scores.tolist() == [[257, 256]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 10}, "k is 10"),
        ({"k": -1}, "k is -1"),
        ({"query": torch.ones(2, 5)}, "query"),
        ({"query": torch.ones(2, 4, dtype=torch.int64)}, "query"),
        ({"bias": torch.ones(8)}, "bias"),
        ({"bias": torch.ones(9, device="meta")}, "bias"),
        ({"targets": torch.tensor([0, 9])}, "targets has an id"),
        ({"targets": torch.tensor([0, -1])}, "targets has an id"),
        ({"targets": torch.tensor([0, 1]).int()}, "targets"),
        ({"targets": torch.tensor([0, 1]), "thresholds": torch.ones(2)}, "both"),
        ({"exclude": torch.tensor([[0], [9]])}, "exclude has an id"),
        ({"exclude": torch.tensor([[0], [-2]])}, "exclude has an id"),
        ({"exclude": torch.tensor([0, 1])}, "exclude"),
        ({"distance": (Curve(torch.ones(1, 17), 1.0), torch.ones(3, 2), torch.ones(3, 9))}, "distance"),
        ({"distance": (Curve(torch.ones(1, 2), 1.0), torch.ones(3, 2), torch.ones(3, 8))}, "points"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scan_catalogue(**draw(2, 9, 4)[0] | change)


@both_kernels
def test_the_op_passes_opcheck(preferred):
    opcheck(lambda: check(*draw(4, 9, 5), 3), others=["scan_catalogue"])
