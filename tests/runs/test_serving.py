from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from haversine import haversine

from fastpoi import InputError
from fastpoi.plots import plot_run
from fastpoi.runs import run as runs
from tests.cities import EVERY_MODEL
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
    best = run.recommend(rows["user"].iloc[0], k=1000, new_only=True, min_visitors=1)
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


@pytest.mark.filterwarnings("ignore:the run knows none")
def test_an_unknown_poi_counts_by_its_time_and_place_and_is_offered_to_its_visitor(run, rows):
    fresh = rows[-1:].assign(poi="opened-today", time=rows["time"].max() + pd.Timedelta(hours=2))
    near, far = (run.recommend(history=fresh.assign(latitude=fresh["latitude"] + north), k=1000) for north in (0, 0.1))
    assert not same(near, far) and "opened-today" in set(near["poi"]) and np.isfinite(near["score"]).all()
    assert np.exp(run.recommend(history=fresh, k=1000, min_visitors=1)["score"]).sum() == pytest.approx(1, abs=1e-4)
    other = rows[:1].assign(user="other")
    both = run.recommend(history=pd.concat([fresh.assign(category="New"), other]), k=1000).query(
        "poi == 'opened-today'"
    )
    assert both[["user", "category", "latitude", "is_return"]].values.tolist() == [
        [fresh["user"].item(), "New", fresh["latitude"].item(), True]
    ]
    unplaced = run.recommend(history=fresh[["user", "poi", "time"]], k=1000).query("poi == 'opened-today'")
    assert unplaced[["latitude", "distance_km"]].isna().values.tolist() == [[True, True]]


def test_an_empty_history_gets_popular_pois_labelled_as_such(run, city):
    best = run.recommend(history=city[:0], k=3)
    counts = city.drop(city.groupby("user").tail(2).index)["poi"].value_counts()
    assert counts[best["poi"]].tolist() == counts[:3].tolist() and set(best["source"]) == {"popular"}
    assert np.exp(best["score"]).tolist() == pytest.approx((counts[:3] / counts.sum()).tolist(), rel=0.02)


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
    with pytest.raises(InputError, match="has not learned from its targets"):
        run.recommend(rows["user"].iloc[0], at="2025-01-01T10:00")


def test_an_earlier_at_cuts_the_history(timed_run, rows):
    user, at = rows["user"].iloc[0], rows["time"].iloc[30] + pd.Timedelta(seconds=1)
    with pytest.warns(UserWarning, match="later than the request"):
        assert same(timed_run.recommend(user, at=at), timed_run.recommend(history=rows.assign(user="newcomer"), at=at))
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
    ("arguments", "cause"),
    [
        ({"users": "nobody"}, "no user 'nobody'"),
        ({"k": 0}, "k is 0"),
        ({"k": 2.5}, "k is"),
        ({"min_visitors": -1}, "min_visitors"),
    ],
)
def test_a_bad_request_is_named(run, arguments, cause):
    with pytest.raises(InputError, match=cause):
        run.recommend(**arguments)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_one_persons_place_is_offered_to_nobody_else(name, city, rows, tmp_path):
    owner, private = rows["user"].iloc[0], city.copy()
    private.loc[rows.index[:-30], ["poi", "latitude", "longitude"]] = "home", 35.001, -40.001  # before the context
    run = train(private, tmp_path, model=name, epochs=1)
    for found in (
        run.recommend(k=500),
        run.recommend(history=city[:0], k=500),
        run.recommend(history=city[-1:].assign(user="new"), k=500),
    ):
        assert set(found["user"][found["poi"] == "home"]) == {owner} & set(found["user"])
    assert "home" not in set(run.recommend(k=500, new_only=True)["poi"])
    assert (run.recommend(k=500, min_visitors=1)["poi"] == "home").sum() == 30


def test_visits_that_a_filter_dropped_still_count_as_visits(city, tmp_path):
    run = train(city, tmp_path, epochs=1, protocol="trajectory", min_user_checkins=15)
    found = run.recommend(k=500, new_only=True, min_visitors=1)
    assert len(found) and found.merge(city, on=["user", "poi"]).empty
    dropped = city[city["user"] == min(set(city["user"]) - set(found["user"]))]
    again = run.recommend(
        history=found[["poi"]][:1].assign(user=dropped["user"].iloc[0], time=1_800_000_000),
        k=500,
        new_only=True,
        min_visitors=1,
    )
    assert set(dropped["poi"]) & set(found["poi"]) and not set(dropped["poi"]) & set(again["poi"])


