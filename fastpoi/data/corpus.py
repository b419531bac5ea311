"""The data of a run: its check-ins, its POIs and its split."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from fastpoi.data.checkins import PARTS, Checkins
from fastpoi.data.histories import HistoryRows, find_histories
from fastpoi.data.pairs import distinct_keys, split_keys
from fastpoi.data.pois import borrow_coords, poi_attributes
from fastpoi.data.protocols import Partition
from fastpoi.data.sequences import owners


@dataclass(frozen=True)
class Corpus:
    """See Checkins and Partition for the fields. What the properties count comes from training rows alone."""

    user_offsets: np.ndarray
    poi: np.ndarray
    time: np.ndarray
    utc_offset_minutes: np.ndarray
    part: np.ndarray
    opens: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    poi_coords: np.ndarray  # float64 [P, 2]
    poi_placed: np.ndarray  # bool [P]; the others' coordinates are borrowed, and are never shown
    poi_category: np.ndarray  # int32 [P], -1 for none
    category_parent: np.ndarray  # int32 [C], -1 for none
    dropped_user: np.ndarray  # see Dropped
    dropped_poi: np.ndarray
    dropped_time: np.ndarray
    dropped_user_ids: pa.Array
    user_ids: pa.Array
    poi_ids: pa.Array
    category_ids: pa.Array
    category_names: pa.Array
    # These two are empty, and are not stored, where there are none.
    poi_names: pa.Array = field(default_factory=lambda: pa.array([], pa.large_string()))
    inherited: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # [N]: learned by the run it started from

    @classmethod
    def build(cls, checkins: Checkins, split: Partition) -> Corpus:
        training = split.part == 0
        coords, category = poi_attributes(checkins, training)
        poi_ids = checkins.poi_ids
        if (unvisited := checkins.unvisited) is not None:  # they are numbered after the others
            coords, category = np.concatenate([coords, unvisited.coords]), np.append(category, unvisited.category)
            poi_ids = pa.concat_arrays([poi_ids, unvisited.ids])
        names = poi_ids[:0] if checkins.names is None else checkins.names_of(poi_ids)
        listed, placed = checkins.categories, ~np.isnan(coords[:, 0])
        if not placed.all():
            coords = borrow_coords(coords, owners(checkins.user_offsets)[training], checkins.poi[training])
        texts = (split.dropped.user_ids, checkins.user_ids, poi_ids, listed.ids, listed.names, names)
        return cls(
            checkins.user_offsets,
            checkins.poi,
            checkins.time,
            checkins.utc_offset_minutes,
            split.part,
            split.opens,
            split.validation,
            split.test,
            coords,
            placed,
            category,
            listed.parent,
            split.dropped.user,
            split.dropped.poi,
            split.dropped.time,
            *(pa.array(text, pa.large_string()) for text in texts),
        )

    def all_training(self) -> Corpus:
        """The same check-ins with nothing held out."""
        return replace(self, part=np.zeros_like(self.part), validation=self.validation[:0], test=self.test[:0])

    @property
    def pois(self) -> int:
        return len(self.poi_coords)

    @property
    def users(self) -> int:
        return len(self.user_offsets) - 1

    @cached_property
    def training_counts(self) -> np.ndarray:
        """[U] each user's training rows."""
        return np.diff(self.user_offsets) - np.bincount(self.user_of(np.flatnonzero(self.part)), minlength=self.users)

    @property
    def train_stop(self) -> np.ndarray:
        """[U] where each user's training rows end, in `training`."""
        return self.user_offsets[:-1] + self.training_counts

    @property
    def training(self) -> Corpus:
        """A corpus in which each user's training rows come first: this one, unless a given split mixes the parts."""
        return self._unmixed or self

    @cached_property
    def _unmixed(self) -> Corpus | None:
        held_out = np.flatnonzero(self.part)
        if (held_out >= self.train_stop[self.user_of(held_out)]).all():
            return None
        rows, offsets = self.part == 0, np.append(0, np.cumsum(self.training_counts))
        columns = {name: getattr(self, name)[rows] for name in ("poi", "time", "utc_offset_minutes", "part")}
        opens = np.diff(np.cumsum(self.opens)[rows], prepend=0) > 0
        return replace(self.all_training(), user_offsets=offsets, opens=opens, **columns)

    def histories(self, targets: np.ndarray, history: str = "all") -> HistoryRows:
        return find_histories(self.user_offsets, self.part, self.opens, targets, history)

    def sizes(self) -> dict[str, dict[str, int]]:
        """What each part holds."""
        found, starts = {}, np.flatnonzero(self.opens)
        for number, (name, targets) in enumerate(zip(PARTS, (None, self.validation, self.test), strict=True)):
            rows = self.part == number
            users = np.count_nonzero(np.logical_or.reduceat(rows, self.user_offsets[:-1]))
            pois = np.count_nonzero(np.bincount(self.poi[rows]))
            counts = users, pois, np.count_nonzero(rows), np.count_nonzero(np.logical_or.reduceat(rows, starts))
            found[name] = dict(zip(("users", "pois", "checkins", "trajectories"), map(int, counts), strict=True))
            found[name] |= {} if targets is None else {"targets": len(targets)}
        return found

    @cached_property
    def poi_counts(self) -> np.ndarray:
        """[P] check-ins."""
        return np.bincount(self.poi[self.part == 0], minlength=self.pois)

    @cached_property
    def poi_users(self) -> np.ndarray:
        """[P] distinct visitors."""
        return np.bincount(self.visits()[1], minlength=self.pois)

    @cached_property
    def poi_visitors(self) -> np.ndarray:
        """[P] distinct visitors in all rows, held-out and dropped ones too. No model reads it."""
        users, pois = owners(self.user_offsets), self.poi
        if len(self.dropped_poi):
            users, pois = np.append(users, self.dropped_user), np.append(pois, self.dropped_poi)
        keys = distinct_keys(users, pois)
        return np.bincount(keys.astype(np.int32), minlength=self.pois)  # the lower halves

    def training_checkins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The users, POIs and times of the training rows."""
        rows = self.part == 0
        return np.repeat(np.arange(self.users, dtype=np.int32), self.training_counts), self.poi[rows], self.time[rows]

    def visits(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct pairs of user and POI."""
        return split_keys(distinct_keys(*self.training_checkins()[:2]))

    def user_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.user_offsets, rows, "right") - 1

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """The rows' POIs, times, UTC offsets in minutes, coordinates and categories."""
        poi = self.poi[rows]
        return poi, self.time[rows], self.utc_offset_minutes[rows], self.poi_coords.take(poi, 0), self.poi_category[poi]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Every field as numbers. A text field becomes its UTF-8 bytes and their offsets."""
        arrays = {}
        for name, value in ((own.name, getattr(self, own.name)) for own in fields(self)):
            if name in ("poi_names", "inherited") and not len(value):
                continue
            if isinstance(value, pa.Array):
                _, ends, text = value.buffers()
                offsets = np.frombuffer(ends, np.int64)[value.offset :][: len(value) + 1]
                arrays[f"{name}.offsets"] = offsets - offsets[0]
                value = np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]]
            arrays[name] = np.ascontiguousarray(value)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Corpus:
        values = {own.name: arrays[own.name] for own in fields(cls) if own.name in arrays}
        for name, text in values.items():
            if (offsets := arrays.get(f"{name}.offsets")) is not None:
                values[name] = pa.LargeStringArray.from_buffers(
                    len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text)
                )
        return cls(**values)
