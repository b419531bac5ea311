"""Time zones and UTC offsets. The machine's own zone is never used."""

import functools
import re
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import numpy as np
import pandas as pd

from fastpoi.data.pairs import pair_keys, split_keys
from fastpoi.data.text import quoted
from fastpoi.errors import InputError

_EPOCH = datetime(1970, 1, 1)
_MAX_OFFSET_MINUTES = 14 * 60
_WRITTEN_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-]?)(\d\d|\d(?!\d)):?([0-5]\d)?(?::00)?")


@functools.cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}


def _fixed_zone(minutes: float) -> tzinfo | None:
    possible = abs(minutes) <= _MAX_OFFSET_MINUTES and minutes % 15 == 0
    return timezone(timedelta(minutes=minutes)) if possible else None


def named_zone(text: str) -> tzinfo | None:
    """The zone that a name or a written offset stands for: Asia/Tokyo, Z, +09:00, +0900, UTC+9."""
    text = text.strip().replace("\N{MINUS SIGN}", "-").upper()
    if text in ("Z", "UTC", "GMT"):
        return UTC
    if match := _WRITTEN_OFFSET.fullmatch(text):
        return _fixed_zone((-1 if match[1] == "-" else 1) * (60 * int(match[2]) + int(match[3] or 0)))
    name = _zone_names().get(text.lower().replace(" ", "_"))
    return zoneinfo.ZoneInfo(name) if name else None


def cell_zone(text: str) -> tzinfo | None:
    """The zone in a cell of an offset column. Real offsets in hours, minutes and seconds do not overlap."""
    if re.fullmatch(r"[+-]?[01]\d\d\d", text):
        return named_zone(text)
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return named_zone(text)
    if abs(number) <= _MAX_OFFSET_MINUTES / 60:
        return _fixed_zone(number * 60)
    return _fixed_zone(number if abs(number) <= _MAX_OFFSET_MINUTES else number / 60)


def find_zone(name: str) -> tzinfo:
    """The zone that `--timezone` names."""
    zone = named_zone(name)
    if zone is None:
        raise InputError(f"unknown time zone {quoted(name)}; give a name such as America/New_York, or UTC-05:00")
    return zone


def zone_offsets(zone: str | tzinfo, seconds: np.ndarray, *, wall_clock: bool = False) -> np.ndarray:
    """A zone's UTC offsets in minutes, int16, at Unix times or, with `wall_clock`, at readings of its own clocks.

    A reading that a change of the clocks repeats or leaves out takes the offset from before the change.
    """
    zone = find_zone(zone) if isinstance(zone, str) else zone
    if (fixed := zone.utcoffset(None)) is not None:
        return np.full(np.shape(seconds), fixed // timedelta(minutes=1), np.int16)
    # Clocks change on a quarter hour, so the zone is asked once for each quarter hour that occurs.
    index, quarters = pd.factorize(np.ravel(seconds) // 900)
    moments = (_EPOCH + timedelta(seconds=900 * quarter) for quarter in quarters.tolist())
    local = (m.replace(tzinfo=zone) if wall_clock else m.replace(tzinfo=UTC).astimezone(zone) for m in moments)
    minutes = [(moment.utcoffset() or timedelta()) // timedelta(minutes=1) for moment in local]
    return np.array(minutes, np.int16)[index].reshape(np.shape(seconds))


def local_offsets(coords: np.ndarray, seconds: np.ndarray, wall_clock: np.ndarray | bool = False) -> np.ndarray:
    """`zone_offsets` [N] of the zone at each of `coords` [N, 2]."""
    from tzfpy import get_tz

    steps = np.rint((coords + np.array([90, 180])) * 1000).astype(np.int64)  # of about 100 m
    index, spots = pd.factorize(pair_keys(steps[:, 0], steps[:, 1]))
    north, east = (part.tolist() for part in split_keys(spots))
    found = [get_tz(x / 1000 - 180, y / 1000 - 90) or "UTC" for y, x in zip(north, east, strict=True)]
    names, zone = np.unique(np.array(found, str), return_inverse=True)
    kind, offsets = (2 * zone.astype(np.int16))[index] + wall_clock, np.zeros(len(seconds), np.int16)
    order = np.argsort(kind, kind="stable")
    for own, rows in enumerate(np.split(order, np.cumsum(np.bincount(kind))[:-1])):
        if len(rows):
            offsets[rows] = zone_offsets(zoneinfo.ZoneInfo(names[own // 2]), seconds[rows], wall_clock=bool(own % 2))
    return offsets
