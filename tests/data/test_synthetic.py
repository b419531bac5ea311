import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpoi.data import synthetic
from fastpoi.data.read import read_checkins
from fastpoi.data.synthetic import synthetic_city, write_city
from fastpoi.errors import InputError


def test_the_seed_decides_the_city():
    assert synthetic_city(50, 10, 500, 1) == synthetic_city(50, 10, 500, 1) != synthetic_city(50, 10, 500, 2)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 700), st.integers(1, 60), st.integers(0, 8000))
def test_any_size_has_its_counts_and_one_place_for_each_poi(pois, users, extra):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic, "_CHUNK_ROWS", 1000)
        city = synthetic_city(pois, users, users + extra).to_pandas()
    assert (len(city), city.user_id.nunique()) == (users + extra, users)
    assert len(city.drop_duplicates(["poi_id", "latitude", "longitude", "category"])) == city.poi_id.nunique()
    assert city.poi_id.nunique() == pois or len(city) < 3 * pois


def test_people_return_keep_hours_stay_near_and_favour_a_few_places():
    checkins, report = read_checkins(synthetic_city(10_000, 1000, 100_000))
    assert 0.5 < report.summary()["return_share"] < 0.8
    counts = np.sort(np.bincount(checkins.poi))
    assert counts[-1000:].sum() > 0.4 * counts.sum()
    steps = np.linalg.norm(np.diff(checkins.coords, axis=0), axis=1)
    assert np.median(steps) < 0.4 * np.median(np.linalg.norm(checkins.coords - checkins.coords[::-1], axis=1))
    hour = (checkins.time / 3600 + checkins.utc_offset_minutes / 60) % 24
    parent = np.array(checkins.categories.parent_names)[checkins.categories.parent[checkins.category]]
    assert np.median(hour[parent == "synthetic cafe"]) < 9 < 20 < np.median(hour[parent == "synthetic nightlife"])


@pytest.mark.parametrize("name", ["city.parquet", "city.CSV"])
def test_a_written_city_reads_back_with_no_options(tmp_path, plain, name):
    write_city(tmp_path / name, 30, 5, 200, 3)
    assert plain(read_checkins(tmp_path / name)[0]) == plain(read_checkins(synthetic_city(30, 5, 200, 3))[0])
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_write_replaces_no_file_and_a_failed_one_leaves_none(tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "city.csv").write_text("old")
    monkeypatch.setattr(synthetic, "synthetic_city", fill_disk)
    for name, cause in (("city.csv", "already exists"), ("new.csv", "No space left")):
        with pytest.raises(InputError, match=cause):
            write_city(tmp_path / name, 1, 1, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("a.csv", (0, 1, 1, 0), "pois is 0"),
        ("a.csv", (1, 1, 10**12, 0), "to 100,000,000"),
        ("a.csv", (1, 5, 4, 0), "fewer than the 5 users"),
        ("a.csv", (1, 1, 1, -1), "seed"),
        ("a.txt", (1, 1, 1, 0), "must end in"),
    ],
)
def test_impossible_requests_are_refused(tmp_path, name, sizes, message):
    with pytest.raises(InputError, match=message):
        write_city(tmp_path / name, *sizes)
