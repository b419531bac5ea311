import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpoi.data.batches import Epoch
from fastpoi.data.corpus import Corpus
from fastpoi.data.pairs import renumber
from fastpoi.data.sequences import spread
from tests.cities import city_frame, corpus_of, small_corpus


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 2000), st.integers(0, 99))
def test_an_epoch_has_each_training_target_once(context, batch_checkins, seed):
    corpus = small_corpus()
    epoch = Epoch(corpus, context, batch_checkins, False, np.random.default_rng(seed))
    expected = spread(corpus.user_offsets[:-1] + 1, corpus.train_stop)[1]
    assert (np.sort(spread(epoch.starts, epoch.stops)[1] + 1) == expected).all()
    assert (epoch.stops - epoch.starts).max() <= context
    assert (corpus.user_of(epoch.starts) == corpus.user_of(epoch.stops)).all()
    sizes = [epoch.checkins(number, number + 1) for number in range(len(epoch))]
    assert sum(sizes) == len(expected) and min(sizes) > 0
    for number in range(0, len(epoch), len(epoch) // 20 + 1):
        padded = epoch.batch(number, padded=True)
        assert (len(padded.poi), len(padded.user), padded.max_length) == epoch.shape
        assert (padded.target >= 0).sum() == sizes[number]


def test_the_papers_rule_keeps_only_the_last_window():
    corpus = small_corpus()
    epoch = Epoch(corpus, 10, 100, True, np.random.default_rng(0))
    assert (np.sort(epoch.stops) == corpus.train_stop[corpus.train_stop - corpus.user_offsets[:-1] > 1] - 1).all()
    assert (epoch.stops - epoch.starts).max() == 10


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 50)), st.lists(st.integers(0, 50)))
def test_renumbering_keeps_every_id(first, second):
    distinct, places = renumber(51, np.array(first, np.int64), np.array(second, np.int64))
    assert distinct.tolist() == sorted({0, *first, *second})
    assert [distinct[place].tolist() for place in places] == [first, second]


def test_a_corpus_survives_its_arrays():
    frame = city_frame().drop(columns=["category", "parent_category"])
    frame["user"] = "é," + frame["user"]
    corpus = corpus_of(frame)
    again = Corpus.from_arrays(corpus.to_arrays())
    assert again.user_ids.to_pylist() == sorted(set(frame["user"]))
    assert len(again.category_names) == 0 and (again.time == corpus.time).all()


@pytest.mark.parametrize("last_window_only", [False, True])
def test_balanced_weights_have_a_mean_of_one_and_favour_short_histories_and_late_checkins(last_window_only):
    corpus = small_corpus()
    plan = Epoch(corpus, 16, 200, last_window_only, np.random.default_rng(0), balance=0.5)
    batches = [plan.batch(number) for number in range(len(plan))]
    found, expected = np.concatenate([made.weight for made in batches]), []
    for made in batches:
        for user, time in zip(made.user[made.sequence], made.time, strict=True):
            own = corpus.time[corpus.user_offsets[user] : corpus.train_stop[user]]
            expected.append((max(len(own), 8) * (2 + np.count_nonzero(own >= time))) ** -0.5)
    np.testing.assert_allclose(found, expected / np.mean(expected), rtol=1e-5)


def test_the_default_batch_gives_a_small_city_more_steps():
    corpus = corpus_of(city_frame(100, 50, 5000))
    assert [len(Epoch(corpus, 16, size, False, np.random.default_rng(0))) for size in (0, 4096)] == [5, 2]
