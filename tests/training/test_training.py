import json
import pickle
import shutil
from dataclasses import dataclass, make_dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch

import fastpoi
from fastpoi import InputError, models
from fastpoi.models.base import Encoding, Recommender
from fastpoi.models.parts.head import make_head
from fastpoi.runs.folder import CHECKPOINT, DATA, MODEL
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup
from tests.cities import EVERY_MODEL, random_model
from tests.training.runs import differences, train


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_each_model_learns_what_neither_counting_nor_its_initial_weights_know(name, tmp_path):
    """Everyone walks round one ring of POIs, from anywhere, and never gets back to where they began."""
    user, step = np.divmod(np.arange(200 * 6), 6)
    poi = (user * 7 + step) % 40
    spots = np.random.default_rng(0).random((40, 2)) / 10
    rows = pd.DataFrame(
        {"user": user, "poi": poi, "time": 1_700_000_000 + 3600 * step, "lat": 40 + spots[poi, 0], "lon": spots[poi, 1]}
    )
    settings = {"model": name, "epochs": 12, "dim": 24, "dropout": 0, "poi_dropout": 0, "batch_checkins": 100}
    learned = train(rows, tmp_path / "a", learning_rate=0.01, embedding_learning_rate=0.03, **settings).evaluate()
    rates = dict.fromkeys(("learning_rate", "embedding_learning_rate", "curve_learning_rate"), 0)
    untrained = train(rows, tmp_path / "b", **settings | rates | {"epochs": 1}).evaluate()
    least = 0.15 if name == "stan" else 0.2  # its attention has no order but that of the time gaps
    assert (
        learned["model"]["mrr"] > least > 0.125 > max(untrained["model"]["mrr"], learned["baselines"]["decayed"]["mrr"])
    )


