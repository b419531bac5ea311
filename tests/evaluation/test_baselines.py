import math

import numpy as np
import pandas as pd
import pytest
from haversine import haversine

import fastpoi
from fastpoi.evaluation import baselines
from fastpoi.evaluation.baselines import baseline_ranks
from fastpoi.evaluation.visits import Visits
from tests.cities import corpus_of

DAY = 86_400


def test_a_case_worked_out_on_paper():
    # POI 0 has three old visits. POI 2 has one, but it is recent and followed the current POI, 1.
    time = 1_700_000_000 + np.array([0, 1, 2, 100, 100, 101, 102]) * DAY
    corpus = corpus_of(pd.DataFrame({"user": 1, "poi": [0, 0, 0, 1, 2, 1, 2], "time": time}))
    ranks = baseline_ranks(Visits(corpus), corpus.histories(corpus.test))
    assert {name: rank.item() for name, rank in ranks.items()} == {
        "popular": 3,
        "frequent": 3,
        "decayed": 1,
        "nearby": 3,
    }


@pytest.mark.parametrize("new_only", [False, True])
@pytest.mark.parametrize(("history", "chunk"), [("all", 7), ("all", 1 << 20), ("training", 50), ("trajectory", 50)])
def test_ranks_match_scoring_every_poi(monkeypatch, history, chunk, new_only):
    monkeypatch.setattr(baselines, "_CHUNK_ROWS", chunk)
    random = np.random.default_rng(0)
    spots, poi = 40 + random.random((15, 2)) / 10, random.integers(15, size=300)
    time = 1_500_000_000 + np.cumsum(random.choice([1, DAY // 9, 3 * DAY], 300))
    rows = pd.DataFrame(
        {
            "user": np.sort(random.integers(20, size=300)),
            "poi": poi,
            "time": time,
            "lat": spots[poi, 0],
            "lon": spots[poi, 1],
        }
    )
    split = fastpoi.split(rows.assign(split=random.choice(["train", "test"], 300)), protocol="given", history=history)
    corpus, frame = split.corpus, split.to_frame()
    found, poi, time, counts = (
        split.ranks(lambda batch: np.zeros((len(batch.users), 15)), new_only=new_only),
        corpus.poi,
        corpus.time,
        corpus.poi_counts,
    )
    found = found.merge(frame.reset_index(), on=["user", "poi", "time"])
    assert len(found) > 30
    for target in found.itertuples():
        earlier = frame[(frame.user == target.user) & (frame.index < target.index)]
        same = earlier.trajectory == target.trajectory
        read = earlier.index[
            {"all": same | ~same, "training": same | (earlier.split == "train"), "trajectory": same}[history]
        ]
        visits, weights, last = [0] * 15, [0.0] * 15, [-1] * 15
        for before, row in zip([None, *read], read, strict=False):
            boost = 6 if before is not None and poi[before] == poi[read[-1]] else 1
            weights[poi[row]] += boost * math.exp((time[row] - time[read[-1]]) / (30 * DAY))
            visits[poi[row]] += 1
            last[poi[row]] = row
        steps = [1 + haversine(corpus.poi_coords[poi[read[-1]]], spot) / 0.05 for spot in corpus.poi_coords]
        near = np.log(np.maximum(corpus.poi_users, 0.5)) - 1.5 * np.interp(
            steps, 2.0 ** np.arange(16), np.arange(16)
        ) * math.log(2)
        ranked = [own for own in range(15) if not new_only or own not in poi[earlier.index]]
        for name, keys in {
            "popular": [counts],
            "frequent": [visits, counts, last],
            "decayed": [weights, counts, last],
            "nearby": [near],
        }.items():
            scores = list(zip(*keys, strict=True))
            assert getattr(target, name) == sum(scores[own] >= scores[poi[target.index]] for own in ranked), name
        assert target.is_return == (target.poi in set(earlier.poi)) and target.rank == len(ranked)
