"""The rows that could not be used, and why."""

import csv
from collections import Counter
from dataclasses import dataclass, field
from os import PathLike

import numpy as np
import pyarrow as pa

from fastpoi.data.read.table import Batch
from fastpoi.data.text import quoted, spreadsheet_text
from fastpoi.errors import InputError

MAX_SKIPPED = 5_000_000
LINES_SHOWN = 10

CUT_OFF = "cut off"
TOO_MANY_FIELDS = "too many fields"
NO_USER = "no user"
NO_POI = "no POI"
NO_TIME = "no time"
BAD_TIME = "unreadable time"
BAD_OFFSET = "unreadable UTC offset"
BAD_COORDS = "unreadable coordinates"
OUT_OF_RANGE = "coordinates out of range"

_ADVICE = {
    CUT_OFF: "each row needs as many fields as the header, with the same separator",
    TOO_MANY_FIELDS: "a cell that holds the separator, such as a decimal comma, must be in quotes",
    NO_USER: "if the user is in another column, name it with --set user_column=NAME",
    NO_POI: "if the POI is in another column, name it with --set poi_column=NAME",
    NO_TIME: "if the time is in another column, name it with --set time_column=NAME",
    BAD_TIME: "write times as 2024-01-31T18:30:00, or name another column with --set time_column=NAME; "
    "for plain numbers add --set time_unit=s, ms, min or spreadsheet",
    BAD_OFFSET: "write offsets as -300, -05:00 or America/New_York, or add --set offset_column=none",
    BAD_COORDS: "write them as decimal degrees, such as -73.98",
    OUT_OF_RANGE: "they must be degrees of latitude and longitude, with their decimal mark",
}


@dataclass
class Skipped:
    names: list[str]  # the table's columns
    position: str  # "line" or "row"
    used: list[int]  # the columns that are read; no other is kept, since it may hold anything
    counts: Counter[str] = field(default_factory=Counter)
    lines: dict[str, list[int]] = field(default_factory=dict)  # the first few of each cause
    swapped: int = 0  # rows out of range that would be in range with latitude and longitude exchanged
    _examples: dict[str, str] = field(default_factory=dict)
    _rows: list[tuple[str, np.ndarray, dict[int, pa.Array]]] = field(default_factory=list)

    def add(self, cause: str, lines: np.ndarray, cells: dict[int, pa.Array], shown: list[int]) -> None:
        """`shown` are the columns that are at fault."""
        self.counts[cause] += len(lines)
        self.lines[cause] = [*self.lines.get(cause, []), *lines[:LINES_SHOWN].tolist()][:LINES_SHOWN]
        example = [cells[i].slice(0, 1).cast(pa.string())[0].as_py() for i in shown]
        self._examples.setdefault(cause, ", ".join(quoted(cell) for cell in example if cell))
        self._rows.append((cause, lines, {} if cause in (CUT_OFF, TOO_MANY_FIELDS) else cells))
        if self.counts.total() > MAX_SKIPPED:
            raise InputError(f"more than {MAX_SKIPPED:,} rows cannot be used, which is the limit; {self._diagnosis()}")

    def add_ragged(self, batch: Batch) -> None:
        for cause, short in ((CUT_OFF, True), (TOO_MANY_FIELDS, False)):
            rows = [(line, text) for line, fields, text in batch.ragged if (fields < len(self.names)) == short]
            if rows:
                self.add(cause, np.array([line for line, _ in rows]), {0: pa.array([text for _, text in rows])}, [0])

    def check_share(self, usable: int) -> None:
        count = self.counts.total()
        if 5 * count > count + usable:
            raise InputError(f"{count:,} of {count + usable:,} rows cannot be used, over a fifth; {self._diagnosis()}")

    def _diagnosis(self) -> str:
        cause, count = self.counts.most_common(1)[0]
        advice = _ADVICE[cause]
        if cause == OUT_OF_RANGE and 2 * self.swapped > count:
            advice = (
                "latitude and longitude look swapped: "
                "exchange them with --set latitude_column=NAME --set longitude_column=NAME"
            )
        example = f": {self._examples[cause]}" if self._examples[cause] else ""
        return f"mostly {cause} (first at {self.position} {self.lines[cause][0]:,}{example}); {advice}"

    def write(self, path: str | PathLike[str]) -> None:
        """A CSV file in the source's order. Of a row with the wrong number of fields it has only the line."""
        with open(path, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            columns = self.used
            writer.writerow([self.position, "cause", *(spreadsheet_text(self.names[i]) for i in columns)])
            if not self._rows:
                return
            parts = [
                pa.table(
                    {"line": lines, "cause": pa.repeat(cause, len(lines))}
                    | {str(i): cells.get(i, pa.nulls(len(lines))).cast(pa.string()) for i in columns}
                )
                for cause, lines, cells in self._rows
            ]
            for batch in pa.concat_tables(parts).sort_by("line").to_batches(1 << 16):
                guarded = (spreadsheet_text(column.cast(pa.string())).to_pylist() for column in batch.columns)
                writer.writerows(zip(*guarded, strict=True))
