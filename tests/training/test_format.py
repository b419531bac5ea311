"""Runs that earlier versions stored open whole, and recommend what they did then.

formats/N holds runs of format N on a synthetic city. Never rewrite them: a new format gets a migration and a folder.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fastpoi
from fastpoi.training.folder import FORMAT
from tests.cities import MODELS

STORED = Path(__file__).parent / "formats"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", MODELS)
def test_a_stored_run_recommends_as_it_did(version, name):
    expected = pd.read_csv(STORED / str(version) / f"{name}.csv")
    best = fastpoi.load(STORED / str(version) / name, "cpu").recommend(k=3)
    assert best["poi"].tolist() == expected["poi"].tolist()
    assert best["score"].tolist() == pytest.approx(expected["score"].tolist(), abs=1e-4)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_resumes(version, tmp_path):
    run = shutil.copytree(STORED / str(version) / "msan-plus", tmp_path / "run")
    city = STORED / str(version) / "synthetic.csv"
    assert len(fastpoi.train(city, run, resume=True, epochs=3, device="cpu", verbose=False).history) == 3
