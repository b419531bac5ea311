"""Check-ins from a user's file or DataFrame."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fastpoi.data.checkins import Checkins
from fastpoi.data.options import ReadOptions
from fastpoi.data.pois import find_namesakes, namesake_error
from fastpoi.data.read.arrange import arrange, use_local_zones
from fastpoi.data.read.categories import Hierarchy, read_hierarchy
from fastpoi.data.read.cells import Labels, as_labels, merge_labels
from fastpoi.data.read.columns import (
    CHECKIN_LAYOUTS,
    CHECKIN_ROLES,
    SPLIT_ROLES,
    assign_roles,
    has_role,
    require_roles,
    simplified,
)
from fastpoi.data.read.coordinates import PoiFile, read_poi_file
from fastpoi.data.read.report import Report
from fastpoi.data.read.rows import RowReader, Rows, join_rows
from fastpoi.data.read.sources import Source, open_table, reading
from fastpoi.data.read.table import Table
from fastpoi.data.read.times import OFFSET_SOURCES
from fastpoi.data.text import quoted
from fastpoi.data.zones import find_zone
from fastpoi.errors import InputError

_DEFAULTS = ReadOptions()
_NOT_USERS = re.compile(
    r"|unnamed\d+|index|notes?|comments?|text|title|description|rating|stars|weight|duration\w*|accuracy|"
    r"address|city|state|country|(finished|ended)at|endtime|weekday|hour"
)


def read_checkins(
    source: Source,
    options: ReadOptions = _DEFAULTS,
    *,
    pois: Source | None = None,
    categories: Source | None = None,
    held_out: Mapping[str, Source] | None = None,
) -> tuple[Checkins, Report]:
    """Read check-ins of user, POI and time. Coordinates and categories may be in a second table, `pois`.

    With `held_out` the split is given: by those files, under "validation" and "test", or if it is empty by a column.
    """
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
    wanted = CHECKIN_ROLES + (() if held_out is None else ("trajectory",) if held_out else SPLIT_ROLES)
    readers, parts = {}, []
    for part, own in {"train": source, **(held_out or {})}.items():
        with reading(own):
            table = open_table(own, options, CHECKIN_LAYOUTS)
            roles = assign_roles(table, wanted, options, set(wanted) - (poi_file.chosen if poi_file else set()))
            require_roles(table.names, roles, ("user", "poi", "time", *["split"] * ("split" in wanted)))
            readers[part] = reader = RowReader(table, roles, options, poi_file)
            parts.append(rows := reader.read())
            if not len(rows.coords):
                raise InputError("it has no check-ins")
        if held_out:
            rows.labels["split"] = Labels(np.zeros(len(rows.coords), np.int32), pa.array([part]))
            options = replace(options, date_order=options.date_order or reader.date_order)
    with reading(source):
        rows = join_rows(parts) if held_out else parts.pop()
        checkins, report = _arrange(rows, readers, options, use_local_zones, poi_file, hierarchy)
        del rows, parts
        if report.unlisted == len(checkins.poi) + report.duplicates and np.isnan(checkins.coords).all():
            example = quoted(checkins.poi_ids[0].as_py())
            raise InputError(
                f"none of its POIs, such as {example}, is in the POI file; the two must spell the ids alike"
            )
        if (
            twice := find_namesakes(checkins.poi, checkins.coords, len(checkins.poi_ids), checkins.user_offsets)
        ) is not None:
            raise namesake_error(checkins.poi_ids[twice[0]].as_py(), twice[1])
    return checkins, report


def read_history(
    source: Source,
    options: ReadOptions = _DEFAULTS,
    usual_clock: str = "local",
    settle: Callable[[Rows], None] = use_local_zones,
) -> tuple[Checkins, Report]:
    """Read fresh check-ins for serving. Only the POI and the time are needed, and there may be no rows.

    Without a user column the rows belong to one user, whose id is empty. The options may be those of the training
    file: a column that they name and this table lacks is looked for under the usual names. `settle` gives their
    offsets to the rows that have none from a column or from `timezone`.
    """
    with reading(source):
        table = open_table(source, options, CHECKIN_LAYOUTS)
        if not any(table.names):
            table = open_table(pd.DataFrame(columns=["poi", "time"]), options, ())
        roles = assign_roles(table, CHECKIN_ROLES, options)
        require_roles(table.names, roles, ("poi", "time"))
        if "user" not in roles:
            _require_one_user(table, roles)
        reader = RowReader(table, roles, options, None, usual_clock)
        return _arrange(reader.read(), {"train": reader}, options, settle)


def _require_one_user(table: Table, roles: dict[str, int]) -> None:
    """Refuse a table in which a column that is not understood could tell users apart."""
    for column, name in enumerate(map(simplified, table.names)):
        if (column in roles.values() and name != "name") or has_role(name) or _NOT_USERS.fullmatch(name):
            continue
        values = merge_labels([as_labels(batch.cells[column]) for batch in table.batches([column])]).values
        if len(values) > (not name.endswith("id")):
            raise InputError(
                f"no column for the user, but {quoted(table.names[column])} could be one; rename it to user, "
                "or leave it out if all rows are one person's"
            )


def _arrange(
    rows: Rows,
    readers: dict[str, RowReader],
    options: ReadOptions,
    settle: Callable[[Rows], None],
    poi_file: PoiFile | None = None,
    hierarchy: Hierarchy | None = None,
) -> tuple[Checkins, Report]:
    reader = readers["train"]
    table, roles = reader.table, reader.roles
    settle(rows)
    sources = np.bincount(rows.moments.source, minlength=len(OFFSET_SOURCES)).tolist()
    checkins, newest_first = arrange(rows, hierarchy, poi_file)
    return checkins, Report(
        checkins=checkins,
        columns={role: table.names[i] for role, i in roles.items()},
        layout=table.layout,
        passed_over=table.passed_over,
        poi_columns=poi_file.columns if poi_file else {},
        listed_pois=len(poi_file.ids) if poi_file else None,
        unlisted=sum(own.unlisted for own in readers.values()),
        ragged_poi_lines=poi_file.ragged_lines if poi_file else [],
        timezone=options.timezone,
        offset_sources={name: count for name, count in zip(OFFSET_SOURCES, sources, strict=True) if count},
        clock=reader.clock if reader.bare_stamps else None,
        date_order=reader.date_order,
        newest_first=newest_first,
        duplicates=len(rows.coords) - len(checkins.poi),
        skipped=reader.skipped,
        held_out_skipped={part: own.skipped for part, own in readers.items() if own is not reader},
        unread_split=checkins.part is None and "split" in map(simplified, table.names),
    )
