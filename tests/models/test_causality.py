"""No prediction depends on what comes later, on another row of the batch, or on the target."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fastpoi.data.batches import training_windows
from fastpoi.data.batches import windows as cut
from fastpoi.data.sequences import spread
from fastpoi.evaluation.ranking import Ranker
from fastpoi.training.loader import Loader
from fastpoi.training.processes import ProcessGroup
from tests.cities import EVERY_MODEL, MODELS, asked, random_model, small_corpus

VARIANTS = [(name, told) for name in EVERY_MODEL for told in (False, True)]


def windows(corpus, length=20):
    starts = corpus.user_offsets[:-1][corpus.train_stop - corpus.user_offsets[:-1] > length + 1][:3]
    return starts, starts + length


def losses_of_first(model, sequences, count):
    """The training loss of the first `count` check-ins alone, which draws the same negatives whatever follows."""
    target = np.where(np.arange(len(sequences.poi)) < count, sequences.target, -1)
    batch = model.prepare(replace(sequences, target=target), torch.Generator().manual_seed(0))
    return model.losses(batch, model.embedding.weight[batch["rows"]])["total"].item()


def moved(corpus, rows):
    """The corpus with other POIs at `rows`."""
    poi = corpus.poi.copy()
    poi[rows] = np.roll(corpus.poi, 137)[rows]
    assert (poi != corpus.poi).any()
    return replace(corpus, poi=poi)


@pytest.mark.parametrize(("name", "told"), VARIANTS)
def test_a_later_checkin_changes_no_earlier_training_loss(name, told):
    model, corpus = (
        random_model(name, target_time=told, **{"session_gap_hours": 1e6} if name == "bilstm" else {}),
        small_corpus(),
    )
    starts, stops = windows(corpus)
    loss = losses_of_first(model, training_windows(corpus, starts, stops, told), 8)
    # Check-in 8 is the last target that counts.
    later = moved(corpus, np.r_[starts[0] + 9 : stops[0] + 1, starts[1] : stops[1]])
    time = later.time.copy()
    time[starts[0] + 9 : stops[0] + 1] += 200_000
    changed = training_windows(replace(later, time=time), starts, stops, told)
    assert losses_of_first(model, changed, 8) == pytest.approx(loss, rel=1e-6)
    earlier = training_windows(moved(corpus, np.r_[starts[0] : starts[0] + 4]), starts, stops, told)
    assert losses_of_first(model, earlier, 8) != pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("gap_hours", [1, 24, 1e6])
def test_the_backward_lstm_never_sees_a_target(gap_hours):
    """Each training query equals the one made from the history cut just before its target."""
    model, corpus = random_model("bilstm", session_gap_hours=gap_hours), small_corpus()
    starts, stops = windows(corpus)
    batch = model.prepare(training_windows(corpus, starts, stops), torch.Generator())
    queries = model.encode(batch, model.embedding.weight[batch["rows"]])[0]
    cuts = (starts[:, None] + np.arange(1, 21)).ravel()
    prefixes = cut(corpus, *spread(np.repeat(starts, 20), cuts), cuts)
    alone = model.predict(prefixes, model.prepare(prefixes), model.head.catalogue()).query
    torch.testing.assert_close(queries, alone, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "told"), VARIANTS)
def test_scores_do_not_change_with_the_batch(name, told):
    ranker, corpus = Ranker(random_model(name, target_time=told)), small_corpus()
    scores, ids = ranker.top(asked(corpus, corpus.test, told), 10)
    for row in (0, 7, len(corpus.test) - 1):
        own_scores, own_ids = ranker.top(asked(corpus, corpus.test[row : row + 1], told), 10)
        np.testing.assert_allclose(own_scores[0], scores[row], atol=1e-4)
        assert own_ids[0, 0] == ids[row, 0]


@pytest.mark.parametrize(("name", "told"), VARIANTS)
def test_a_targets_place_changes_no_score_and_its_time_only_when_told(name, told):
    ranker, corpus = Ranker(random_model(name, target_time=told)), small_corpus()
    scores = ranker.top(asked(corpus, corpus.test, told), 10)[0]
    offsets, time = corpus.utc_offset_minutes.copy(), corpus.time.copy()
    offsets[corpus.test], time[corpus.test] = 540, time[corpus.test] + 40_000
    elsewhere = replace(moved(corpus, corpus.test), utc_offset_minutes=offsets)
    assert (ranker.top(asked(elsewhere, corpus.test, told), 10)[0] == scores).all()
    later = ranker.top(asked(replace(corpus, time=time), corpus.test, told), 10)[0]
    assert (later != scores).any() == told


@pytest.mark.parametrize("name", MODELS[:2])
def test_padding_to_one_shape_changes_no_loss_or_gradient(name):
    model, results = random_model(name, poi_dropout=0), []
    for fixed in (False, True):
        batch = Loader(model, 0, ProcessGroup(), fixed).work(1).batch
        table = model.embedding.weight.detach().clone().requires_grad_()
        loss = model.losses(batch, table[batch["rows"]])["total"]
        results.append([loss, *torch.autograd.grad(loss, [table, *model.parameters()], materialize_grads=True)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