def test_the_optimiser_is_adamw_with_a_rate_for_curves_and_a_running_average():
    model = random_model("msan-plus", dropout=0, average_decay=0.5).train()
    optimiser, config = Optimiser(model, ProcessGroup()), model.config
    twins = {name: model.get_parameter(name).detach().clone() for name in optimiser.names}
    curves = {name for name in twins if "relation" in name or name.endswith((".steps", ".match_bias"))}
    curves |= {f"head.crowd_term.{name}" for name in ("hidden", "output", "direct", "prior")}
    plain = torch.optim.AdamW(
        [twins[name] for name in twins.keys() - curves], config.learning_rate, weight_decay=config.weight_decay
    )
    plain.add_param_group(
        {"params": [twins[name] for name in curves], "lr": config.curve_learning_rate, "weight_decay": 0}
    )
    average, work = dict(twins), Loader(model, 0, ProcessGroup()).work(0)
    for share in (1, 4 / 5, 4 / 6, 4 / 7, 0.5, 0.5, 0.5):
        for twin, grad in zip(twins.values(), optimiser.gradients(work.batch, work.targets)[1:], strict=True):
            twin.grad = grad
        plain.step()
        optimiser.step(work.batch, work.targets)
        average = {name: (1 - share) * average[name] + share * twins[name] for name in twins}
    with optimiser.averaged():
        torch.testing.assert_close({name: model.get_parameter(name) for name in twins}, average, atol=1e-4, rtol=0)
    torch.testing.assert_close({name: model.get_parameter(name) for name in twins}, twins, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_the_test_checkins_change_no_trained_weight(name, city, tmp_path):
    """The list of POIs is held fixed: the test rows swap their POIs, and change their times and coordinates."""
    changed, scored = city.copy(), city.groupby("user").filter(lambda rows: len(rows) >= 3)
    rows, columns = (
        scored.groupby("user").tail(1).index,
        ["poi", "latitude", "longitude", "category", "parent_category"],
    )
    changed.loc[rows, columns] = city.loc[rows[::-1], columns].to_numpy()
    changed.loc[rows, "latitude"] += 0.3 * changed.loc[rows, "poi"].isin(
        city.drop(scored.groupby("user").tail(2).index)["poi"]
    )
    changed.loc[rows, "time"] = city["time"].max()
    train(city, tmp_path / "a", model=name, epochs=2)
    train(changed, tmp_path / "b", model=name, epochs=2)
    assert differences(tmp_path / "a", tmp_path / "b", DATA)
    assert not differences(tmp_path / "a", tmp_path / "b") and not differences(tmp_path / "a", tmp_path / "b", MODEL)


def test_the_seed_decides_the_weights_and_the_callers_generator_is_left_alone(city, tmp_path):
    state = torch.get_rng_state()
    for name, seed in (("a", 0), ("b", 1)):
        train(city, tmp_path / name, epochs=1, seed=seed).evaluate()
    assert differences(tmp_path / "a", tmp_path / "b") and torch.equal(state, torch.get_rng_state())


def test_training_stops_on_validation_and_keeps_the_best_epoch(city, tmp_path):
    run = train(city, tmp_path, patience=2)
    scores, result = [entry["mrr"] for entry in run.history], run.evaluate("validation")
    assert len(scores) == scores.index(max(scores)) + 3 == result["epoch"] + 2
    assert result["model"]["mrr"] == pytest.approx(max(scores))


def test_a_report_has_the_baselines_and_both_kinds_of_target(run):
    result = run.evaluate()
    assert result["targets"] == result["returns"]["targets"] + result["first_visits"]["targets"] > 0
    assert set(result["baselines"]) == {"popular", "frequent", "decayed", "nearby"}
    assert result["standard_errors"]["model"].keys() == result["model"].keys() >= {"acc@20", "f1@5", "ndcg@10", "mrr"}
    parts = result["returns"], result["first_visits"]
    assert sum(p["targets"] * p["model"]["mrr"] for p in parts) == pytest.approx(
        result["targets"] * result["model"]["mrr"]
    )


def test_a_refit_trains_on_all_rows_for_the_chosen_epochs_and_is_not_evaluated(city, tmp_path):
    searched = train(city, tmp_path / "searched", refit=True, max_epochs=3)
    scores = [entry["mrr"] for entry in searched.history]
    train(city, tmp_path / "told", refit=True, epochs=scores.index(max(scores)) + 1)
    assert not differences(tmp_path / "searched", tmp_path / "told", MODEL)
    assert searched.model.corpus.poi_counts.sum() == len(city)
    with pytest.raises(InputError, match="refit"):
        searched.evaluate()


def test_filters_report_what_they_drop(city, tmp_path):
    kept = city.groupby("poi")["user"].transform("nunique") >= 3
    result = train(city, tmp_path, epochs=1, min_poi_users=3).evaluate()
    assert result["pois"] == city[kept]["poi"].nunique() and (~kept).sum() in result["notes"].values()


def test_data_too_small_to_learn_or_to_stop_on_is_refused_and_leaves_no_folder(city, tmp_path):
    with pytest.raises(InputError, match="nothing to learn"):
        train(city.groupby("user").head(1), tmp_path / "run")
    with pytest.raises(InputError, match="--epochs"):
        train(city.groupby("user").head(2), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert len(train(city.groupby("user").head(2), tmp_path / "run", epochs=1).recommend(city["user"][0], k=5)) == 5


def test_a_run_moves_and_holds_only_json_and_safetensors(run, tmp_path):
    shutil.copytree(run.folder.path, tmp_path / "moved")
    assert fastpoi.load(tmp_path / "moved").recommend().equals(run.recommend())
    assert {path.name for path in (tmp_path / "moved").iterdir()} - {".lock"} == {"run.json", DATA, MODEL, CHECKPOINT}


def test_nothing_is_overwritten_unasked(run, city, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, cause in (
        (run.folder.path, "already holds a run"),
        (tmp_path, "not empty"),
        (tmp_path / "notes.txt", "is a file"),
    ):
        with pytest.raises(InputError, match=cause):
            train(city, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize("name", ["run.json", DATA, MODEL])
@pytest.mark.parametrize(
    "damage", [lambda content: content[: len(content) // 2], lambda content: b"", flip_last_byte, None]
)
def test_a_damaged_run_is_refused(run, name, damage, tmp_path):
    path = shutil.copytree(run.folder.path, tmp_path / "copy") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InputError, match=name):
        fastpoi.load(path.parent)


def test_a_newer_format_is_refused(run, tmp_path):
    path = shutil.copytree(run.folder.path, tmp_path / "copy") / "run.json"
    path.write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        fastpoi.load(path.parent)


def test_skipped_rows_are_kept_in_the_run(city, tmp_path):
    train(city.assign(latitude=city["latitude"].mask(city.index == 5, 95.0)), tmp_path, epochs=1)
    assert "95" in (tmp_path / "skipped.csv").read_text().splitlines()[1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dropuot": 0.1}, "did you mean dropout"),
        ({"dropout": "half"}, "give a number"),
        ({"dropout": 1}, "from 0 to 0.99"),
        ({"learning_rate": "nan"}, "give a number"),
        ({"dim": 2.5}, "whole number"),
        ({"heads": 5}, "multiple of heads"),
        ({"model": "bert4rec"}, "choose one of msan-plus"),
        ({"exclude": "anchor"}, "drawable"),
        ({"model": "bilstm", "layers": 3}, "not a setting of bilstm"),
        ({"backend": "fast"}, "choose one of auto"),
        ({"model": "custom"}, "your own encoder"),
        ({"device": "tpu"}, "choose cpu"),
        ({"device": "cuda:99"}, "GPUs"),
    ],
)
def test_a_bad_setting_is_named(settings, cause, city, tmp_path):
    with pytest.raises(InputError, match=cause):
        train(city, tmp_path, **settings)


def test_a_config_holds_its_models_settings_and_no_others():
    msan = fastpoi.Config(model=" MSAN", dim="20")
    assert (msan.model, msan.dim, msan.context, msan.loss) == ("msan", 20, 100, "bce")
    assert msan == fastpoi.Config(model="msan", dim=20) == pickle.loads(pickle.dumps(msan))
    assert not hasattr(fastpoi.Config(model="bilstm"), "knots")
    with pytest.raises(InputError, match="from 1 to 256"):
        replace(msan, dim=0)
    with pytest.raises(InputError, match="settings of msan"):
        replace(msan, model="bilstm")


def test_a_new_model_joins_by_one_entry_and_a_new_setting_disturbs_no_run(run, city, tmp_path, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class MeanConfig(fastpoi.Config):
        model: str = "mean"
        scale: float = 2.0

    class Mean(Recommender):
        config_type = MeanConfig

        def __init__(self, config, corpus):
            super().__init__(config, corpus)
            self.head = make_head(config, corpus, composed=True)

        def describe(self, sequences, generator):
            return {"poi_rows": self.poi_rows(sequences, generator)}

        def encode(self, batch, table):
            return Encoding(self.config.scale * table[batch["poi_rows"]].mean(1))

    monkeypatch.setitem(models.MODELS, "mean", Mean)
    assert train(city, tmp_path, model="mean", scale=3, epochs=1).config.scale == 3
    assert isinstance(fastpoi.load(tmp_path).model, Mean)
    wider = make_dataclass("Wider", [("added", int, 7)], bases=(type(run.config),), frozen=True)
    monkeypatch.setattr(type(run.model), "config_type", wider)
    assert fastpoi.load(run.folder.path).config.added == 7


def test_a_gain_within_the_tolerance_does_not_renew_the_patience(city, tmp_path):
    assert len(train(city, tmp_path / "a", tolerance=1, patience=2).history) == 3
    assert len(train(city, tmp_path / "b", tolerance=0, patience=2).history) > 3


def test_a_plateau_before_min_steps_stops_nothing(city, tmp_path):
    options = {"tolerance": 1, "patience": 1, "batch_checkins": 10_000}  # one step an epoch
    assert len(train(city, tmp_path / "a", **options).history) == 2
    assert len(train(city, tmp_path / "b", **options, min_steps=5).history) == 5
    assert len(train(city, tmp_path / "c", **options, min_steps=5, max_epochs=3).history) == 3


def test_a_run_with_a_timed_share_answers_with_or_without_the_time(tmp_path):
    """Each user is at one place of their own in the morning and at another in the evening, on random days."""
    random = np.random.default_rng(0)
    user, evening = np.arange(40).repeat(40), random.integers(2, size=1600)
    time = 86_400 * (20_000 + np.tile(np.arange(40), 40)) + 3600 * (8 + 12 * evening)
    rows = pd.DataFrame({"user": user, "poi": 2 * user + evening, "time": time, "lat": 51.5, "lon": 0.1})
    run = train(rows, tmp_path, timed_share=0.4, epochs=12, learning_rate=0.02, curve_learning_rate=0.05)
    blind, told = run.evaluate(), run.evaluate(target_time=True)
    assert (blind["target_time"], told["target_time"]) == (False, True)
    assert blind["model"]["acc@1"] < 0.75 and told["model"]["acc@1"] > 0.85
    last = run.recommend(3, k=1)["poi"][0]
    by_hour = [run.recommend(3, k=1, at=f"2024-11-13 {hour}:00Z")["poi"][0] for hour in ("08", "20")]
    assert by_hour == ["6", "7"] and last in by_hour
