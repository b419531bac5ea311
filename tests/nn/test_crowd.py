"""The counts of other users' check-ins, against plain sets, and that they never hold the asking user's own."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from haversine import haversine
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpoi import Trajectory
from fastpoi.data.pairs import split_keys
from fastpoi.data.sequences import Sequences
from fastpoi.nn import NextPOIHead
from fastpoi.nn.crowd import Crowd
from fastpoi.nn.embedding import POIEmbedding

POIS, USERS, LENGTH = 150, 25, 12


def city(seed):
    """The POIs' places, and each user's POIs and times [USERS, LENGTH]."""
    random = np.random.default_rng(seed)
    coords = np.array([40.7, -74.0]) + 0.03 * random.standard_normal((POIS, 2))
    pois = (POIS * random.random((USERS, LENGTH)) ** 2).astype(np.int64)
    return coords, pois, 1_700_000_000 + 60 * random.integers(1, 4000, pois.shape).cumsum(1)


def checkins(pois, times):
    return np.arange(len(pois)).repeat(LENGTH), pois.flatten(), times.flatten()


def crowd_of(coords, pois, times):
    return Crowd(POIEmbedding(4, coords, np.ones(POIS)), *checkins(pois, times))


def start_of(user, length, coords, pois, times):
    own, time, none = pois[user, :length], times[user, :length], np.full(length, -1)
    return Sequences(np.array([0, length]), np.array([user]), own, time, time, coords[own], none, none)


def features(crowd, sequences):
    return crowd.describe(sequences, sequences.asking, np.arange(POIS)[None])[0]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.integers(0, USERS - 1), st.integers(2, LENGTH))
def test_counts_are_those_of_the_other_users(seed, user, length):
    coords, pois, _ = data = city(seed)
    crowd, sequences = crowd_of(*data), start_of(user, length, *data)
    found, own, others = features(crowd, sequences), pois[user, :length], np.delete(pois, user, 0).tolist()

    def movers(origin, poi, *steps):
        pairs = [(i, i + step) for i in range(LENGTH) for step in steps if 0 <= i + step < LENGTH]
        return sum(any(row[i] == origin and row[j] == poi for i, j in pairs) for row in others)

    def similarity(row):
        rarity = sum((1 + sum(poi in any_row for any_row in pois)) ** -0.5 for poi in set(own) & set(row))
        return (rarity / np.sqrt(len(set(row)) + 1)) ** 3

    weights = np.array([similarity(row) for row in others])
    for poi in range(POIS):
        moves = [movers(own[-1], poi, *steps) for steps in ((1,), (-1,), (2, -2))]
        moves.append(sum(movers(own[-2], poi, *steps) for steps in ((1,), (-1,), (2, -2))))
        visits = np.array([row.count(poi) for row in others])
        share = weights[visits > 0].sum() / max(weights.sum(), 1e-30)
        if poi in own or not found[poi, -1]:
            assert not found[poi].any() and (poi in own or (not any(moves) and share < 0.0501))
            continue
        km = np.hypot([haversine(coords[poi], coords[other]) for other in own], 0.05)
        visitors = np.count_nonzero(visits) + 0.5
        expected = [*(1 + np.array(moves)), 0.1 + 10 * share, 0.1 * visitors, (visits.sum() + 0.5) / visitors]
        expected += [km[-1], km[-2], km.min()]
        np.testing.assert_allclose(found[poi, [0, 1, 2, 3, 4, 6, 7, 10, 11, 12]], np.log(expected), atol=0.01)

    keys, listed = crowd.listed(sequences)
    assert np.array_equal(split_keys(keys)[1], np.flatnonzero(found[:, -1]))
    assert np.array_equal(listed, found[found[:, -1] > 0])


@pytest.mark.parametrize("named", [True, False])
def test_a_users_later_checkins_do_not_show_in_the_counts_of_their_target(named):
    coords, pois, times = city(0)
    pois %= POIS - 1
    pois[1:3, 4:6] = pois[0, 5], POIS - 1  # others go from user 0's sixth POI to the last one, which is thus listed
    sequences = start_of(0, 6, coords, pois, times)
    sequences = sequences if named else replace(sequences, user=np.array([-1]))
    goes = pois.copy()
    goes[0, 6] = POIS - 1
    stays, went = (features(crowd_of(coords, own, times), sequences)[POIS - 1] for own in (pois, goes))
    assert stays[0] == pytest.approx(np.log(3), abs=1e-3)
    np.testing.assert_allclose(went, stays, atol=1e-6)


def test_the_order_of_the_checkins_changes_nothing():
    data = city(1)
    order = np.random.default_rng(0).permutation(USERS * LENGTH)
    shuffled = Crowd(POIEmbedding(4, data[0], np.ones(POIS)), *(own[order] for own in checkins(*data[1:])))
    assert np.array_equal(*(features(crowd, start_of(3, 7, *data)) for crowd in (crowd_of(*data), shuffled)))


def test_a_head_with_checkins_learns_where_others_go_and_pickles():
    """Everyone walks round one ring of POIs. The hidden states say nothing."""
    torch.manual_seed(0)
    coords, _, times = city(2)
    pois = (np.arange(USERS)[:, None] * 2 + np.arange(LENGTH)) % 50
    head = NextPOIHead(8, coords, np.bincount(pois.flatten(), minlength=POIS), checkins=checkins(pois, times))
    pois, optimiser = torch.from_numpy(pois), torch.optim.Adam(head.parameters(), 5e-3)
    inputs = torch.zeros(USERS, LENGTH - 1, 8), pois[:, :-1], Trajectory(torch.from_numpy(times[:, :-1]))
    for _ in range(40):
        optimiser.zero_grad()
        head(*inputs, pois[:, 1:]).backward()
        optimiser.step()
    scores, best = head.eval().topk(*inputs, 3)
    assert torch.equal(best[:, 0], pois[:, -1])
    dense = pickle.loads(pickle.dumps(head)).log_prob(*inputs)
    torch.testing.assert_close((dense.exp().sum(1), dense.gather(1, best)), (torch.ones(USERS), scores))


@pytest.mark.parametrize(
    "given", [([0], [POIS], [5]), ([-1], [0], [5]), ([0, 1], [0], [5]), ([0], [0], [5.5]), ([[0]], [[0]], [[5]])]
)
def test_bad_checkins_are_refused(given):
    with pytest.raises(ValueError, match="checkins"):
        NextPOIHead(8, None, np.ones(POIS), checkins=given)
