"""From stamps to Unix time and local time, by one rule for training files, histories and requests.

A stamp's own offset fixes only the instant. Local time comes from the offset column, else from `timezone`, else from
the zone of the place. Only where there is no place at all does it come from the stamp's offset, or else is UTC.
"""

from datetime import datetime, tzinfo
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpoi.data.read.cells import Labels
from fastpoi.data.read.stamps import Stamps, read_stamps, settle_date_order
from fastpoi.data.text import quoted
from fastpoi.data.zones import cell_zone, zone_offsets
from fastpoi.errors import InputError

OFFSET_SOURCES = ("utc", "stamps", "places", "column", "timezone")
UTC, STAMPS, PLACES, COLUMN, TIMEZONE = range(5)


class Moments(NamedTuple):
    seconds: np.ndarray  # float64 [N] as the stamp gives them; NaN where it could not be read
    wall_clock: np.ndarray  # bool [N] where those are a reading of the local clock, not Unix time
    offset_minutes: np.ndarray  # int16 [N]
    source: np.ndarray  # int8 [N] index into OFFSET_SOURCES; -1 where the offset column could not be read

    @property
    def unix_seconds(self) -> np.ndarray:
        return self.seconds - 60.0 * self.offset_minutes * self.wall_clock if self.wall_clock.any() else self.seconds


def locate(stamps: Stamps, column: Labels | None, zone: tzinfo | None, local_clock: bool) -> Moments:
    """All of the rule that needs no place. `local_clock` says that stamps with no offset show local time."""
    seconds, wall_clock = stamps.seconds, np.isnan(stamps.offset_minutes) & local_clock
    unsettled = ~np.isnan(seconds)
    written = unsettled & (np.abs(stamps.offset_minutes) > 0)
    offsets, source = np.where(written, stamps.offset_minutes, 0).astype(np.int16), written.astype(np.int8)

    def settle(rows: np.ndarray, by: tzinfo, origin: int) -> None:
        for wall in (False, True):
            some = rows[wall_clock[rows] == wall]
            if len(some):
                offsets[some] = zone_offsets(by, seconds[some], wall_clock=wall)
        source[rows] = origin

    if column is not None:
        filled = np.flatnonzero(unsettled & (column.codes >= 0))
        source[filled], unsettled[filled] = -1, False
        filled = filled[np.argsort(column.codes[filled], kind="stable")]
        ends = np.searchsorted(column.codes[filled], np.arange(len(column.values) + 1))
        for code, cell in enumerate(column.values.to_pylist()):
            if (own := cell_zone(cell)) is not None:
                settle(filled[ends[code] : ends[code + 1]], own, COLUMN)
    if zone is not None:
        settle(np.flatnonzero(unsettled), zone, TIMEZONE)
    return Moments(seconds, wall_clock, offsets, source)


def parse_moment(
    moment: str | int | float | datetime, unit: str | None = None, date_order: str | None = None
) -> tuple[int, bool]:
    """One time in seconds since 1970, and whether they are a reading of the local clock, not Unix time."""
    cells = pa.array([moment.isoformat() if isinstance(moment, datetime) else str(moment)])
    stamps = read_stamps(cells, unit, lambda: date_order or settle_date_order([cells]))
    if np.isnan(stamps.seconds[0]) and unit is not None:
        return parse_moment(moment, None, date_order)
    if np.isnan(stamps.seconds[0]):
        raise InputError(f"cannot read the time {quoted(moment)}; write it as 2024-01-31T18:30, or in Unix seconds")
    return int(stamps.seconds[0] // 1), bool(np.isnan(stamps.offset_minutes[0]))
