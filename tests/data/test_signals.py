"""Each signal against a plain loop that is written from its description."""

import math
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from haversine import haversine

from fastpoi.data import signals
from fastpoi.data.batches import training_windows
from tests.cities import small_corpus


@pytest.fixture(scope="module")
def sequences():
    corpus = small_corpus()
    starts = corpus.user_offsets[:-1][:12]
    return training_windows(corpus, starts, np.minimum(starts + 60, corpus.train_stop[:12] - 1), target_time=True)


def slots(sequences):
    return enumerate(sequences.offsets[sequences.sequence])


def local(seconds):
    return datetime.fromtimestamp(seconds, UTC)


@pytest.mark.parametrize("shuffled", [False, True])
def test_previous_visits_and_returns(sequences, shuffled):
    if shuffled:  # a caller's targets need not be the next check-ins
        sequences = replace(sequences, target=np.where(sequences.position % 5, np.roll(sequences.poi, -3), -1))
    (previous, count), returning = sequences.previous_visits(), sequences.returning()
    for i, first in slots(sequences):
        same = [j for j in range(first, i) if sequences.poi[j] == sequences.poi[i]]
        assert (previous[i], count[i]) == (same[-1] if same else -1, len(same))
        assert returning[i] == (sequences.target[i] in sequences.poi[first : i + 1])


def test_the_history_features(sequences):
    visitors, poi, time = small_corpus().poi_users, sequences.poi, sequences.time
    found = signals.history_features(sequences, visitors) - signals.FEATURE_BUCKETS * np.arange(signals.FEATURES)

    def bucket(value, per_doubling):
        return 1 + min(int(math.log2(1 + value) * per_doubling), 30)

    wrong_hops = 0
    for i, first in slots(sequences):
        same = [j for j in range(first, i) if poi[j] == poi[i]]
        returns = sum(poi[j] in poi[first:j] for j in range(first, i + 1))
        hop = haversine(sequences.coords[i], sequences.coords[i - 1]) * 10
        wrong_hops += found[i, 2] != (bucket(hop, 1) if i > first else 0)
        assert np.delete(found[i], 2).tolist() == [
            local(sequences.clock[i]).hour,
            bucket((time[i] - time[i - 1]) / 300, 2) if i > first else 0,
            bucket((time[i] - time[same[-1]]) / 3600, 1) if same else 0,
            bucket(len(same), 2),
            bucket(i - first, 1),
            bucket(max(visitors[poi[i]] - 1, 0), 1),
            int((returns + 1) / (i - first + 3) * 10),
        ]
    assert wrong_hops <= 1  # a flat map may round the other way at a bucket's edge


def test_the_return_flags(sequences):
    cell, raised = sequences.poi // 7, np.zeros(signals.MATCHES, int)
    asks, offers = signals.match_codes(sequences, cell)
    for i, first in slots(sequences):

        def same(values, back_i, j, back_j, i=i, first=first):
            return min(i - back_i, j - back_j) >= first and values[i - back_i] == values[j - back_j]

        now, then = local(sequences.clock[i]), local(sequences.next_clock[i])
        for j in range(first, i + 1):
            poi, day = sequences.poi, local(sequences.clock[j]).weekday()
            wanted = [
                same(poi, 0, j, 0),
                same(poi, 1, j, 0),
                same(poi, 2, j, 0),
                same(sequences.category, 0, j, 0),
                same(poi, 0, j, 1),
                same(poi, 0, j, 2),
                same(poi, 0, j, 1) and same(poi, 1, j, 2),
                same(sequences.category, 0, j, 1),
                same(cell, 0, j, 1),
                j > first and now.hour // 3 == local(sequences.clock[j - 1]).hour // 3,
                then.weekday() == day,
                (then.weekday() > 4) == (day > 4),
            ]
            assert (asks[:, i] == offers[:, j]).tolist() == wanted
            raised += wanted
    assert raised.all()


def test_the_week_starts_on_monday():
    monday = np.datetime64("2024-01-01T00:30", "s").astype(np.int64)
    assert signals.hour_of_week(monday + 3600 * np.array([0, 25, 167, 168])).tolist() == [0, 25, 167, 0]
