"""Sequences of check-ins laid end to end: what every model and head reads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastpoi.data.pairs import find, pair_keys

# Runs within a factor of 1.7 in length are padded together.
_GROUP_LIMITS = np.unique(np.ceil(1.7 ** np.arange(1, 22)).astype(np.int64))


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
    target: np.ndarray  # [T] the next POI in training; -1 where nothing is to be learned
    next_time: np.ndarray | None = None  # [T] of the check-in to be predicted, if the model is told it
    next_clock: np.ndarray | None = None
    asks: np.ndarray | None = None  # [Q] in order: the check-ins to predict after, if not each sequence's last
    here: np.ndarray | None = None  # [B, 2] where each sequence's user is now, if not at their last check-in
    weight: np.ndarray | None = None  # [T] of each target's loss
    length_bound: int = 0  # at least the longest sequence, if batches are to share one shape

    @cached_property
    def sequence(self) -> np.ndarray:
        """[T] the number of each check-in's sequence."""
        return np.repeat(np.arange(len(self.user)), np.diff(self.offsets))

    @cached_property
    def position(self) -> np.ndarray:
        """[T] the number of earlier check-ins in the sequence."""
        return np.arange(len(self.poi)) - self.offsets[self.sequence]

    @property
    def asking(self) -> np.ndarray:
        return self.offsets[1:] - 1 if self.asks is None else self.asks

    @property
    def is_asked_elsewhere(self) -> bool:
        """Whether some check-in asks at another time or place than its own."""
        return self.here is not None or self.next_time is not None

    @property
    def max_length(self) -> int:
        return self.length_bound or int(np.diff(self.offsets).max(initial=0))

    def earlier(self, values: np.ndarray, steps: int, missing: int) -> np.ndarray:
        """`values` [T] of the check-in `steps` back in the same sequence."""
        return np.where(self.position >= steps, values[np.maximum(np.arange(len(values)) - steps, 0)], missing)

    @cached_property
    def _by_poi(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Keys of sequence and POI in order, the check-in of each, and which are first visits."""
        keys = pair_keys(self.sequence, self.poi)
        order = np.argsort(keys, kind="stable")
        return keys[order], order, np.diff(keys[order], prepend=-1) != 0

    def previous_visits(self) -> tuple[np.ndarray, np.ndarray]:
        """For each check-in: the last earlier one at its POI (-1 for none), and how many there were."""
        _, order, first = self._by_poi
        rank = np.arange(len(order))
        previous, count = np.empty_like(rank), np.empty_like(rank)
        previous[order] = np.where(first, -1, order[rank - 1])
        count[order] = rank - np.maximum.accumulate(rank * first)
        return previous, count

    def has_visited(self, checkins: np.ndarray, pois: np.ndarray) -> np.ndarray:
        """Whether each of `pois` is a POI of its sequence up to that one of `checkins`. The two broadcast."""
        keys, order, first = self._by_poi
        found = find(keys[first], pair_keys(self.sequence[checkins], np.maximum(pois, 0)))
        return (pois >= 0) & (found >= 0) & (order[first][found] <= checkins)

    def returning(self) -> np.ndarray:
        """Whether each target is a POI of its sequence so far."""
        return self.has_visited(np.arange(len(self.poi)), self.target)


def owners(offsets: np.ndarray) -> np.ndarray:
    """int32: for each row, the number of the range between `offsets` that holds it."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))


def spread(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the ranges laid end to end, and all their rows."""
    offsets = np.append(0, np.cumsum(stops - starts))
    return offsets, np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)


def length_groups(
    origins: np.ndarray, lengths: np.ndarray, step: int = 1
) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray, np.ndarray]:
    """Runs of check-ins that start at `origins` and move by `step`, in groups of about one length.

    Returns:
        For each group, its check-ins [G, n] padded on the right, and which are real. Then each run's index among all
        the groups' rows, and that of its first step among all their slots.
    """
    number = np.searchsorted(_GROUP_LIMITS, lengths)
    groups, row, slot = [], np.empty_like(origins), np.empty_like(origins)
    rows = slots = 0
    for members in (np.flatnonzero(number == n) for n in np.unique(number)):
        steps, own = np.arange(lengths[members].max()), lengths[members, None]
        index = origins[members, None] + step * np.minimum(steps, own - 1)
        groups.append((index, steps < own))
        row[members], slot[members] = rows + np.arange(len(members)), slots + len(steps) * np.arange(len(members))
        rows, slots = rows + len(members), slots + index.size
    return groups, row, slot
