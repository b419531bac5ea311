"""Other kinds of file, and files that are ordinary but untidy."""

import gzip
import json
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter

from fastpoi.data.options import ReadOptions
from fastpoi.data.read import read_checkins
from fastpoi.errors import InputError

FRAME = pd.DataFrame(
    {
        "user": ["007", "007", "8"],
        "poi": [11, 12, 11],
        "time": [datetime(2024, 3, 1, 8), datetime(2024, 3, 2), datetime(2024, 7, 1, 9, 30)],
        "lat": [48.85, 48.86, 48.85],
        "lon": [2.35, 2.36, 2.35],
        "category": ["Café", "Park", "Café"],
    }
)
ROWS = [
    ("007", "11", 1709276400, 60, 48.85, 2.35, "Café"),
    ("007", "12", 1709334000, 60, 48.86, 2.36, "Park"),
    ("8", "11", 1719819000, 120, 48.85, 2.35, "Café"),
]


def workbook(path, *tables):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        book.add_worksheet().write(0, 0, "Notes")
        for table in tables:
            sheet = book.add_worksheet()
            for number, row in enumerate([["Visits, 2024"], [], list(table), *table.itertuples(index=False)]):
                sheet.write_row(number, 0, row)
    return path


def written(path, write):
    write(path)
    return path


