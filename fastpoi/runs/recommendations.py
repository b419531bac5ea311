"""From histories to a table of recommendations."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fastpoi.config import Config
from fastpoi.data.batches import asking_at, windows
from fastpoi.data.corpus import Corpus
from fastpoi.data.pairs import find, pair_keys, split_keys
from fastpoi.data.pois import distance_km
from fastpoi.data.sequences import Sequences, spread
from fastpoi.evaluation.ranking import Ranker
from fastpoi.runs.clocks import Clocks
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


def recommend(ranker: Ranker, asked: Asked, k: int, new_only: bool, min_visitors: int) -> pd.DataFrame:
    """See Run.recommend."""
    corpus, (histories, users, sequences) = ranker.model.corpus, asked
    visited, has_history = histories.visited(), np.diff(histories.user_offsets) > 0
    k = min(k, corpus.pois + sequences.max_length * (histories.fresh is not None))
    ids, scores = np.full((len(has_history), k), -1), np.empty((len(has_history), k))
    owner, poi = split_keys(visited)
    if len(users):
        own = pair_keys(np.searchsorted(users, owner), poi)[has_history[owner]]
        lists = (own, own[:0]) if new_only else (own[:0], own)
        scores[users], ids[users] = ranker.top(sequences, k, *lists, min_visitors)
    if not has_history.all():
        popular = corpus.most_popular
        popular = popular[corpus.poi_visitors[popular] >= min_visitors] if min_visitors > 1 else popular
        counts = np.maximum(corpus.poi_counts, 0.5)
        for empty in np.flatnonzero(~has_history):
            seen = poi[slice(*np.searchsorted(owner, [empty, empty + 1]))] if new_only else poi[:0]
            best = popular[: k + len(seen)][find(seen, popular[: k + len(seen)]) < 0][:k]
            ids[empty, : len(best)] = best
        scores[~has_history] = np.log(counts[ids[~has_history]] / counts.sum())

    user, rank = np.nonzero(ids >= 0)
    poi, visits, last = ids[user, rank], histories.visits, histories.user_offsets[users + 1] - 1
    poi_ids, categories, coords = _describe(corpus, histories, user, poi)
    here = np.full((len(has_history), 2), np.nan)
    here[users] = np.where(visits.placed[last, None], visits.coords[last], np.nan)
    columns = {
        "user": histories.user_ids.take(user).to_numpy(zero_copy_only=False),
        "rank": rank + 1,
        "poi": poi_ids,
        "score": scores[user, rank],
        "category": categories,
        "latitude": coords[:, 0],
        "longitude": coords[:, 1],
        "distance_km": distance_km(here[user], coords),
        "is_return": find(visited, pair_keys(user, poi)) >= 0,
        "source": np.array(["popular", "model"], object)[has_history[user].astype(np.int64)],
    }
    return pd.DataFrame(columns, copy=False)


def _describe(corpus: Corpus, histories: Histories, user: np.ndarray, poi: np.ndarray) -> tuple[np.ndarray, ...]:
    """The POIs' ids, categories and coordinates. One that the run does not know is as its user last gave it."""
    known = np.minimum(poi, corpus.pois - 1)
    ids, category = corpus.poi_ids.take(known).to_numpy(zero_copy_only=False), corpus.poi_category[known]
    names = (
        corpus.category_names.take(pa.array(category, mask=category < 0)).fill_null("").to_numpy(zero_copy_only=False)
    )
    coords = np.where(corpus.poi_placed[known, None], corpus.poi_coords[known], np.nan)
    if (fresh := histories.fresh) is not None and (new := poi >= corpus.pois).any():
        latest = histories.visits.select(np.arange(len(histories.visits.poi))[::-1])
        keys, index = np.unique(pair_keys(latest.owner, latest.poi), return_index=True)
        rows = latest.fresh_row[index[find(keys, pair_keys(user[new], poi[new]))]]
        ids[new] = fresh.poi_ids.take(fresh.poi[rows]).to_pylist()
        names[new], coords[new] = (
            np.array([*fresh.categories.names, ""], object)[fresh.category[rows]],
            fresh.coords[rows],
        )
    return ids, names, coords
