import copy
import io
import pickle
import sys
import threading

import numpy as np
import pytest
import torch
from haversine import haversine_vector
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fastpoi.nn import NearestSampler, NegativeSampler
from tests.ops.cpu_cases import quick, running_on


def city(pois=600):
    random = np.random.default_rng(0)
    coords = (40.7, -74.0) + random.normal(size=(pois, 2)) * random.choice([0.003, 0.03, 0.3], (pois, 1))
    return coords, random.zipf(1.8, pois).clip(max=200) - 1


def formula(coords, counts, anchor, popularity_weight=0.5, power=1.0, decay_km=1.0):
    km = haversine_vector(coords[[anchor] * len(coords)], coords)
    with np.errstate(divide="ignore"):
        popular = np.log(popularity_weight * (counts / counts.max()) ** power)
        return np.logaddexp(popular, np.log(1 - popularity_weight) - km / decay_km)


def assert_frequencies(ids, log_weight, excluded=()):
    """Pearson's test, with the rare POIs pooled, at five standard deviations."""
    log_weight = log_weight.copy()
    log_weight[list(excluded)] = -np.inf
    found = np.bincount(ids.flatten(), minlength=len(log_weight))
    assert not found[log_weight == -np.inf].any()
    expected = torch.from_numpy(log_weight).softmax(0).numpy() * found.sum()
    rare = expected < 10
    assert abs(found[rare].sum() - expected[rare].sum()) <= 5 * expected[rare].sum() ** 0.5 + 2
    cells, statistic = (~rare).sum(), ((found - expected)[~rare] ** 2 / expected[~rare]).sum()
    assert statistic < cells + 5 * (2 * cells) ** 0.5 + 5


def check(coords, counts, anchor, seen=None, exclude_anchor=False, shape=(1000, 100), **settings):
    visited = None if seen is None else ([3] * len(seen) + [2, 4], [*seen, 0, len(counts) - 1])
    sampler = NegativeSampler(coords, counts, exclude_anchor=exclude_anchor, visited=visited, **settings)
    anchors = torch.full(shape[:1], anchor)
    ids, log_weight = sampler(anchors, shape[1], None if seen is None else torch.tensor([3]))
    wanted = formula(coords, counts, anchor, **settings)
    assert_frequencies(ids, wanted, [*(seen or ()), *[anchor] * exclude_anchor])
    np.testing.assert_allclose(log_weight, wanted[ids], rtol=1e-5, atol=1e-5)
    everything = sampler.log_weight(torch.tensor(anchor), torch.arange(len(counts)))
    np.testing.assert_allclose(everything, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("exclusion", [{}, {"exclude_anchor": True}, {"seen": list(range(0, 600, 3)) * 2}])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"popularity_weight": 1.0, "power": 0.0},
        {"popularity_weight": 1.0, "power": 0.75},
        {"popularity_weight": 0.0, "decay_km": 0.05},
        {"popularity_weight": 0.9, "power": 2.0, "decay_km": 30.0},
    ],
)
def test_frequencies_and_log_weights_follow_the_formula(settings, exclusion):
    check(*city(), 5, **exclusion, **settings)


