import ast
import runpy
import sys

import pandas as pd
import pytest
import torch
from recbole.data.dataset import SequentialDataset
from recbole.data.interaction import Interaction
from recbole.model.sequential_recommender import SASRec
from recbole.trainer import Trainer

from examples.checkins import load_checkins
from examples.recbole_sasrec import accuracy, fit, prepare
from fastpoi.integrations.recbole import NextPOISASRec, TrajectorySASRec


@pytest.fixture(scope="module")
def checkins():
    return load_checkins().query("user_id < 20")


def test_check_ins_seconds_apart_keep_their_order_times_and_places(tmp_path):
    items = torch.tensor([5, 4, 3, 2, 1])  # newest first, and all within one step of float32
    rows = pd.DataFrame({"user_id": 1, "item_id": items, "timestamp": 1_700_000_000 + items})
    rows = rows.assign(latitude=40.7 + rows.item_id * 1e-7, longitude=-74.0)
    config, (train, _, test) = prepare(rows, tmp_path)
    batch = test.dataset.inter_feat
    visited = torch.cat([batch["item_id_list"][0, :4], batch["item_id"]])
    assert test.dataset.id2token("item_id", visited).tolist() == ["1", "2", "3", "4", "5"]
    assert (batch["timestamp_list"][0, :4] - 1_700_000_000).tolist() == [1, 2, 3, 4]
    latitudes = TrajectorySASRec(config, train.dataset).coords[batch["item_id_list"][0, :4], 0]
    assert ((latitudes - 40.7) * 1e7).tolist() == pytest.approx([1, 2, 3, 4])


@pytest.mark.parametrize(
    "settings",
    [
        {"n_layers": 2},
        {"hidden_act": "swish", "COORD_FIELDS": None},
        {"loss_type": "BPR", "train_neg_sample_args": {"distribution": "uniform", "sample_num": 1}},
    ],
)
def test_it_starts_as_the_stock_model(checkins, tmp_path, settings):
    config, (train, _, _) = prepare(checkins, tmp_path, initializer_range=0.2, **settings)
    batch, results = next(iter(train)), []
    assert (batch["item_id_list"] == 0).any()
    for kind in (SASRec, TrajectorySASRec):
        torch.manual_seed(0)
        model = kind(config, train.dataset).eval()
        results.append((model.calculate_loss(batch), model.predict(batch), model.full_sort_predict(batch)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_scores_depend_on_the_historys_times_and_not_on_the_target(checkins, tmp_path):
    config, (train, validation, _) = prepare(checkins, tmp_path, epochs=1)
    model, batch = TrajectorySASRec(config, train.dataset), next(iter(train))
    fit(config, model, train, validation)

    def scores(**changed):
        return model.eval().full_sort_predict(Interaction(batch.interaction | changed))

    assert all(values.any() for values in model.layers[0].self_attn.relation.parameters())
    assert torch.equal(scores(**{name: batch[name].flip(0) for name in ("item_id", "timestamp", "latitude")}), scores())
    assert not torch.allclose(scores(timestamp_list=batch["timestamp_list"] * 2), scores())
    with pytest.raises(TypeError, match="float32"):
        scores(timestamp_list=batch["timestamp_list"].float())


def test_training_ends_with_the_best_epochs_weights(checkins, tmp_path, monkeypatch):
    config, (train, validation, _) = prepare(checkins, tmp_path, epochs=3)
    model, validate, states = TrajectorySASRec(config, train.dataset), Trainer._valid_epoch, []

    def favour_the_second_epoch(trainer, *args, **kwargs):
        states.append({name: value.clone() for name, value in model.state_dict().items()})
        return float(len(states) == 2), validate(trainer, *args, **kwargs)[1]

    monkeypatch.setattr(Trainer, "_valid_epoch", favour_the_second_epoch)
    trainer = fit(config, model, train, validation)
    torch.testing.assert_close(dict(model.state_dict()), states[1], rtol=0, atol=0)
    assert not torch.equal(states[1]["item_embedding.weight"], states[2]["item_embedding.weight"])
    assert accuracy(trainer, validation)["acc@10"] == trainer.best_valid_result["hit@10"]


def test_mistakes_are_named(checkins, tmp_path):
    config, (train, _, _) = prepare(checkins, tmp_path, COORD_FIELDS=["lat", "lon"])
    with pytest.raises(ValueError, match="COORD_FIELDS"):
        TrajectorySASRec(config, train.dataset)
    with pytest.raises(TypeError, match="ExactDataset"):
        TrajectorySASRec(config, SequentialDataset(config))
    with pytest.raises(ValueError, match="rescales 'timestamp'"):
        prepare(checkins, tmp_path, normalize_all=True)


def test_the_example_learns_the_synthetic_city(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path("examples/recbole_sasrec.py", run_name="__main__")
    assert ast.literal_eval(capsys.readouterr().out.splitlines()[-1])["acc@10"] > 0.2  # chance is 0.03


def test_the_heads_scores_are_probabilities_and_its_loss_is_theirs_for_a_return(checkins, tmp_path):
    config, (train, _, _) = prepare(checkins, tmp_path)
    model, batch = NextPOISASRec(config, train.dataset).eval(), next(iter(train))
    scores = model.full_sort_predict(batch)
    torch.testing.assert_close(scores.exp().sum(1), torch.ones(len(scores)))
    torch.testing.assert_close(
        model.predict(batch), scores.gather(1, batch["item_id"][:, None])[:, 0], atol=1e-4, rtol=0
    )
    returns = batch[(batch["item_id_list"] == batch["item_id"][:, None]).any(1)]
    torch.testing.assert_close(model.calculate_loss(returns), -model.predict(returns).mean())


def test_an_item_with_no_coordinates_is_not_put_at_the_mean(tmp_path):
    rows = pd.DataFrame(
        {"user_id": [1] * 7 + [2] * 5, "item_id": [1, 2, 3, 2, 1, 2, 1] + [4] * 5, "timestamp": range(12)}
    )
    config, (train, _, _) = prepare(
        rows.assign(latitude=rows.item_id.map({1: 40, 2: 40, 4: 60}), longitude=5.0), tmp_path
    )
    assert TrajectorySASRec(config, train.dataset).coords[train.dataset.token2id("item_id", "3")].tolist() == [40, 5]
