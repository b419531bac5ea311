"""From usable rows to check-ins: on their local clocks, in order, and each once."""

import numpy as np
import pyarrow as pa

from fastpoi.data.checkins import Checkins, Unvisited
from fastpoi.data.pairs import pair_keys
from fastpoi.data.pois import nearest_placed
from fastpoi.data.read.categories import Hierarchy, build_categories, category_key
from fastpoi.data.read.cells import Labels, merge_labels
from fastpoi.data.read.columns import CATEGORY_ROLES
from fastpoi.data.read.coordinates import PoiFile, in_range
from fastpoi.data.read.listing import find_names, find_unvisited
from fastpoi.data.read.rows import Rows
from fastpoi.data.read.times import PLACES
from fastpoi.data.text import quoted
from fastpoi.data.zones import local_offsets
from fastpoi.errors import InputError

_CHUNK_ROWS = 1 << 22
_PART_NAMES = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}


def use_local_zones(rows: Rows, coords: np.ndarray | None = None) -> None:
    """Put the rows that have no offset from a column or a setting on the clocks of their places.

    A row with no coordinates takes those of its user's nearest row that has some, or else of any row.
    """
    moments, coords = rows.moments, rows.coords if coords is None else coords
    unsettled, placed = np.flatnonzero(moments.source < PLACES), ~np.isnan(coords[:, 0])
    if not len(unsettled) or not placed.any():
        return
    lenders = unsettled
    if not placed[unsettled].all():
        user, lender = rows.labels["user"].codes, np.empty(len(placed), np.int64)
        order = np.lexsort((moments.seconds, user))
        nearest = nearest_placed(user[order], placed[order])
        by_longitude = np.flatnonzero(placed)[np.argsort(coords[placed, 1], kind="stable")]
        lender[order] = np.where(nearest >= 0, order[nearest], by_longitude[len(by_longitude) // 2])
        lenders = lender[unsettled]
    for start in range(0, len(unsettled), _CHUNK_ROWS):
        own, at = unsettled[start : start + _CHUNK_ROWS], coords.take(lenders[start : start + _CHUNK_ROWS], 0)
        moments.offset_minutes[own] = local_offsets(at, moments.seconds[own], moments.wall_clock[own])
    moments.source[unsettled] = PLACES


def arrange(rows: Rows, hierarchy: Hierarchy | None, listed: PoiFile | None) -> tuple[Checkins, bool]:
    """The check-ins, and whether the file runs from new to old."""
    user, poi, labels, seconds, unvisited = (
        rows.labels["user"],
        rows.labels["poi"],
        rows.labels,
        rows.moments.unix_seconds,
        None,
    )
    entries = np.zeros(0, int) if listed is None else find_unvisited(listed, poi.values, rows.coords)
    if listed is not None and len(entries):  # their categories follow the rows'
        blank = Labels(np.full(len(entries), -1, np.int32), pa.array([], pa.string()))
        theirs = {role: listed.labels[role][entries] for role in listed.labels}
        labels = {
            role: merge_labels([labels[role], theirs.get(role, blank)]) for role in CATEGORY_ROLES if role in labels
        }
    category, categories = category_key(labels), build_categories(labels, hierarchy)
    if listed is not None and len(entries):
        coords = np.where(in_range(listed.coords[entries])[:, None], listed.coords[entries], np.nan)
        codes = (blank if category is None else category).codes[-len(entries) :]
        unvisited = Unvisited(pa.array(listed.ids[entries], pa.string()), coords, codes)
    part, trajectory = _parts(rows.labels["split"]) if "split" in rows.labels else None, rows.labels.get("trajectory")
    order, newest_first = _time_order(user.codes, poi.codes, seconds, part)
    checkins = Checkins(
        user_offsets=np.append(0, np.cumsum(np.bincount(user.codes[order], minlength=len(user.values)))),
        poi=poi.codes[order],
        time=np.floor(seconds[order]).astype(np.int64),
        utc_offset_minutes=rows.moments.offset_minutes[order],
        coords=rows.coords.take(order, axis=0),
        category=np.full(len(order), -1, np.int32) if category is None else category.codes[order],
        user_ids=user.values,
        poi_ids=poi.values,
        categories=categories,
        part=None if part is None else part[order],
        trajectory=None if trajectory is None else trajectory.codes[order],
        names=find_names(rows.labels, listed),
        unvisited=unvisited,
    )
    return checkins, newest_first


def _parts(labels: Labels) -> np.ndarray:
    names = [name.lower() for name in labels.values.to_pylist()]
    for name in [*names, *[""] * bool((labels.codes < 0).any())]:
        if name not in _PART_NAMES:
            raise InputError(f"the split column has {quoted(name)}; write train, validation or test in every row")
    return np.array([_PART_NAMES[name] for name in names], np.int8)[labels.codes]


def _time_order(
    user: np.ndarray, poi: np.ndarray, seconds: np.ndarray, part: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """The rows by user, then time, without those that repeat a user, POI and second: a copy would leak a target.

    Also whether the file runs from new to old, which decides among equal times within a `part`.
    """
    key = np.floor(seconds).astype(np.int64)
    key += user.astype(np.int64) << 34  # two centuries of seconds fit below
    order = np.argsort(key, kind="stable")
    step = np.diff(key[order])
    tied, moment = _ties(step)
    if part is not None:  # so that of two copies, the one in the earlier part stays
        order[tied] = order[tied][np.lexsort((part[order[tied]], moment))]
    if len(copies := np.delete(tied, np.unique(pair_keys(moment, poi[order[tied]]), return_index=True)[1])):
        order = np.delete(order, copies)
        tied, _ = _ties(step := np.diff(key[order]))
    later = (step > 0) & (step < 1 << 33)
    votes = 2 * np.count_nonzero(later & (order[1:] < order[:-1])) - np.count_nonzero(later)
    newest_first = bool(votes > 0 if later.any() else np.sign(np.diff(seconds)).sum() < 0)
    rows = order[tied]
    parts = () if part is None else (part[rows],)
    order[tied] = rows[np.lexsort((-rows if newest_first else rows, *parts, seconds[rows], user[rows]))]
    return order, newest_first


def _ties(step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the steps between sorted keys: where a key equals a neighbour, and a number for each run of equals."""
    follows = np.append(False, step == 0)
    tied = np.flatnonzero(follows | np.append(step == 0, False))
    return tied, np.cumsum(~follows[tied])
