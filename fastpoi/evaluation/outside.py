"""Ranks for a model that is not ours: from its scoring function, or from its top-k lists."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from fastpoi.data.corpus import Corpus
from fastpoi.data.histories import HistoryRows
from fastpoi.data.pairs import find, pair_keys, ragged, split_keys
from fastpoi.data.read.cells import id_text
from fastpoi.data.read.columns import listed
from fastpoi.data.sequences import spread
from fastpoi.errors import InputError
from fastpoi.evaluation.ranking import Ranked
from fastpoi.evaluation.visits import Visits
from fastpoi.ops.trajectory import Trajectory


class PaddedBatch(NamedTuple):
    """B histories, padded on the right. `trajectory.mask` marks the real slots."""

    users: Tensor  # [B]
    pois: Tensor  # [B, n], 0 at padding
    trajectory: Trajectory
    targets: Tensor | None  # [B, n] the next POIs, -1 at padding; None in a batch for scoring
    lengths: Tensor  # [B]
    utc_offset_minutes: Tensor  # [B, n]
    index: Tensor | None  # type: ignore[assignment]  # [B] for scoring: each row's target in `Split.targets`


def padded_batch(corpus: Corpus, offsets: np.ndarray, rows: np.ndarray, index: np.ndarray | None = None) -> PaddedBatch:
    """For scoring the targets numbered `index`; without it, for training."""
    lengths, (poi, time, minutes, coords, _) = torch.from_numpy(np.diff(offsets)), corpus.take(rows)
    mask = torch.arange(int(lengths.max())) < lengths[:, None]

    def pad(values: np.ndarray, padding: int = 0) -> Tensor:
        own = torch.from_numpy(values if values.dtype.kind == "f" else values.astype(np.int64))
        return own.new_full((*mask.shape, *own.shape[1:]), padding).index_put_((mask,), own)

    trajectory = Trajectory(pad(time), pad(coords) if corpus.poi_placed.any() else None, mask)
    targets, numbers = (pad(corpus.poi[rows + 1], -1), None) if index is None else (None, torch.from_numpy(index))
    users = torch.from_numpy(corpus.user_of(rows[offsets[:-1]]))
    return PaddedBatch(users, pad(poi), trajectory, targets, lengths, pad(minutes), numbers)


def scoring_batches(corpus: Corpus, histories: HistoryRows, batch_size: int) -> Iterator[PaddedBatch]:
    """No batch has two targets of one user, since the later one's history holds the earlier."""
    user = corpus.user_of(histories.target)
    turn = np.arange(len(user)) - np.searchsorted(user, user)
    for own in np.split(np.lexsort((histories.lengths, turn)), np.cumsum(np.bincount(turn))[:-1]):
        for start in range(0, len(own), batch_size):
            index = own[start : start + batch_size]
            yield padded_batch(corpus, *histories.select(index).rows(), index)


@torch.no_grad()
def rank_scores(
    score: Callable[[PaddedBatch], Any],
    batches: Iterator[PaddedBatch],
    corpus: Corpus,
    targets: np.ndarray,
    k: int,
    visits: Visits | None,
) -> Ranked:
    ranked = Ranked(np.zeros(len(targets), np.int64), np.full((len(targets), k), -1, np.int32))
    for batch in batches:
        index, given = np.array(batch.index), score(batch)
        try:
            scores = given.detach() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"score gave a {type(given).__name__}; return a tensor or an array of [B, P] scores"
            ) from None
        if scores.shape != (len(index), corpus.pois) or scores.is_complex():
            raise InputError(
                f"score gave {scores.dtype} {list(scores.shape)}; expected {[len(index), corpus.pois]}: a row for each "
                "history of the batch, and a column for each of split.poi_ids"
            )
        scores = scores if scores.is_floating_point() else scores.double()
        wanted = torch.from_numpy(corpus.poi[targets[index], None]).to(scores.device, torch.int64)
        ahead, scores = ~(scores < scores.gather(1, wanted)), scores.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        if visits is not None:
            seen = tuple(torch.from_numpy(part).to(scores.device) for part in split_keys(visits.before(targets[index])))
            ahead[seen], scores[seen] = False, -torch.inf
        best = scores.topk(k)
        ranked.ranks[index], ranked.best[index] = (
            ahead.sum(1).cpu(),
            best.indices.where(best.values > -torch.inf, -1).cpu(),
        )
    return ranked


def rank_lists(lists: pd.DataFrame, corpus: Corpus, targets: np.ndarray, k: int, visits: Visits | None) -> Ranked:
    """`lists` has user, poi, and rank or score; and time, the target's, if a user has several targets."""
    lists = lists.rename(columns=lambda name: _LIST_COLUMNS.get(str(name).lower(), str(name).lower()))
    if not {"user", "poi"} <= set(lists) or not {"rank", "score"} & set(lists) or not lists.columns.is_unique:
        raise InputError(
            f"the lists have the columns {listed(list(map(str, lists)))}; they need user, poi, and rank or score"
        )
    user, poi = (
        pc.index_in(id_text(pa.array(lists[name].astype("string"))), id_text(known)).fill_null(-1).to_numpy()
        for name, known in (("user", corpus.user_ids), ("poi", corpus.poi_ids))
    )
    asked, given = [corpus.user_of(targets)], [user]
    if "time" in lists:
        times = pd.to_datetime(lists["time"], utc=True, **{"unit": "s"} if lists["time"].dtype.kind in "iuf" else {})  # type: ignore[call-overload]
        asked, given = [*asked, corpus.time[targets]], [user, times.to_numpy("datetime64[s]").astype(np.int64)]
    elif len(np.unique(asked[0])) < len(targets):
        raise InputError("a user has several targets, so the lists need a time column, as in split.targets()")
    own, questions = pd.MultiIndex.from_arrays(asked).factorize()
    question = questions.get_indexer(pd.MultiIndex.from_arrays(given))  # type: ignore[union-attr]
    if not (question >= 0).any() or not (poi >= 0).any():
        raise InputError(
            "no list is for a target, or names a POI, of this split; use the ids and times of split.targets()"
        )
    place = pd.to_numeric(lists["rank" if "rank" in lists else "score"], errors="coerce").to_numpy(
        float, na_value=np.nan
    )
    if "rank" in lists and not (place >= 1).all():
        raise InputError("the lists have a rank that is not a number from 1 up")
    order = np.lexsort((place := place if "rank" in lists else -place, question))
    offsets, entries = spread(*(np.searchsorted(question[order], own, side) for side in ("left", "right")))  # type: ignore[call-overload]
    target, poi, place = (
        np.repeat(np.arange(len(targets)), np.diff(offsets)),
        poi[order[entries]],
        place[order[entries]],
    )
    if visits is not None:
        new = (poi < 0) | (find(np.sort(visits.before(targets)), pair_keys(target, np.maximum(poi, 0))) < 0)
        target, poi, place = target[new], poi[new], place[new]
    found, hit = np.full(len(targets), np.nan), poi == corpus.poi[targets][target]
    np.fmin.at(found, target[hit], place[hit])
    ranks = np.bincount(target[~(place > found[target])], minlength=len(targets))
    ranks = np.fmax(ranks, found) if "rank" in lists and visits is None else ranks  # a list may leave ranks out
    return Ranked(np.where(np.isnan(found), np.inf, ranks), ragged(target, poi, len(targets), -1)[:, :k])


_LIST_COLUMNS = {"user_id": "user", "poi_id": "poi", "item_id": "poi"}
