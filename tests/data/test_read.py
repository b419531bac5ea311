import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random
import re
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpoi.data.options import ReadOptions
from fastpoi.data.read import delimited, read_checkins, read_history, sources
from fastpoi.data.read.cells import clean_id
from fastpoi.errors import InputError

CLEAN = """\
user_id,poi_id,time,latitude,longitude,category
007,p1,2024-03-01T08:00:00,40.71,-74.01,Café
7,p2,2024-03-02T09:30:00,40.72,-74.02,Book shop
NA,p1,2024-03-14T18:15:10,40.71,-74.01,Café
NA,p3,2024-03-15T12:00:00,40.735,-73.995,
"""
ROWS = [
    ("007", "p1", 1709298000, -300, 40.71, -74.01, "Café"),
    ("7", "p2", 1709389800, -300, 40.72, -74.02, "Book shop"),
    ("NA", "p1", 1710454510, -240, 40.71, -74.01, "Café"),
    ("NA", "p3", 1710518400, -240, 40.735, -73.995, None),
]
HEADER, BODY = CLEAN.split("\n", 1)
QUOTED = re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN)

SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": QUOTED.replace(".", ","),
    "spaces and quotes": QUOTED.replace(",", ", "),
    "padded cells": CLEAN.replace(",", " , "),
    "title": "Visits, March 2024\nDate,2024-04-01\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,,,\n"),
    "separator after every line": CLEAN.replace("\n", ",\n"),
    "separator after rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "names in words": "User ID,Venue ID,Check-in time,Lat (°),LNG,Venue Category\n" + BODY,
    "reversed columns": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "one decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "typographic minus": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
    "date apart": CLEAN.replace("time", "date,time").replace("T", ","),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, plain, form):
    checkins, report = read(SAVED[form])
    assert plain(checkins) == ROWS
    assert report.summary()["skipped"] == {}


