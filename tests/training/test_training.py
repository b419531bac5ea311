import json
import shutil

import pytest
import torch

import fastpoi
from fastpoi import InputError
from fastpoi.training.folder import CHECKPOINT, DATA, MODEL
from tests.cities import MODELS, city_frame
from tests.training.runs import differences, train


@pytest.mark.parametrize("name", MODELS)
def test_each_model_learns_more_than_popularity(name, tmp_path):
    rates = {"learning_rate": 0.01, "embedding_learning_rate": 0.03}
    result = train(city_frame(300, 150, 5000), tmp_path, model=name, epochs=6, dim=24, dropout=0, **rates).evaluate()
    assert result["model"]["mrr"] > 1.2 * result["baselines"]["popular"]["mrr"]


@pytest.mark.parametrize("name", MODELS)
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
    assert set(result["baselines"]) == {"popular", "frequent", "decayed"}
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
    assert searched.loaded().ranker.model.corpus.poi_counts.sum() == len(city)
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
    assert len(train(city.groupby("user").head(2), tmp_path / "run", epochs=1).recommend(city["user"][0])) == 10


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
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format 2"):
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
        ({"model": "sasrec"}, "choose one of msan-plus"),
        ({"exclude": "anchor"}, "drawable"),
        ({"model": "bilstm", "layers": 3}, "not a setting of bilstm"),
        ({"device": "tpu"}, "choose cpu"),
        ({"device": "cuda:99"}, "GPUs"),
    ],
)
def test_a_bad_setting_is_named(settings, cause, city, tmp_path):
    with pytest.raises(InputError, match=cause):
        train(city, tmp_path, **settings)
