import numpy as np
import pytest
import torch

from fastpoi import Trajectory, relation_bias
from fastpoi.training.loader import Loader
from fastpoi.training.processes import ProcessGroup
from tests.cities import MODELS, city_frame, corpus_of, random_model


def first_losses(model):
    batch = Loader(model, 0, ProcessGroup()).work(0).batch
    return batch, model.losses(batch, model.embedding.weight[batch["rows"]])


def test_two_knots_are_equation_1_summed_over_its_vector():
    intervals = random_model("msan").encoder.intervals
    times = torch.tensor([[0, 5000, 90_000]])
    bias = relation_bias(Trajectory(times), *intervals(with_distance=False))[0, 0]
    gap, upper = (times.T - times).abs()[..., None], intervals.longest_seconds
    near, far = intervals.bounds[0, 0]
    torch.testing.assert_close(bias, ((near * (upper - gap) + far * gap) / upper).sum(-1) / 12**0.5)


def test_the_joint_loss_weighs_the_two_tasks():
    losses = first_losses(random_model("msan", poi_loss_weight=0.8))[1]
    torch.testing.assert_close(losses["total"], 0.8 * losses["poi"] + 0.2 * losses["intention"])


@pytest.mark.parametrize(
    ("settings", "dropped", "encoders", "note"),
    [
        ({}, [], 2, None),
        ({"category_levels": 1}, [], 1, None),
        ({"intention": False}, [], 0, None),
        ({}, ["parent_category"], 1, "MSAN-HIAM"),
        ({}, ["parent_category", "category"], 0, "MSAN-Intention"),
    ],
)
def test_the_ablations_are_options_and_follow_the_data(settings, dropped, encoders, note):
    model = random_model("msan", corpus_of(city_frame().drop(columns=dropped)), **settings)
    assert (len(model.intention.layers) if model.intention else 0) == encoders
    assert ("intention" in first_losses(model)[1]) == bool(encoders)
    assert [note in line for line in model.notes] == [True] * bool(note)


def test_the_papers_negatives_are_never_the_users_own():
    model = random_model("msan")
    loader = Loader(model, 0, ProcessGroup())
    sequences, batch = loader.plan.batch(0), loader.work(0).batch
    users, pois = model.corpus.visits()
    owner = sequences.user[sequences.sequence][:, None]
    assert not np.isin(owner << 32 | batch["candidates"][:, 1:].numpy(), users << 32 | pois).any()
    drawn = (owner << 32 | batch["category_candidates"][:, 1:].numpy() - 1)[batch["category_counted"]]
    assert len(drawn) and not np.isin(drawn, users << 32 | model.corpus.poi_category[pois]).any()


def test_a_user_who_has_been_everywhere_has_no_negative():
    batch, losses = first_losses(random_model("msan", corpus_of(city_frame(pois=2, users=2, checkins=200))))
    assert not batch["counted"].any() and losses["total"] == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in MODELS]
    + [
        ("msan-plus", {"geography": "quadkey", "intention": True, "heads": 3, "knots": 5, "target_time": True}),
        ("msan", {"geography": "none", "loss": "bpr", "distance_term": True}),
    ],
)
def test_every_weight_gets_a_gradient(name, settings):
    model = random_model(name, **settings).train()
    first_losses(model)[1]["total"].backward()
    assert [name for name, weight in model.named_parameters() if not weight.grad.abs().sum() > 0] == []
