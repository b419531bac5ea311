"""From histories to a table of recommendations."""

import warnings
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from fastpoi.config import Config
from fastpoi.data.batches import asking_at, windows
from fastpoi.data.geometry import distance_km
from fastpoi.data.pairs import find, pair_keys, split_keys
from fastpoi.data.sequences import Sequences, spread
from fastpoi.data.text import quoted
from fastpoi.errors import InputError
from fastpoi.evaluation.baselines import Popularity
from fastpoi.evaluation.ranking import Ranker
from fastpoi.runs.clocks import Clocks
from fastpoi.runs.filters import Filters, Offers
from fastpoi.runs.requests import Histories

When = tuple[int, bool] | None  # seconds since 1970, and whether they are a reading of the local clock


class Asked(NamedTuple):
    histories: Histories  # up to the time of the request
    users: np.ndarray  # those among them that are not empty
    sequences: Sequences  # the model's input for those


def ask(histories: Histories, config: Config, when: When, clocks: Clocks) -> Asked:
    """Each user's request is on the clock of where they last were."""
    times = offsets = None
    if when is not None:
        (seconds, wall_clock), visits, ends = when, histories.visits, histories.user_offsets
        own = np.flatnonzero(np.diff(ends))
        earlier = visits.time + wall_clock * 60 * visits.utc_offset_minutes.astype(np.int64) <= seconds
        last = ends[own] + np.maximum(np.bincount(visits.owner[earlier], minlength=len(ends))[own] - 1, 0)
        where, times, offsets = (
            (visits.coords[last], visits.utc_offset_minutes[last]),
            *np.zeros((2, len(ends) - 1), np.int64),
        )
        times += seconds
        if wall_clock:
            times[own] -= 60 * clocks.offsets(times[own], True, *where).astype(np.int64)
        offsets[own] = clocks.offsets(times[own], False, *where)
        if late := np.count_nonzero((visits.time > times[visits.owner]) & (visits.fresh_row >= 0)):
            warnings.warn(f"left out {late:,} of the history's rows, which are later than the request", stacklevel=4)
        histories = histories.until(times)
    users = np.flatnonzero(np.diff(histories.user_offsets))
    stops = histories.user_offsets[users + 1]
    starts = np.maximum(histories.user_offsets[users], stops - config.context)
    if config.history == "trajectory":
        opens = np.flatnonzero(np.append(True, np.diff(histories.visits.time) > 3600 * config.trajectory_gap_hours))
        starts = np.maximum(starts, opens[np.searchsorted(opens, stops) - 1])
    told = (None, None) if times is None or offsets is None else (times[users], offsets[users])
    return Asked(histories, users, asking_at(windows(histories, *spread(starts, stops), starts), *told))


