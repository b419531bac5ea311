"""The histories that recommendations are made from: a run's own users, or fresh check-ins."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpoi.data.checkins import Checkins
from fastpoi.data.corpus import Corpus
from fastpoi.data.geometry import distance_km
from fastpoi.data.pairs import distinct_keys, pair_keys
from fastpoi.data.pois import APART_KM, namesake_error, nearest_placed
from fastpoi.data.read.arrange import use_local_zones
from fastpoi.data.read.cells import clean_id, id_text
from fastpoi.data.read.rows import Rows
from fastpoi.data.read.times import PLACES
from fastpoi.data.sequences import spread
from fastpoi.data.text import quoted
from fastpoi.errors import InputError
from fastpoi.runs.clocks import Clocks


class Visits(NamedTuple):
    """Check-ins by owner and time."""

    owner: np.ndarray  # [T] index into the request's users
    poi: np.ndarray  # from P up for a POI that the run does not know
    time: np.ndarray
    utc_offset_minutes: np.ndarray
    coords: np.ndarray
    category: np.ndarray
    placed: np.ndarray  # whether the coordinates are the POI's own
    fresh_row: np.ndarray  # its row among the fresh check-ins; -1 for a stored one

    def select(self, rows: np.ndarray) -> Visits:
        return Visits(*(column[rows] for column in self))


@dataclass(frozen=True)
class Histories:
    """All that is known of B users. A history may be empty."""

    user_ids: pa.Array  # [B]
    user: np.ndarray  # [B] numbers in the run, -1 for a new user
    visits: Visits
    dropped: tuple[np.ndarray, np.ndarray, np.ndarray]  # owner, POI and time of what a filter dropped
    fresh: Checkins | None = None

    @cached_property
    def user_offsets(self) -> np.ndarray:
        return np.searchsorted(self.visits.owner, np.arange(len(self.user) + 1))

    def user_of(self, rows: np.ndarray) -> np.ndarray:
        return self.user[self.visits.owner[rows]]

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(column[rows] for column in self.visits[1:6])

    def visited(self) -> np.ndarray:
        """Keys of owner and POI."""
        owner, poi, _ = self.dropped
        return distinct_keys(np.append(self.visits.owner, owner), np.append(self.visits.poi, poi))

    def until(self, times: np.ndarray) -> Histories:
        """Without what comes after each user's time."""
        owner, poi, time = self.dropped
        earlier, visits = time <= times[owner], self.visits.select(self.visits.time <= times[self.visits.owner])
        return replace(self, visits=visits, dropped=(owner[earlier], poi[earlier], time[earlier]))


