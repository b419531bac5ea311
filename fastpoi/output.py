"""Results as text: tables for people, and CSV, JSON and GeoJSON for programs."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
from rich.cells import cell_len

from fastpoi.data.text import spreadsheet_text, terminal_text

_DIGITS = {"score": 6, "distance_km": 3, "latitude": 7, "longitude": 7}
_METRICS = ("acc@1", "acc@5", "acc@10", "acc@20", "ndcg@10", "mrr")


def table(rows: list[list[str]], right: Iterable[int] = ()) -> str:
    """Aligned columns. Nothing is cut or wrapped, so that an id can be copied."""
    rows, flush_right = [[terminal_text(cell) for cell in row] for row in rows], set(right)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(number: int, cell: str) -> str:
        space = " " * (widths[number] - cell_len(cell))
        return space + cell if number in flush_right else cell + space

    return "".join("  ".join(itertools.starmap(padded, enumerate(row))).rstrip() + "\n" for row in rows)


def evaluation_text(result: dict[str, Any]) -> str:
    told = ", told the target's time" if result["target_time"] else ""
    text = f"{result['model_name']}{told}; protocol {result['protocol']}; {result['split']} split; "
    text += f"all {result['pois']:,} POIs ranked, with no min_visitors; ± one standard error\n"
    text += "".join(f"{note}: {count:,}\n" for note, count in result["notes"].items())
    rows = []
    for title, part in (("all", result), ("returns", result["returns"]), ("first visits", result["first_visits"])):
        rows += [[""] * (len(_METRICS) + 1), [f"{title} ({part['targets']:,})", *_METRICS]]
        for name, metrics in ({"model": part["model"]} | part["baselines"] if part["targets"] else {}).items():
            cells = [f"{metrics[key]:.3f} ±{part['standard_errors'][name][key]:.3f}" for key in _METRICS]
            rows.append([f"  {result['model_name'] if name == 'model' else name}", *cells])
    return text + table(rows)


def write_recommendations(frames: Iterator[pd.DataFrame], form: str, out: TextIO) -> None:
    """Each batch is written as it comes. An error in the request comes before any output."""
    rounded = (frame.round(_DIGITS) for frame in itertools.chain([next(frames)], frames))
    if form == "table":
        out.writelines(map(_table, rounded))
    elif form == "csv":
        for number, frame in enumerate(rounded):
            safe = {
                name: spreadsheet_text(pa.array(frame[name], pa.string())).to_pylist()
                for name in ("user", "poi", "category")
            }
            frame.assign(**safe).to_csv(_UnixLines(out), index=False, header=number == 0, lineterminator="\r\n")
    else:
        records = (record for frame in rounded for record in _records(frame))
        out.write("[" if form == "json" else '{"type": "FeatureCollection", "features": [')
        for number, record in enumerate(records if form == "json" else map(_feature, records)):
            out.write(("," if number else "") + "\n" + json.dumps(record))
        out.write("\n]\n" if form == "json" else "\n]}\n")


class _UnixLines(io.StringIO):
    """Takes off the carriage return that ends a row. Without it there, csv would not quote a cell that has one."""

    def __init__(self, out: TextIO) -> None:
        super().__init__()
        self.out = out

    def write(self, row: str) -> int:
        return self.out.write(row.removesuffix("\r\n") + "\n")


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """With None for NaN, which JSON lacks."""
    return pa.Table.from_pandas(frame, preserve_index=False).to_pylist()


def _feature(record: dict[str, Any]) -> dict[str, Any]:
    coordinates = [record.pop("longitude"), record.pop("latitude")]
    point = None if None in coordinates else {"type": "Point", "coordinates": coordinates}
    return {"type": "Feature", "geometry": point, "properties": record}


def _table(frame: pd.DataFrame) -> str:
    rows = [["user", "rank", "poi", "score", "category", "km", "visit"]]
    for row in _records(frame):
        km = "" if row["distance_km"] is None else f"{row['distance_km']:.2f}"
        visit = "popular (no history)" if row["source"] == "popular" else "return" if row["is_return"] else "new"
        rows.append([row["user"], str(row["rank"]), row["poi"], f"{row['score']:.3f}", row["category"], km, visit])
    return table(rows, right=(1, 3, 5))