def zipped(content, names=("visits.csv",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


PACKERS = {
    ".GZ": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zip": zipped,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_read_and_damaged_ones_refused(save, plain, suffix):
    packed = PACKERS[suffix](CLEAN.encode())
    assert plain(read_checkins(save(packed, ".csv" + suffix))[0]) == ROWS
    with pytest.raises(InputError, match="cannot be read"):
        read_checkins(save(packed[:-20], ".csv" + suffix))


def test_frames_tables_and_parquet_read_as_text_does(tmp_path, plain, monkeypatch):
    monkeypatch.setattr(sources, "_BATCH_ROWS", 3)
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"user_id": str}, keep_default_na=False, parse_dates=["time"])
    frame["category"] = frame["category"].replace("", None).astype("category")
    frame.to_parquet(tmp_path / "visits.parquet")
    others = frame.astype(object), frame.set_index("time"), pa.Table.from_pandas(frame), tmp_path / "visits.parquet"
    for source in (frame, *others):
        assert plain(read_checkins(source)[0]) == ROWS


def test_whole_numbers_that_pandas_made_floats_keep_their_ids():
    frame = pd.DataFrame({"user": [7, 10**15, 7, 7, None], "poi": 1, "time": 1.7e9, "lat": 1.0, "lon": 2.0})
    checkins, report = read_checkins(frame)
    assert checkins.user_ids.to_pylist() == ["1000000000000000", "7"]
    assert report.summary()["skipped_lines"] == {"no user": [5]}
    assert [clean_id(7.0), clean_id(" e\u0301 ")] == ["7", "é"]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig"])
def test_foursquare_layout(read, plain, encoding):
    text = "12\tv9\tc1\tCafé\t35.5\t139.5\t540\tFri Mar 01 08:00:00 +0000 2024\n"
    checkins, _ = read(text.encode(encoding))
    assert plain(checkins) == [("12", "v9", 1709280000, 540, 35.5, 139.5, "Café")]
    assert checkins.categories.ids == ["c1"]


def test_snap_layout_is_read_backwards_among_equal_times(read):
    visits = [("03", "late"), ("02", "second"), ("02", "first"), ("01", "early")]
    lines = [f"0\t2024-03-{day}T08:00:00Z\t1.5\t2.5\t{poi}\n" for day, poi in visits]
    for text, newest_first in (("".join(lines), True), ("".join(lines[::-1]), False)):
        checkins, report = read(text)
        assert checkins.poi_ids.take(checkins.poi).to_pylist() == ["early", "first", "second", "late"]
        assert report.newest_first == newest_first


@pytest.mark.parametrize(("above", "end"), [("", "\t"), ("Visits\t\t\t\t\n\n", ""), ("# Exported: 2024-04-01\n", "")])
def test_a_layout_survives_a_title_and_trailing_separators(read, plain, above, end):
    checkins, report = read(above + f"u\t2024-03-01T08:00:00Z\t1.5\t2.5\tv{end}\n" * 2)
    assert plain(checkins) == [("u", "v", 1709280000, 0, 1.5, 2.5, None)] and report.duplicates == 1
    assert report.summary()["skipped"] == {}


def test_fractions_of_a_second_order_rows_that_share_a_second(read):
    times = {"a": 1709280000100, "c": 1709280000900, "b": 1709280000500, "d": 1709290000000}
    checkins, _ = read("user,poi,time,lat,lon\n" + "".join(f"u,{poi},{ms},1,2\n" for poi, ms in times.items()))
    assert checkins.poi.tolist() == [0, 1, 2, 3]


TWO_FILES = {
    "Foursquare global": ("u\tv\tFri Mar 01 08:00:00 +0000 2024\t0\n", "v\t1.5\t2.5\tGym\tUS\nw\t3\t4\tBar\tUS\n"),
    "no headers": ("u,v,1709280000\n", "v,1.5,2.5,Gym\n"),
    "RecBole": (
        "user_id:token\tvenue_id:token\ttimestamp:float\nu\tv\t1709280000.0\n",
        "venue_id:token\tvenue_category_name:token\tlatitude:float\tlongitude:float\nv\tGym\t1.5\t2.5\n",
    ),
    "LibCity": (
        "dyna_id,type,time,entity_id,location\n0,trajectory,2024-03-01T08:00:00Z,u,v\n",
        'geo_id,type,coordinates,venue_category_name\nv,Point,"[2.5, 1.5]",Gym\n',
    ),
    "a POI listed often": (
        "user,place,time\nu,v,1709280000\n",
        "id,place name,lat,lon,category\nv,A,1.9,2.9,Bar\nv,A,1.5,2.5,Gym\nv,A,1,2,Gym\nv,A,0,0,Zoo\n",
    ),
    "only categories apart": ("user,poi,time,lat,lon\nu,v,1709280000,1.5,2.5\n", "poi,category\nv,Gym\n"),
}


@pytest.mark.parametrize("layout", TWO_FILES)
def test_pois_in_a_second_file(read, plain, layout):
    text, pois = TWO_FILES[layout]
    assert plain(read(text, pois)[0]) == [("u", "v", 1709280000, 0, 1.5, 2.5, "Gym")]


def test_a_column_setting_may_be_for_either_file_but_not_for_neither(read):
    text, pois = "user,poi,time\nu,v,1709280000\n", "code,north,lon\nv,1.5,2.5\n"
    assert read(text, pois, poi_column="code", latitude_column="north")[0].coords.tolist() == [[1.5, 2.5]]
    with pytest.raises(InputError, match="poi_column is 'typo'"):
        read(text, "poi,lat,lon\nv,1,2\n", poi_column="typo")
    with pytest.raises(InputError, match="none of its POIs, such as 'v', is in the POI file"):
        read(text, "poi,lat,lon\nw,1,2\n")
    assert np.isnan(read(text, "poi,lat,lon\nv,1,n/a\n")[0].coords).all()


def test_tied_columns_are_named_with_the_settings_that_choose(read):
    text = "User_id,Location_id,POI_id,TimeStamp,Zone,lat,lon\nu,a,b,1709280000,-420,51,-114\n"
    with pytest.raises(InputError, match="--set poi_column=Location_id or --set poi_column=POI_id"):
        read(text)
    checkins, _ = read(text, poi_column="poi_id")
    assert checkins.poi_ids.to_pylist() == ["b"]
    assert checkins.utc_offset_minutes.tolist() == [-420]
    assert read(text.replace("-420", "North"), poi_column="3")[1].offset_sources == {"places": 1}


def test_an_unknown_layout_is_read_by_column_numbers(read, plain):
    text = "2.5;1.5;v;u;1709280000;x\n"
    with pytest.raises(InputError, match=r"no header.*--set user_column=NUMBER"):
        read(text)
    numbers = dict(zip(("longitude", "latitude", "poi", "user", "time"), "12345", strict=True))
    checkins, _ = read(text, **{f"{role}_column": number for role, number in numbers.items()})
    assert plain(checkins) == [("u", "v", 1709280000, 0, 1.5, 2.5, None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (HEADER, "no check-ins"),
        (CLEAN.replace("user_id", "who"), "no column for the user among: who, poi_id"),
        ("Ort,Nutzer,Zeit\nv,u,1709280000\n", "among: Ort, Nutzer, Zeit"),
        ("user,poi,time,lat\nu,v,1709280000,1\n", "no column for the longitude"),
        (CLEAN.replace("p2", "1.23457E+11"), "'1.23457E.11' was rounded"),
        (CLEAN.replace("007", "9007199254740994.0"), "user id .* was rounded"),
        (gzip.compress(CLEAN.encode(), mtime=0), "a binary file"),
        (pickle.dumps(ROWS), "a binary file"),
        (b"SQLite format 3\x00" + bytes(range(256)), "a binary file"),
        (CLEAN.replace(",Caf", ',"Caf', 1).replace("shop", 'shop"') + "cut,off\n", "line 2 opens a quote"),
        (CLEAN.encode("cp1252"), "--set encoding=cp1252"),
        ((CLEAN + "凯").encode()[:-1], "cut off inside a character"),
        (CLEAN.encode("utf-16"), "--set encoding=utf-16"),
        (CLEAN.replace(".", ","), "too many fields.*decimal comma"),
        ("user,poi,time,lat,lon\nu,v,1709280000,139.5,35.5\n", "look swapped"),
        ("x" * 200_000, "line 1 is longer than 100,000 bytes"),
        (CLEAN + BODY * 50 + "x" * 200_000, "line 206 is longer"),
        (HEADER + ",x" * 1000 + "\n", "more than 1,000 columns"),
        (b"PAR1 and no more", "cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_file_and_the_cause_on_one_line(read, content, message):
    with pytest.raises(InputError, match=rf"file0\.csv: .*{message}") as error:
        read(content)
    assert "\n" not in str(error.value)


def test_what_is_not_a_table_is_refused(tmp_path, save):
    for source, message in [
        (tmp_path / "absent.csv", "no such file"),
        (tmp_path, "a folder"),
        (save(zipped("x"), ".xlsx"), "not a spreadsheet"),
        (save("{", ".jsonl"), "one object a line"),
        (save("x", ".pkl"), "save it as CSV"),
        (save(zipped("x", "ab"), ".zip"), "one file"),
        ([1, 2], "not list"),
    ]:
        with pytest.raises(InputError, match=message):
            read_checkins(source)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding_is_used(read, plain, encoding):
    assert plain(read(CLEAN.encode(encoding), encoding=encoding)[0]) == ROWS


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr("fastpoi.data.read.table.MAX_ROWS", 3)
    with pytest.raises(InputError, match="more than 3 rows"):
        read(CLEAN)


@pytest.mark.parametrize("block", [40, 1 << 20])
def test_skipped_rows_are_counted_and_kept_with_their_lines(read, tmp_path, monkeypatch, block):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", block)
    bad = {
        "no user": ",p,1709280000,1,2,",
        "no POI": "u, ,1709280000,1,2,",
        "no time": "u,p,,1,-2,=1+1",
        "unreadable time": "u,p,2024-02-30 08:00,1,2,",
        "unreadable coordinates": "u,p,1709280000,north,2,",
        "coordinates out of range": "u,p,1709280000,91,2,",
        "too many fields": "u,p,1709280000,1,2,a,b",
        "cut off": "u,p,17092",
    }
    two_lines = 'u,p,1709280000,1,2,"a, b, c, d, e,\n\nf"\n'
    checkins, report = read(f"Title\n{HEADER}\n{two_lines}\n{BODY * 10}" + "\n".join(bad.values()))
    assert len(checkins.poi) + report.duplicates == 41
    assert report.summary()["skipped_lines"] == {cause: [line] for line, cause in enumerate(bad, 47)}
    assert "Skipped: 1 cut off (line 54)" in report.lines(short=True)
    report.write_skipped(tmp_path / "skipped.csv")
    kept = list(csv.reader((tmp_path / "skipped.csv").read_text().splitlines()))
    assert kept[0] == ["line", "cause", *HEADER.split(",")]
    assert [row[1] for row in kept[1:]] == list(bad)
    assert kept[3] == ["49", "no time", "u", "p", "", "1", "-2", "'=1+1"]
    assert kept[-1] == ["54", "cut off", *[""] * 6]


def test_a_fifth_of_the_rows_may_be_skipped_and_no_more(read):
    assert read(CLEAN + "u,p,soon,1,2,\n")[1].summary()["skipped"] == {"unreadable time": 1}
    with pytest.raises(InputError, match=r"2 of 6 rows.*line 6: 'soon'"):
        read(CLEAN + "u,p,soon,1,2,\n" * 2)


def test_a_file_cut_inside_its_last_cell_loses_that_row(read):
    text = "user,poi,lat,lon,time\n" + "u,p,1,2,2024-03-15 08:00:00\n" * 60
    assert read(text[:-1])[1].summary()["skipped"] == {}
    assert read(text[:-11])[1].summary()["skipped_lines"] == {"cut off": [61]}


def test_the_report_gives_the_facts_of_the_file(read):
    _, report = read(CLEAN + "NA,p3,2024-03-15T12:00:00,40.735,-73.995,\nNA,p1,2024-03-15T12:00:00,40.7,-74,\n")
    facts = json.loads(json.dumps(report.summary()))
    assert (facts["checkins"], facts["users"], facts["pois"], facts["duplicates"]) == (5, 3, 3, 1)
    assert (facts["first"], facts["last"]) == ("2024-03-01T13:00:00Z", "2024-03-15T16:00:00Z")
    assert (facts["return_share"], facts["tied_time_share"]) == (1 / 5, 1 / 5)
    assert facts["bounding_box"] == {"south": 40.7, "west": -74.02, "north": 40.735, "east": -73.995}
    assert facts["columns"]["poi"] == "poi_id"
    assert facts["notes"] == []


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (CLEAN.replace("NA,p3", "na,p3"), "'NA' and 'na' look alike"),
        ("user,poi,time,x,y\nu,p,1709280000,40,-74\n", "time alone"),
        (BODY + CLEAN, "passed over 4 lines above the table: '007,p1"),
        (CLEAN.replace("latitude,longitude", "longitude,latitude"), "may be swapped"),
        ("user,poi,time,lat,lon,utc_offset\nu,p,1709280000,40,-74,300\n", "check their sign"),
    ],
)
def test_what_looks_like_a_slip_is_pointed_out(read, text, note):
    assert note in read(text)[1].lines(short=True)[-1]


def test_a_history_needs_only_pois_and_times(save):
    frame = pd.DataFrame({"poi": ["b", "a"], "time": [1709290000, 1709280000], "lat": [1.5, None], "lon": [2.5, None]})
    checkins, _ = read_history(frame, ReadOptions(poi_column="POI_id", time_column="3", timezone="Asia/Tokyo"))
    assert checkins.user_ids.to_pylist() == [""]
    assert (checkins.poi.tolist(), checkins.category.tolist()) == ([0, 1], [-1, -1])
    assert checkins.utc_offset_minutes.tolist() == [540, 540]
    np.testing.assert_array_equal(checkins.coords, [[np.nan, np.nan], [1.5, 2.5]])
    for empty in (frame[:0], pd.DataFrame(), save("user,poi,time\n"), save("")):
        checkins, report = read_history(empty)
        assert checkins.user_offsets.tolist() == [0]
        assert report.lines()[0].startswith("0 check-ins")


IDS = st.text('ab07 ,;"\n\té凯', min_size=1, max_size=4).filter(lambda text: text == text.strip())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(IDS, IDS, st.integers(10**9, 2 * 10**9)), min_size=1, max_size=12, unique_by=lambda r: r[2]),
    st.sampled_from(",;\t"),
    st.sampled_from([30, 1 << 20]),
)
def test_rows_come_back_whatever_their_order_text_and_blocks(tmp_path_factory, plain, visits, separator, block):
    path = tmp_path_factory.getbasetemp() / "visits.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [("user", "poi", "time", "lat", "lon"), *((*visit, 1.5, 2.5) for visit in visits)]
        csv.writer(file, delimiter=separator).writerows(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK_CHARACTERS", block)
        checkins, _ = read_checkins(path)
    assert [row[:3] for row in plain(checkins)] == sorted(visits, key=lambda visit: (visit[0], visit[2]))


def test_a_damaged_file_is_refused_or_has_every_row_accounted_for(read):
    draw = random.Random(0)
    for _ in range(150):
        content = bytearray((CLEAN + BODY * 4).encode())
        for _ in range(3):
            content[draw.randrange(len(content))] = draw.choice(b'",;\t\x00 -.:9e\xff')
        try:
            facts = read(bytes(content))[1].summary()
        except InputError:
            continue
        assert facts["checkins"] + facts["duplicates"] + sum(facts["skipped"].values()) == len(content.splitlines()) - 1


def test_the_options_load_no_heavy_library_and_the_reader_no_torch():
    script = (
        "import sys, fastpoi.data.options; assert not {'pandas', 'pyarrow'} & set(sys.modules);"
        "import fastpoi.data.read, fastpoi.data.protocols; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
