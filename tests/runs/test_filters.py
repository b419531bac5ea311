"""A filtered request gives the rows of the whole list that pass, with the same scores."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from haversine import haversine_vector
from hypothesis import given
from hypothesis import strategies as st

import fastpoi
from fastpoi import InputError, cli
from fastpoi.nn import scores
from tests.ops.cpu_cases import quick
from tests.training.runs import train


@pytest.fixture(scope="module")
def pois(city):
    return city.groupby("poi")[["latitude", "longitude", "category", "parent_category"]].first()


@pytest.fixture(scope="module")
def listed(city, pois, tmp_path_factory):
    """A run whose POI file has names, and three POIs with no visit, one of them on another continent."""
    added = pois[:3].set_axis(["opening", "stall", "abroad"]).assign(category=["Ice, Cream", *pois["category"][1:3]])
    added.loc["stall", ["latitude", "longitude"]], added.loc["abroad", "latitude"] = np.nan, -pois["latitude"].iloc[0]
    table = pd.concat([pois, added]).rename_axis("id").reset_index()
    file = table.assign(name="=The " + table["id"])
    return train(city[["user", "poi", "time"]], tmp_path_factory.mktemp("listed") / "run", pois=file, epochs=1)


def assert_same(found, wanted):
    assert found[["user", "poi"]].to_numpy().tolist() == wanted[["user", "poi"]].to_numpy().tolist()
    np.testing.assert_allclose(found["score"], wanted["score"], atol=2e-5)


@quick
@given(
    st.integers(0, 2**31),
    st.sets(st.sampled_from(["near", "within_km", "categories", "candidates", "exclude", "new_only"])),
    st.booleans(),
)
def test_any_filters_choose_exactly_the_best_rows_that_pass(run, city, pois, seed, chosen, fresh):
    random = np.random.default_rng(seed)
    users = random.choice(city["user"].unique(), random.choice([1, 3, 12]), replace=False)
    who, ids = {"users": users}, pois.index.tolist()
    if fresh:  # each has also been to a place that the run does not know
        last = city[city["user"].isin(users)].groupby("user").head(1)
        who, ids = {"history": pd.concat([last, last.assign(poi="unknown")])}, [*ids, "unknown"]
    if "near" in chosen:
        who["near"] = tuple(pois[["latitude", "longitude"]].iloc[seed % len(pois)] + 0.001)
    whole = run.recommend(**who, k=1000, min_visitors=0)
    options = {
        "within_km": whole["distance_km"].iloc[seed % len(whole)],  # so that one POI is on the edge
        "categories": random.choice(pois["category"].unique(), 12).tolist(),
        "candidates": random.choice(ids, 70),
        "exclude": set(random.choice(ids, 40)),
        "new_only": True,
    }
    passing = {
        "within_km": whole["distance_km"] <= options["within_km"],
        "categories": whole["category"].isin(options["categories"]),
        "candidates": whole["poi"].isin(options["candidates"]),
        "exclude": ~whole["poi"].isin(options["exclude"]),
        "new_only": ~whole["is_return"],
    }
    options = {name: own for name, own in options.items() if name in chosen}
    public = (
        whole["poi"].map(city.groupby("poi")["user"].nunique()).ge(3) | whole["is_return"] | ("candidates" in chosen)
    )
    wanted = (
        whole[np.logical_and.reduce([public, *(passing[name] for name in options)])].groupby("user", sort=False).head(7)
    )
    assert_same(run.recommend(**who, k=7, min_visitors=3, **options), wanted)


@pytest.mark.parametrize("name", ["msan", "stan", "geosan"])
def test_other_heads_take_filters_too(name, city, pois, tmp_path):
    run, user = train(city, tmp_path, model=name, epochs=1), city["user"][0]
    whole = run.recommend(user, k=1000, min_visitors=0)
    wanted = whole[whole["poi"].isin(pois.index[::2]) & (whole["distance_km"] <= whole["distance_km"].median())]
    assert_same(
        run.recommend(user, k=9, candidates=pois.index[::2], within_km=whole["distance_km"].median()), wanted[:9]
    )


def test_a_large_catalogues_compact_copy_gives_the_same(run, city, monkeypatch):
    wanted = run.recommend(city["user"][0], k=50)
    monkeypatch.setattr(scores, "_COMPACT_VALUES", 0)
    other = fastpoi.load(run.folder.path, "cpu")
    found = other.recommend(city["user"][0], k=50)
    assert other.loaded().ranker.catalogue.compact is not None
    np.testing.assert_allclose(found["score"], wanted["score"], atol=2e-5)


def test_near_is_where_the_user_is_now(run, city, pois):
    user, places = city["user"][0], pois[["latitude", "longitude"]]
    here = places.loc[city[city["user"] == user]["poi"].iloc[-1]]
    assert_same(run.recommend(user, near=here), run.recommend(user))
    far = places.iloc[haversine_vector([tuple(here)] * len(places), places.to_numpy()).argmax()]
    moved, stayed = (run.recommend(user, k=1000, near=own, new_only=True).set_index("poi") for own in (far, here))
    np.testing.assert_allclose(
        moved["distance_km"], haversine_vector([tuple(far)] * len(moved), places.loc[moved.index].to_numpy()), atol=1e-6
    )
    assert (moved["score"] - stayed["score"])[moved["distance_km"].idxmin()] > 0


def test_a_new_user_with_only_a_position_gets_places_near_it(run, pois):
    place = pois[["latitude", "longitude"]].iloc[7].tolist()
    best = run.recommend(near=place, k=5)
    assert best["source"].eq("nearby").all() and best["user"].eq("").all() and len(best) == 5
    assert best["distance_km"].mean() < run.recommend(near=place, k=1000)["distance_km"].quantile(0.25)
    assert best.equals(run.recommend(history=pd.DataFrame(), near=place, k=5))
    assert_same(run.recommend(near=place, k=2, within_km=best["distance_km"].max(), exclude=best["poi"][0]), best[1:3])


def test_a_category_goes_by_its_name_in_any_case_or_by_its_parent(run, city, pois):
    parent = pois["parent_category"].mode()[0]
    found = run.recommend(city["user"][0], k=1000, categories=parent.upper(), min_visitors=0)
    assert set(found["poi"]) == set(pois.index[pois["parent_category"] == parent])


def test_a_listed_poi_with_no_visit_is_offered_only_when_asked_for(listed, city):
    user = city["user"][0]
    assert not {"opening", "stall"} & set(listed.recommend(user, k=1000, min_visitors=1)["poi"])
    found = listed.recommend(user, candidates=["opening", "stall", city["poi"][0]]).set_index("poi")
    assert found["name"].to_dict() == {poi: f"=The {poi}" for poi in ("opening", "stall", city["poi"][0])}
    assert np.isfinite(found["score"]).all() and np.isnan(found["latitude"]["stall"])
    assert listed.recommend(user, categories="ice, cream", min_visitors=0)["poi"].tolist() == ["opening"]
    assert listed.recommend(user, candidates="opening,stall", within_km=1e9)["poi"].tolist() == ["opening"]
    assert "abroad" not in listed.split.poi_ids


@pytest.mark.parametrize(
    ("column", "source", "read"), [("Venue Name", "poi", True), ("name", "poi", True), ("name", "user", False)]
)
def test_names_come_from_the_checkins_unless_they_are_peoples(column, source, read, city, tmp_path):
    best = train(city.assign(**{column: "Mr " + city[source]}), tmp_path, epochs=1).recommend(k=2)
    assert best["name"].tolist() == ("Mr " + best["poi"]).tolist() if read else "name" not in best


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": ["nowhere"]}, "candidates has 'nowhere'"),
        ({"exclude": 7}, "exclude has '7'"),
        ({"candidates": {"a": ["b"]}}, "pass a list"),
        ({"categories": ["Spaceport"]}, "no category 'Spaceport'"),
        ({"near": (91, 0)}, "latitude from -90"),
        ({"near": (np.nan, 0)}, "latitude from -90"),
        ({"near": "here"}, "latitude from -90"),
        ({"near": [1, 2, 3]}, "latitude from -90"),
        ({"within_km": -1}, "within_km is -1"),
        ({"within_km": np.nan}, "within_km is nan"),
        ({"users": None, "history": pd.DataFrame(), "within_km": 1}, "pass near"),
    ],
)
def test_a_bad_request_is_named(run, city, options, message):
    with pytest.raises(InputError, match=message):
        run.recommend(**{"users": city["user"][0]} | options)


def test_a_position_with_its_longitude_first_is_refused(city, tmp_path):
    moved = city.assign(
        latitude=city["latitude"] - city["latitude"].mean() + 40.7,
        longitude=city["longitude"] - city["longitude"].mean() - 74,
    )
    with pytest.raises(InputError, match="latitude first"):
        train(moved, tmp_path, epochs=1).recommend(near=(-74, 40.7))


def test_no_candidates_give_no_rows(run, city):
    assert run.recommend(city["user"][0], candidates=[]).empty


def test_the_command_has_a_flag_for_each_filter(listed, city, pois, capsys):
    def command(*flags):
        cli.app(["recommend", str(listed.folder.path), *flags], standalone_mode=False)
        return capsys.readouterr().out

    ids, kinds, near = pois.index[:60].tolist(), pois["category"][:9].tolist(), pois[["latitude", "longitude"]].iloc[3]
    flags = ["--near", "{},{}".format(*near), "--within-km", "30", "--categories", ",".join(kinds), "--exclude", ids[0]]
    flags += ["--candidates", ",".join(ids[:30]), "--candidates", ",".join(ids[30:])]
    wanted = listed.recommend(
        city["user"].unique(), near=near, within_km=30, categories=kinds, candidates=ids, exclude=ids[:1]
    )
    assert len(wanted) and ids[0] not in set(wanted["poi"])
    assert_same(pd.DataFrame(json.loads(command("--all", "--format", "json", *flags))), wanted)
    assert pd.read_csv(io.StringIO(command("--format", "csv", *flags)))["name"].str.startswith("'=The").all()
    assert "nearby (no history)  =The" in command(*flags)