class Server:
    """Answers requests with a run's model, and those of users with no history by counting. Threads may share it."""

    def __init__(self, ranker: Ranker) -> None:
        self.ranker, self.corpus, self.offers = ranker, ranker.model.corpus, Offers(ranker.model.corpus)

    def recommend(self, asked: Asked, k: int, filters: Filters, near: np.ndarray | None) -> pd.DataFrame:
        """See Run.recommend."""
        (histories, users, sequences), count = asked, len(asked.histories.user)
        origins, visited = _origins(asked, near, filters.within_km is not None), histories.visited()
        k = min(k, self.corpus.pois + sequences.max_length * (histories.fresh is not None))
        offered, (owner, poi) = self.offers.mask(filters, origins), split_keys(visited)
        listed = np.ones(len(poi), bool)
        if not filters.new_only and any(own is not None for own in filters[2:]):
            categories, coords, _ = self._locate(histories, owner, poi)
            listed = filters.passes(poi, categories, distance_km(origins[owner], coords))

        ids, scores, has_history = np.full((count, k), -1), np.empty((count, k)), np.diff(histories.user_offsets) > 0
        for rows in (users, np.flatnonzero(~has_history)):
            if not len(rows):
                continue
            among = listed & (has_history[owner] == (rows is users))
            own, mask = (
                pair_keys(np.searchsorted(rows, owner[among]), poi[among]),
                offered[rows] if len(offered) > 1 else offered,
            )
            exclude, include = (own, own[:0]) if filters.new_only else (own[:0], own)
            if rows is users:
                sequences = sequences if near is None else replace(sequences, here=origins[users])
                scores[rows], ids[rows] = self.ranker.top(sequences, k, exclude, include, mask)
            else:
                width = min(k, self.corpus.pois)
                scores[rows, :width], ids[rows, :width] = self._count(len(rows), width, exclude, mask, near)

        user, rank = np.nonzero(ids >= 0)
        poi = ids[user, rank]
        category, coords, fresh_rows = self._locate(histories, user, poi)
        poi_ids, categories, names = self._texts(histories, poi, category, fresh_rows)
        columns = {
            "user": _texts_at(histories.user_ids, user),
            "rank": rank + 1,
            "poi": poi_ids,
            "score": scores[user, rank],
            "category": categories,
            "latitude": coords[:, 0],
            "longitude": coords[:, 1],
            "distance_km": distance_km(origins[user], coords),
            "is_return": find(visited, pair_keys(user, poi)) >= 0,
            "source": np.array(["popular" if near is None else "nearby", "model"], object)[
                has_history[user].astype(np.int64)
            ],
        }
        return _frame(columns | ({} if names is None else {"name": names}))

    _popular = cached_property(lambda self: Popularity(self.corpus, by_distance=False))
    _nearby = cached_property(lambda self: Popularity(self.corpus, by_distance=True))
    _category_names = cached_property(lambda self: np.array([*self.corpus.category_names.to_pylist(), ""], object))

    def _count(
        self, rows: int, k: int, exclude: np.ndarray, offered: np.ndarray, near: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best POIs' log-shares and numbers [rows, k] by a baseline."""
        offered = np.repeat(offered, rows // len(offered), 0) if len(exclude) else offered
        offered[split_keys(exclude)] = False
        baseline, anchors = (
            self._popular if near is None else self._nearby,
            np.zeros((rows, 2)) + (0 if near is None else near),
        )
        found = baseline.scan(anchors, k=k, logsumexp=True, offered=torch.from_numpy(offered))
        return (found.scores - found.logsumexp[:, None]).numpy(), found.ids.numpy()

    def _locate(self, histories: Histories, user: np.ndarray, poi: np.ndarray) -> tuple[np.ndarray, ...]:
        """The POIs' categories and own coordinates. One that the run does not know is as its user last gave it, in the
        fresh row that is also returned; others have -1 there."""
        corpus, known, rows = self.corpus, np.minimum(poi, self.corpus.pois - 1), np.full(len(poi), -1)
        category, coords = (
            corpus.poi_category[known],
            np.where(corpus.poi_placed[known, None], corpus.poi_coords[known], np.nan),
        )
        if histories.fresh is not None and (new := poi >= corpus.pois).any():
            latest = histories.visits.select(np.arange(len(histories.visits.poi))[::-1])
            keys, index = np.unique(pair_keys(latest.owner, latest.poi), return_index=True)
            own = latest.select(index[find(keys, pair_keys(user[new], poi[new]))])
            rows[new], category[new], coords[new] = own.fresh_row, own.category, histories.fresh.coords[own.fresh_row]
        return category, coords, rows

    def _texts(
        self, histories: Histories, poi: np.ndarray, category: np.ndarray, fresh_rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The POIs' ids and categories, and their names if the run has any."""
        corpus, known, new = self.corpus, np.minimum(poi, self.corpus.pois - 1), fresh_rows >= 0
        ids, categories = _texts_at(corpus.poi_ids, known), self._category_names[category]
        names = _texts_at(corpus.poi_names, known) if len(corpus.poi_names) else None
        if (fresh := histories.fresh) is not None and new.any():
            ids[new] = own = fresh.poi_ids.take(fresh.poi[fresh_rows[new]]).to_pylist()
            categories[new] = np.array([*fresh.categories.names, ""], object)[fresh.category[fresh_rows[new]]]
            if names is not None:
                names[new] = fresh.names_of(pa.array(own)).to_pylist()
        return ids, categories, names


def _texts_at(texts: pa.Array, index: np.ndarray) -> np.ndarray:
    if len(index) > 30:  # for fewer, Arrow's call takes longer than the loop
        return texts.take(index).to_numpy(zero_copy_only=False)
    return np.array([texts[number].as_py() for number in index.tolist()], object)


@cache
def _header(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def _frame(columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """pd.DataFrame(columns), less the inference of types, which would be a tenth of a request."""
    header = _header(tuple(columns)).view()
    text: Any = header.dtype  # what this version of pandas holds strings in
    arrays = [pd.array(x, text) if x.dtype.kind == "O" and x.dtype != text else x for x in columns.values()]
    return pd.DataFrame._from_arrays(arrays, header, pd.RangeIndex(len(arrays[0])), verify_integrity=False)  # type: ignore[attr-defined]


def _origins(asked: Asked, near: np.ndarray | None, needed: bool) -> np.ndarray:
    """[B, 2] where each user is: `near`, or at their last check-in, or if `needed` at the last that has coordinates."""
    (histories, users, _), visits = asked, asked.histories.visits
    origins = np.full((len(histories.user), 2), np.nan if near is None else near)
    if near is None:
        last = histories.user_offsets[users + 1] - 1
        rows = np.flatnonzero(visits.placed) if needed else last[visits.placed[last]]
        rows = rows[np.diff(visits.owner[rows], append=-1) != 0]
        origins[visits.owner[rows]] = visits.coords[rows]
    if needed and (lost := np.isnan(origins[:, 0])).any():
        user = quoted(histories.user_ids[int(lost.argmax())].as_py())
        raise InputError(f"user {user} has no check-in with coordinates to measure within_km from; pass near")
    return origins
