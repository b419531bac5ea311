"""From batches of cells to the usable rows, in the file's order."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.options import ReadOptions
from fastpoi.data.read import skipped as causes
from fastpoi.data.read.categories import read_labels
from fastpoi.data.read.cells import Labels, as_labels, as_text, has_text, look_up, merge_labels
from fastpoi.data.read.columns import CATEGORY_ROLES, require_roles, simplified
from fastpoi.data.read.coordinates import PLACE_ROLES, PoiFile, in_range, read_coords, unreadable
from fastpoi.data.read.skipped import Skipped
from fastpoi.data.read.stamps import read_stamps, settle_date_order
from fastpoi.data.read.table import Batch, Table
from fastpoi.data.read.times import Moments, locate
from fastpoi.data.zones import find_zone


@dataclass
class Rows:
    labels: dict[str, Labels]  # user, poi, name and the category columns, by role
    moments: Moments
    coords: np.ndarray  # float64 [N, 2]; NaN for none


def join_rows(parts: list[Rows]) -> Rows:
    """It empties the parts' labels as it goes. A column that a part lacks is blank there."""

    def column(part: Rows, role: str) -> Labels:
        if role in part.labels:
            return part.labels.pop(role)
        return Labels(np.full(len(part.coords), -1, np.int32), pa.array([], pa.string()))

    roles = dict.fromkeys(role for part in parts for role in part.labels)
    labels = {role: merge_labels([column(part, role) for part in parts]) for role in roles}
    pa.default_memory_pool().release_unused()  # the parts' labels, before the numbers are held twice
    moments = Moments(*map(np.concatenate, zip(*(part.moments for part in parts), strict=True)))
    return Rows(labels, moments, np.concatenate([part.coords for part in parts]))


class RowReader:
    """Reads one table, and notes what it skipped and how it understood the times.

    `usual_clock` is what stamps with no offset show, where neither a setting nor the columns say.
    """

    def __init__(
        self,
        table: Table,
        roles: dict[str, int],
        options: ReadOptions,
        pois: PoiFile | None,
        usual_clock: str = "local",
    ) -> None:
        if "latitude" in roles or "longitude" in roles:
            require_roles(table.names, roles, ("latitude", "longitude"))
        self.table, self.roles, self._pois = table, roles, pois
        self._time_unit = options.time_unit
        self._zone = find_zone(options.timezone) if options.timezone else None
        self._date_order = options.date_order
        name = "".join(simplified(table.names[roles[role]]) for role in ("date", "time") if role in roles)
        # Beside an offset column, publishers write UTC.
        said = "local" if "local" in name else "utc" if "utc" in name or "offset" in roles else None
        self.clock = options.clock or said or usual_clock
        self.date_order: str | None = None  # set if it was needed
        self.bare_stamps = 0  # with no offset of their own
        self.unlisted = 0  # rows whose POI is not in the POI file
        self.skipped = Skipped(table.names, table.position, sorted(set(roles.values())))

    def read(self) -> Rows:
        parts = [self._convert(batch) for batch in self.table.batches(self.roles.values())]
        if not parts:
            nothing = dict.fromkeys(self.roles.values(), pa.array([], pa.string()))
            parts = [self._convert(Batch(nothing, np.empty(0, np.int64)))]
        self.skipped.check_share(sum(len(part.coords) for part in parts))
        return join_rows(parts)

    def _time_cells(self, batch: Batch) -> pa.Array:
        times = batch.cells[self.roles["time"]]
        if "date" not in self.roles:
            return times
        # A date that was stored as a timestamp has a midnight of its own.
        dates = pc.replace_substring_regex(as_text(batch.cells[self.roles["date"]]), r"[ T]00:00:00(\.0+)?$", "")
        times = as_text(times)
        return pc.if_else(has_text(times), pc.binary_join_element_wise(dates, times, " "), "")

    def _settle_date_order(self) -> str:
        if self.date_order is None:
            column = map(self._time_cells, self.table.batches(self.roles.values()))
            self.date_order = self._date_order or settle_date_order(column)
        return self.date_order

    def _convert(self, batch: Batch) -> Rows:
        count = len(batch.lines)
        cells = {role: batch.cells[i] for role, i in self.roles.items()}
        labels = read_labels(cells, {role: self.table.names[i] for role, i in self.roles.items()})
        labels.setdefault("user", Labels(np.zeros(count, np.int32), pa.array([""])))
        times = self._time_cells(batch)
        stamps = read_stamps(times, self._time_unit, self._settle_date_order)
        offsets = as_labels(cells["offset"]) if "offset" in cells else None
        moments = locate(stamps, offsets, self._zone, self.clock == "local")
        coords = read_coords(cells, count)
        unplaced, unlisted = np.isnan(coords[:, 0]), np.zeros(count, bool)
        if self._pois is not None:
            entry = self._pois.find(labels["poi"])
            coords[unplaced] = look_up(self._pois.coords, entry[unplaced], np.nan)
            unplaced, unlisted = np.isnan(coords[:, 0]), entry < 0
            if not labels.keys() & set(CATEGORY_ROLES):
                labels |= {
                    r: Labels(look_up(c.codes, entry), c.values) for r, c in self._pois.labels.items() if r != "name"
                }

        timeless = np.isnan(moments.seconds)
        faults = {  # the rows of each cause, and the roles whose cells a message shows
            causes.NO_USER: (labels["user"].codes < 0, ()),
            causes.NO_POI: (labels["poi"].codes < 0, ()),
            causes.BAD_TIME: (_filled([times], timeless), ("date", "time")),
            causes.NO_TIME: (timeless, ()),
            causes.BAD_OFFSET: (moments.source < 0, ("offset",)),
            causes.BAD_COORDS: (unreadable(cells, unplaced), PLACE_ROLES),
            causes.OUT_OF_RANGE: (~unplaced & ~in_range(coords), PLACE_ROLES),
        }
        self.skipped.swapped += int(in_range(coords[faults[causes.OUT_OF_RANGE][0], ::-1]).sum())
        blank = timeless & ~_filled(list(batch.cells.values()), timeless)
        keep = self._set_aside(batch, faults, ~blank)
        self.bare_stamps += int(np.count_nonzero(np.isnan(stamps.offset_minutes) & keep))
        self.unlisted += int(np.count_nonzero(unlisted & keep))
        if keep.all():
            return Rows(labels, moments, coords)
        labels = {role: column[keep] for role, column in labels.items()}
        return Rows(labels, Moments(*(column[keep] for column in moments)), coords[keep])

    def _set_aside(
        self, batch: Batch, faults: Mapping[str, tuple[np.ndarray, tuple[str, ...]]], keep: np.ndarray
    ) -> np.ndarray:
        """Count each bad row of the mask `keep` under its first fault, and return the mask without them."""
        self.skipped.add_ragged(batch)
        for cause, (fault, roles) in faults.items():
            rows = np.flatnonzero(fault & keep)
            if len(rows):
                cells = {i: batch.cells[i].take(rows) for i in self.roles.values()}
                self.skipped.add(cause, batch.lines[rows], cells, [self.roles[r] for r in roles if r in self.roles])
                keep[rows] = False
        return keep


def _filled(columns: list[pa.Array], among: np.ndarray) -> np.ndarray:
    """Which of the rows in the mask `among` have text in any of the columns."""
    filled = np.zeros(len(among), bool)
    if columns and among.any():
        filled[among] = np.logical_or.reduce([has_text(as_text(column.filter(among))) for column in columns])
    return filled
