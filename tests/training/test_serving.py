from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from haversine import haversine

from fastpoi import InputError
from tests.training.runs import train


@pytest.fixture
def rows(city):
    """The check-ins of the user who has the most."""
    return city[city["user"] == city["user"].mode()[0]]


def same(first, second):
    return first["poi"].tolist() == second["poi"].tolist() and np.allclose(first["score"], second["score"], atol=1e-5)


def test_a_recommendation_names_its_category_distance_and_kind(run, city, rows):
    best = run.recommend(rows["user"].iloc[0], k=60)
    assert best["rank"].tolist() == list(range(1, 61)) and best["score"].is_monotonic_decreasing
    pois, here = city.groupby("poi").first().loc[best["poi"]], rows[["latitude", "longitude"]].iloc[-1]
    assert best["category"].tolist() == pois["category"].tolist()
    assert best["is_return"].tolist() == best["poi"].isin(rows["poi"]).tolist()
    km = [haversine(tuple(here), place) for place in zip(pois["latitude"], pois["longitude"], strict=True)]
    assert best["distance_km"].tolist() == pytest.approx(km, abs=1e-4)


def test_new_only_leaves_out_the_whole_history_not_just_the_context(run, city, rows):
    assert set(rows["poi"]) != set(rows["poi"][-24:])
    best = run.recommend(rows["user"].iloc[0], k=1000, new_only=True)
    assert sorted(best["poi"]) == sorted(set(city["poi"]) - set(rows["poi"]))


def test_a_new_user_with_the_same_checkins_held_out_ones_included_gets_the_same(run, rows):
    stored = run.recommend(rows["user"].iloc[0])
    assert same(stored, run.recommend(history=rows.assign(user="newcomer")))
    assert same(stored, run.recommend(history=rows[["poi", "time", "utc_offset_minutes"]]))
    assert not same(stored, run.recommend(history=rows[:-1].assign(user="newcomer")))


def test_fresh_checkins_add_to_a_known_user_and_repeats_count_once(run, rows):
    fresh = rows[:1].assign(time=rows["time"].max() + pd.Timedelta(hours=2))
    whole = run.recommend(history=pd.concat([rows, fresh]).assign(user="newcomer"))
    assert same(whole, run.recommend(history=fresh)) and same(
        whole, run.recommend(history=pd.concat([rows[-5:], fresh]))
    )


def test_an_unknown_poi_counts_by_its_time_and_place_and_is_not_recommended(run, rows):
    fresh = rows[-1:].assign(poi="opened-today", time=rows["time"].max() + pd.Timedelta(hours=2))
    near, far = (run.recommend(history=fresh.assign(latitude=fresh["latitude"] + north), k=1000) for north in (0, 0.1))
    assert not same(near, far) and "opened-today" not in set(near["poi"]) and np.isfinite(near["score"]).all()
    assert len(run.recommend(history=fresh.assign(user="newcomer"))) == 10
    with pytest.raises(InputError, match="opened-today"):
        run.recommend(history=fresh[["user", "poi", "time"]])


def test_an_empty_history_gets_popular_pois_labelled_as_such(run, city):
    best = run.recommend(history=city[:0], k=3)
    counts = city.drop(city.groupby("user").tail(2).index)["poi"].value_counts()
    assert counts[best["poi"]].tolist() == counts[:3].tolist() and set(best["source"]) == {"popular"}


def test_a_skipped_history_row_is_reported(run, rows):
    with pytest.warns(UserWarning, match="skipped 1 "):
        run.recommend(history=rows.assign(latitude=[95.0, *rows["latitude"][1:]]))


def test_threads_share_a_run_and_batches_equal_single_users(run, city):
    users = sorted(set(city["user"]))
    with ThreadPoolExecutor(4) as pool:
        singles = pd.concat(pool.map(run.recommend, users * 3))
    assert same(singles, run.recommend(users * 3)) and same(singles[:300], run.recommend())
    assert run.recommend([]).empty


def test_at_is_required_for_a_target_time_run_and_refused_for_others(run, timed_run, rows):
    with pytest.raises(InputError, match="give the time"):
        timed_run.recommend(rows["user"].iloc[0])
    with pytest.raises(InputError, match="without --target-time"):
        run.recommend(rows["user"].iloc[0], at="2025-01-01T10:00")


def test_an_earlier_at_cuts_the_history(timed_run, rows):
    user, at = rows["user"].iloc[0], rows["time"].iloc[30] + pd.Timedelta(seconds=1)
    assert same(timed_run.recommend(user, at=at), timed_run.recommend(history=rows[:31].assign(user="newcomer"), at=at))
    assert set(timed_run.recommend(user, at="2001-01-01T10:00")["source"]) == {"popular"}


def test_the_run_remembers_local_time(city, rows, tmp_path):
    user = rows["user"].iloc[0]
    zoned = train(
        city.drop(columns="utc_offset_minutes"), tmp_path / "a", epochs=1, target_time=True, timezone="Asia/Tokyo"
    )
    offset = train(city.assign(utc_offset_minutes=540), tmp_path / "b", epochs=1, target_time=True)
    local = (rows["time"] + pd.Timedelta(hours=9)).dt.strftime("%Y-%m-%d %H:%M:%S")
    for run in (zoned, offset):
        expected = run.recommend(user, at="2025-03-01T01:00:00Z")
        assert same(expected, run.recommend(user, at="2025-03-01 10:00"))
        assert same(expected, run.recommend(history=rows[["poi"]].assign(time=local), at="2025-03-01 10:00"))
        assert not same(expected, run.recommend(user, at="2025-03-01 01:00"))


@pytest.mark.parametrize(
    ("arguments", "cause"), [({"users": "nobody"}, "no user 'nobody'"), ({"k": 0}, "k is 0"), ({"k": 2.5}, "k is")]
)
def test_a_bad_request_is_named(run, arguments, cause):
    with pytest.raises(InputError, match=cause):
        run.recommend(**arguments)
