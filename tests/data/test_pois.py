import numpy as np
import pandas as pd
import pytest

from fastpoi.data.pois import median_places, poi_attributes
from fastpoi.data.read import read_checkins
from tests.cities import corpus_of


def test_attributes_match_a_plain_loop_over_the_preferred_rows():
    random = np.random.default_rng(0)
    coords = random.choice([1.0, 1.0, 1.0, 0.5, 1.25], (300, 2))
    frame = pd.DataFrame({"user": "u", "poi": random.integers(80, size=300), "time": 1.7e9 + np.arange(300)})
    frame = frame.assign(lat=coords[:, 0], lon=coords[:, 1], category=random.choice(["", "a", "b", "c"], 300))
    checkins, _ = read_checkins(frame)
    preferred = random.random(300) < 0.5
    places, categories = poi_attributes(checkins, preferred)
    for poi in range(len(checkins.poi_ids)):
        rows = checkins.poi == poi
        rows = rows & preferred if (rows & preferred).any() else rows
        known = sorted(category for category in checkins.category[rows] if category >= 0)
        assert places[poi].tolist() == np.median(checkins.coords[rows], axis=0).tolist()
        assert categories[poi] == max(known, key=known.count, default=-1)


def test_a_poi_on_the_date_line_stays_there():
    coords = np.array([[-17, 179.75], [-17, -179.25], [51, 0.25], [51, -0.75]])
    places = median_places(np.array([0, 0, 1, 1]), coords, 2, np.ones(4, bool))
    assert places.tolist() == [[-17, -179.75], [51, -0.25]]


def test_a_poi_borrows_from_its_neighbours_in_training_and_never_from_a_held_out_row():
    rows = pd.DataFrame(
        {"user": [1] * 6 + [2] * 4, "poi": list("axbaby") + list("cccc"), "time": 1_700_000_000 + np.arange(10)}
    )
    corpus = corpus_of(rows.assign(lat=rows["poi"].map({"a": 40.0, "b": 40.2, "c": 40.9}), lon=5.0))
    assert corpus.poi_placed.tolist() == [True, True, True, False, False]
    assert corpus.poi_coords[3:, 0].tolist() == pytest.approx([40.1, 40.2])  # y has the median of all training rows
