"""Results as text: tables for people, and CSV, JSON and GeoJSON for programs."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
from rich.cells import cell_len

from fastpoi.data.text import spreadsheet_text, terminal_text
from fastpoi.errors import InputError
from fastpoi.evaluation.metrics import headline
from fastpoi.evaluation.split import describe_sizes
from fastpoi.files import write_atomically

_DIGITS = {"score": 6, "distance_km": 3, "latitude": 7, "longitude": 7}
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {
        mark: rf"\text{name}{{}}"
        for mark, name in zip(
            "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
        )
    }
    | {"±": r"$\pm$", "[": "{[}", "*": "{*}"}
)


def table(rows: list[list[str]], right: Iterable[int] = ()) -> str:
    """Aligned columns. Nothing is cut or wrapped, so that an id can be copied."""
    rows, flush_right = [[terminal_text(cell) for cell in row] for row in rows], set(right)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(number: int, cell: str) -> str:
        space = " " * (widths[number] - cell_len(cell))
        return space + cell if number in flush_right else cell + space

    return "".join("  ".join(itertools.starmap(padded, enumerate(row))).rstrip() + "\n" for row in rows)


def evaluation_text(result: dict[str, Any]) -> str:
    told, shown = ", told the target's time" if result["target_time"] else "", headline(result["cutoffs"])
    text = f"{result['model_name']}{told}; protocol {result['protocol']}, targets {result['target_rule']}, "
    text += f"history {result['history']}; {result['split']} split\n"
    text += f"{'the unvisited among ' * result['new_only']}all {result['pois']:,} POIs ranked, with no min_visitors; "
    text += "± one standard error, clustered by user\n"
    text += "".join(f"{note}: {count:,}\n" for note, count in result["notes"].items())
    text += "".join(f"{part}: {describe_sizes(sizes)}\n" for part, sizes in result["sizes"].items())
    text += ", ".join(f"{name} {share:.1%}" for name, share in result["coverage"].items()) + "\n"
    rows, parts = [], {"all": result, "returns": result["returns"], "first visits": result["first_visits"]}
    for title, part in list(parts.items())[2 * result["new_only"] :]:
        rows += [[""] * (len(shown) + 1), [f"{title} ({part['targets']:,})", *shown]]
        for name, metrics in ({"model": part["model"]} | part["baselines"] if part["targets"] else {}).items():
            cells = [f"{metrics[key]:.3f} ±{part['standard_errors'][name][key]:.3f}" for key in shown]
            rows.append([f"  {result['model_name'] if name == 'model' else name}", *cells])
    return text + table(rows)


def comparison_text(comparison: pd.DataFrame, form: str = "table") -> str:
    """A result of `fastpoi.compare` as a "table", "csv", "markdown" or "latex", which needs the booktabs package."""
    if form == "csv":
        _write_csv(comparison.round(6), out := io.StringIO(), ["name"])
        return out.getvalue()
    metrics = [str(name) for name in comparison if f"{name} std" in comparison]
    rows = [["model", "seeds", *metrics, f"{comparison.attrs['metric']} less the best's (95% interval)", "train, s"]]
    for row in comparison.to_dict("records"):
        cells = [f"{row[key]:.3f}" + f" ±{row[f'{key} std']:.3f}" * (row["seeds"] > 1) for key in metrics]
        difference = f"{row['difference']:+.3f} ({row['low']:+.3f}, {row['high']:+.3f})"
        difference = difference if row["low"] or row["high"] else "best"
        seconds = "" if pd.isna(row["training_seconds"]) else f"{row['training_seconds']:,.0f}"
        rows.append(
            [terminal_text(str(row["name"])), "" if row["baseline"] else str(row["seeds"]), *cells, difference, seconds]
        )
    if form == "table":
        return table(rows) + f"{comparison.attrs['targets']:,} targets; ± is the standard deviation over the seeds\n"
    if form == "markdown":
        rows = [[re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", cell) for cell in row] for row in rows]
        rows.insert(1, ["---"] + ["---:"] * (len(rows[0]) - 1))
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)
    if form != "latex":
        raise InputError(f"format is {form!r}; choose table, csv, markdown or latex")
    header, *body = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in rows)
    if 0 < (models := int((~comparison["baseline"]).sum())) < len(body):
        body.insert(models, r"\midrule")
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def write_ranks(ranks: pd.DataFrame, path: Path) -> None:
    """As Parquet for that suffix, and otherwise as CSV."""

    def write(draft: Path) -> None:
        if draft.suffix.lower() == ".parquet":
            return ranks.to_parquet(draft, index=False)
        with draft.open("w", encoding="utf-8", newline="") as file:
            _write_csv(ranks, file, ["user", "poi"])

    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, write)


def _write_csv(frame: pd.DataFrame, out: TextIO, texts: list[str], header: bool = True) -> None:
    safe = {name: spreadsheet_text(pa.array(frame[name], pa.string())).to_pylist() for name in texts}
    frame.assign(**safe).to_csv(_UnixLines(out), index=False, header=header, lineterminator="\r\n")


def write_recommendations(frames: Iterator[pd.DataFrame], form: str, out: TextIO) -> None:
    """Each batch is written as it comes. An error in the request comes before any output."""
    rounded = (frame.round(_DIGITS) for frame in itertools.chain([next(frames)], frames))
    if form == "table":
        out.writelines(map(_table, rounded))
    elif form == "csv":
        for number, frame in enumerate(rounded):
            _write_csv(
                frame, out, [name for name in ("user", "poi", "category", "name") if name in frame], header=number == 0
            )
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
    rows = [["user", "rank", "poi", "score", "category", "km", "visit", *["name"] * ("name" in frame)]]
    for row in _records(frame):
        km = "" if row["distance_km"] is None else f"{row['distance_km']:.2f}"
        visit = f"{row['source']} (no history)" if row["source"] != "model" else "return" if row["is_return"] else "new"
        rows.append([row["user"], str(row["rank"]), row["poi"], f"{row['score']:.3f}", row["category"], km, visit])
        rows[-1] += [row["name"]] if "name" in row else []
    return table(rows, right=(1, 3, 5))
