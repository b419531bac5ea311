import numpy as np
import pytest
import torch

from fastpoi.data.batches import before, training_windows
from fastpoi.models import signals
from fastpoi.models.ranking import Ranker
from tests.cities import MODELS, city_frame, corpus_of, random_model, small_corpus


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_is_the_place_in_the_full_list(name):
    ranker, corpus = Ranker(random_model(name)), small_corpus()
    sequences = before(corpus, corpus.test, 24)
    ids, scores = ranker.top(sequences, corpus.pois)
    assert (np.sort(ids) == np.arange(corpus.pois)).all()
    for place in (0, 3, 40, corpus.pois - 1):
        ranks = ranker.ranks(sequences, ids[:, place].copy())
        own = scores[:, place, None]
        assert ((scores > own + 1e-5).sum(1) < ranks).all() and (ranks <= (scores >= own - 1e-5).sum(1)).all()


def test_ties_count_against_the_model():
    model, corpus = random_model("msan"), small_corpus()
    model.table.zero_()
    ranks = Ranker(model).ranks(before(corpus, corpus.test, 24), corpus.poi[corpus.test].astype(np.int64))
    assert (ranks == corpus.pois).all()


@pytest.mark.parametrize("told", [False, True])
def test_the_return_head_and_the_catalogue_share_a_probability_of_one(told):
    ranker, corpus = Ranker(random_model("msan-plus", target_time=told)), small_corpus()
    scores = ranker.top(before(corpus, corpus.test, 24), corpus.pois)[1]
    np.testing.assert_allclose(np.exp(scores).sum(1), 1, atol=1e-4)


@pytest.mark.parametrize("told", [False, True])
def test_a_return_is_served_with_the_probability_that_training_gave_it(told):
    model, corpus = random_model("msan-plus", target_time=told, poi_dropout=0), small_corpus()
    start = corpus.user_offsets[np.argmax(np.diff(corpus.user_offsets))]
    batch = model.prepare(training_windows(corpus, np.array([start]), np.array([start + 24])), torch.Generator())
    state = model._encode(batch, model.table[batch["rows"]])[0][-1]
    inputs = batch["trajectory"], batch["codes"], batch["pois"], batch["returns"], batch.get("query_trajectory")
    trained = model.return_head(state, *inputs).detach().numpy()
    back = np.flatnonzero(batch["returns"] >= 0)
    assert len(back) > 3
    ids, scores = Ranker(model).top(before(corpus, start + back + 1, 24), corpus.pois)
    np.testing.assert_allclose(scores[ids == corpus.poi[start + back + 1, None]], trained[back], atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_poi_with_no_training_row_is_scored_from_its_place_and_category(name):
    frame = city_frame()
    last = frame.groupby("user").tail(1).index[:3]
    frame.loc[last, "poi"] = ["zz-twin-1", "zz-twin-2", "zz-other"]
    traits = ["latitude", "longitude", "category", "parent_category"]
    other = frame[frame["category"] != frame.loc[0, "category"]].iloc[0]
    frame.loc[last, traits] = [frame.loc[0, traits].tolist()] * 2 + [other[traits].tolist()]
    other, first, second = Ranker(random_model(name, corpus_of(frame))).vectors[-3:]
    assert first.any() and torch.equal(first, second) and not torch.equal(first, other)


def test_previous_visits_and_returns_match_a_plain_loop():
    corpus = small_corpus()
    starts = corpus.user_offsets[:-1]
    sequences = training_windows(corpus, starts, np.minimum(starts + 30, corpus.train_stop - 1))
    previous, count = signals.previous_visits(sequences)
    returning = signals.returning(sequences, previous)
    for i, first in enumerate(sequences.offsets[sequences.sequence]):
        same = [j for j in range(first, i) if sequences.poi[j] == sequences.poi[i]]
        assert (previous[i], count[i]) == (same[-1] if same else -1, len(same))
        assert returning[i] == (sequences.target[i] in sequences.poi[first : i + 1])


def test_the_week_starts_on_monday():
    monday = np.datetime64("2024-01-01T00:30", "s").astype(np.int64)
    assert signals.hour_of_week(monday + 3600 * np.array([0, 25, 167, 168])).tolist() == [0, 25, 167, 0]
