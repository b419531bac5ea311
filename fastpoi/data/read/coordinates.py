"""Coordinates from cells, and the separate file of POIs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.options import ReadOptions
from fastpoi.data.pois import commonest, find_namesakes, median_places, namesake_error
from fastpoi.data.read.categories import category_key, read_labels
from fastpoi.data.read.cells import Labels, as_numbers, as_text, look_up, merge_labels
from fastpoi.data.read.columns import (
    CATEGORY_ROLES,
    CHECKIN_ROLES,
    POI_LAYOUTS,
    POI_ROLES,
    assign_roles,
    column_setting,
    named_columns,
    require_roles,
)
from fastpoi.data.read.sources import Source, open_table
from fastpoi.errors import InputError

PLACE_ROLES = ("latitude", "longitude", "point")
# LibCity's [longitude, latitude], or WKT's POINT (longitude latitude).
_POINT = (
    r"(?i)^(?:\[|(?:srid=4326;)?point ?z? ?\() *(?P<longitude>[^, ]+)[, ]+(?P<latitude>[^, ]+)(?: +[^, ]+)? *[\])]$"
)
_NOTHING = r"(?i)^(?:|na|n/a|#n/a|nan|null|none|\\n|-|\?|\[\]|point ?z? empty)$"


def read_coords(cells: Mapping[str, pa.Array], rows: int) -> np.ndarray:
    """float64 [rows, 2] from cells by role; NaN where they hold no numbers, or 0, 0, which stands for none."""
    coords = np.full((rows, 2), np.nan)
    if "point" in cells:
        pair = pc.extract_regex(as_text(cells["point"]), _POINT)
        cells = dict(zip(("longitude", "latitude"), pair.flatten(), strict=True))
    if "latitude" in cells:
        coords[:, 0], coords[:, 1] = as_numbers(cells["latitude"]), as_numbers(cells["longitude"])
    coords[np.isnan(coords[:, 0]) | np.isnan(coords[:, 1]) | ((coords[:, 0] == 0) & (coords[:, 1] == 0))] = np.nan
    return coords


def unreadable(cells: Mapping[str, pa.Array], unplaced: np.ndarray) -> np.ndarray:
    """Which `unplaced` rows have coordinates that are neither numbers nor a way of saying that there are none."""
    found = np.zeros(len(unplaced), bool)
    for role in cells.keys() & set(PLACE_ROLES) if unplaced.any() else ():
        text = as_text(cells[role].filter(unplaced))
        understood = pc.match_substring_regex(text, f"{_NOTHING}|{_POINT}" if role == "point" else _NOTHING)
        found[unplaced] |= ~understood.to_numpy(zero_copy_only=False) & np.isnan(as_numbers(text))
    return found


def in_range(coords: np.ndarray) -> np.ndarray:
    return (np.abs(coords[:, 0]) <= 90) & (np.abs(coords[:, 1]) <= 180)


@dataclass(frozen=True)
class PoiFile:
    """One entry for each POI of a `--pois` file."""

    ids: pd.Index
    coords: np.ndarray  # float64 [P, 2]; a POI with no good row keeps bad ones, which its check-ins then report
    labels: dict[str, Labels]  # the name and category columns by role, [P] each
    columns: dict[str, str]  # role to name
    chosen: set[str]  # the roles whose columns the options named here
    ragged_lines: list[int]

    def find(self, poi: Labels) -> np.ndarray:
        """Each row's entry, -1 for none."""
        wanted = pd.Index(poi.values.to_numpy(zero_copy_only=False), dtype=object)
        return look_up(self.ids.get_indexer(wanted), poi.codes)


def read_poi_file(source: Source, options: ReadOptions) -> PoiFile:
    # Column numbers are for the file of check-ins.
    numbers = {f"{role}_column": None for role in CHECKIN_ROLES if (column_setting(options, role) or "").isdecimal()}
    options = replace(options, **numbers)
    table = open_table(source, options, POI_LAYOUTS)
    if table.names[:1] == ["1"]:
        raise InputError("no header, and no known layout; add a header line, such as poi,latitude,longitude,category")
    roles = assign_roles(table, POI_ROLES, options)
    only_labels = roles.keys() & {*CATEGORY_ROLES, "name"} and not roles.keys() & set(PLACE_ROLES)
    require_roles(table.names, roles, ("poi",) if only_labels or "point" in roles else POI_ROLES[:3])
    parts: dict[str, list[Labels]] = {role: [] for role in roles if role not in PLACE_ROLES}
    places, ragged_lines = [], []
    for batch in table.batches(roles.values()):
        cells = {role: batch.cells[i] for role, i in roles.items()}
        places.append(read_coords(cells, len(batch.lines)))
        ragged_lines += [line for line, _, _ in batch.ragged]
        for role, column in read_labels(cells, {role: table.names[i] for role, i in roles.items()}).items():
            parts[role].append(column)
    labels = {role: merge_labels(column) for role, column in parts.items()}
    poi = labels.pop("poi")
    count, named = len(poi.values), poi.codes >= 0
    if not count:
        raise InputError(f"no POIs with all {len(table.names)} fields")

    coords = np.concatenate(places)
    row_of = np.zeros(count, np.int64)
    row_of[poi.codes[named]] = np.flatnonzero(named)
    if (
        twice := find_namesakes(poi.codes[named], np.where(in_range(coords)[:, None], coords, np.nan)[named], count)
    ) is not None:
        raise namesake_error(poi.values[twice[0]].as_py(), twice[1])
    medians = median_places(poi.codes, coords, count, named & in_range(coords))
    coords = np.where(np.isnan(medians), coords[row_of], medians)
    if "name" in labels:
        name = Labels(commonest(poi.codes[named], labels["name"].codes[named], count), labels.pop("name").values)
    if (key := category_key(labels)) is not None:
        usual = named & (key.codes == commonest(poi.codes[named], key.codes[named], count)[poi.codes])
        row_of[poi.codes[usual]] = np.flatnonzero(usual)
    return PoiFile(
        pd.Index(poi.values.to_numpy(zero_copy_only=False), dtype=object),
        coords,
        {role: column[row_of] for role, column in labels.items()} | ({"name": name} if "name" in roles else {}),
        {role: table.names[i] for role, i in roles.items()},
        {role for role in POI_ROLES if named_columns(table.names, column_setting(options, role) or "")},
        ragged_lines,
    )
