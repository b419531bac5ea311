"""What can be read off a window of check-ins without learning. Each value uses its own and earlier check-ins alone."""

import numpy as np

from fastpoi.data.batches import Sequences

WEEK_HOURS = 168
MATCHES = 12
FEATURES, FEATURE_BUCKETS = 8, 32


def hour_of_week(clock: np.ndarray) -> np.ndarray:
    """From Monday 00:00; the epoch fell on a Thursday."""
    return (clock // 3600 + 72) % WEEK_HOURS


def previous_visits(sequences: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """For each check-in: the last earlier one at its POI (-1 for none), and how many there were."""
    key = sequences.sequence << 32 | sequences.poi
    order = np.argsort(key, kind="stable")
    rank = np.arange(len(key))
    first = np.diff(key[order], prepend=-1) != 0
    previous, count = np.empty_like(rank), np.empty_like(rank)
    previous[order] = np.where(first, -1, order[rank - 1])
    count[order] = rank - np.maximum.accumulate(rank * first)
    return previous, count


def returning(sequences: Sequences, previous: np.ndarray) -> np.ndarray:
    """Whether each training target is a POI of its window so far."""
    returns = np.append(previous[1:] >= 0, False)  # a target is the next check-in, except at a window's end
    ends = sequences.offsets[1:] - 1
    seen = np.bincount(sequences.sequence, sequences.poi == sequences.target[ends][sequences.sequence], len(ends))
    real = np.diff(sequences.offsets) > 0
    returns[ends[real]] = seen[real] > 0
    return returns & (sequences.target >= 0)


def _log_bucket(values: np.ndarray, per_doubling: float) -> np.ndarray:
    return np.minimum(np.log2(1 + values, dtype=np.float32) * per_doubling, FEATURE_BUCKETS - 2).astype(np.int64) + 1


def gap_bucket(seconds: np.ndarray) -> np.ndarray:
    """From 1 up, two for each doubling past five minutes."""
    return _log_bucket(seconds / 300, 2)


def history_features(sequences: Sequences, previous: np.ndarray, count: np.ndarray, visitors: np.ndarray) -> np.ndarray:
    """[T, FEATURES] buckets below FEATURE_BUCKETS. `visitors` is the number of users of each check-in's POI."""
    time, position, coords = sequences.time, sequences.position, sequences.coords
    step = np.diff(coords, axis=0, prepend=coords[:1])
    east = ((step[:, 1] + 180) % 360 - 180) * np.cos(np.radians(coords[:, 0]))
    returns = np.append(0, np.cumsum(previous >= 0))
    return_rate = (returns[1:] - returns[sequences.offsets[sequences.sequence]] + 1) / (position + 3)
    columns = (
        sequences.clock // 3600 % 24,
        np.where(position > 0, gap_bucket(np.abs(np.diff(time, prepend=time[:1]))), 0),
        np.where(position > 0, _log_bucket(np.hypot(step[:, 0], east) * 1112, 1), 0),  # in steps of 100 m
        np.where(previous >= 0, _log_bucket(np.abs(time - time[previous]) / 3600, 1), 0),
        _log_bucket(count, 2),
        _log_bucket(position, 1),
        _log_bucket(np.maximum(visitors - 1, 0), 1),
        (return_rate * 10).astype(np.int64),
    )
    return np.stack(columns, 1)


def match_codes(sequences: Sequences, cell: np.ndarray, query_clock: np.ndarray) -> np.ndarray:
    """[2, MATCHES, T]: the query's and the key's codes of each flag of the return head."""
    poi, earlier = sequences.poi, sequences.earlier
    category = np.where(sequences.category >= 0, sequences.category, -3 - poi)
    cell = cell % 2**31
    before = earlier(poi, 1, -1)
    pair = (before * 1_000_003 + poi) % 2**31
    day, query_day = sequences.clock // 86_400, query_clock // 86_400
    part_of_day = sequences.clock // 10_800 % 8
    flags = (
        (poi, poi),  # is the current POI
        (before, poi),  # is the one before it
        (earlier(poi, 2, -1), poi),
        (category, category),  # is of the current category
        (poi, before),  # followed the current POI
        (poi, earlier(poi, 2, -1)),  # came two after it
        (pair, earlier(pair, 1, -1)),  # followed the last two POIs
        (category, earlier(category, 1, -1)),  # followed the current category
        (cell, earlier(cell, 1, -1)),  # followed a check-in near here
        (part_of_day, earlier(part_of_day, 1, -1)),  # followed a check-in at this time of day
        (query_day % 7, day % 7),  # was on this weekday
        ((query_day + 3) % 7 // 5, (day + 3) % 7 // 5),  # was on a working day too, or a weekend too
    )
    return np.stack([np.stack(side) for side in zip(*flags, strict=True)])