@quick
@given(st.integers(3, 300), st.floats(0, 0.99), st.floats(0, 2), st.floats(0.001, 1000), st.booleans())
def test_any_settings_follow_the_formula(pois, popularity_weight, power, decay_km, exclude_anchor):
    torch.manual_seed(0)
    coords, counts = city(pois)
    settings = {"popularity_weight": popularity_weight, "power": power, "decay_km": decay_km}
    check(coords, counts + 1, pois // 2, None, exclude_anchor, (200, 100), **settings)


@pytest.mark.parametrize("popularity_weight", [0.0, 0.5])
@pytest.mark.parametrize("exclude_anchor", [False, True])
def test_a_remote_anchor_follows_the_formula(popularity_weight, exclude_anchor):
    coords, counts = city()
    coords[5] = (-33.9, 151.2)
    check(coords, counts, 5, None, exclude_anchor, (200, 500), popularity_weight=popularity_weight, decay_km=10.0)


@pytest.mark.parametrize("anchor", [0, 3500])
@pytest.mark.parametrize("seen", [None, list(range(2995))])
def test_thousands_of_pois_at_one_spot_follow_the_formula(anchor, seen):
    coords, counts = city(4000)
    coords[:3000] = coords[0]
    check(coords, counts, anchor, seen, shape=(100, 2000), popularity_weight=0.1, decay_km=0.2)


@pytest.mark.parametrize("place", [(0.0, 180.0), (89.99, 0.0)])
def test_the_date_line_and_the_pole_are_no_barrier(place):
    offsets = np.random.default_rng(0).uniform(-1, 1, (200, 2)) * (0.01, 180 if place[0] else 0.02)
    coords = place + offsets
    coords[:, 1] = (coords[:, 1] + 180) % 360 - 180
    check(coords, np.ones(200), 0, popularity_weight=0.0)


@pytest.mark.parametrize("popularity_weight", [0.0, 0.5, 1.0])
def test_a_user_who_has_been_nearly_everywhere_gets_the_rest(popularity_weight):
    coords, counts = city()
    check(coords, counts + 1, 5, list(range(596)), shape=(50, 400), popularity_weight=popularity_weight, decay_km=20.0)


def test_each_row_follows_its_own_anchor_and_user():
    coords, counts = city()
    sampler = NegativeSampler(coords, counts, 0.1, visited=([0] * 300, list(range(300))))
    anchors = torch.tensor([5, 77]).repeat(2, 300)
    ids, _ = sampler(anchors, 100, torch.tensor([[0], [9]]))
    for row, seen in enumerate([range(300), ()]):
        for anchor in (5, 77):
            assert_frequencies(ids[row, anchors[row] == anchor], formula(coords, counts, anchor, 0.1), seen)


@pytest.mark.parametrize(
    "arguments",
    [
        {"coords": [[0, 0]], "counts": [1], "exclude_anchor": True},
        {"coords": None, "counts": [0, 0], "popularity_weight": 1},
        {"coords": None, "counts": [4, 0], "popularity_weight": 1, "exclude_anchor": True},
        {"coords": [[0, 0], [1, 1]], "counts": [1, 1], "visited": ([0, 0], [0, 1])},
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_it_says_so_when_nothing_can_be_drawn(arguments, threads):
    anchors = torch.zeros(1000, dtype=torch.int64)
    with running_on(threads=threads), pytest.raises(ValueError, match="nothing can be drawn for anchor 0"):
        NegativeSampler(**arguments)(anchors, 10, anchors if "visited" in arguments else None)


def draws(sampler, seed=0):
    anchors = torch.arange(600)
    return sampler(anchors, 20, anchors % 3, torch.Generator().manual_seed(seed))


def full_sampler():
    return NegativeSampler(*city(), 0.2, 0.5, 0.3, True, ([0, 1, 1], [4, 5, 6]))


def test_the_thread_count_changes_no_draw():
    wanted = draws(full_sampler())
    with running_on(threads=2):
        torch.testing.assert_close(draws(full_sampler()), wanted, rtol=0, atol=0)


def test_the_seed_comes_from_torch():
    sampler, anchors = NegativeSampler(*city()), torch.arange(100)
    state = torch.get_rng_state()
    sampler(anchors, 5, generator=torch.Generator())
    assert torch.equal(torch.get_rng_state(), state)
    first, second = sampler(anchors, 5)[0], sampler(anchors, 5)[0]
    torch.set_rng_state(state)
    assert torch.equal(sampler(anchors, 5)[0], first)
    assert not torch.equal(first, second)


def reloaded(sampler):
    other, file = NegativeSampler(None, [1], 1.0), io.BytesIO()
    torch.save(torch.nn.Sequential(sampler).state_dict(), file)
    torch.nn.Sequential(other).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other


@pytest.mark.parametrize(
    "change",
    [torch.nn.Module.half, lambda s: s.to("meta"), copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s)), reloaded],
)
def test_casts_and_copies_change_no_draw(change):
    torch.testing.assert_close(draws(change(full_sampler())), draws(full_sampler()), rtol=0, atol=0)


def test_a_refused_checkpoint_leaves_the_sampler_as_it_was():
    sampler = full_sampler()
    with pytest.raises(ValueError, match="counts"):
        sampler.load_state_dict(sampler.state_dict() | {"counts": -torch.ones(600)})
    torch.testing.assert_close(draws(copy.deepcopy(sampler)), draws(full_sampler()), rtol=0, atol=0)


def test_other_threads_run_during_a_draw():
    sampler, anchors, drawing = NegativeSampler(*city()), np.zeros(10_000, np.int64), threading.Event()
    ids, weights = np.full((10_000, 300), -1), np.empty((10_000, 300), np.float32)

    def draw():
        drawing.set()
        # The native call itself: torch's own calls around it release the GIL too, and would hide a fault.
        sampler._native.draw(anchors, None, 0, ids, weights, 1)

    thread, interval = threading.Thread(target=draw), sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        thread.start()
        drawing.wait()
        unfinished = ids[-1, -1] < 0
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert unfinished


class Negatives(torch.utils.data.Dataset):
    def __init__(self, sampler):
        self.sampler = sampler

    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.set_num_threads(2)
        return self.sampler(torch.full((500,), 5), 40)[0]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_loader_worker_draws_differently_after_use_in_the_parent(method):
    dataset = Negatives(NegativeSampler(*city()))
    with running_on(threads=2):
        own = dataset[0]
        first, second = DataLoader(dataset, None, num_workers=2, multiprocessing_context=method, timeout=120)
        after = dataset[0]
    assert not torch.equal(first, second)
    assert_frequencies(torch.stack([own, first, second, after]), formula(*city(), 5))


@pytest.mark.parametrize(("shape", "k"), [((), 3), ((2, 3), 4), ((0,), 3), ((2,), 0)])
def test_results_take_the_anchors_shape(shape, k):
    sampler, anchors = NegativeSampler(*city()), torch.ones(shape, dtype=torch.int32)
    ids, log_weight = sampler(anchors, k)
    assert ids.shape == (*shape, k)
    assert torch.equal(sampler.log_weight(anchors, ids), log_weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coords": [[95, 0], [0, 0]]}, "latitude"),
        ({"coords": [[0, np.nan], [0, 0]]}, "longitude"),
        ({"coords": [[0, 0]]}, "coords"),
        ({"coords": None}, "coords"),
        ({"counts": [1, -1]}, "counts"),
        ({"counts": []}, "counts"),
        ({"popularity_weight": 1.5}, "popularity_weight"),
        ({"power": np.nan}, "power"),
        ({"decay_km": 0}, "decay_km"),
        ({"visited": ([0], [2])}, "POI id"),
        ({"visited": ([-1], [0])}, "user id"),
        ({"visited": ([0, 1], [0])}, "visited"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        NegativeSampler(**{"coords": [[0, 0], [1, 1]], "counts": [1, 2]} | change)


def test_bad_calls_are_named():
    plain, full, ids = NegativeSampler(*city()), full_sampler(), torch.tensor([0, 1])
    for message, call in (
        ("anchors has the id 600", lambda: plain(ids + 599, 1)),
        ("anchors has the id -1", lambda: plain(ids - 1, 1)),
        ("anchors must", lambda: plain(ids.float(), 1)),
        ("num_negatives", lambda: plain(ids, -1)),
        ("num_negatives", lambda: plain(ids, np.int64(2**63 - 1))),
        ("users goes with visited", lambda: plain(ids, 1, ids)),
        ("users goes with visited", lambda: full(ids, 1)),
        ("users has the id -1", lambda: full(ids, 1, ids - 1)),
        ("users has shape", lambda: full(ids.expand(2, 2), 1, ids)),
        ("ids has the id 600", lambda: plain.log_weight(ids, ids + 599)),
        ("ids has shape", lambda: plain.log_weight(ids, ids[:1])),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("popularity_weight", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("anchor", [0, 5])
def test_excluded_ids_are_never_drawn_and_their_counts_are_not_read(popularity_weight, anchor):
    (coords, counts), never = city(), [0, 7, 8, 300]
    counts[never] = 0
    wanted = formula(coords, counts, anchor, popularity_weight)
    counts[never] = 10**9
    sampler, loaded = NegativeSampler(coords, counts, popularity_weight, exclude=never), NegativeSampler(coords, counts)
    loaded.load_state_dict(sampler.state_dict())
    for own in (sampler, loaded, pickle.loads(pickle.dumps(sampler))):
        assert_frequencies(own(torch.full((500,), anchor), 100)[0], wanted, never)
    assert NegativeSampler(None, [1, 1], 1.0, 0.0, exclude=0)(torch.tensor(0), 50)[0].all()
    with pytest.raises(ValueError, match="exclude has an id"):
        NegativeSampler(coords, counts, exclude=600)


@pytest.mark.parametrize("popularity_weight", [0.999, 1.0])
@pytest.mark.parametrize("power", [2.0, 8.0])
def test_a_user_who_holds_nearly_all_popularity_gets_the_rest_exactly(popularity_weight, power):
    coords, counts = city()[0], 1e6 / np.random.default_rng(0).permutation(np.arange(1, 601))
    seen = [*np.argsort(-counts)[:50], *range(0, 600, 7)]
    check(coords, counts, 5, seen, popularity_weight=popularity_weight, power=power)


@quick
@given(st.integers(3, 2000), st.integers(1, 700), st.booleans(), st.booleans())
def test_nearest_draws_are_exactly_among_the_neighbours(pois, neighbours, by_count, remote):
    torch.manual_seed(0)
    (coords, counts), anchor = city(pois), pois // 2
    coords[anchor] += 20 * remote
    sampler = NearestSampler(coords, counts + 1 if by_count else None, neighbours, exclude=0)
    order = [poi for poi in np.argsort(haversine_vector(coords[[anchor] * pois], coords)) if poi not in (0, anchor)]
    wanted = np.log(np.log1p(counts + 1)) if by_count else np.zeros(pois)
    ids, log_weight = copy.deepcopy(sampler)(torch.full((200,), anchor), 100)
    assert_frequencies(ids, wanted, [0, anchor, *order[neighbours:]])
    assert np.ptp(log_weight.numpy() - wanted[ids]) < 1e-5


def test_neighbours_at_one_spot_are_as_many_as_asked_for():
    ids, _ = NearestSampler(np.zeros((5000, 2)), neighbours=40)(torch.tensor([3, 4000]), 2000)
    assert [len(own.unique()) for own in ids] == [40, 40] and (ids != torch.tensor([[3], [4000]])).all()


def test_nearest_draws_leave_out_a_users_visits_or_say_that_nothing_is_left():
    coords = np.stack([np.zeros(900), np.arange(900) / 1e3], 1)
    sampler = NearestSampler(coords, None, 400, ([0] * 399 + [1] * 400, [*range(1, 400), *range(1, 401)]))
    assert (sampler(torch.tensor([0]), 30, torch.tensor([0]))[0] == 400).all()
    with pytest.raises(ValueError, match="nothing can be drawn"):
        sampler(torch.tensor([0]), 1, torch.tensor([1]))
