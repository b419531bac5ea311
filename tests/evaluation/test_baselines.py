import math

import numpy as np
import pytest

from fastpoi.evaluation import baselines
from fastpoi.evaluation.baselines import baseline_ranks, is_return

DAY = 86_400


def test_a_case_worked_out_on_paper():
    # POI 0 has three old visits. POI 2 has one, but it is recent and followed the current POI, 1.
    poi, time = np.array([0, 0, 0, 1, 2, 1, 2]), np.array([0, 1, 2, 100, 100, 101, 102]) * DAY
    ranks = baseline_ranks(np.array([0, 7]), poi, time, np.array([3, 2, 1, 1, 0]), np.array([6]))
    assert {name: rank.tolist() for name, rank in ranks.items()} == {"popular": [4], "frequent": [3], "decayed": [1]}


@pytest.mark.parametrize("chunk", [7, 1 << 20])
def test_ranks_match_scoring_every_poi(monkeypatch, chunk):
    monkeypatch.setattr(baselines, "_CHUNK_ROWS", chunk)
    random = np.random.default_rng(0)
    offsets = np.append(0, np.cumsum(random.integers(1, 20, 30)))
    poi = random.integers(12, size=offsets[-1]).astype(np.int32)
    time = np.cumsum(random.choice([0, DAY, 20 * DAY], len(poi)))
    counts = random.integers(4, size=15)
    targets = np.setdiff1d(np.arange(len(poi)), offsets)
    ranks, returns = baseline_ranks(offsets, poi, time, counts, targets), is_return(offsets, poi, targets)
    for i, target in enumerate(targets):
        start = offsets[offsets <= target][-1]
        visits, weights, last = [0] * 15, [0.0] * 15, [-1] * 15
        for row in range(start, target):
            boost = 6 if row > start and poi[row - 1] == poi[target - 1] else 1
            weights[poi[row]] += boost * math.exp((time[row] - time[target - 1]) / (30 * DAY))
            visits[poi[row]] += 1
            last[poi[row]] = row
        for name, keys in (
            ("popular", [counts]),
            ("frequent", [visits, counts, last]),
            ("decayed", [weights, counts, last]),
        ):
            scores = list(zip(*keys, strict=True))
            assert ranks[name][i] == sum(score >= scores[poi[target]] for score in scores)
        assert returns[i] == (visits[poi[target]] > 0)


def test_no_targets_give_no_ranks():
    offsets, rows, targets = np.array([0, 2]), np.array([0, 0]), np.empty(0, np.int64)
    assert [len(rank) for rank in baseline_ranks(offsets, rows, rows, np.array([2]), targets).values()] == [0, 0, 0]
    assert len(is_return(offsets, rows, targets)) == 0
