"""Histories cut into windows, for training, evaluation and serving alike."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from fastpoi.data.corpus import Corpus
from fastpoi.data.histories import HistoryRows
from fastpoi.data.sequences import Sequences, spread


class Timeline(Protocol):
    """Check-ins by user and time: a Corpus, or the histories of a request."""

    def user_of(self, rows: np.ndarray) -> np.ndarray:
        """The run's number of each row's user."""

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """The rows' POIs, times, UTC offsets in minutes, coordinates and categories."""


def windows(timeline: Timeline, offsets: np.ndarray, rows: np.ndarray, starts: np.ndarray) -> Sequences:
    """Sequences of the `rows` between `offsets`, with no targets. `starts` has a row of each one's user."""
    poi, time, minutes, coords, category = timeline.take(rows)
    clock, none = time + 60 * minutes.astype(np.int64), np.full(len(poi), -1)
    return Sequences(offsets, timeline.user_of(starts), poi.astype(np.int64), time, clock, coords, category, none)


def asking_at(sequences: Sequences, time: np.ndarray | None, utc_offset_minutes: np.ndarray | None = None) -> Sequences:
    """Tell the `time` of the check-in that follows each sequence, if it is given.

    That check-in's own offset would give away where it is, so by default its clock is that of the last.
    """
    if time is None:
        return sequences
    last, next_time, shift = sequences.offsets[1:] - 1, np.roll(sequences.time, -1), sequences.clock - sequences.time
    next_time[last] = time
    if utc_offset_minutes is not None:
        shift[last] = 60 * utc_offset_minutes.astype(np.int64)
    return replace(sequences, next_time=next_time, next_clock=next_time + shift)


def before(corpus: Corpus, histories: HistoryRows, target_time: bool = False) -> Sequences:
    """What is asked for each target. Neighbours whose histories start alike share a sequence."""
    ends = np.append(histories.starts_anew()[1:], True)
    longest = histories.select(ends)
    made = windows(corpus, *longest.rows(), longest.target)
    made = replace(made, asks=made.offsets[np.cumsum(ends) - ends] + histories.lengths - 1)
    return asking_at(made, corpus.time[longest.target] if target_time else None)


def training_windows(corpus: Corpus, starts: np.ndarray, stops: np.ndarray, target_time: bool = False) -> Sequences:
    """Windows in which each check-in's target is the next row."""
    offsets, rows = spread(starts, stops)
    made, following = windows(corpus, offsets, rows, starts), rows + 1
    made = replace(made, target=corpus.poi[following].astype(np.int64))
    if not target_time:
        return made
    return replace(made, next_time=corpus.time[following], next_clock=corpus.time[following] + made.clock - made.time)


def training_spans(corpus: Corpus, history: str) -> tuple[np.ndarray, np.ndarray]:
    """The ranges of `corpus.training`'s rows that have a target: one for each user, or for each trajectory."""
    corpus = corpus.training
    first, stop = corpus.user_offsets[:-1], corpus.train_stop - 1
    if history == "trajectory":
        first = np.flatnonzero(corpus.opens)
        stop = np.minimum(np.append(first[1:], len(corpus.opens)) - 1, stop[corpus.user_of(first)])
    return first[stop > first], stop[stop > first]


class Shape(NamedTuple):
    """Sizes that no batch of any epoch exceeds."""

    checkins: int
    sequences: int
    length: int


