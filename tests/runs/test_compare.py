import csv
import io

import numpy as np
import pandas as pd
import pytest

import fastpoi
from fastpoi import InputError, cli
from fastpoi.output import comparison_text
from tests.training.runs import train


@pytest.fixture(scope="module")
def runs(city, tmp_path_factory):
    kinds = {"seed": 0}, {"seed": 1}, {"knots": 0}, {"model": "bilstm", "history": "training"}
    return [train(city, tmp_path_factory.mktemp("compared"), protocol="time", epochs=1, **own) for own in kinds]


def test_seeds_are_one_row_and_differences_are_paired_and_clustered(runs):
    table = fastpoi.compare([run.folder.path for run in runs[:3]], runs[0]).set_index("name")
    assert table["seeds"].to_dict() == {
        "msan-plus": 2,
        "msan-plus knots=0": 1,
        "popular": 1,
        "frequent": 1,
        "decayed": 1,
        "nearby": 1,
    }
    seconds = [run.training_seconds for run in runs[:2]]
    assert table["training_seconds"]["msan-plus"] == pytest.approx(np.mean(seconds)) and min(seconds) > 0
    mrr = [run.evaluate()["model"]["mrr"] for run in runs[:2]]
    assert table.loc["msan-plus", ["mrr", "mrr std"]].tolist() == pytest.approx([np.mean(mrr), np.std(mrr, ddof=1)])

    first, second, third = (run.ranks().set_index("user") for run in runs[:3])
    reciprocal = (1 / first[table.index[2:]]).assign(
        **{"msan-plus": (1 / first["rank"] + 1 / second["rank"]) / 2, "msan-plus knots=0": 1 / third["rank"]}
    )
    difference = reciprocal["popular"] - reciprocal[table["mrr"].idxmax()]
    sums = (difference - difference.mean()).groupby(level=0).sum()
    margin = 1.96 * np.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1)) / len(difference)
    assert margin > 0 and table.loc["popular", ["low", "high"]].tolist() == pytest.approx(
        difference.mean() + np.array([-margin, margin]), abs=1e-5
    )


def test_other_targets_are_refused_and_other_histories_get_their_own_baselines(runs, run):
    with pytest.raises(InputError, match="targets differ"):
        fastpoi.compare(runs[0], run)
    assert fastpoi.compare(runs[0], runs[3])["name"].str.startswith("frequent, as for").sum() == 2


def test_a_name_stays_text_in_every_format(runs):
    name = "=my_model | 50% & \\x"
    table = fastpoi.compare(runs[0], {name: runs[1].ranks()}, metric="acc@3", cutoffs=[3])
    assert next(iter(list(csv.reader(io.StringIO(comparison_text(table, "csv"))))[2])) == "'" + name
    assert r"| =my\_model \| 50% \& \\x |" in comparison_text(table, "markdown")
    latex = comparison_text(table, "latex")
    assert r"=my\_model \textbar{} 50\% \& \textbackslash{}x & 1 &" in latex and latex.count(r"\midrule") == 2


def test_the_commands_write_ranks_and_a_table(runs, tmp_path, capsys):
    path, file = str(runs[0].folder.path), tmp_path / "ranks.csv"
    cli.app(["evaluate", path, "--ranks", str(file), "--new-only", "--cutoffs", "2,7"], standalone_mode=False)
    assert "protocol time, targets all, history all" in (text := capsys.readouterr().out) and "ndcg@7" in text
    pd.testing.assert_frame_equal(
        pd.read_csv(file, parse_dates=["time"]), runs[0].ranks(new_only=True), check_dtype=False
    )
    with pytest.raises(InputError, match="already exists"):
        cli.app(["evaluate", path, "--ranks", str(file)], standalone_mode=False)
    cli.app(["compare", path, str(runs[1].folder.path)], standalone_mode=False)
    assert " ±" in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("msan-plus"))
