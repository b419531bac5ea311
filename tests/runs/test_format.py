"""Runs that earlier versions stored open whole, and recommend what they did then.

formats/N holds runs of format N on a synthetic city. Never rewrite them: a new format gets a migration and a folder.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastpoi
from fastpoi import InputError
from fastpoi.runs.folder import CHECKPOINT, DATA, FORMAT
from fastpoi.runs.migrations import migrate_checkpoint
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup
from tests.cities import MODELS
from tests.training.runs import differences

STORED = Path(__file__).parent / "formats"


RUNS = sorted(path.parent for path in STORED.glob("*/*/run.json"))
RESUMABLE = [run for run in RUNS if (run / CHECKPOINT).exists() and run.name != "untidy"]


def each(runs):
    return pytest.mark.parametrize("stored", runs, ids=lambda run: f"{run.parent.name}-{run.name}")


def resume(stored, out, city=STORED / "1" / "synthetic.csv", **settings):
    return fastpoi.train(city, shutil.copytree(stored, out), resume=True, device="cpu", verbose=False, **settings)


def best(run):
    return run.recommend(k=3, at="2025-06-01 12:00" if run.config.target_time else None, min_visitors=1)


def test_every_format_has_a_run_of_every_model():
    assert {f"{version}/{name}" for version in range(1, FORMAT + 1) for name in MODELS} <= {
        str(run.relative_to(STORED)) for run in RUNS
    }


@each(RUNS)
def test_a_stored_run_recommends_as_it_did(stored):
    expected, found = pd.read_csv(stored.with_suffix(".csv")), best(fastpoi.load(stored, "cpu"))
    assert found["poi"].tolist() == expected["poi"].tolist()
    assert found["score"].tolist() == pytest.approx(expected["score"].tolist(), abs=1e-4)


@each(RESUMABLE)
def test_a_stored_run_resumes(stored, tmp_path):
    assert len(resume(stored, tmp_path / "run", epochs=3).history) == 3
    assert len(best(fastpoi.load(tmp_path / "run"))) and not differences(stored, tmp_path / "run", DATA)
    assert len(resume(tmp_path / "run", tmp_path / "again", epochs=4).history) == 4


@each([run for run in RESUMABLE if run.parent.name == "1"])
def test_format_1s_numbered_optimiser_state_reaches_the_right_weights(stored):
    """Where the last epoch was the best, the running averages are the stored model."""
    run = fastpoi.load(stored, "cpu")
    optimiser = Optimiser(run.model.requires_grad_(), ProcessGroup())
    state = migrate_checkpoint(
        run.folder.load(CHECKPOINT), run.config, dict(zip(optimiser.names, optimiser.is_curve, strict=True))
    )
    for name in optimiser.names:
        assert state[f"mean.{name}"].shape == state[f"square.{name}"].shape == state[f"model.{name}"].shape
        if run.config.average_decay and run.loaded().progress["epoch"] == 2:
            np.testing.assert_array_equal(state[f"average.{name}"], run.model.get_parameter(name).detach())


def test_format_1_keeps_its_repeated_rows_and_utc_clocks_and_refuses_another_file(tmp_path):
    stored, city = STORED / "1" / "untidy", STORED / "1" / "untidy-checkins.csv"
    shutil.copytree(stored, tmp_path / "run")
    with pytest.raises(InputError, match="data differs"):
        resume(stored, tmp_path / "other", pd.read_csv(city)[1:], epochs=3)
    run = fastpoi.train(city, tmp_path / "run", resume=True, device="cpu", verbose=False, epochs=3)
    assert len(run.history) == 3 and len(run.model.corpus.poi) == 110 and not run.model.corpus.utc_offset_minutes.any()
    assert run.recommend(3, at="2025-06-01 12:00").equals(run.recommend("3.0", at="2025-06-01T12:00Z"))


def test_min_visitors_filters_the_lists_of_format_1():
    rows, found = pd.read_csv(STORED / "1" / "synthetic.csv"), fastpoi.load(STORED / "1" / "msan").recommend(k=20)
    visitors = rows.groupby("poi_id")["user_id"].nunique()
    assert visitors.min() == 1 and visitors[found["poi"][~found["is_return"]]].min() == 2
