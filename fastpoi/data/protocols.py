"""The evaluation protocols and the papers' filters."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.checkins import Checkins
from fastpoi.data.histories import find_histories
from fastpoi.data.options import SplitSettings
from fastpoi.data.pairs import distinct_keys, find, pair_keys, split_keys
from fastpoi.data.read.cells import Labels, used_labels
from fastpoi.data.read.times import parse_moment
from fastpoi.data.sequences import owners
from fastpoi.errors import InputError

_DEFAULTS = SplitSettings()


class Dropped(NamedTuple):
    """First visits that a filter dropped, to POIs that remain. They still make a POI one that the user has visited."""

    user: np.ndarray  # [D] in order; from U up for a user who was dropped
    poi: np.ndarray
    time: np.ndarray
    user_ids: pa.Array  # of those from U up


@dataclass(frozen=True)
class Partition:
    """Each target has at least one check-in of history."""

    part: np.ndarray  # int8 [N] index into PARTS
    opens: np.ndarray  # bool [N] at each trajectory's first row
    validation: np.ndarray  # int64 target rows, sorted
    test: np.ndarray
    dropped: Dropped
    notes: dict[str, int]  # what was dropped or set apart, in words, to its count; no zeros


def _keep(checkins: Checkins, rows: np.ndarray, reason: str, notes: dict[str, int]) -> Checkins:
    """The rows of a mask, with the users and POIs that remain numbered afresh."""
    if rows.all():
        return checkins
    if not rows.any():
        raise InputError(f"no check-ins are left after dropping {reason}; lower the filters, or use --protocol last")
    user = used_labels(Labels(owners(checkins.user_offsets)[rows], checkins.user_ids))
    poi = used_labels(Labels(checkins.poi[rows], checkins.poi_ids))
    notes[f"check-ins dropped with {reason}"] = len(rows) - len(poi.codes)
    notes[f"users dropped with {reason}"] = len(checkins.user_ids) - len(user.values)
    notes[f"POIs dropped with {reason}"] = len(checkins.poi_ids) - len(poi.values)
    columns = ("time", "utc_offset_minutes", "coords", "category", "part", "trajectory")
    kept = {name: column.compress(rows, 0) for name in columns if (column := getattr(checkins, name)) is not None}
    offsets = np.append(0, np.cumsum(np.bincount(user.codes)))
    return replace(checkins, user_offsets=offsets, poi=poi.codes, user_ids=user.values, poi_ids=poi.values, **kept)


def _counts(owner: np.ndarray, other: np.ndarray | None) -> np.ndarray:
    """For each row, its owner's number of rows, or of distinct values of `other`."""
    if other is None:
        return np.bincount(owner)[owner]
    return np.bincount(split_keys(distinct_keys(owner, other))[0])[owner]


def split_checkins(checkins: Checkins, settings: SplitSettings = _DEFAULTS) -> tuple[Checkins, Partition]:
    """Filter, renumber and split. Each filter runs once, those on POIs first, as in the papers."""
    floor = settings.trajectory_min_checkins if settings.protocol == "trajectory" else 0
    notes: dict[str, int] = {}
    everything = checkins
    for owner, counted, least in (
        ("POIs", "check-ins", max(settings.min_poi_checkins, floor)),
        ("POIs", "users", settings.min_poi_users),
        ("users", "check-ins", max(settings.min_user_checkins, floor)),
        ("users", "POIs", settings.min_user_pois),
    ):
        if least > 0 and owner == "POIs":
            checkins = replace(checkins, unvisited=None)
        if least > 1:
            columns = {"POIs": checkins.poi, "users": owners(checkins.user_offsets)}
            enough = _counts(columns[owner], columns.get(counted)) >= least
            checkins = _keep(checkins, enough, f"{owner} of fewer than {least} {counted}", notes)
    opens = _trajectories(checkins, settings.trajectory_gap_hours)
    if settings.protocol == "trajectory":
        least = settings.trajectory_min_length
        long_enough = _counts(np.cumsum(opens, dtype=np.int32), None) >= least
        checkins, opens = (
            _keep(checkins, long_enough, f"trajectories of fewer than {least} check-ins", notes),
            opens[long_enough],
        )
    part = {"last": _last_two, "given": _as_given}.get(settings.protocol, _by_time)(checkins, settings)
    targets = _targets(checkins, part, opens, settings, notes)
    validation, test = (targets[part[targets] == own] for own in (1, 2))
    counted_notes = {note: count for note, count in notes.items() if count}
    return checkins, Partition(part, opens, validation, test, _dropped(everything, checkins), counted_notes)


