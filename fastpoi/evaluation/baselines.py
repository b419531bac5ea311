"""Baselines that learn nothing. They read the history that the model may read, and ties count against them.

- `popular`: by training check-ins.
- `frequent`: by the user's earlier visits.
- `decayed`: the same, with each visit's weight fading with its age, and heavier where it followed the current POI.
- `nearby`: by training visitors, over a power of the distance from the current POI.

`frequent` and `decayed` order equal scores by popularity, then by the latest visit; so unvisited POIs follow.
"""

import math
from typing import Any

import numpy as np
import torch

from fastpoi.data.corpus import Corpus
from fastpoi.data.histories import HistoryRows
from fastpoi.data.pairs import ragged, split_keys
from fastpoi.data.sequences import spread
from fastpoi.evaluation.visits import Visits
from fastpoi.ops.catalogue import Scan, scan_catalogue
from fastpoi.ops.curves import MAX_KNOTS, Curve
from fastpoi.ops.trajectory import unit_vectors

BASELINES = ("popular", "frequent", "decayed", "nearby")
DECAY_SECONDS = 30 * 86_400
FOLLOWER_WEIGHT = 6.0
NEARBY_UNIT_KM, NEARBY_POWER = 0.05, 1.5
_CHUNK_ROWS = 1 << 18


class Popularity:
    """The logarithm of the `nearby` baseline's scores if `by_distance`, and otherwise of `popular`'s."""

    def __init__(self, corpus: Corpus, by_distance: bool) -> None:
        counts = corpus.poi_users if by_distance else corpus.poi_counts
        self.prior, self.vectors = torch.tensor(np.log(np.maximum(counts, 0.5))).float(), torch.zeros(len(counts), 1)
        self.points = unit_vectors(torch.tensor(corpus.poi_coords)).float() if by_distance else None
        # The knots double 1 + km / unit, so equal steps give its power.
        self.curve = Curve(-NEARBY_POWER * math.log(2) * torch.arange(MAX_KNOTS)[None], NEARBY_UNIT_KM)

    def scan(self, anchors: np.ndarray, **wanted: Any) -> Scan:
        """`scan_catalogue`, from degrees [R, 2]."""
        distance = (
            None if self.points is None else (self.curve, unit_vectors(torch.tensor(anchors)).float(), self.points)
        )
        return scan_catalogue(torch.zeros(len(anchors), 1), self.vectors, self.prior, distance, **wanted)


def baseline_ranks(visits: Visits, histories: HistoryRows, new_only: bool = False) -> dict[str, np.ndarray]:
    """The rank of each target's POI, from 1; with `new_only`, among the POIs that its user has not visited."""
    corpus, targets = visits.corpus, histories.target
    counts, wanted = corpus.poi_counts, corpus.poi[targets]
    popular = len(counts) - np.searchsorted(np.sort(counts), counts[wanted]).astype(np.int64)
    ranks = {name: popular.copy() for name in BASELINES}
    nearby = Popularity(corpus, by_distance=True)
    sizes = targets - corpus.user_offsets[corpus.user_of(targets)]
    for index in np.split(np.arange(len(targets)), np.flatnonzero(np.diff(np.cumsum(sizes) // _CHUNK_ROWS)) + 1):
        own, exclude = histories.select(index), None
        if new_only:
            target, poi = split_keys(visits.before(own.target))
            exclude = torch.from_numpy(ragged(target, poi, len(index), -1))
            ahead = np.bincount(target[counts[poi] >= counts[wanted[index]][target]], minlength=len(index))
            ranks["popular"][index] = ranks["frequent"][index] = ranks["decayed"][index] = popular[index] - ahead
        else:
            ranks["frequent"][index], ranks["decayed"][index] = _by_own_visits(visits, own, popular[index])
        found = nearby.scan(
            corpus.poi_coords[corpus.poi[own.last]], exclude=exclude, targets=torch.from_numpy(wanted[index]).long()
        )
        ranks["nearby"][index] = found.counts.numpy()
    return ranks


def _by_own_visits(visits: Visits, histories: HistoryRows, popular: np.ndarray) -> list[np.ndarray]:
    """`frequent` and `decayed`. There is an entry for each target and each POI that its user has visited before it."""
    corpus, count, (offsets, rows) = visits.corpus, len(popular), histories.rows()
    (starts, stops), lengths, current = visits.ranges(histories.target), np.diff(offsets), histories.last
    entry_offsets, numbers = spread(starts, stops)
    shift, target = entry_offsets[:-1] - starts, np.repeat(np.arange(count), stops - starts)
    entry = visits.number[rows] + np.repeat(shift, lengths)

    weight = np.exp((corpus.time[rows] - np.repeat(corpus.time[current], lengths)) / DECAY_SECONDS)
    followed = np.roll(corpus.poi[rows] == np.repeat(corpus.poi[current], lengths), 1)
    followed[offsets[:-1]] = False
    weight[followed] *= FOLLOWER_WEIGHT
    frequency, last_visit = np.bincount(entry, minlength=len(target)), np.zeros(len(target), np.int64)
    np.maximum.at(last_visit, entry, rows)
    own = np.where(visits.is_first[histories.target], entry_offsets[:-1], visits.number[histories.target] + shift)
    seen, own = ~visits.is_first[histories.target] & (frequency[own] > 0), own[target]

    # Any other target comes after every POI of the history; `popular` has counted the more popular ones already.
    popularity = corpus.poi_counts[visits.poi[numbers]] - corpus.poi_counts[corpus.poi[histories.target]][target]
    unseen_rank = popular + np.bincount(target[(popularity < 0) & (frequency > 0)], minlength=count)
    wins_tie = (frequency > 0) & ((popularity > 0) | ((popularity == 0) & (last_visit >= last_visit[own])))
    ahead = (
        (score > score[own]) | ((score == score[own]) & wins_tie)
        for score in (frequency, np.bincount(entry, weight, len(target)))
    )
    return [np.where(seen, np.bincount(target[these], minlength=count), unseen_rank) for these in ahead]
