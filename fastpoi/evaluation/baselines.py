"""Baselines that only count. Every POI is ranked, rank 1 is best, and ties count against the baseline.

- `popular`: by training check-ins.
- `frequent`: by the user's earlier visits.
- `decayed`: the same, with each visit's weight fading with its age, and heavier where it followed the current POI.

The last two order equal scores by popularity, then by the latest visit; so unvisited POIs follow, by popularity.
"""

from collections.abc import Iterator

import numpy as np

from fastpoi.data.pairs import pair_keys, split_keys

DECAY_SECONDS = 30 * 86_400
FOLLOWER_WEIGHT = 6.0
_CHUNK_ROWS = 1 << 20


def _histories(user_offsets: np.ndarray, targets: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """A few targets at a time: their slice, and for each earlier row of theirs, its target in the slice and the row."""
    starts = user_offsets[np.searchsorted(user_offsets, targets, "right") - 1]
    lengths = targets - starts
    cuts = (np.flatnonzero(np.diff(np.cumsum(lengths) // _CHUNK_ROWS)) + 1).tolist()
    for first, stop in zip([0, *cuts], [*cuts, len(targets)], strict=True):
        some = slice(first, stop)
        owner = np.repeat(np.arange(stop - first), lengths[some])
        yield some, owner, np.arange(len(owner)) + (targets[some] - np.cumsum(lengths[some]))[owner]


def is_return(user_offsets: np.ndarray, poi: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Whether each target row is at a POI of one of its user's earlier rows."""
    returns = np.zeros(len(targets), bool)
    for some, owner, rows in _histories(user_offsets, targets):
        returns[some][owner[poi[rows] == poi[targets[some]][owner]]] = True
    return returns


def baseline_ranks(
    user_offsets: np.ndarray, poi: np.ndarray, time: np.ndarray, train_counts: np.ndarray, targets: np.ndarray
) -> dict[str, np.ndarray]:
    """The rank of each target row's POI under each baseline, int64. A target's own time is not used."""
    popular = len(train_counts) - np.searchsorted(np.sort(train_counts), train_counts[poi[targets]]).astype(np.int64)
    ranks = {"popular": popular, "frequent": popular.copy(), "decayed": popular.copy()}
    for some, owner, rows in _histories(user_offsets, targets):
        if not len(rows):
            continue
        wanted, current = poi[targets[some]], targets[some] - 1
        followed = (poi[rows - 1] == poi[current][owner]) & (np.diff(owner, prepend=-1) == 0)
        weight = np.exp((time[rows] - time[current][owner]) / DECAY_SECONDS) * np.where(followed, FOLLOWER_WEIGHT, 1)

        # One entry for each target and POI of its history.
        keys = pair_keys(owner, poi[rows])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        visits = np.diff(firsts, append=len(keys))
        (target, visited), last_visit = split_keys(keys[firsts]), order[firsts + visits - 1]
        own_entry = np.full(len(wanted), -1)
        hits = np.flatnonzero(visited == wanted[target])
        own_entry[target[hits]] = hits
        own = own_entry[target]

        # A first visit comes after every visited POI; `popular` has counted the more popular ones already.
        popularity, own_popularity = train_counts[visited], train_counts[wanted][target]
        less_popular = popularity < own_popularity
        wins_tie = ~less_popular & ((popularity > own_popularity) | (last_visit >= last_visit[own]))
        first_visit_rank = popular[some] + np.bincount(target[less_popular], minlength=len(wanted))
        for name, score in (("frequent", visits), ("decayed", np.add.reduceat(weight[order], firsts))):
            ahead = (score > score[own]) | ((score == score[own]) & wins_tie)
            return_rank = np.bincount(target[ahead], minlength=len(wanted))
            ranks[name][some] = np.where(own_entry >= 0, return_rank, first_visit_rank)
    return ranks
