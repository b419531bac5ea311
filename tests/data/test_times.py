import time
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpoi.data.options import ReadOptions
from fastpoi.data.read import delimited, read_history
from fastpoi.data.read.stamps import read_stamps
from fastpoi.data.read.times import parse_moment
from fastpoi.data.zones import zone_offsets
from fastpoi.errors import InputError

EVENING = 1710441000  # 2024-03-14 18:30 UTC
NEW_YORK = "America/New_York"


def read_times(columns, **options):
    checkins, _ = read_history(pd.DataFrame(columns).assign(poi=lambda rows: rows.index), ReadOptions(**options))
    return list(zip(checkins.time.tolist(), checkins.utc_offset_minutes.tolist(), strict=True))


@pytest.mark.parametrize(
    ("moment", "bare"),
    [
        ("2024-03-14T18:30:00Z", False),
        ("2024-03-14 18:30", True),
        ("2024-03-14 18:30:00.750000001 UTC", False),
        ("2024-03-15T03:30:00+09:00", False),
        ("2024-03-14T14:30:00-0400", False),
        ("2024-03-14 14:30:00-04", False),
        ("20240314T183000Z", False),
        ("2024/3/14 18:30", True),
        ("Thu Mar 14 18:30:00 +0000 2024", False),
        ("Thu, 14 Mar 2024 18:30:00 GMT", False),
        ("March 14, 2024 at 6:30\u202fPM", True),
        ("14-MAR-24 18.30", True),
        ("3/14/24 6:30 p.m.", True),
        ("14.03.2024 18:30", True),
        ("202403141830", True),
        (20240314183000, True),
        ("1710441000", False),
        (EVENING * 1000 + 999, False),
        (EVENING * 10**9, False),
        (datetime(2024, 3, 14, 18, 30), True),
        (datetime(2024, 3, 15, 0, 15, tzinfo=timezone(timedelta(minutes=345))), False),
    ],
)
def test_spellings_of_one_moment(moment, bare):
    assert parse_moment(moment) == (EVENING, bare)


def test_digits_that_spell_a_date_are_one_and_a_year_of_unix_times_is_not():
    assert read_times({"time": [2024031418, 2024031500]}) == [(EVENING - 1800, 0), (EVENING + 19_800, 0)]
    assert read_times({"time": [2024031418]}, time_unit="s") == [(2024031418, 0)]
    for first, step in ((1_701_010_000, 1), (1_301_010_000, 3600), (2_024_000_000, 86_400)):
        times = first + step * np.arange(400)
        assert read_times({"time": times}) == [(time, 0) for time in times]


@pytest.mark.parametrize(
    "moment",
    [
        *("", "soon", "18:30", "2023-02-29 10:00", "2024-03-14 25:00", "2024-03-14 18:3", "2024-03-14 13:00 pm"),
        *("2024-03-14T18:30:00+19:00", "2024-03-14 18:30 EST", "0001-01-01", "14 Marsh 2024", "inf"),
        *("20241314", "45365.77", "1.71E+09"),
    ],
)
def test_what_is_no_certain_time_is_refused(moment):
    with pytest.raises(InputError, match="cannot read the time"):
        parse_moment(moment, None)


def test_a_zone_places_bare_stamps_and_only_labels_the_others():
    for stamp in ("2024-03-14 14:30", "2024-03-14T18:30Z", "2024-03-15T03:30+09:00", EVENING):
        assert read_times({"time": [stamp]}, timezone="america/new york") == [(EVENING, -240)]
        assert read_times({"time": [stamp], "lat": 40.7, "lon": -74.0}) == [(EVENING, -240)]
    assert read_times({"time": [EVENING], "lat": 40.7, "lon": -74.0}, timezone="UTC+5:30") == [(EVENING, 330)]


def test_each_city_of_a_file_has_its_own_clock():
    rows = {"time": ["2024-03-14 14:30", "2024-03-15 03:30"], "lat": [40.7, 35.7], "lon": [-74, 139.7]}
    assert read_times(rows) == [(EVENING, -240), (EVENING, 540)]


@pytest.mark.parametrize("zone", ["New York", "localtime", "-300", "../UTC"])
def test_unknown_zones_are_refused(zone):
    with pytest.raises(InputError, match="unknown time zone"):
        read_times({"time": [EVENING]}, timezone=zone)


def test_offsets_change_at_the_very_second():
    change = 1710054000
    assert zone_offsets(NEW_YORK, np.array([change - 1, change])).tolist() == [-300, -240]
    assert read_times({"time": ["2024-11-03 01:30"]}, timezone=NEW_YORK)[0][1] == -240


