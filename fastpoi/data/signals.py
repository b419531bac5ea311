"""What can be read off a window of check-ins without learning. Each value uses its own and earlier check-ins alone."""

import numpy as np

from fastpoi.data.sequences import Sequences

WEEK_HOURS = 168
MATCHES = 12
FEATURES, FEATURE_BUCKETS = 8, 32
TIME_SLOTS = 2 * WEEK_HOURS + 24 + FEATURE_BUCKETS


def hour_of_week(clock: np.ndarray) -> np.ndarray:
    """From Monday 00:00; the epoch fell on a Thursday."""
    return (clock // 3600 + 72) % WEEK_HOURS


def time_ids(sequences: Sequences) -> np.ndarray:
    """[T, 1] hours of the week; where the next check-in's time is told, [T, 4] numbers below TIME_SLOTS."""
    columns = [hour_of_week(sequences.clock)]
    if sequences.next_time is not None and sequences.next_clock is not None:
        hour, gap = hour_of_week(sequences.next_clock), gap_bucket(np.abs(sequences.next_time - sequences.time))
        columns += [WEEK_HOURS + hour, 2 * WEEK_HOURS + hour % 24, 2 * WEEK_HOURS + 24 + gap]
    return np.stack(columns, 1)


def _log_bucket(values: np.ndarray, per_doubling: float) -> np.ndarray:
    return np.minimum(np.log2(1 + values, dtype=np.float32) * per_doubling, FEATURE_BUCKETS - 2).astype(np.int64) + 1


def gap_bucket(seconds: np.ndarray) -> np.ndarray:
    """From 1 up, two for each doubling past five minutes."""
    return _log_bucket(seconds / 300, 2)


def history_features(sequences: Sequences, counts: np.ndarray) -> np.ndarray:
    """[T, FEATURES] numbers below FEATURES * FEATURE_BUCKETS. `counts` [P] is each POI's visitors."""
    previous, count = sequences.previous_visits()
    visitors = counts.take(sequences.poi, mode="clip") * (sequences.poi < len(counts))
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
    return np.stack(columns, 1) + FEATURE_BUCKETS * np.arange(FEATURES)


def match_codes(sequences: Sequences, cell: np.ndarray) -> np.ndarray:
    """[2, MATCHES, T]: the query's and the key's codes of each flag of the return head."""
    poi, earlier = sequences.poi, sequences.earlier
    query_clock = sequences.clock if sequences.next_clock is None else sequences.next_clock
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