def test_a_history_whose_users_are_not_found_is_refused(run, city, rows):
    with pytest.raises(InputError, match="'account' could be one"):
        run.recommend(history=city.rename(columns={"user": "account"}))
    with pytest.raises(InputError, match="'account_id' could be one"):
        run.recommend(history=rows.rename(columns={"user": "account_id"}))
    assert len(run.recommend(history=rows.drop(columns="user").assign(note=rows["poi"], app="mine"))) == 10
    with pytest.raises(InputError, match="km apart"):
        run.recommend(history=rows.assign(latitude=10.0))


def test_users_may_come_in_any_collection_and_type(city, tmp_path):
    numbers = pd.factorize(city["user"])[0]
    run = train(city.assign(user=numbers), tmp_path / "a", epochs=1)
    for users in (
        *(pd.array([3, 7], kind) for kind in ("Int64", "string", "category", "int64[pyarrow]", "Float32")),
        *(
            (n for n in (3, 7)),
            dict.fromkeys((3, 7)).keys(),
            range(3, 8, 4),
            pa.array([3, 7]),
            pl.Series([3, 7]),
            ["3.0", b"7"],
        ),
    ):
        assert run.recommend(users, k=1)["user"].tolist() == ["3", "7"]
    run = train(city.assign(user=[UUID(int=int(n)) for n in numbers]), tmp_path / "b", epochs=1)
    assert run.recommend(UUID(int=3), k=1)["user"].tolist() == [str(UUID(int=3))]


def test_a_large_k_makes_smaller_batches(run, monkeypatch):
    monkeypatch.setattr(runs, "_ROWS_AT_ONCE", 500)
    assert [frame["user"].nunique() for frame in run.recommend_batches(k=100)] == [5] * 6


@pytest.mark.parametrize("share", [0.25, 1])
def test_pois_with_no_coordinates_are_learned_and_offered_but_never_placed(share, city, tmp_path):
    lost = set(city["poi"].drop_duplicates().sample(frac=share, random_state=0))
    rows = city.assign(latitude=city["latitude"].mask(city["poi"].isin(lost)))
    run = train(rows if share < 1 else rows.drop(columns=["latitude", "longitude"]), tmp_path, epochs=1)
    found = run.recommend(k=120, min_visitors=1)
    assert (
        len(run.model.corpus.poi) == len(city) and run.evaluate()["targets"] == 30 and np.isfinite(found["score"]).all()
    )
    assert (
        set(found["poi"][found["longitude"].isna()]) == lost
        and found["distance_km"][found["poi"].isin(lost)].isna().all()
    )
    assert all(path.exists() for path in plot_run(run, city["user"][0]))


@pytest.fixture(scope="module")
def two_cities(city, tmp_path_factory):
    """Users in New York and in Tokyo, with nothing but UTC stamps."""
    rows = city.drop(columns="utc_offset_minutes")
    york = rows.assign(latitude=rows["latitude"] + 5.7, longitude=rows["longitude"] - 34)
    tokyo = rows.assign(
        user="t" + rows["user"],
        poi="t" + rows["poi"],
        latitude=rows["latitude"] + 0.7,
        longitude=rows["longitude"] + 179.7,
    )
    return train(pd.concat([york, tokyo]), tmp_path_factory.mktemp("two"), epochs=1, target_time=True)


@pytest.mark.parametrize(
    ("prefix", "day", "offset"),
    [("", "2025-02-01", "-05:00"), ("", "2025-07-01", "-04:00"), ("t", "2025-07-01", "+09:00")],
)
def test_one_instant_has_one_answer_and_a_bare_time_is_local(two_cities, rows, prefix, day, offset):
    user, instant = prefix + rows["user"].iloc[0], pd.Timestamp(f"{day} 19:00{offset}")
    spellings = (
        f"{day} 19:00",
        instant,
        instant.tz_convert("UTC"),
        instant.tz_convert("Asia/Kathmandu"),
        int(instant.timestamp()),
    )
    expected = two_cities.recommend(user, at=instant)
    assert all(same(expected, two_cities.recommend(user, at=at)) for at in spellings)
    assert not same(expected, two_cities.recommend(user, at=f"{day} 18:00"))
    assert same(expected, two_cities.recommend(at=f"{day} 19:00").query("user == @user"))
    fresh, later = pd.DataFrame({"user": [user], "poi": prefix + rows["poi"].iloc[0]}), instant + pd.Timedelta(hours=1)
    first, *others = (two_cities.recommend(history=fresh.assign(time=time), at=later) for time in spellings)
    assert all(same(first, other) for other in others)


def test_fresh_rows_are_read_as_the_training_file_was(city, rows, tmp_path):
    def bare(frame):
        return frame.assign(time=frame["time"].dt.tz_localize(None))

    run = train(bare(city), tmp_path, epochs=1)  # in UTC, since it has a column of offsets
    assert same(run.recommend(rows["user"].iloc[0]), run.recommend(history=bare(rows)[["user", "poi", "time"]]))
