"""Histories cut into windows, and windows packed end to end into batches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastpoi.data.corpus import Corpus


@dataclass(frozen=True)
class Sequences:
    """B sequences of T check-ins in all, with no padding."""

    offsets: np.ndarray  # int64 [B + 1]
    user: np.ndarray  # [B], -1 for a new user
    poi: np.ndarray  # int64 [T]; a POI that the model does not know has a number from P up
    time: np.ndarray  # [T] Unix seconds
    clock: np.ndarray  # [T] the same on the local clock
    coords: np.ndarray  # [T, 2]
    category: np.ndarray  # [T], -1 for none
    next_time: np.ndarray  # [T] of the check-in to be predicted; read only under target_time
    next_clock: np.ndarray
    target: np.ndarray  # [T] its POI in training; -1 where nothing is to be learned

    @cached_property
    def sequence(self) -> np.ndarray:
        """[T] the number of each check-in's sequence."""
        return np.repeat(np.arange(len(self.user)), np.diff(self.offsets))

    @cached_property
    def position(self) -> np.ndarray:
        """[T] each check-in's place in its sequence."""
        return np.arange(len(self.poi)) - self.offsets[self.sequence]

    def earlier(self, values: np.ndarray, steps: int, missing: int) -> np.ndarray:
        """`values` [T] of the check-in `steps` back in the same sequence."""
        return np.where(self.position >= steps, values[np.maximum(np.arange(len(values)) - steps, 0)], missing)

    def asking_at(self, time: np.ndarray | int, clock: np.ndarray | int) -> Sequences:
        """With the time of the check-in that is to follow each sequence."""
        next_time, next_clock = self.next_time.copy(), self.next_clock.copy()
        next_time[self.offsets[1:] - 1], next_clock[self.offsets[1:] - 1] = time, clock
        return replace(self, next_time=next_time, next_clock=next_clock)


def spread(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the ranges laid end to end, and all their rows."""
    offsets = np.append(0, np.cumsum(stops - starts))
    return offsets, np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)


def pack(
    offsets: np.ndarray,
    user: np.ndarray,
    poi: np.ndarray,
    time: np.ndarray,
    utc_offset_minutes: np.ndarray,
    coords: np.ndarray,
    category: np.ndarray,
) -> Sequences:
    """Sequences with no targets, that know nothing of what follows their ends."""
    next_time = np.append(time[1:], 0)
    ends = offsets[1:][np.diff(offsets) > 0] - 1
    next_time[ends] = time[ends]
    # The next check-in's own offset would give away its place, so its clock is read where the user is now.
    shift = 60 * utc_offset_minutes.astype(np.int64)
    none = np.full(len(poi), -1)
    return Sequences(
        offsets, user, poi.astype(np.int64), time, time + shift, coords, category, next_time, next_time + shift, none
    )


def histories(corpus: Corpus, starts: np.ndarray, stops: np.ndarray) -> Sequences:
    """The rows starts[b]:stops[b], each range within one user."""
    offsets, rows = spread(starts, stops)
    poi = corpus.poi[rows]
    times = corpus.time[rows], corpus.utc_offset_minutes[rows]
    return pack(offsets, corpus.user_of(starts), poi, *times, corpus.poi_coords.take(poi, 0), corpus.poi_category[poi])


def before(corpus: Corpus, targets: np.ndarray, context: int) -> Sequences:
    """The last `context` check-ins before each target row. Of the target they hold only the time."""
    starts = np.maximum(corpus.user_offsets[corpus.user_of(targets)], targets - context)
    time = corpus.time[targets]
    return histories(corpus, starts, targets).asking_at(
        time, time + 60 * corpus.utc_offset_minutes[targets - 1].astype(np.int64)
    )


def training_windows(corpus: Corpus, starts: np.ndarray, stops: np.ndarray, filler: int = 0) -> Sequences:
    """Windows in which each check-in's target is the next row. The last `filler` windows get no targets."""
    made = histories(corpus, starts, stops)
    following = spread(starts, stops)[1] + 1
    target, next_time = corpus.poi[following].astype(np.int64), corpus.time[following]
    target[made.offsets[len(starts) - filler] :] = -1
    return replace(made, target=target, next_time=next_time, next_clock=next_time + made.clock - made.time)


def bucket(size: int) -> int:
    """The next power of two, and at least 64."""
    return max(64, 1 << (size - 1).bit_length())


class Epoch:
    """Every training target once, in shuffled batches of about `batch_checkins`.

    A history longer than `context` is cut at places that differ from epoch to epoch.
    """

    def __init__(
        self, corpus: Corpus, context: int, batch_checkins: int, last_window_only: bool, random: np.random.Generator
    ) -> None:
        first, stop = corpus.user_offsets[:-1], corpus.train_stop - 1
        first, stop = first[stop > first], stop[stop > first]
        if last_window_only:
            first = np.maximum(first, stop - context)
        windows = -((first - stop) // context)
        origin = first - random.integers(0, windows * context - (stop - first) + 1)
        offsets, number = spread(np.zeros_like(windows), windows)
        order = random.permutation(offsets[-1])
        user = np.repeat(np.arange(len(windows)), windows)[order]
        starts = origin[user] + number[order] * context
        self.starts, self.stops = np.maximum(starts, first[user]), np.minimum(starts + context, stop[user])
        self.ends = np.append(0, np.cumsum(self.stops - self.starts))
        self.corpus = corpus
        # Batches share the check-ins evenly, so that no small last one gets a whole step.
        self.most_checkins = batch_checkins + context
        batches = -(-self.ends[-1] // batch_checkins)
        self.cuts = np.unique(np.searchsorted(self.ends, np.arange(batches + 1) * self.ends[-1] // max(batches, 1)))

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def checkins(self, first: int, stop: int) -> int:
        """The number of targets in batches first:stop."""
        return int(self.ends[self.cuts[min(stop, len(self))]] - self.ends[self.cuts[min(first, len(self))]])

    def batch(self, number: int, fixed_sizes: bool = False) -> Sequences:
        """With `fixed_sizes`, filler windows bring the check-ins to one count, and the sequences to a bucket."""
        chosen = slice(self.cuts[number], self.cuts[number + 1])
        starts, stops = self.starts[chosen], self.stops[chosen]
        if not fixed_sizes:
            return training_windows(self.corpus, starts, stops)
        longest = np.argmax(stops - starts)
        length, missing = stops[longest] - starts[longest], self.most_checkins - self.checkins(number, number + 1)
        filler = bucket(len(starts) - int(-missing // length)) - len(starts)
        lengths = np.clip(missing - length * np.arange(filler), 0, length)
        starts = np.append(starts, np.full(filler, starts[longest]))
        return training_windows(self.corpus, starts, np.append(stops, starts[longest] + lengths), filler)


def renumber(size: int, *ids: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct values of `ids` with 0 first, and each array as places in them. No work grows with `size`."""
    flat = np.concatenate([np.zeros(1, np.int64), *(part.ravel() for part in ids)])
    place = np.empty(size, np.int32)  # only the entries that are written are read
    order = np.arange(len(flat), dtype=np.int32)
    place[flat] = order
    distinct = np.sort(flat[place[flat] == order])
    place[distinct] = order[: len(distinct)]
    return distinct, [place[part].astype(np.int64) for part in ids]


def pad_to_bucket(values: np.ndarray) -> np.ndarray:
    """With zeros after the last row, so that a compiled step sees few shapes."""
    return np.pad(values, [(0, bucket(len(values)) - len(values))] + [(0, 0)] * (values.ndim - 1))
