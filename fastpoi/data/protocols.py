"""The evaluation protocols and the papers' filters."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.checkins import Checkins
from fastpoi.data.options import SplitSettings
from fastpoi.data.pairs import distinct_keys, find, pair_keys, split_keys
from fastpoi.data.read.cells import Labels, used_labels
from fastpoi.errors import InputError

_DEFAULTS = SplitSettings()
_TRAJECTORY_MIN_CHECKINS = 10
_TRAJECTORY_GAP_SECONDS = 24 * 3600
_TRAJECTORY_MIN_LENGTH = 3
_TRAJECTORY_CUTS = (0.8, 0.9)


class Dropped(NamedTuple):
    """First visits that a filter dropped, to POIs that remain. They still make a POI one that the user has visited."""

    user: np.ndarray  # [D] in order; from U up for a user who was dropped
    poi: np.ndarray
    time: np.ndarray
    user_ids: pa.Array  # of those from U up


@dataclass(frozen=True)
class Split:
    """A target's history is all of its user's earlier rows, of which there is at least one."""

    train_stop: np.ndarray  # int64 [U]; rows user_offsets[u]:train_stop[u] are training
    validation: np.ndarray  # int64 target rows, sorted
    test: np.ndarray
    dropped: Dropped
    notes: dict[str, int]  # what was dropped or set apart, in words, to its count; no zeros


def _users(checkins: Checkins) -> np.ndarray:
    return np.repeat(np.arange(len(checkins.user_ids), dtype=np.int32), np.diff(checkins.user_offsets))


def _keep(checkins: Checkins, rows: np.ndarray, reason: str, notes: dict[str, int]) -> Checkins:
    """The rows of a mask, with the users and POIs that remain numbered afresh."""
    if rows.all():
        return checkins
    if not rows.any():
        raise InputError(f"no check-ins are left after dropping {reason}; lower the filters, or use --protocol last")
    user = used_labels(Labels(_users(checkins)[rows], checkins.user_ids))
    poi = used_labels(Labels(checkins.poi[rows], checkins.poi_ids))
    notes[f"check-ins dropped with {reason}"] = len(rows) - len(poi.codes)
    notes[f"users dropped with {reason}"] = len(checkins.user_ids) - len(user.values)
    notes[f"POIs dropped with {reason}"] = len(checkins.poi_ids) - len(poi.values)
    return Checkins(
        user_offsets=np.append(0, np.cumsum(np.bincount(user.codes))),
        poi=poi.codes,
        time=checkins.time[rows],
        utc_offset_minutes=checkins.utc_offset_minutes[rows],
        coords=checkins.coords.compress(rows, axis=0),
        category=checkins.category[rows],
        user_ids=user.values,
        poi_ids=poi.values,
        categories=checkins.categories,
    )


def _counts(owner: np.ndarray, other: np.ndarray | None) -> np.ndarray:
    """For each row, its owner's number of rows, or of distinct values of `other`."""
    if other is None:
        return np.bincount(owner)[owner]
    return np.bincount(split_keys(distinct_keys(owner, other))[0])[owner]


def split_checkins(checkins: Checkins, settings: SplitSettings = _DEFAULTS) -> tuple[Checkins, Split]:
    """Filter, renumber and split. Each filter runs once, those on POIs first, as in the papers."""
    floor = _TRAJECTORY_MIN_CHECKINS if settings.protocol == "trajectory" else 0
    notes: dict[str, int] = {}
    everything = checkins
    for owner, counted, least in (
        ("POIs", "check-ins", max(settings.min_poi_checkins, floor)),
        ("POIs", "users", settings.min_poi_users),
        ("users", "check-ins", max(settings.min_user_checkins, floor)),
        ("users", "POIs", settings.min_user_pois),
    ):
        if least > 1:
            columns = {"POIs": checkins.poi, "users": _users(checkins)}
            enough = _counts(columns[owner], columns.get(counted)) >= least
            checkins = _keep(checkins, enough, f"{owner} of fewer than {least} {counted}", notes)
    checkins, stop, validation, test = (_last if settings.protocol == "last" else _trajectory)(checkins, notes)
    counted_notes = {note: count for note, count in notes.items() if count}
    return checkins, Split(stop, validation, test, _dropped(everything, checkins), counted_notes)


def _dropped(everything: Checkins, kept: Checkins) -> Dropped:
    if everything is kept:
        return Dropped(np.zeros(0, np.int64), np.zeros(0, np.int64), kept.time[:0], kept.user_ids[:0])
    gone = everything.user_ids.filter(pc.invert(pc.is_in(everything.user_ids, kept.user_ids)))
    user = pc.index_in(everything.user_ids, pa.concat_arrays([kept.user_ids, gone])).to_numpy()[_users(everything)]
    poi = pc.index_in(everything.poi_ids, kept.poi_ids).fill_null(-1).to_numpy()[everything.poi]
    keys, first = np.unique(pair_keys(user[poi >= 0], poi[poi >= 0]), return_index=True)
    kept_keys, kept_first = np.unique(pair_keys(_users(kept), kept.poi), return_index=True)
    time, found = everything.time[poi >= 0][first], find(kept_keys, keys)
    lost = (found < 0) | (kept.time[kept_first[found]] > time)
    return Dropped(*split_keys(keys[lost]), time[lost], gone)


def _last(checkins: Checkins, notes: dict[str, int]) -> tuple[Checkins, np.ndarray, np.ndarray, np.ndarray]:
    ends = checkins.user_offsets[1:]
    scored = np.diff(checkins.user_offsets) >= 3
    notes["users used for training only"] = int((~scored).sum())
    return checkins, ends - 2 * scored, ends[scored] - 2, ends[scored] - 1


def _trajectory(checkins: Checkins, notes: dict[str, int]) -> tuple[Checkins, np.ndarray, np.ndarray, np.ndarray]:
    starts = np.append(True, np.diff(checkins.time) > _TRAJECTORY_GAP_SECONDS)
    starts[checkins.user_offsets[:-1]] = True
    trajectory = np.cumsum(starts, dtype=np.int32)
    long_enough = _counts(trajectory, None) >= _TRAJECTORY_MIN_LENGTH
    checkins = _keep(checkins, long_enough, f"trajectories of fewer than {_TRAJECTORY_MIN_LENGTH} check-ins", notes)
    trajectory, user, time = trajectory[long_enough], _users(checkins), checkins.time

    positions = [int(share * len(time)) for share in _TRAJECTORY_CUTS]
    validation_start, test_start = np.partition(time, positions)[positions]
    training = time < validation_start
    trained_rows = np.bincount(user[training], minlength=len(checkins.user_ids))
    trained_pois = np.bincount(checkins.poi[training], minlength=len(checkins.poi_ids)) > 0
    last = np.flatnonzero(np.append(trajectory[1:] != trajectory[:-1], True) & ~training)
    targets = last[(trained_rows[user[last]] > 0) & trained_pois[checkins.poi[last]]]
    notes["targets left out for a user or POI with no training check-in"] = len(last) - len(targets)
    notes["users used for training only"] = int((trained_rows > 0).sum()) - len(np.unique(user[targets]))
    in_test = time[targets] >= test_start
    return checkins, checkins.user_offsets[:-1] + trained_rows, targets[~in_test], targets[in_test]
