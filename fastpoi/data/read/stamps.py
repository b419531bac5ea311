"""The spellings of a time, read a column at a time."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.options import DATE_ORDERS
from fastpoi.data.read.cells import as_labels, as_numbers, as_text, is_number, look_up, normalized
from fastpoi.data.text import quoted
from fastpoi.data.zones import named_zone, zone_offsets
from fastpoi.errors import InputError

_FIRST_SECOND, _LAST_SECOND = -2_208_988_800, 4_102_444_800  # 1900 and 2100
_FIRST_PLAIN_SECOND = 315_532_800  # 1980: smaller numbers are more likely day counts, 20240131 or a cut-off cell
_SPREADSHEET_EPOCH_DAYS = 25_569
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 4, 9)}

TIME_OF_DAY = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?(?: ?(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)?"
)
_THEN_TIME = rf"(?:(?:t|_|,? +(?:at )?){TIME_OF_DAY})?$"
_WEEKDAY = r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_NUMERIC_DATE = rf"^(?P<a>\d\d?)[-/.] ?(?P<b>\d\d?)[-/.] ?(?P<c>\d\d(?:\d\d)?){_THEN_TIME}"
_SPELLINGS = (
    rf"{_WEEKDAY}(?P<name>[a-z]+) +(?P<day>\d\d?) {TIME_OF_DAY} (?P<year>\d{{4}})$",
    rf"^(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_THEN_TIME}",
    _NUMERIC_DATE,
    rf"{_WEEKDAY}(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ](?P<name>[a-z]+)[.,]?[-/ ](?P<year>\d\d(?:\d\d)?){_THEN_TIME}",
    rf"{_WEEKDAY}(?P<name>[a-z]+)\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{{4}}){_THEN_TIME}",
    r"^(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)t(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?P<zone>z|[+-]\d{4})?$",
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")


@dataclass(frozen=True)
class Stamps:
    """Times as the cells give them, before any zone is applied."""

    seconds: np.ndarray  # float64 [N] since 1970: in UTC where there is an offset, else on the stamp's clock; or NaN
    offset_minutes: np.ndarray  # float64 [N] the stamp's own offset, 0 for Unix time, NaN for none


def read_stamps(cells: pa.Array, unit: str | None, date_order: Callable[[], str]) -> Stamps:
    """`date_order` is called only if a date such as 01/02/2024 occurs."""
    if pa.types.is_timestamp(cells.type):
        stamps = _from_timestamps(cells)
    elif is_number(cells):
        if cells.type in (pa.float16(), pa.float32()):
            raise InputError("the times are float32, which rounds them to two minutes; pass int64 or float64")
        stamps = _from_numbers(as_numbers(cells), unit)
    else:
        text = as_text(cells)
        stamps = _from_uniform_text(text, unit) or _from_any_text(text, unit, date_order)
    possible = (stamps.seconds >= _FIRST_SECOND) & (stamps.seconds < _LAST_SECOND)
    return Stamps(np.where(possible, stamps.seconds, np.nan), stamps.offset_minutes)


def _from_timestamps(cells: pa.Array) -> Stamps:
    seconds = as_numbers(cells.cast(pa.int64())) / _TICKS[cells.type.unit]
    if cells.type.unit == "ns":  # float64 cannot hold today's nanoseconds, and 12:00:00 must not become 11:59:59.99
        seconds = np.round(seconds, 5)
    offsets = np.full(len(cells), np.nan)
    if cells.type.tz is not None:
        offsets[:] = zone_offsets(cells.type.tz, np.clip(np.nan_to_num(seconds), _FIRST_SECOND, _LAST_SECOND))
    return Stamps(seconds, offsets)


def _from_numbers(numbers: np.ndarray, unit: str | None) -> Stamps:
    numbers = np.where(np.abs(numbers) < 2.0**63, numbers, np.nan)
    if unit == "spreadsheet":
        return Stamps(np.round((numbers - _SPREADSHEET_EPOCH_DAYS) * 86_400), np.full(len(numbers), np.nan))
    if unit is not None:
        return Stamps(np.round(numbers * 60, 3) if unit == "min" else numbers / _TICKS[unit], np.zeros(len(numbers)))
    if (dates := _from_digits(numbers)) is not None:
        return dates
    seconds = np.full(len(numbers), np.nan)
    for ticks in _TICKS.values():
        fits = (numbers >= float(_FIRST_PLAIN_SECOND * ticks)) & (numbers < float(_LAST_SECOND * ticks))
        seconds[fits] = np.round(numbers[fits] / ticks, 5)
    return Stamps(seconds, np.zeros(len(numbers)))


def _from_digits(numbers: np.ndarray) -> Stamps | None:
    """Numbers that spell a date, such as 2024031418. Unix times do that only from 2032, and rarely."""

    def spelled(values: np.ndarray, form: str) -> np.ndarray:
        texts = pd.Series(values.astype(np.int64)).astype(str).str.zfill(len(form) + 2 * ("Y" in form))
        seconds = pd.to_datetime(texts, format=form, errors="coerce").to_numpy("datetime64[s]").astype(np.int64)
        return np.where((seconds >= 0) & (seconds < _LAST_SECOND), seconds, np.nan)

    whole = (numbers > 0) & (numbers == np.floor(numbers))
    sample = np.unique(numbers[whole][:: np.count_nonzero(whole) // 200 + 1])
    digits = len(str(int(np.median(sample)))) if len(sample) else 0
    if digits in (8, 10, 12, 14) and 1970 <= np.median(sample) / 10.0 ** (digits - 4) < 2100:
        form = "%Y%m%d%H%M%S"[: digits - 2]
        if np.isfinite(spelled(sample, form)).mean() > 0.8:
            index, distinct = pd.factorize(np.where(whole & (numbers >= 10.0 ** (digits - 1)), numbers, 0))
            return Stamps(spelled(distinct, form)[index], np.full(len(numbers), np.nan))
    for form in ("%y%m%d%H%M", "%d%m%Y%H", "%m%d%Y%H") if digits in (9, 10) and len(sample) >= 20 else ():
        if np.isfinite(seconds := spelled(sample, form)).mean() > 0.95 and len(np.unique(seconds // 86_400)) > 3:
            raise InputError(
                f"times such as {int(sample[-1])} could be Unix seconds or the digits of dates; "
                "write them as 2024-01-31T18:30, or add --set time_unit=s"
            )
    return None


def _from_uniform_text(text: pa.Array, unit: str | None) -> Stamps | None:
    """The quick way, for a column that is all ISO in one form, or all numbers."""
    first = text[0].as_py() if len(text) else ""
    iso = _ISO.fullmatch(first)
    try:
        if iso is None:
            return None if "e" in first.lower() else _from_numbers(as_numbers(text.cast(pa.float64())), unit)
        stamps = _from_timestamps(text.cast(pa.timestamp("us", "UTC" if iso[1] else None)))
        if not iso[1] or pc.ends_with(text, "Z").false_count == 0:
            return stamps
    except pa.ArrowInvalid:
        return None
    tails = pc.utf8_slice_codeunits(text, -6)
    if pc.match_substring_regex(pc.unique(tails), r"^[+-]\d\d:\d\d$").false_count:
        return None
    offsets = _written_offsets(tails)
    return Stamps(np.where(np.isinf(offsets), np.nan, stamps.seconds), offsets)


def _lowered(text: pa.Array) -> pa.Array:
    return pc.ascii_lower(normalized(text, "NFKC"))


def _from_any_text(text: pa.Array, unit: str | None, date_order: Callable[[], str]) -> Stamps:
    seconds, offsets = np.full((2, len(text)), np.nan)
    rows, text = np.arange(len(text)), _lowered(text)
    for spelling in _SPELLINGS:
        parts = pc.extract_regex(text, spelling)
        matched = parts.is_valid().to_numpy(zero_copy_only=False)
        if matched.any():
            stamps = _from_parts(parts.filter(matched), date_order() if spelling is _NUMERIC_DATE else None)
            seconds[rows[matched]], offsets[rows[matched]] = stamps.seconds, stamps.offset_minutes
            rows, text = rows[~matched], text.filter(~matched)
        if not len(rows):
            return Stamps(seconds, offsets)
    # A spreadsheet shows a long number as 1.71E+09, and saves only those digits.
    rounded = pc.match_substring_regex(text, r"^\d(?:[.,]\d{0,5})?e").to_numpy(zero_copy_only=False)
    stamps = _from_numbers(np.where(rounded, np.nan, as_numbers(text)), unit)
    seconds[rows], offsets[rows] = stamps.seconds, stamps.offset_minutes
    return Stamps(seconds, offsets)


def _each_distinct(text: pa.Array, value: Callable[[str], float], empty: float) -> np.ndarray:
    labels = as_labels(text)
    table = np.array([value(cell) if cell else empty for cell in labels.values.to_pylist()], np.float64)
    return look_up(table, labels.codes, empty)


def _written_offsets(text: pa.Array) -> np.ndarray:
    """Minutes; NaN where none is written, and infinity for one that no place has."""

    def minutes(written: str) -> float:
        zone = named_zone(written)
        return np.inf if zone is None else (zone.utcoffset(None) or timedelta()).total_seconds() / 60

    return _each_distinct(text, minutes, np.nan)


def _from_parts(parts: pa.StructArray, order: str | None) -> Stamps:
    fields = dict(zip([field.name for field in parts.type], parts.flatten(), strict=True))
    if order is not None:
        fields |= {name: fields["abc"[order.index(name[0])]] for name in ("year", "month", "day")}

    def number(name: str) -> np.ndarray:
        return _each_distinct(fields[name], lambda cell: float(cell.replace(",", ".")), 0)

    year, day, hour, minute, second = map(number, ("year", "day", "hour", "minute", "second"))
    month = (
        _each_distinct(fields["name"], lambda name: _MONTHS.get(name, 0), 0) if "name" in fields else number("month")
    )
    year = np.where(year < 69, year + 2000, np.where(year < 100, year + 1900, year))
    valid = pc.binary_length(fields["year"]).to_numpy() > 1
    if "half" in fields:
        half = _each_distinct(fields["half"], lambda letter: 12 * (letter == "p"), np.nan)
        valid &= np.isnan(half) | (hour <= 12)
        hour = np.where(np.isnan(half), hour, hour % 12 + half)
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first_day, next_first_day = (m.astype("datetime64[D]").astype(np.int64) for m in (months, months + 1))
    since_midnight = hour * 3600 + minute * 60 + second
    offsets = _written_offsets(fields["zone"])
    valid &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= next_first_day - first_day)
    valid &= (since_midnight <= 86_400) & (minute < 60) & (second < 61) & ~np.isinf(offsets)
    seconds = (first_day + day - 1) * 86_400 + since_midnight - 60 * np.where(np.isfinite(offsets), offsets, 0)
    return Stamps(np.where(valid, seconds, np.nan), offsets)


def settle_date_order(column: Iterable[pa.Array]) -> str:
    """The one order of day, month and year that fits every date such as 01/02/2024 in a column."""
    orders = DATE_ORDERS
    misfits: dict[str, str] = {}
    ambiguous: dict[tuple[int, int], str] = {}
    for cells in column:
        text = _lowered(as_text(cells))
        parts = pc.extract_regex(text, _NUMERIC_DATE)
        text, parts = text.filter(parts.is_valid()), parts.drop_null()
        readings = np.stack([_from_parts(parts, order).seconds for order in orders])
        readable = ~np.isnan(readings)
        for i, order in enumerate(orders):
            for row in np.flatnonzero(readable.any(0) & ~readable[i])[:1]:
                misfits.setdefault(order, quoted(text[row]))
            for j in range(i):
                for row in np.flatnonzero(np.abs(readings[i] - readings[j]) > 0)[:1]:
                    ambiguous.setdefault((j, i), quoted(text[row]))
    fitting = [order for order in orders if order not in misfits]
    if not fitting:
        raise InputError(
            f"the dates mix orders: {misfits['mdy']} is not month first and {misfits['dmy']} is not day first; "
            "mend the file, or choose with --set date_order=dmy or --set date_order=mdy"
        )
    for (i, j), example in ambiguous.items():
        if orders[i] in fitting and orders[j] in fitting:
            choices = " or ".join(f"--set date_order={order}" for order in fitting)
            raise InputError(f"the order of day and month in dates such as {example} is ambiguous; add {choices}")
    return fitting[0]
