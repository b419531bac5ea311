"""What the reader understood of a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.checkins import Checkins
from fastpoi.data.pairs import distinct_keys
from fastpoi.data.read.columns import listed, spoken
from fastpoi.data.read.skipped import LINES_SHOWN, Skipped
from fastpoi.data.sequences import owners
from fastpoi.data.text import quoted, terminal_text

_FAR_SOUTH_DEGREES = -60
_HOURS_FROM_SOLAR_TIME = 4  # no zone is further from the sun


@dataclass(frozen=True)
class Report:
    checkins: Checkins
    columns: dict[str, str]  # role to name
    layout: str | None  # of a file with no header
    passed_over: Sequence[str]  # lines above the table
    poi_columns: dict[str, str]  # role to name in the file of POIs
    listed_pois: int | None
    unlisted: int  # rows whose POI it lacks
    ragged_poi_lines: list[int]
    timezone: str | None
    offset_sources: dict[str, int]  # rows, by where their local time came from
    clock: str | None  # what stamps with no offset were taken to show, if there were any
    date_order: str | None
    newest_first: bool
    duplicates: int  # rows that repeat a user, POI and time, and count once
    skipped: Skipped
    held_out_skipped: dict[str, Skipped]  # of the validation and test files
    unread_split: bool  # the file has a split column, which only protocol `given` reads

    def summary(self) -> dict[str, Any]:
        """Ready for JSON."""
        data = self.checkins
        return {
            "checkins": len(data.poi),
            "users": len(data.user_ids),
            "pois": len(data.poi_ids),
            "categories": len(data.categories.ids),
            "parent_categories": len(data.categories.parent_names),
            "first": _iso(data.time.min()) if len(data.time) else None,
            "last": _iso(data.time.max()) if len(data.time) else None,
            "skipped": dict(self.skipped.counts),
            "skipped_lines": dict(self.skipped.lines),
            "columns": self.columns,
            "poi_file_columns": self.poi_columns,
            "layout": self.layout,
            "timezone": self.timezone,
            "local_time": self._local_time(),
            "clock": self.clock,
            "date_order": self.date_order,
            "duplicates": self.duplicates,
            "newest_first": self.newest_first,
            **self._statistics,
        }

    def lines(self, short: bool = False) -> list[str]:
        """Plain text. The short form keeps the counts, and whatever was skipped or assumed."""
        facts = self.summary()
        span = f", {facts['first']} to {facts['last']}" if facts["first"] else ""
        counts = map(_counted, (facts["checkins"], facts["users"], facts["pois"]), ("check-in", "user", "POI"))
        lines = ["{} of {} at {}".format(*counts) + span]
        if self.layout:
            lines.append(f"Columns: no header, so read in the layout '{self.layout}': {listed(self.skipped.names)}")
        elif not short:
            lines.append(f"Columns: {_roles(self.columns)}")
        lines.append(f"Local time: {facts['local_time']}")
        if self.date_order:
            words = {"d": "day", "m": "month", "y": "year"}
            lines.append(f"Dates: {', '.join(words[letter] for letter in self.date_order)}")
        if not short:
            lines += self._details(facts)
        if self.duplicates or not short:
            lines.append(f"Duplicates: {self.duplicates:,} repeat a user, POI and time, and count once")
        for cause, count in self.skipped.counts.most_common():
            lines.append(
                f"Skipped: {count:,} {cause} ({_where(self.skipped.position, self.skipped.lines[cause], count)})"
            )
        if not short and not self.skipped.counts:
            lines.append("Skipped: nothing")
        lines += [f"Note: {note}" for note in facts["notes"]]
        return [terminal_text(line) for line in lines]

    def write_skipped(self, path: str | PathLike[str]) -> None:
        """Keep the skipped rows, with their lines and causes, as a CSV file that is safe to open in a spreadsheet."""
        self.skipped.write(path)

    def _details(self, facts: dict[str, Any]) -> list[str]:
        lines = []
        if self.poi_columns:
            lines.append(f"POI file: {self.listed_pois:,} POIs; {_roles(self.poi_columns)}")
        parents = (
            f" under {facts['parent_categories']:,} parents" if facts["parent_categories"] else ", with no parents"
        )
        lines.append(f"Categories: {facts['categories']:,}{parents}" if facts["categories"] else "Categories: none")
        if box := facts["bounding_box"]:
            lines.append("Area: latitude {south:.4f} to {north:.4f}, longitude {west:.4f} to {east:.4f}".format(**box))
        backwards = "; the file runs newest first, so these are read backwards" if self.newest_first else ""
        return [
            *lines,
            f"Returns: {facts['return_share']:.1%} of check-ins are at a POI that the user had visited",
            f"Tied times: {facts['tied_time_share']:.1%} share their second with the user's previous one{backwards}",
        ]

    def _local_time(self) -> str:
        phrases = {
            "column": f"from the column {quoted(self.columns.get('offset'))}",
            "places": "from the time zones of the coordinates",
            "stamps": "from the offsets in the times",
            "timezone": f"{self.timezone}",
            "utc": "UTC",
        }
        if set(self.offset_sources) <= {"utc"}:
            return (
                self.timezone or "UTC, since the file gives no offsets and no coordinates; --timezone ZONE sets another"
            )
        several = len(self.offset_sources) > 1
        text = ", ".join(
            phrases[name] + (f" ({n:,} rows)" if several else "") for name, n in self.offset_sources.items()
        )
        if self.clock:
            shown, other = ("UTC", "local") if self.clock == "utc" else ("local time", "utc")
            text += f"; times with no offset are read as {shown} (else --set clock={other})"
        return text

    @cached_property
    def _statistics(self) -> dict[str, Any]:
        """Computed on demand: serving never asks."""
        data, count = self.checkins, max(len(self.checkins.poi), 1)
        user = owners(data.user_offsets)
        tied = np.flatnonzero((data.time[1:] == data.time[:-1]) & (user[1:] == user[:-1]))
        box = None
        if not np.isnan(data.coords[:, 0]).all():
            edges = [float(edge(data.coords[:, axis])) for edge in (np.nanmin, np.nanmax) for axis in range(2)]
            box = dict(zip(("south", "west", "north", "east"), edges, strict=True))
        return {
            "bounding_box": box,
            "return_share": (len(user) - len(distinct_keys(user, data.poi))) / count,
            "tied_time_share": len(tied) / count,
            "notes": self._notes(box),
        }

    def _notes(self, box: dict[str, float] | None) -> list[str]:
        data, notes = self.checkins, []
        if self.passed_over:
            notes.append(
                f"passed over {_counted(len(self.passed_over), 'line')} above the table: {quoted(self.passed_over[0])}"
            )
        if not box and len(data.poi):
            notes.append(
                "there are no coordinates, so a model learns from time alone; give them with --pois FILE, or name "
                "their columns with --set latitude_column=NAME --set longitude_column=NAME"
            )
        elif unplaced := int(np.isnan(data.coords[:, 0]).sum()):
            notes.append(f"no coordinates for {_counted(unplaced, 'check-in')}, which still count")
        if self.unread_split:
            notes.append("the file has a split column, which only --protocol given uses")
        for part, skipped in self.held_out_skipped.items():
            for cause, count in skipped.counts.most_common():
                where = _where(skipped.position, skipped.lines[cause], count)
                notes.append(f"skipped in the {part} file: {count:,} {cause} ({where})")
        if self.unlisted:
            notes.append(f"the POI file lacks the POI of {_counted(self.unlisted, 'check-in')}")
        if box and box["north"] < _FAR_SOUTH_DEGREES:
            notes.append("every check-in is in Antarctica; latitude and longitude may be swapped")
        if box and "column" in self.offset_sources:
            some = slice(None, None, len(data.poi) // 10_000 + 1)
            hours_off = (data.utc_offset_minutes[some] / 60 - data.coords[some, 1] / 15 + 12) % 24 - 12
            if np.mean(np.abs(hours_off) > _HOURS_FROM_SOLAR_TIME) > 0.5:
                notes.append("the UTC offsets do not fit the longitudes; check their sign, and which column is which")
        if self.timezone and self.offset_sources and "timezone" not in self.offset_sources:
            notes.append(f"the file's own offsets are used, not {self.timezone}")
        if count := len(self.ragged_poi_lines):
            where = _where("line", self.ragged_poi_lines[:LINES_SHOWN], count)
            notes.append(f"skipped {count:,} of the POI file's rows for a wrong number of fields ({where})")
        if data.categories.parent_names and (orphans := np.flatnonzero(data.categories.parent < 0)).size:
            notes.append(
                f"no parent for {len(orphans):,} of the categories, first {quoted(data.categories.names[orphans[0]])}"
            )
        kinds = {
            "user": data.user_ids,
            "POI": data.poi_ids,
            "category": pa.array(data.categories.ids, pa.string()),
            "parent category": pa.array(data.categories.parent_names, pa.string()),
        }
        for kind, ids in kinds.items():
            if pair := _near_twins(ids):
                notes.append(f"the {kind} ids {quoted(pair[0])} and {quoted(pair[1])} look alike, but are kept apart")
        return notes


def _near_twins(ids: pa.Array) -> list[str]:
    """Two ids that differ only in letter case, width or a final period, as slips of typing do."""
    folded = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(ids, "NFKD")), ".").dictionary_encode().indices.to_numpy()
    twins = np.flatnonzero(np.bincount(folded) > 1)
    return ids.filter(folded == twins[0])[:2].to_pylist() if len(twins) else []


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _iso(seconds: np.int64) -> str:
    return f"{np.datetime64(int(seconds), 's')}Z"


def _roles(columns: dict[str, str]) -> str:
    return ", ".join(f"{spoken(role)} = {quoted(name)}" for role, name in columns.items())


def _where(position: str, lines: list[int], count: int) -> str:
    return f"{position}{'s' * (count > 1)} {', '.join(map(str, lines))}{', ...' * (count > len(lines))}"
