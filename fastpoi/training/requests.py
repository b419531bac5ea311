"""The histories that recommendations are made from: a run's own users, or fresh check-ins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fastpoi.data.batches import Sequences, pack, spread
from fastpoi.data.cells import clean_id
from fastpoi.data.checkins import Checkins
from fastpoi.data.corpus import Corpus
from fastpoi.data.text import quoted
from fastpoi.errors import InputError


@dataclass(frozen=True)
class Histories:
    """All that is known of B users, in the order of time. A history may be empty."""

    user_ids: pa.Array  # [B]
    user: np.ndarray  # [B] numbers in the run, -1 for a new user
    offsets: np.ndarray  # [B + 1]
    poi: np.ndarray  # [T]; from P up for a POI that the run does not know
    time: np.ndarray
    utc_offset_minutes: np.ndarray
    coords: np.ndarray
    category: np.ndarray

    @property
    def owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.user)), np.diff(self.offsets))

    def _rows(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.poi[rows], self.time[rows], self.utc_offset_minutes[rows], self.coords[rows], self.category[rows]

    def until(self, time: int) -> Histories:
        kept = self.time <= time
        return Histories(self.user_ids, self.user, np.append(0, np.cumsum(kept))[self.offsets], *self._rows(kept))

    def recent(self, users: np.ndarray, context: int) -> Sequences:
        """The last `context` check-ins of `users`, whose histories are not empty."""
        stops = self.offsets[users + 1]
        offsets, rows = spread(np.maximum(self.offsets[users], stops - context), stops)
        return pack(offsets, self.user[users], *self._rows(rows))


class Directory:
    """Finds a run's users, POIs and categories by the ids of the user's own files."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    @cached_property
    def _users(self) -> dict[str, int]:
        return _numbers(self.corpus.user_ids)

    @cached_property
    def _pois(self) -> dict[str, int]:
        return _numbers(self.corpus.poi_ids)

    @cached_property
    def _categories(self) -> dict[str, int]:
        return _numbers(self.corpus.category_names) | _numbers(self.corpus.category_ids)

    def find_users(self, ids: Sequence[Any]) -> np.ndarray:
        cleaned = [own if isinstance(own, str) and own in self._users else clean_id(own) for own in ids]
        for own in cleaned:
            if own not in self._users:
                example = quoted(self.corpus.user_ids[0].as_py())
                raise InputError(
                    f"the run has no user {quoted(own)}; its ids look like {example}. For a new user, pass a history"
                )
        return np.array([self._users[own] for own in cleaned], np.int64)

    def stored(self, users: np.ndarray) -> Histories:
        """The run's own check-ins of `users`, the held-out ones included. User -1 has none."""
        corpus, known = self.corpus, users >= 0
        offsets, rows = spread(corpus.user_offsets[users] * known, corpus.user_offsets[users + 1] * known)
        poi = corpus.poi[rows].astype(np.int64)
        columns = corpus.time[rows], corpus.utc_offset_minutes[rows], corpus.poi_coords[poi], corpus.poi_category[poi]
        return Histories(corpus.user_ids.take(np.maximum(users, 0)), users, offsets, poi, *columns)

    def fresh(self, checkins: Checkins, users: slice) -> Histories:
        """Some users' fresh check-ins, added to what the run knows of them. A row that it already has counts once."""
        corpus, ids = self.corpus, checkins.user_ids[users].cast(pa.large_string())
        ends = checkins.user_offsets[users.start : users.start + len(ids) + 1]
        rows = slice(ends[0], ends[-1])
        named = checkins.poi_ids.take(checkins.poi[rows]).to_pylist()
        poi = np.array([self._pois.get(own, -1) for own in named], np.int64)
        new = poi < 0
        coords = np.where(new[:, None], checkins.coords[rows], corpus.poi_coords[poi])
        if (lost := np.isnan(coords).any(1)).any():
            raise InputError(
                f"the run does not know POI {quoted(named[lost.argmax()])}; give its latitude and longitude"
            )
        listed = zip(checkins.categories.ids, checkins.categories.names, strict=True)
        categories = np.array(
            [self._categories.get(own, self._categories.get(name, -1)) for own, name in listed] + [-1]
        )
        category = np.where(new, categories[checkins.category[rows]], corpus.poi_category[poi])
        poi[new] = corpus.pois + checkins.poi[rows][new]
        added = poi, checkins.time[rows], checkins.utc_offset_minutes[rows], coords, category

        old = self.stored(np.array([self._users.get(own, -1) for own in ids.to_pylist()], np.int64))
        owner = np.append(old.owner, np.repeat(np.arange(len(ids)), np.diff(ends)))
        columns = [np.concatenate(pair) for pair in zip(old._rows(np.arange(len(old.poi))), added, strict=True)]
        alike = np.lexsort((columns[0], columns[1], owner))  # stable, so a stored row comes before its fresh twins
        keys = np.stack([owner, columns[1], columns[0]])[:, alike]
        opens = np.append(True, (keys[:, 1:] != keys[:, :-1]).any(0))[: len(alike)]
        repeats = alike[(alike >= len(old.poi)) & (alike[opens][np.cumsum(opens) - 1] < len(old.poi))]
        order = np.lexsort((columns[1], owner))
        order = order[~np.isin(order, repeats)]
        offsets = np.append(0, np.cumsum(np.bincount(owner[order], minlength=len(ids))))
        return Histories(ids, old.user, offsets, *(column[order] for column in columns))

    def nobody(self) -> Histories:
        """One user with no id and no check-ins."""
        return replace(self.stored(np.array([-1])), user_ids=pa.array([""], pa.large_string()))


def _numbers(ids: pa.Array) -> dict[str, int]:
    return {own: number for number, own in enumerate(ids.to_pylist())}
