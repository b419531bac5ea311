import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpoi.data.batches import training_windows
from fastpoi.data.pairs import pair_keys
from fastpoi.evaluation.ranking import Ranker
from tests.cities import EVERY_MODEL, asked, city_frame, corpus_of, random_model, small_corpus


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_rank_is_the_place_in_the_full_list(name):
    ranker, corpus = Ranker(random_model(name)), small_corpus()
    sequences = asked(corpus, corpus.test)
    scores, ids = ranker.top(sequences, corpus.pois)
    assert (np.sort(ids) == np.arange(corpus.pois)).all()
    for place in (0, 3, 40, corpus.pois - 1):
        ranks = ranker.ranks(sequences, ids[:, place].copy())[0]
        own = scores[:, place, None]
        assert ((scores > own + 1e-5).sum(1) < ranks).all() and (ranks <= (scores >= own - 1e-5).sum(1)).all()


def test_ties_count_against_the_model():
    model, corpus = random_model("msan"), small_corpus()
    model.embedding.weight.detach().zero_()
    ranks = Ranker(model).ranks(asked(corpus, corpus.test), corpus.poi[corpus.test].astype(np.int64))[0]
    assert (ranks == corpus.pois).all()


@pytest.mark.parametrize("told", [False, True])
def test_the_return_head_and_the_catalogue_share_a_probability_of_one(told):
    ranker, corpus = Ranker(random_model("msan-plus", target_time=told)), small_corpus()
    scores = ranker.top(asked(corpus, corpus.test, told), corpus.pois)[0]
    np.testing.assert_allclose(np.exp(scores).sum(1), 1, atol=1e-4)


@pytest.mark.parametrize("told", [False, True])
def test_a_return_is_served_with_the_probability_that_training_gave_it(told):
    model, corpus = random_model("msan-plus", target_time=told, poi_dropout=0), small_corpus()
    start = corpus.user_offsets[np.argmax(np.diff(corpus.user_offsets))]
    batch = model.prepare(training_windows(corpus, np.array([start]), np.array([start + 24]), told), torch.Generator())
    state = model.encode(batch, model.embedding.weight[batch["rows"]]).hidden
    inputs = batch["trajectory"], batch["codes"], batch["pois"], batch["returns"], batch.get("query_trajectory")
    trained = model.head.returns(state, *inputs).detach().numpy()
    back = np.flatnonzero(batch["returns"] >= 0)
    assert len(back) > 3
    scores, ids = Ranker(model).top(asked(corpus, start + back + 1, told), corpus.pois)
    np.testing.assert_allclose(scores[ids == corpus.poi[start + back + 1, None]], trained[back], atol=1e-4)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_poi_with_no_training_row_is_scored_from_its_place_and_category(name):
    frame = city_frame()
    last = frame.groupby("user").tail(1).index[:3]
    frame.loc[last, "poi"] = ["zz-twin-1", "zz-twin-2", "zz-other"]
    traits = ["latitude", "longitude", "category", "parent_category"]
    other = frame[frame["category"] != frame.loc[0, "category"]].iloc[0]
    frame.loc[last, traits] = [frame.loc[0, traits].tolist()] * 2 + [other[traits].tolist()]
    other, first, second = Ranker(random_model(name, corpus_of(frame))).catalogue.vectors[-3:]
    assert first.any() and torch.equal(first, second) and not torch.equal(first, other)


@pytest.mark.parametrize("name", EVERY_MODEL)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 99), st.integers(1, 130), st.sampled_from([0, 2, 4, 99]))
def test_filters_choose_from_the_full_list_and_change_no_score(name, seed, k, min_visitors):
    ranker, corpus = Ranker(random_model(name)), small_corpus()
    sequences = asked(corpus, corpus.test[:5])
    scores, ids = ranker.top(sequences, corpus.pois)
    excluded, included = np.random.default_rng(seed).random((2, 5, corpus.pois)) < 0.2
    offered = (corpus.poi_visitors >= min_visitors)[None]
    found = ranker.top(sequences, k, pair_keys(*np.nonzero(excluded)), pair_keys(*np.nonzero(included)), offered)
    for row, allowed in enumerate((offered | included) & ~excluded):
        wanted, own = scores[row, allowed[ids[row]]][:k], found[1][row][found[1][row] >= 0]
        assert allowed[own].all() and len(set(own)) == len(wanted)
        np.testing.assert_allclose(found[0][row, : len(own)], wanted, atol=1e-4)
        np.testing.assert_allclose(scores[row, np.argsort(ids[row])][own], wanted, atol=1e-4)
