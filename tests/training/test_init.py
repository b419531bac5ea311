"""Daily updates: a run that starts from an earlier one."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import fastpoi
from fastpoi import InputError
from tests.cities import EVERY_MODEL, Recurrent
from tests.runs.test_format import STORED
from tests.training.runs import differences, train

FROZEN = dict.fromkeys(("learning_rate", "embedding_learning_rate", "curve_learning_rate"), 0)


def update(checkins, out, init, **settings):
    return fastpoi.train(checkins, out, init=init, device="cpu", verbose=False, **{"epochs": 1} | settings)


def files(run):
    return {path.name: path.read_bytes() for path in run.folder.path.iterdir()}


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_weights_follow_their_ids_when_every_number_moves(name, city, tmp_path):
    old = train(city, tmp_path / "old", model=name, epochs=1)
    first = city[:6].assign(
        user="a newcomer", poi=[f"a new place {n % 2}" for n in range(6)], category="A", category_id="0"
    )
    gone, before = city["user"].iloc[-1], files(old)
    new = update(
        pd.concat([first.assign(latitude=first["latitude"] - 0.3), city[city["user"] != gone]]),
        tmp_path / "new",
        old,
        **FROZEN,
    )
    assert files(old) == before and new.config.dim == old.config.dim and new.config.model == name
    assert not any(gone.encode() in content for content in files(new).values())

    (was, now), trained = (run.model.embedding for run in (old, new)), new.model.embedding.trained[2:]
    numbers = pd.Index(old.split.poi_ids).get_indexer(new.split.poi_ids[2:])
    torch.testing.assert_close(now(torch.arange(2, now.pois))[trained], was(torch.tensor(numbers))[trained])
    users = new.model.corpus.users - 1
    if name in ("bilstm", "stan", "flashback"):
        torch.testing.assert_close(
            now.weight[now.first_extra_row + 1 :][:users], was.weight[was.first_extra_row :][:users]
        )
    for key, weight in old.model.state_dict().items():
        own = new.model.state_dict()[key]
        if key.endswith("encoder.categories"):  # the new one comes first
            own = torch.cat([own[:1], own[2:]])
        assert key == "head.embedding.weight" or torch.allclose(own, weight), key


def test_targets_that_an_earlier_run_learned_are_left_out_and_counted(city, tmp_path):
    back = city.groupby("user").cumcount(ascending=False)
    active = city["user"].isin(city["user"].unique()[:10])
    old = train(city[~active | (back >= 2)], tmp_path / "old", epochs=1, refit=True)
    new = update(city, tmp_path / "new", old.folder.path)
    everyone = len(fastpoi.split(city).targets())
    assert set(new.ranks()["user"]) == set(city["user"][active])
    assert new.evaluate()["notes"]["test targets left out as training rows of the earlier run"] == everyone - 10
    assert update(city, tmp_path / "third", new).ranks()["user"].tolist() == new.ranks()["user"].tolist()


@pytest.mark.parametrize("refit", [False, True])
def test_a_stopped_update_resumes_without_the_earlier_run(run, city, tmp_path, refit):
    def stop(entry):
        raise KeyboardInterrupt

    old, settings = shutil.copytree(run.folder.path, tmp_path / "old"), {"epochs": 0, "max_epochs": 2, "refit": refit}
    update(city, tmp_path / "whole", old, **settings)
    with pytest.raises(KeyboardInterrupt):
        update(city, tmp_path / "stopped", old, callback=stop, **settings)
    shutil.rmtree(old)
    update(city, tmp_path / "stopped", None, resume=True, **settings)
    assert not differences(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize("name", ["msan-plus", "msan", "bilstm"])
def test_a_run_of_format_1_can_be_started_from(name, tmp_path):
    old = fastpoi.load(STORED / "1" / name, "cpu")
    new = update(STORED / "1" / "synthetic.csv", tmp_path, old, **FROZEN)
    at = {"at": "2025-06-01 12:00"} if old.config.target_time else {}
    np.testing.assert_allclose(new.recommend(k=3, **at)["score"], old.recommend(k=3, **at)["score"], atol=0.02)


def test_an_own_encoder_goes_on_from_its_weights(city, tmp_path):
    old = train(city, tmp_path / "old", model=Recurrent(), epochs=1)
    new = update(city, tmp_path / "new", old, model=Recurrent(), **FROZEN)
    torch.testing.assert_close(new.model.encoder.state_dict(), old.model.encoder.state_dict())


def test_what_cannot_be_matched_is_refused_and_leaves_no_folder(run, city, tmp_path):
    for message, checkins, settings in (
        ("dim is 8", city, {"dim": 8}),
        ("model is 'msan'", city, {"model": "msan"}),
        ("the model's size", city, {"return_heads": 3}),
        ("no POI in common", city.assign(poi="x" + city["poi"]), {}),
    ):
        with pytest.raises(InputError, match=message):
            update(checkins, tmp_path / "new", run, **settings)
        assert not (tmp_path / "new").exists()
    with pytest.raises(InputError, match="not started from another run"):
        update(city, run.folder.path, run, resume=True)
