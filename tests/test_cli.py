import csv
import io
import json
import subprocess
import sys

import pytest
from matplotlib.image import imread

from fastpoi import cli
from tests.cities import MODELS, SMALL, as_flags, city_frame

FORMULA, MARKUP = '=HYPERLINK("x")', "[bold]$\\bad{$\x1b[2J"


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process. Returns the exit code, the output and the notices."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fastpoi", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """city.csv, whose names are awkward, and a run of each model on it."""
    path, city = tmp_path_factory.mktemp("cli"), city_frame()
    city["user"] = city["user"].replace({city["user"][0]: "007", city["user"].iloc[-1]: "../$a_$"})
    city["category"] = city["category"].map(lambda name: [FORMULA, MARKUP][ord(name[-1]) % 2])
    city.drop(columns="parent_category").to_csv(path / "city.csv", index=False)
    for name in MODELS:
        words = ["train", path / "city.csv", "--out", path / name, "--model", name, "--epochs", 2, *as_flags(SMALL)]
        cli.app(list(map(str, words)), standalone_mode=False)
    return path


def loaded_by(code):
    script = f"import sys\ntry:\n    {code}\nexcept SystemExit:\n    pass\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_help_starts_without_torch_and_the_modules_without_the_application():
    assert not loaded_by("from fastpoi.cli import app; app(['--help'])") & {"torch", "numpy", "pandas"}
    assert "torch" not in loaded_by("from fastpoi.cli import inspect; inspect('tests/runs/formats/1/synthetic.csv')")
    assert not loaded_by("import fastpoi.nn") & {"pandas", "pyarrow", "triton", "matplotlib", "typer", "safetensors"}


def test_the_demo_says_that_its_city_is_synthetic(command):
    code, out, notices = command("demo")
    assert code == 0 and "synthetic" in notices and "Accuracy on the synthetic city" in out and "decayed" in out


def test_synth_writes_a_city_that_inspect_reads_and_overwrites_nothing(command, tmp_path):
    words = "synth", "--pois", 50, "--users", 10, "--checkins", 900, "--out", tmp_path / "city.parquet"
    assert command(*words)[:2] == (0, "")
    facts = json.loads(command("inspect", tmp_path / "city.parquet", "--json")[1])
    assert [facts[key] for key in ("checkins", "users", "pois", "skipped")] == [900, 10, 50, {}]
    assert facts["first"] < facts["last"] and "already exists" in command(*words)[2]


def test_evaluate_prints_the_same_figures_as_a_table_and_as_json(command, folder):
    result = json.loads(command("evaluate", folder / "msan", "--json")[1])
    line = next(line for line in command("evaluate", folder / "msan")[1].splitlines() if "frequent" in line)
    assert f"{result['baselines']['frequent']['mrr']:.3f} ±" in line and result["targets"] == 30


def test_every_format_holds_the_same_recommendations(command, folder):
    words = "recommend", folder / "msan-plus", "--all", "-k", 3, "--format"
    rows = list(csv.DictReader(io.StringIO(command(*words, "csv")[1])))
    records, features = json.loads(command(*words, "json")[1]), json.loads(command(*words, "geojson")[1])["features"]
    assert (
        list(rows[0])[:4] == ["user", "rank", "poi", "score"]
        and len(rows) == 90
        and "007" in {row["user"] for row in rows}
    )
    assert [row["poi"] for row in rows] == [one["poi"] for one in records] == [f["properties"]["poi"] for f in features]
    assert features[0]["geometry"]["coordinates"] == [records[0]["longitude"], records[0]["latitude"]]
    assert FORMULA in {one["category"] for one in records}
    assert "'" + FORMULA in {row["category"] for row in rows} and FORMULA not in {row["category"] for row in rows}


def test_a_carriage_return_stays_in_its_cell_and_a_missing_place_is_no_point(command, tmp_path):
    city_frame().drop(columns=["latitude", "longitude"]).assign(category="Cafe\r=1+1").to_parquet(
        tmp_path / "city.parquet"
    )
    command("train", tmp_path / "city.parquet", "--out", tmp_path / "run", "--epochs", 1, *as_flags(SMALL))
    words = "recommend", tmp_path / "run", "--all", "-k", 1, "--format"
    text = command(*words, "csv")[1]
    assert [row["category"] for row in csv.DictReader(io.StringIO(text, newline=""))] == ["Cafe\r=1+1"] * 30
    assert "\r\n" not in text and json.loads(command(*words, "geojson")[1])["features"][0]["geometry"] is None


def test_names_stay_text_in_the_terminal(command, folder):
    out = command("recommend", folder / "msan-plus", "--user", "007", "-k", 30)[1]
    assert "[bold]$\\bad{$\\x1b[2J" in out and "\x1b" not in out


def test_an_empty_history_file_gives_valid_json_of_popular_pois(command, folder, tmp_path):
    (tmp_path / "history.csv").write_text("user,poi,time\n")
    best = json.loads(
        command("recommend", folder / "bilstm", "--history", tmp_path / "history.csv", "--format", "json")[1]
    )
    assert {(one["source"], one["distance_km"]) for one in best} == {("popular", None)}


@pytest.mark.parametrize("name", MODELS)
def test_plots_are_pictures_inside_their_folder(command, folder, name, tmp_path):
    paths = command("plot", folder / name, "--out", tmp_path)[1].splitlines()
    paths += command("plot", folder / name, "--user", "../$a_$", "--out", tmp_path)[1].splitlines()
    assert sorted(paths) == sorted(map(str, tmp_path.iterdir())) and len(paths) == (2 if name == "bilstm" else 3)
    assert all(imread(path).std() > 0.02 for path in paths)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("inspect missing.csv", "missing.csv"),
        ("train city.csv --out msan", "already holds a run"),
        ("train city.csv --out new --set dim", "NAME=VALUE"),
        ("train city.csv --out new --set out=x", "no setting 'out'"),
        ("train city.csv --out new --seed 1 --set seed=2", "given twice"),
        ("train city.csv --out new --timezone Mars/Olympus", "time zone"),
        ("train city.csv --out city.csv/run", "city.csv"),
        ("train city.csv --out new --backend fast", "backend is 'fast'"),
        ("evaluate msan --backend fast", "backend is 'fast'"),
        ("recommend msan --all --backend fast", "backend is 'fast'"),
        ("plot msan --device tpu", "device is 'tpu'"),
        ("evaluate .", "not a run folder"),
        ("evaluate msan --split train", "choose test"),
        ("recommend msan", "exactly one"),
        ("recommend msan --user 7 --format json", "no user '7'"),
    ],
)
def test_a_mistake_gets_one_line_and_no_output(command, folder, words, cause, monkeypatch):
    monkeypatch.chdir(folder)
    code, out, notices = command(*words.split())
    assert (code, out, notices.count("\n")) == (1, "", 1) and cause in notices
