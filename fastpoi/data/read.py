"""Check-ins from a user's file or DataFrame."""

import numpy as np

from fastpoi.data.categories import Hierarchy, build_categories, category_key, read_hierarchy
from fastpoi.data.checkins import Checkins
from fastpoi.data.columns import CHECKIN_LAYOUTS, CHECKIN_ROLES, assign_roles, require_roles
from fastpoi.data.options import ReadOptions
from fastpoi.data.places import PoiFile, read_poi_file
from fastpoi.data.report import Report
from fastpoi.data.rows import RowReader, Rows
from fastpoi.data.sources import Source, open_table, reading
from fastpoi.data.times import OFFSET_SOURCES
from fastpoi.data.zones import find_zone
from fastpoi.errors import InputError

_DEFAULTS = ReadOptions()


def read_checkins(
    source: Source, options: ReadOptions = _DEFAULTS, *, pois: Source | None = None, categories: Source | None = None
) -> tuple[Checkins, Report]:
    """Read check-ins of user, POI, time and place. Places and categories may be in a second table, `pois`."""
    return _read(source, options, pois, categories, history=False)


def read_history(
    source: Source, options: ReadOptions = _DEFAULTS, *, pois: Source | None = None, categories: Source | None = None
) -> tuple[Checkins, Report]:
    """Read fresh check-ins for serving. Only the POI and the time are needed, and there may be no rows.

    Without a user column the rows belong to one user, whose id is empty. A missing place is NaN. The options may be
    those of the training file: a column that they name and this table lacks is looked for under the usual names.
    """
    return _read(source, options, pois, categories, history=True)


def _read(
    source: Source, options: ReadOptions, pois: Source | None, categories: Source | None, history: bool
) -> tuple[Checkins, Report]:
    if options.timezone:
        find_zone(options.timezone)
    poi_file: PoiFile | None = None
    hierarchy: Hierarchy | None = None
    if categories is not None:
        with reading(categories):
            hierarchy = read_hierarchy(categories, options)
    if pois is not None:
        with reading(pois):
            poi_file = read_poi_file(pois, options)
    with reading(source):
        table = open_table(source, options, CHECKIN_LAYOUTS)
        if history and not any(table.names):
            table.names = ["poi", "time"]
        strict = () if history else set(CHECKIN_ROLES) - (poi_file.chosen if poi_file else set())
        roles = assign_roles(table.names, table.sample, CHECKIN_ROLES, options, strict)
        require_roles(table.names, roles, ("poi", "time") if history else ("user", "poi", "time"))
        placed_elsewhere = history or (poi_file is not None and poi_file.columns.keys() & {"latitude", "point"})
        if "latitude" in roles or "longitude" in roles or not (placed_elsewhere or "point" in roles):
            require_roles(table.names, roles, ("latitude", "longitude"), "give a file of POIs with --pois FILE, or ")
        reader = RowReader(table, roles, options, poi_file, needs_coords=not history)
        rows = reader.read()
        if not history and not len(rows.seconds):
            raise InputError("it has no check-ins")
        checkins, newest_first = _arrange(rows, hierarchy)
    sources = {name: int(count) for name, count in zip(OFFSET_SOURCES, reader.offset_sources, strict=True) if count}
    return checkins, Report(
        checkins=checkins,
        columns={role: table.names[i] for role, i in roles.items()},
        layout=table.layout,
        passed_over=table.passed_over,
        poi_columns=poi_file.columns if poi_file else {},
        listed_pois=len(poi_file.ids) if poi_file else None,
        ragged_poi_lines=poi_file.ragged_lines if poi_file else [],
        timezone=options.timezone,
        offset_sources=sources,
        clock=reader.clock if reader.bare_stamps else None,
        date_order=reader.date_order,
        newest_first=newest_first,
        skipped=reader.skipped,
    )


def _time_order(user: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, bool]:
    """The rows by user, then time, and whether the file runs from new to old, which decides among equal times."""
    key = np.floor(seconds).astype(np.int64)
    key += user.astype(np.int64) << 34  # two centuries of seconds fit below
    order = np.argsort(key, kind="stable")
    step = np.diff(key[order])
    later = (step > 0) & (step < 1 << 33)
    backwards = order[1:] < order[:-1]
    votes = 2 * np.count_nonzero(later & backwards) - np.count_nonzero(later)
    newest_first = bool(votes > 0 if later.any() else np.sign(np.diff(seconds)).sum() < 0)
    tied = np.flatnonzero(np.append(step == 0, False) | np.append(False, step == 0))
    if len(tied):
        rows = order[tied]
        order[tied] = rows[np.lexsort((-rows if newest_first else rows, seconds[rows], user[rows]))]
    return order, newest_first


def _arrange(rows: Rows, hierarchy: Hierarchy | None) -> tuple[Checkins, bool]:
    user, poi, category = rows.labels["user"], rows.labels["poi"], category_key(rows.labels)
    categories = build_categories(rows.labels, hierarchy)
    order, newest_first = _time_order(user.codes, rows.seconds)
    checkins = Checkins(
        user_offsets=np.append(0, np.cumsum(np.bincount(user.codes, minlength=len(user.values)))),
        poi=poi.codes[order],
        time=np.floor(rows.seconds[order]).astype(np.int64),
        utc_offset_minutes=rows.offset_minutes[order],
        coords=rows.coords.take(order, axis=0),
        category=np.full(len(order), -1, np.int32) if category is None else category.codes[order],
        user_ids=user.values,
        poi_ids=poi.values,
        categories=categories,
    )
    return checkins, newest_first
