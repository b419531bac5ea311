"""Which rows a target's prediction may read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastpoi.data.sequences import spread


class HistoryRows(NamedTuple):
    """For each target: a range of `earlier_rows`, and then the rows from `start` up to the target."""

    earlier_rows: np.ndarray
    earlier_start: np.ndarray
    earlier_stop: np.ndarray
    start: np.ndarray
    target: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.earlier_stop - self.earlier_start + self.target - self.start

    @property
    def last(self) -> np.ndarray:
        """The last row of each history."""
        last, empty = self.target - 1, self.target == self.start
        last[empty] = self.earlier_rows[self.earlier_stop[empty] - 1]
        return last

    def select(self, index: np.ndarray | slice) -> HistoryRows:
        return HistoryRows(self.earlier_rows, *(column[index] for column in self[1:]))

    def recent(self, context: int, stride: int = 1) -> HistoryRows:
        """At most `context` rows of each. The number that is cut off is a multiple of `stride`."""
        cut = -(np.minimum(context - self.lengths, 0) // stride) * stride
        first = np.minimum(cut, self.earlier_stop - self.earlier_start)
        return self._replace(earlier_start=self.earlier_start + first, start=self.start + cut - first)

    def starts_anew(self) -> np.ndarray:
        """Where a history is not its predecessor's with more rows after it."""
        alike = np.logical_and.reduce([np.diff(column) == 0 for column in self[1:4]]) & (np.diff(self.target) > 0)
        return np.append(True, ~alike)

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets of the histories laid end to end, and all their rows."""
        if not len(self.earlier_rows):
            return spread(self.start, self.target)
        starts, stops = (
            np.stack(pair, 1).ravel() for pair in ((self.earlier_start, self.start), (self.earlier_stop, self.target))
        )
        offsets, rows = spread(starts, stops)
        earlier = np.repeat(np.arange(len(starts)) % 2 == 0, stops - starts)
        rows[earlier] = self.earlier_rows[rows[earlier]]
        return offsets[::2], rows


def find_histories(
    user_offsets: np.ndarray, part: np.ndarray, opens: np.ndarray, targets: np.ndarray, history: str = "all"
) -> HistoryRows:
    """A user's earlier rows: "all", those of the target's "trajectory", or those and the "training" rows before it."""
    first, none = user_offsets[np.searchsorted(user_offsets, targets, "right") - 1], np.zeros_like(targets)
    if history == "all":
        return HistoryRows(none[:0], none, none, first, targets)
    starts = np.flatnonzero(opens)
    start = starts[np.searchsorted(starts, targets, "right") - 1]
    if history == "trajectory":
        return HistoryRows(none[:0], none, none, start, targets)
    training = np.flatnonzero(part == 0)
    return HistoryRows(training, np.searchsorted(training, first), np.searchsorted(training, start), start, targets)