SOURCES = {
    "xlsx": lambda folder: workbook(folder / "a.xlsx", FRAME),
    "json lines": lambda folder: written(
        folder / "a.jsonl.gz", lambda p: FRAME.to_json(p, orient="records", lines=True, date_format="iso")
    ),
    "json list": lambda folder: written(
        folder / "a.JSON", lambda p: FRAME.to_json(p, orient="records", date_format="iso")
    ),
    "partitions": lambda folder: written(folder / "a", lambda p: FRAME.to_parquet(p, partition_cols=["user"])),
    "feather": lambda folder: written(folder / "a.feather", FRAME.to_feather),
    "polars": lambda folder: pl.from_pandas(FRAME).cast({"category": pl.Categorical}),
    "arrow batch": lambda folder: pa.RecordBatch.from_pandas(FRAME),
    "ids as floats": lambda folder: written(folder / "a.csv", FRAME.astype({"poi": float}).to_csv),
    "blank ids": lambda folder: FRAME.assign(category_id=None, utc_time="", venue_id=np.nan),
    "some blank ids": lambda folder: FRAME.assign(category_id=["c", None, None]),
    "lists": lambda folder: FRAME.assign(category=[["Café", "Bar"], ["Park"], ["Café"]]),
    "staypoints": lambda folder: pd.DataFrame(
        {
            "id": range(3),
            "user_id": FRAME["user"],
            "started_at": FRAME["time"],
            "finished_at": FRAME["time"] + pd.Timedelta(hours=1),
        }
    ).assign(
        geom=["POINT (2.35 48.85)", "POINT Z (2.36 48.86 30)", "SRID=4326;POINT(2.35 48.85)"],
        location_id=[11.0, 12.0, 11.0],
        category=FRAME["category"],
    ),
    "digits": lambda folder: FRAME.assign(time=[202403010800, 202403020000, 202407010930]),
    "repeats": lambda folder: pd.concat([FRAME, FRAME[::-1], FRAME.assign(poi=FRAME["poi"].astype(float).astype(str))]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_checkins(name, plain, tmp_path):
    assert plain(read_checkins(SOURCES[name](tmp_path))[0]) == ROWS


def test_a_folder_of_parts_is_read_without_its_bookkeeping(plain, tmp_path):
    FRAME[:1].to_parquet(tmp_path / "part-0.parquet")
    FRAME[1:].astype({"poi": "int32"}).to_parquet(tmp_path / "part-1.snappy.parquet")
    for name in ("_SUCCESS", "._part-0.parquet", "README.md"):
        (tmp_path / name).write_text("x")
    assert plain(read_checkins(tmp_path)[0]) == ROWS


def test_yelps_tips_and_businesses(plain, tmp_path):
    tips = [
        {"user_id": r.user, "business_id": str(r.poi), "text": "Good\n", "date": str(r.time)}
        for r in FRAME.itertuples()
    ]
    businesses = [
        {
            "business_id": "11",
            "name": "A",
            "latitude": 48.85,
            "longitude": 2.35,
            "categories": "Café, Food",
            "hours": {"Monday": "8"},
        },
        {"business_id": "12", "name": "B", "latitude": 48.86, "longitude": 2.36, "categories": ["Park"], "hours": None},
        {"business_id": "13", "name": "C", "latitude": 48.0, "longitude": 2.0, "categories": None, "hours": None},
    ]
    (tmp_path / "tip.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, tips)).encode()))
    (tmp_path / "business.json").write_text("\n".join(map(json.dumps, businesses)))
    assert plain(read_checkins(tmp_path / "tip.json.gz", pois=tmp_path / "business.json")[0]) == ROWS


def test_what_is_ambiguous_is_refused(tmp_path):
    days = pd.date_range("2024-03-01", periods=40, freq="7h")
    for source, cause in [
        (workbook(tmp_path / "a.xlsx", FRAME, FRAME), "several sheets"),
        (workbook(tmp_path / "b.xlsx", FRAME.assign(poi=10**17)), "rounded"),
        (FRAME.assign(poi=2.0**53), "rounded"),
        (FRAME.assign(user=np.float32(2**24)), "rounded"),
        *(
            (pd.DataFrame({"user": 1, "poi": 1, "time": days.strftime(form)}), "digits of dates")
            for form in ("%d%m%Y%H", "%y%m%d%H%M")
        ),
    ]:
        with pytest.raises(InputError, match=cause):
            read_checkins(source)


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("marks", [('"Best pizza', 'Subs 12"'), ('"Best pizza', "Subs"), ('"Best" pizza', '"Subs')])
def test_stray_quote_marks_swallow_no_rows(read, separator, marks):
    names = [marks[0], "Cafe", '"Bar ""One"""', marks[1], "Cafe"]
    rows = [
        ["user", "poi", "category", "time"],
        *(["u", f"p{i}", name, f"170928000{i}"] for i, name in enumerate(names)),
    ]
    checkins, _ = read("".join(separator.join(row) + "\n" for row in rows))
    assert [checkins.categories.names[i] for i in checkins.category] == [*names[:2], 'Bar "One"', *names[3:]]


@pytest.mark.parametrize("nothing", [",", "NA,NA", "0,0", "null,2", "\\N,\\N"])
def test_rows_with_no_coordinates_stay_on_their_users_clock(read, nothing):
    checkins, report = read(
        f"user,poi,time,lat,lon\nu,a,1709280000,35.7,139.7\nu,b,1709290000,{nothing}\nv,c,1709280000,51.5,0\n"
    )
    assert np.isnan(checkins.coords[1]).all() and checkins.utc_offset_minutes.tolist() == [540, 540, 0]
    assert not report.skipped.counts and "no coordinates for 1 check-in" in report.lines(short=True)[-1]


def test_times_in_minutes():
    assert read_checkins(FRAME.assign(time=[60, 1500, 0.5]), ReadOptions(time_unit="min"))[0].time.tolist() == [
        3600,
        90_000,
        30,
    ]


def visits(*groups):
    """Groups of (user, POI, latitude, rows)."""
    rows = [(user, poi, latitude, 2.0) for user, poi, latitude, count in groups for _ in range(count)]
    return pd.DataFrame(rows, columns=["user", "poi", "lat", "lon"]).assign(time=1_700_000_000 + np.arange(len(rows)))


@pytest.mark.parametrize(
    ("groups", "refused"),
    [
        ([("u", "a", 40, 5), ("v", "a", 42.5, 5)], True),
        ([("u", "a", 40, 7), ("u", "a", 50, 3)], True),
        ([("u", "a", 40, 99), ("v", "a", 50, 2), ("v", "b", 50, 3)], True),
        ([(user, poi, latitude, 1) for user, latitude in (("u", 40), ("v", 50)) for poi in range(12)], True),
        ([("u", "a", 40, 5), ("v", "a", 41.5, 5)], False),
        ([("u", "a", 40, 3), ("u", "a", 50, 1)], False),
        ([("u", "a", 40, 99), ("u", "a", 50, 4)], False),
        ([("u", "a", 40, 5), ("u", "a", 50, 1), ("u", "a", 10, 1), ("u", "a", 70, 1)], False),
    ],
)
def test_one_id_in_two_cities_is_refused_and_strays_are_not(groups, refused):
    if not refused:
        assert len(read_checkins(visits(*groups))[0].poi_ids) == 1
        return
    with pytest.raises(InputError, match="km apart"):
        read_checkins(visits(*groups))


def test_a_poi_file_that_lists_one_id_in_two_cities_is_refused():
    with pytest.raises(InputError, match="'a' stands for places 1,112 km apart"):
        read_checkins(
            visits(("u", "a", 40, 1)), pois=visits(("u", "a", 40, 1), ("u", "a", 50, 1))[["poi", "lat", "lon"]]
        )