def _trajectories(checkins: Checkins, gap_hours: float) -> np.ndarray:
    """Where each starts: at a new id or part if the rows have ids, and otherwise after a gap."""
    opens = np.append(True, np.diff(checkins.time) > 3600 * gap_hours)
    if checkins.trajectory is not None and checkins.part is not None:
        named = (checkins.trajectory[1:] >= 0) | (checkins.trajectory[:-1] >= 0)
        opens[1:][named] = ((np.diff(checkins.trajectory) != 0) | (np.diff(checkins.part) != 0))[named]
    opens[checkins.user_offsets[:-1]] = True
    return opens


def _last_two(checkins: Checkins, settings: SplitSettings) -> np.ndarray:
    part, ends = np.zeros(len(checkins.poi), np.int8), checkins.user_offsets[1:][np.diff(checkins.user_offsets) >= 3]
    part[ends - 2], part[ends - 1] = 1, 2
    return part


def _as_given(checkins: Checkins, settings: SplitSettings) -> np.ndarray:
    assert checkins.part is not None
    return checkins.part


def _by_time(checkins: Checkins, settings: SplitSettings) -> np.ndarray:
    """A date with no offset is local. Beside one date, the other cut keeps the ratio of the shares that it parts."""
    time, validation_share, test_share = checkins.time, settings.validation_share, settings.test_share

    def since(date: str) -> np.ndarray:
        seconds, wall_clock = parse_moment(date)
        return time + wall_clock * 60 * checkins.utc_offset_minutes.astype(np.int64) >= seconds

    def latest(times: np.ndarray, share: float) -> np.ndarray:
        position = int(round(1 - share, 12) * len(times))
        return time >= (np.partition(times, position)[position] if position < len(times) else np.inf)

    if settings.test_from:
        test = since(settings.test_from)
        held_out = (
            since(settings.validation_from)
            if settings.validation_from
            else test | latest(time[~test], validation_share / (1 - test_share))
        )
    elif settings.validation_from:
        held_out = since(settings.validation_from)
        test = held_out & latest(time[held_out], test_share / (validation_share + test_share or 1))
    else:
        held_out, test = latest(time, validation_share + test_share), latest(time, test_share)
    span = " to ".join(str(np.datetime64(int(edge), "s")) for edge in (time.min(), time.max()))
    if (test & ~held_out).any():
        raise InputError("test_from is before validation_from; exchange them")
    if held_out.all() or (not test.any() and (settings.test_from or settings.validation_from)):
        raise InputError(
            f"the dates leave no {'training' if held_out.all() else 'test'} check-ins; those run from {span}"
        )
    return held_out.astype(np.int8) + test


def _targets(
    checkins: Checkins, part: np.ndarray, opens: np.ndarray, settings: SplitSettings, notes: dict[str, int]
) -> np.ndarray:
    offsets, training, targets = checkins.user_offsets, part == 0, np.flatnonzero(part)
    if settings.targets == "last" and settings.protocol != "last":
        targets = targets[np.append(opens[1:], True)[targets]]
    trained_users = np.logical_or.reduceat(training, offsets[:-1])

    def keep(wanted: np.ndarray, reason: str) -> np.ndarray:
        notes[f"targets left out for {reason}"] = int((~wanted).sum())
        return targets[wanted]

    if settings.protocol == "trajectory":
        trained_pois = np.bincount(checkins.poi[training], minlength=len(checkins.poi_ids)) > 0
        known = trained_users[owners(checkins.user_offsets)[targets]] & trained_pois[checkins.poi[targets]]
        targets = keep(known, "a user or POI with no training check-in")
    targets = keep(find_histories(offsets, part, opens, targets, settings.history).lengths > 0, "having no history")
    trained_users[np.searchsorted(offsets, targets, "right") - 1] = False
    notes["users used for training only"] = int(trained_users.sum())
    return targets


def _dropped(everything: Checkins, kept: Checkins) -> Dropped:
    if everything.poi is kept.poi:
        return Dropped(np.zeros(0, np.int64), np.zeros(0, np.int64), kept.time[:0], kept.user_ids[:0])
    gone = everything.user_ids.filter(pc.invert(pc.is_in(everything.user_ids, kept.user_ids)))
    user = pc.index_in(everything.user_ids, pa.concat_arrays([kept.user_ids, gone])).to_numpy()[
        owners(everything.user_offsets)
    ]
    poi = pc.index_in(everything.poi_ids, kept.poi_ids).fill_null(-1).to_numpy()[everything.poi]
    keys, first = np.unique(pair_keys(user[poi >= 0], poi[poi >= 0]), return_index=True)
    kept_keys, kept_first = np.unique(pair_keys(owners(kept.user_offsets), kept.poi), return_index=True)
    time, found = everything.time[poi >= 0][first], find(kept_keys, keys)
    lost = (found < 0) | (kept.time[kept_first[found]] > time)
    return Dropped(*split_keys(keys[lost]), time[lost], gone)
