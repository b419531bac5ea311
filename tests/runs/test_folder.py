"""A run folder is private, and opens only as it was written."""

import json
import shutil
import stat

import pytest

import fastpoi
from fastpoi import InputError
from fastpoi.plots import plot_run
from fastpoi.runs.folder import CHECKPOINT, DATA, MODEL
from tests.training.runs import train


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_for_its_owner_and_holds_no_unused_column(city, tmp_path):
    text = city.assign(email="someone@example.org", latitude=city["latitude"].mask(city.index == 5, 95)).to_csv(
        index=False
    )
    (tmp_path / "city.csv").write_text(text + "cut,off,someone@example.org\n")
    out = tmp_path / "run"
    plot_run(train(tmp_path / "city.csv", out, epochs=1), city["user"][0])
    assert set(modes(out).values()) == {0o600} and stat.S_IMODE(out.stat().st_mode) == 0o700
    assert len((out / "skipped.csv").read_text().splitlines()) == 3
    assert not any(b"example.org" in path.read_bytes() for path in out.iterdir() if path.is_file())
    for name, mode in ((CHECKPOINT, 0o640), (DATA, 0o400)):
        (out / name).chmod(mode)
    before = modes(out)
    train(tmp_path / "city.csv", out, epochs=2, resume=True)
    assert modes(out) == before


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content["settings"].update(context=2),
        lambda content: content["settings"].pop("dim"),
        lambda content: content["data"].update(date_order="dmy"),
        lambda content: content.pop("checksum"),
        lambda content: content.update(format=1),
        lambda content: content.update(format=1, id=None, checksum=None) or content.pop("id"),
    ],
)
def test_edited_settings_are_refused_and_reformatted_ones_are_not(run, edit, tmp_path):
    path = shutil.copytree(run.folder.path, tmp_path / "copy") / "run.json"
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content, sort_keys=True))
    assert fastpoi.load(path.parent).config == run.config
    edit(content)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="damaged"):
        fastpoi.load(path.parent)


@pytest.mark.parametrize("name", [MODEL, CHECKPOINT])
def test_another_runs_weights_are_refused(run, city, name, tmp_path):
    out = shutil.copytree(run.folder.path, tmp_path / "copy")
    shutil.copy(train(city, tmp_path / "other", epochs=1, seed=1).folder.path / name, out)
    with pytest.raises(InputError, match="another run"):
        fastpoi.load(out) if name == MODEL else train(city, out, resume=True, epochs=3)


def test_a_tilde_is_the_home_folder(city, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train(city, "~/run", epochs=1)
    plot_run(fastpoi.load("~/run"), out="~/plots")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")) == ["home/plots", "home/run"]


def test_overlapping_exports_score_as_clean_data(run, city, tmp_path):
    doubled = city.iloc[[*range(len(city)), *city.index[city["time"] > city["time"].quantile(0.4)]]]
    assert train(doubled, tmp_path, epochs=2).evaluate()["model"] == run.evaluate()["model"]
