"""From stamps to Unix time and local time."""

from datetime import datetime, tzinfo
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpoi.data.cells import Labels
from fastpoi.data.stamps import Stamps, read_stamps, settle_date_order
from fastpoi.data.text import quoted
from fastpoi.data.zones import cell_zone, find_zone, zone_offsets
from fastpoi.errors import InputError

__all__ = ["OFFSET_SOURCES", "Moments", "locate", "parse_moment", "zone_offsets"]

OFFSET_SOURCES = ("utc", "column", "stamps", "timezone")


class Moments(NamedTuple):
    seconds: np.ndarray  # float64 [N] Unix time; NaN where the stamp could not be read
    offset_minutes: np.ndarray  # int16 [N]
    source: np.ndarray  # int8 [N] index into OFFSET_SOURCES; -1 where the offset column could not be read


def locate(stamps: Stamps, column: Labels | None, zone: tzinfo | None, local_clock: bool) -> Moments:
    """Take each row's offset from the offset column, else its stamp, else `zone`, else UTC.

    An offset of zero in a stamp only says that the time is written in UTC, so `zone` goes before it.
    `local_clock` says that stamps with no offset show local time.
    """
    seconds = stamps.seconds
    offsets, source = np.zeros(len(seconds), np.int16), np.zeros(len(seconds), np.int8)
    wall_clock = np.isnan(stamps.offset_minutes) & local_clock
    unsettled = ~np.isnan(seconds)

    def settle(rows: np.ndarray, by: tzinfo, name: str) -> None:
        for wall in (False, True):
            some = rows[wall_clock[rows] == wall]
            if len(some):
                offsets[some] = zone_offsets(by, seconds[some], wall_clock=wall)
        source[rows], unsettled[rows] = OFFSET_SOURCES.index(name), False

    if column is not None:
        filled = np.flatnonzero(unsettled & (column.codes >= 0))
        source[filled], unsettled[filled] = -1, False
        filled = filled[np.argsort(column.codes[filled], kind="stable")]
        ends = np.searchsorted(column.codes[filled], np.arange(len(column.values) + 1))
        for code, cell in enumerate(column.values.to_pylist()):
            if (own := cell_zone(cell)) is not None:
                settle(filled[ends[code] : ends[code + 1]], own, "column")
    written = unsettled & (np.abs(stamps.offset_minutes) > 0)
    offsets[written], source[written] = stamps.offset_minutes[written], OFFSET_SOURCES.index("stamps")
    if zone is not None:
        settle(np.flatnonzero(unsettled & ~written), zone, "timezone")
    return Moments(seconds - 60.0 * offsets * wall_clock, offsets, source)


def parse_moment(
    moment: str | int | float | datetime, timezone: str | None = None, date_order: str | None = None
) -> tuple[int, int | None]:
    """Unix seconds, and the local UTC offset in minutes if the stamp or the zone gives one.

    A stamp with no offset is read on the clocks of `timezone`, or in UTC without one.
    """
    cells = pa.array([moment.isoformat() if isinstance(moment, datetime) else str(moment)])
    stamps = read_stamps(cells, None, lambda: date_order or settle_date_order([cells]))
    if np.isnan(stamps.seconds[0]):
        raise InputError(f"cannot read the time {quoted(moment)}; write it as 2024-01-31T18:30, or in Unix seconds")
    found = locate(stamps, None, find_zone(timezone) if timezone else None, local_clock=True)
    return int(found.seconds[0] // 1), int(found.offset_minutes[0]) if found.source[0] else None
