"""CatalogueScorer and ReturnHead."""

import pytest
import torch

from fastpoi import Trajectory
from fastpoi.nn import CatalogueScorer, ReturnHead
from tests.nn.batches import SIZE, draw_batch, results, shaken
from tests.ops.cpu_cases import assert_near, running_on
from tests.ops.oracle import _doubling, haversine_km


def catalogue():
    """A scorer of 21 POIs, and the arguments for 4 queries."""
    table, visits = draw_batch()
    coords = visits.coords.flatten(0, 1)
    arguments = {"query": torch.randn(4, SIZE), "table": table.flatten(0, 1), "bias": torch.randn(21)}
    return shaken(CatalogueScorer(coords)), coords, arguments | {"anchors": coords[:4] + 0.001}


def test_sampled_scores_and_the_curves_gradient_follow_the_formula():
    (scorer, coords, given), ids = catalogue(), torch.randint(21, (4, 6))
    km = haversine_km(given["anchors"][:, None], coords)
    wanted = (
        given["query"] @ given["table"].T
        + given["bias"]
        + _doubling(scorer.relation.curves().distance.values, 0.05, km[None])[0, 0]
    )
    assert_near(results(scorer, scorer(ids=ids, **given)), results(scorer, wanted.gather(1, ids)), 5e-3)


def test_gradients_repeat_bit_for_bit_on_two_threads():
    (scorer, _, given), ids = catalogue(), torch.randint(21, (4, 50_000))
    scorer.bias = given["bias"] = torch.nn.Parameter(given["bias"])
    with running_on(threads=2):
        assert_near(*(results(scorer, scorer(ids=ids, **given)) for _ in range(2)), 0)


def test_ranking_agrees_with_the_training_scores():
    scorer, _, given = catalogue()
    scores, ids = scorer(ids=torch.arange(21).expand(4, -1), **given).detach().sort(descending=True)
    torch.testing.assert_close(scorer.topk(k=5, **given), (scores[:, :5], ids[:, :5]), rtol=0, atol=1e-4)
    assert scorer.rank(targets=ids[:, 3], **given).tolist() == [4] * 4
    assert scorer.rank(targets=ids[:, 3], exclude=ids[:, :2], **given).tolist() == [2] * 4
    assert scorer.rank(targets=ids[:, 3], exclude=ids[:, 3:4], **given).tolist() == [21] * 4


def test_half_precision_leaves_the_places_alone():
    scorer, _, given = catalogue()
    ids = torch.arange(21).expand(4, -1)
    inputs = torch.zeros(4, 1), torch.zeros(21, 1), ids, None, given["anchors"]
    wanted = scorer(*inputs)
    torch.testing.assert_close(scorer.half()(*inputs), wanted, rtol=0, atol=1e-3)


def test_mistakes_are_named():
    (scorer, coords, given), ids = catalogue(), torch.zeros(4, 1, dtype=torch.int64)
    for message, call in (
        ("anchors goes with coords", lambda: scorer(ids=ids, **given | {"anchors": None})),
        ("anchors goes with coords", lambda: CatalogueScorer()(ids=ids, **given)),
        ("anchors has shape", lambda: scorer(ids=ids, **given | {"anchors": coords})),
        ("latitude", lambda: scorer(ids=ids, **given | {"anchors": coords[:4].flip(1)})),
        ("latitude", lambda: CatalogueScorer(coords.flip(1))),
        ("bias", lambda: scorer(ids=ids, **given | {"bias": torch.ones(21, 1)})),
        ("21 POIs", lambda: scorer(ids=ids, **given | {"table": torch.ones(22, SIZE), "bias": None})),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_the_return_heads_predictions_are_the_probabilities_that_it_trains():
    head, (x, visits) = shaken(ReturnHead(SIZE, 2, 3)), draw_batch()
    trajectory = Trajectory.packed(visits.times.flatten(), visits.coords.flatten(0, 1), torch.tensor([0, 4, 21]), 17)
    pois, last = torch.arange(21) % 3, torch.tensor([3, 20])
    inputs = x.flatten(0, 1), trajectory, torch.randint(2, (2, 3, 21))
    keys = last[:, None] + torch.arange(-18, 1)
    back, new = head.predict(*inputs, keys)
    torch.testing.assert_close(back.sum(1) + new.exp(), torch.ones(2))
    torch.testing.assert_close(head(*inputs, pois, torch.full_like(pois, -1))[last], new)
    torch.testing.assert_close(head(*inputs, pois, pois)[last].exp(), (back * (keys % 3 == pois[last, None])).sum(1))