def test_the_machines_zone_is_never_used(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        found = parse_moment(datetime(2024, 3, 14, 18, 30)), read_times({"time": ["14 Mar 2024 18:30"]})
    time.tzset()
    assert found == ((EVENING, True), [(EVENING, 0)])


@pytest.mark.parametrize("cell", [-240, -240.0, -4, -14400, "-04:00", "-0400", "UTC-4", NEW_YORK])
def test_spellings_of_an_offset_column(cell):
    assert read_times({"time": [EVENING], "timezone": [cell]}) == [(EVENING, -240)]


def test_the_column_goes_before_the_zone_and_the_zone_before_the_stamp():
    stamps = ["2024-03-14T19:30:00+01:00", "2024-03-14T19:30:00+01:00", "2024-03-14T18:30:00+00:00"]
    found = read_times({"time": stamps, "utc_offset": [540, None, None]}, timezone=NEW_YORK)
    assert found == [(EVENING, 540), (EVENING, -240), (EVENING, -240)]
    with pytest.raises(InputError, match="unreadable UTC offset"):
        read_times({"time": [EVENING], "utc_offset": [-7777]})


def test_the_name_of_the_column_says_what_a_bare_stamp_shows():
    utc, local, expected = ["2024-03-14 18:30"], ["2024-03-14 14:30"], [(EVENING, -240)]
    assert read_times({"utc_time": utc}, timezone=NEW_YORK) == expected
    assert read_times({"time": local}, timezone=NEW_YORK) == expected
    assert read_times({"time": utc, "utc_offset": -240}) == expected
    assert read_times({"time": local, "utc_offset": -240}, clock="local") == expected
    assert read_times({"local_time": local, "utc_offset": -240}) == expected
    assert read_times({"local_time": [local[0] + "+00:00"], "UTC_time": utc, "timezone": -240}) == expected


def test_pandas_times_keep_their_zone():
    moment = datetime.fromtimestamp(EVENING, ZoneInfo(NEW_YORK))
    assert read_times({"time": [moment]}) == [(EVENING, -240)]
    mixed = [moment, moment.astimezone(ZoneInfo("Asia/Tokyo"))]
    assert read_times({"time": mixed}) == [(EVENING, -240), (EVENING, 540)]
    assert read_times({"date": pd.to_datetime(["2024-03-14"]), "time": [moment.time()]}) == [(EVENING - 4 * 3600, 0)]


def test_plain_numbers_that_are_not_clearly_unix_time_need_a_unit():
    with pytest.raises(InputError, match="time_unit"):
        read_times({"time": [45365.7708333333]})
    assert read_times({"time": [45365.7708333333]}, time_unit="spreadsheet") == [(EVENING, 0)]
    assert read_times({"time": [5000]}, time_unit="ms") == [(5, 0)]
    with pytest.raises(InputError, match="float32"):
        read_times({"time": np.float32([EVENING])})
    with pytest.raises(InputError, match="choose one of s, ms"):
        ReadOptions(time_unit="days")


def test_an_ambiguous_date_order_is_never_guessed():
    with pytest.raises(
        InputError, match=r"'01/02/2024' is ambiguous; add --set date_order=dmy or --set date_order=mdy"
    ):
        read_times({"time": ["01/02/2024"]})
    with pytest.raises(InputError, match="mix orders"):
        read_times({"time": ["13/02/2024", "02/13/2024"]})
    assert read_times({"time": ["01/02/2024"]}, date_order="mdy") == [(1704153600, 0)]
    assert read_times({"time": ["01/01/2024"]}) == [(1704067200, 0)]


def test_a_date_at_the_end_of_a_file_settles_the_order_for_all_of_it(read, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 30)
    checkins, report = read("user,poi,lat,lon,date\n" + "u,p,1,2,01/02/2024\n" * 5 + "u,p,1,2,13/02/2024\n")
    assert checkins.time[0] == 1706745600
    assert "Dates: day, month, year" in report.lines(short=True)


FORMATS = ["%Y-%m-%dT%H:%M:%S%z", "%a %b %d %H:%M:%S %z %Y", "%d/%m/%Y %I:%M:%S %p %z", "%B %d, %Y %H:%M:%S%z"]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 4 * 10**9), st.integers(-48, 56), st.sampled_from(FORMATS)), max_size=6))
def test_mixed_spellings_agree_with_the_standard_library(moments):
    cells = [
        datetime.fromtimestamp(seconds, UTC).astimezone(timezone(timedelta(minutes=15 * quarters))).strftime(form)
        for seconds, quarters, form in moments
    ]
    stamps = read_stamps(pa.array(cells, pa.string()), None, lambda: "dmy")
    assert stamps.seconds.tolist() == [seconds for seconds, _, _ in moments]
    assert stamps.offset_minutes.tolist() == [15 * quarters for _, quarters, _ in moments]