class Epoch:
    """Every training target once, in shuffled batches of about `batch_checkins`.

    A history longer than `context` is cut at points that differ from epoch to epoch. With `balance`, a target's
    weight is the product of its user's rows and of those that follow it, to that negative power. A request comes after
    one user's last check-in, so a long history, and the start of any, say less about it.
    """

    def __init__(
        self,
        corpus: Corpus,
        context: int,
        batch_checkins: int,
        last_window_only: bool,
        random: np.random.Generator,
        history: str = "all",
        balance: float = 0.0,
    ) -> None:
        corpus = corpus.training
        first, stop = training_spans(corpus, history)
        if last_window_only:
            first = np.maximum(first, stop - context)
        counts = -((first - stop) // context)
        origin = first - random.integers(0, counts * context - (stop - first) + 1)
        offsets, number = spread(np.zeros_like(counts), counts)
        order = random.permutation(offsets[-1])
        user = np.repeat(np.arange(len(counts)), counts)[order]
        starts = origin[user] + number[order] * context
        self.starts, self.stops = np.maximum(starts, first[user]), np.minimum(starts + context, stop[user])
        self.ends = np.append(0, np.cumsum(self.stops - self.starts))
        self.corpus, self._filler_start = corpus, first[np.argmax(stop - first)] if len(first) else 0
        batch_checkins = batch_checkins or int(np.clip(self.ends[-1] // 64, 1024, 4096))
        self.balance, self._mean_weight = balance, 1.0
        if balance and len(self.starts):
            users = corpus.user_of(self.starts)
            left, n = corpus.train_stop[users], corpus.training_counts[users]
            sums = np.cumsum(_by_rows_left(np.arange(n.max() + 1), balance))
            own = (sums[left - self.starts] - sums[left - self.stops]) * _by_history(n, balance)
            self._mean_weight = own.sum() / self.ends[-1]
        self.shape = _shape(stop - first, context, batch_checkins)
        # Batches share the check-ins evenly, so that no small last one gets a whole step.
        batches = -(-self.ends[-1] // batch_checkins)
        self.cuts = np.unique(np.searchsorted(self.ends, np.arange(batches + 1) * self.ends[-1] // max(batches, 1)))

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def checkins(self, first: int, stop: int) -> int:
        """The number of targets in batches first:stop."""
        return int(self.ends[self.cuts[min(stop, len(self))]] - self.ends[self.cuts[min(first, len(self))]])

    def batch(self, number: int, target_time: bool = False, padded: bool = False) -> Sequences:
        """If `padded`, windows with no targets bring it to `shape`."""
        chosen, real = slice(self.cuts[number], self.cuts[number + 1]), self.checkins(number, number + 1)
        starts, stops = self.starts[chosen], self.stops[chosen]
        if not padded:
            return self._windows(starts, stops, target_time)
        checkins, sequences, length = self.shape
        lengths = np.clip(checkins - real - length * np.arange(sequences - len(starts)), 0, length)
        filler = np.full(len(lengths), self._filler_start)
        made = self._windows(np.append(starts, filler), np.append(stops, filler + lengths), target_time)
        made.target[real:] = -1
        return replace(made, length_bound=length)

    def _windows(self, starts: np.ndarray, stops: np.ndarray, target_time: bool) -> Sequences:
        corpus, made = self.corpus, training_windows(self.corpus, starts, stops, target_time)
        if not self.balance:
            return made
        counts = corpus.training_counts[made.user]
        left = (corpus.user_offsets[made.user] + counts - starts)[made.sequence] - made.position
        by_user = _by_history(counts, self.balance) / self._mean_weight
        return replace(made, weight=(by_user[made.sequence] * _by_rows_left(left, self.balance)).astype(np.float32))


def _by_history(rows: np.ndarray, balance: float) -> np.ndarray:
    return np.maximum(rows, 8.0) ** -balance


def _by_rows_left(rows: np.ndarray, balance: float) -> np.ndarray:
    return (rows + 2.0) ** -balance


def _shape(histories: np.ndarray, context: int, batch_checkins: int) -> Shape:
    length = int(min(context, histories.max(initial=1)))
    checkins = int(min(batch_checkins + length, histories.sum()))
    # A short history is one window. A long one may start and end with a window of one check-in; the rest are full.
    short = np.append(np.ones(2 * np.count_nonzero(histories > context), np.int64), histories[histories <= context])
    most_short = int(np.searchsorted(np.cumsum(np.sort(short)), checkins, "right"))
    return Shape(checkins, most_short + -(-checkins // length), length)