class Directory:
    """Finds a run's users, POIs and categories by the ids of the user's own files."""

    def __init__(self, corpus: Corpus, clocks: Clocks, parent_names: list[str]) -> None:
        self.corpus, self.clocks, self.parent_names = corpus, clocks, parent_names

    @cached_property
    def _users(self) -> dict[str, int]:
        """Those that a filter dropped have numbers from U up."""
        return _numbers(pa.concat_arrays([self.corpus.user_ids, self.corpus.dropped_user_ids]))

    @cached_property
    def _pois(self) -> dict[str, int]:
        return _numbers(self.corpus.poi_ids)

    @cached_property
    def _categories(self) -> dict[str, int]:
        return _numbers(self.corpus.category_names) | _numbers(self.corpus.category_ids)

    def find_users(self, users: Any) -> np.ndarray:
        """The numbers of one id, or of any collection of them."""
        users = users.item() if isinstance(users, np.ndarray) and not users.ndim else users
        many, numbers = isinstance(users, Iterable) and not isinstance(users, str | bytes), []
        for given in users if many else [users]:
            own = (
                str(given)
                if isinstance(given, str | int | np.integer) and str(given) in self._users
                else clean_id(given)
            )
            if own not in self._users:
                example = quoted(self.corpus.user_ids[0].as_py())
                raise InputError(
                    f"the run has no user {quoted(own)}; its ids look like {example}. For a new user, pass a history"
                )
            if self._users[own] >= self.corpus.users:
                raise InputError(f"the run has no user {quoted(own)}, whom a filter dropped; pass their history")
            numbers.append(self._users[own])
        return np.array(numbers, np.int64)

    def find_pois(self, name: str, given: Any, fresh: Checkins | None) -> np.ndarray:
        """The numbers of the POIs of the argument `name`, which may also be those of the `fresh` check-ins."""
        known, numbers = self._pois, []
        added = {} if fresh is None else {own: self.corpus.pois + i for i, own in enumerate(fresh.poi_ids.to_pylist())}
        for own in _listed(name, given, lambda text: text in known or text in added):
            if (number := known.get(own, added.get(own))) is None:
                example = quoted(self.corpus.poi_ids[0].as_py())
                raise InputError(
                    f"{name} has {quoted(own)}, which is not a POI of the run; its ids look like {example}"
                )
            numbers.append(number)
        return np.array(numbers, np.int64)

    @cached_property
    def _kinds(self) -> dict[str, list[int]]:
        """The categories that an id, a name or a parent's name stands for, without its letter case."""
        corpus, found = self.corpus, defaultdict(list)
        parents = [
            self.parent_names[own] if 0 <= own < len(self.parent_names) else "" for own in corpus.category_parent
        ]
        for names in (corpus.category_ids.to_pylist(), corpus.category_names.to_pylist(), parents):
            for number, name in enumerate(names):
                found[name.casefold()].append(number)
        return {name: numbers for name, numbers in found.items() if name}

    def find_categories(self, given: Any) -> tuple[int, ...]:
        names = _listed("categories", given, lambda text: text.casefold() in self._kinds)
        for name in (name for name in names if name.casefold() not in self._kinds):
            close = difflib.get_close_matches(name.casefold(), self._kinds, 3) or list(self._kinds)[-3:]
            hint = f"it has {', '.join(map(quoted, close))}" if close else "it has none"
            raise InputError(f"the run has no category {quoted(name)}; {hint}")
        return tuple(sorted({number for name in names for number in self._kinds[name.casefold()]}))

    def stored(self, users: np.ndarray, ids: pa.Array | None = None) -> Histories:
        """The run's own check-ins of `users`, the held-out ones included. User -1 has none."""
        corpus, everyone = self.corpus, np.arange(len(users))
        offsets, lost = spread(*(np.searchsorted(corpus.dropped_user, users, side) for side in ("left", "right")))  # type: ignore[call-overload]
        dropped = np.repeat(everyone, np.diff(offsets)), corpus.dropped_poi[lost], corpus.dropped_time[lost]
        users = np.where(users < corpus.users, users, -1)
        offsets, rows = spread(corpus.user_offsets[users] * (users >= 0), corpus.user_offsets[users + 1])
        poi, *columns = corpus.take(rows)
        owner, none = np.repeat(everyone, np.diff(offsets)), np.full(len(rows), -1)
        visits = Visits._make([owner, poi.astype(np.int64), *columns, corpus.poi_placed[poi], none])
        if ids is None:
            ids = corpus.user_ids.slice(users[0], 1) if len(users) == 1 else corpus.user_ids.take(users)
        return Histories(ids, users, visits, dropped)

    def nobody(self) -> Histories:
        """One user with no id and no check-ins."""
        return self.stored(np.array([-1]), pa.array([""], pa.large_string()))

    def settle(self, rows: Rows) -> None:
        """Give their UTC offsets to fresh rows that have none of their own."""
        unsettled = rows.moments.source < PLACES
        if not unsettled.any():
            return
        user, poi = (rows.labels[role] for role in ("user", "poi"))
        if self.clocks.follow_places:
            known = _look_up(self._pois, poi.values)[poi.codes]
            borrowed = (known >= 0) & np.isnan(rows.coords[:, 0])
            use_local_zones(rows, np.where(borrowed[:, None], self.corpus.poi_coords[known], rows.coords))
            unsettled = rows.moments.source < PLACES
        numbers = _look_up(self._users, user.values)
        last = self.clocks.last_offsets(np.where(numbers < self.corpus.users, numbers, -1))
        rows.moments.offset_minutes[unsettled] = last[user.codes[unsettled]]

    def number(self, checkins: Checkins) -> tuple[np.ndarray, np.ndarray]:
        """The run's numbers of the POIs and the categories of fresh check-ins, with one more -1 for no category."""
        corpus, poi = self.corpus, _look_up(self._pois, checkins.poi_ids)
        own = poi[checkins.poi]
        km = np.where((own >= 0) & corpus.poi_placed[own], distance_km(checkins.coords, corpus.poi_coords[own]), np.nan)
        far, near = (np.bincount(checkins.poi[rows], minlength=len(poi)) for rows in (km > APART_KM, km <= APART_KM))
        if (elsewhere := (far > 1) & (far > near)).any():
            raise namesake_error(
                checkins.poi_ids[elsewhere.argmax()].as_py(), np.nanmax(km[checkins.poi == elsewhere.argmax()])
            )
        listed = zip(checkins.categories.ids, checkins.categories.names, strict=True)
        categories = [self._categories.get(own, self._categories.get(name, -1)) for own, name in listed]
        return np.where(poi >= 0, poi, corpus.pois + np.arange(len(poi))), np.array([*categories, -1])

    def fresh(self, checkins: Checkins, numbers: tuple[np.ndarray, np.ndarray], users: slice) -> Histories:
        """Some users' fresh check-ins, added to what the run knows of them. A row that it already has counts once."""
        corpus, ids = self.corpus, checkins.user_ids[users].cast(pa.large_string())
        ends = checkins.user_offsets[users.start : users.start + len(ids) + 1]
        rows, old = np.arange(ends[0], ends[-1]), self.stored(_look_up(self._users, ids), ids)
        poi = numbers[0][checkins.poi[rows]]
        new, known = poi >= corpus.pois, np.minimum(poi, corpus.pois - 1)
        coords = np.where(new[:, None], checkins.coords[rows], corpus.poi_coords[known])
        category = np.where(new, numbers[1][checkins.category[rows]], corpus.poi_category[known])
        placed = np.where(new, ~np.isnan(coords[:, 0]), corpus.poi_placed[known])
        owner = np.repeat(np.arange(len(ids)), np.diff(ends))
        added = owner, poi, checkins.time[rows], checkins.utc_offset_minutes[rows], coords, category, placed, rows

        both = Visits(*map(np.concatenate, zip(old.visits, added, strict=True)))
        both = both.select(np.lexsort((both.time, both.owner)))  # stable, so a stored row comes before its fresh twin
        moment = np.cumsum((np.diff(both.time, prepend=0) != 0) | (np.diff(both.owner, prepend=-1) != 0))
        kept = both.fresh_row < 0
        kept[np.unique(pair_keys(moment, both.poi), return_index=True)[1]] = True
        both = both.select(kept)
        # A model that was trained on time alone has all its POIs at one spot.
        usable = ~np.isnan(both.coords[:, 0]) & ((both.poi < corpus.pois) | corpus.poi_placed.any())
        if not usable.all():
            lender = nearest_placed(both.owner, usable)
            usual = corpus.poi_coords[corpus.poi_counts.argmax()]
            both = both._replace(
                coords=np.where(lender[:, None] >= 0, both.coords[lender], usual), placed=both.placed & usable
            )
        return replace(old, visits=both, fresh=checkins)


def _listed(name: str, given: Any, is_known: Callable[[str], bool]) -> list[str]:
    """One id or a collection of them, as the run spells them. A text that it does not know is split at its commas."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(given, Mapping) or getattr(given, "ndim", 1) > 1:
        raise InputError(f"{name} is a {type(given).__name__}; pass a list, which holds for every user")
    found = []
    for own in given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]:
        text = str(own) if isinstance(own, str | int | np.integer) and is_known(str(own)) else clean_id(own)
        parts = [text] if is_known(text) else [part.strip() for part in text.split(",")]
        found += [part if is_known(part) else clean_id(part) for part in parts]
    return found


def _numbers(ids: pa.Array) -> dict[str, int]:
    """By the stored spelling, and by today's reader's, which a run of format 1 may not have."""
    cleaned = id_text(ids)
    spellings = [ids] if cleaned.equals(ids.cast(pa.string())) else [cleaned, ids]
    return {own: number for spelled in spellings for number, own in enumerate(spelled.to_pylist())}


def _look_up(numbers: dict[str, int], ids: pa.Array) -> np.ndarray:
    return np.array([numbers.get(own, -1) for own in ids.to_pylist()], np.int64)
