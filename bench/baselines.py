"""The published baselines on one city: python -m bench.baselines {tune,table} FILE

`tune` gives each model the same six trials, on a quarter of the users with their test check-ins removed. `table` trains
all eight models with their defaults, the five also with NextPOIHead, and stores what `fastpoi compare` prints.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastpoi
from bench import commands, machine

PUBLISHED = ("sasrec", "tisasrec", "stan", "geosan", "flashback")
TRIALS = [
    {"learning_rate": rate, "embedding_learning_rate": rate, "dropout": dropout, "embedding_weight_decay": decay}
    for rate, (dropout, decay) in itertools.product((0.001, 0.003, 0.01), ((0.2, 0.0), (0.5, 0.1)))
]


def without_tests(file: Path, every: int = 1, held_out: int = 5) -> pd.DataFrame:
    """Every so many users' rows, less the tests of protocol `last`. Up to `held_out` of the rest validate."""
    rows = fastpoi.split(file).to_frame().query("split != 'test'").drop(columns=["scored", "trajectory"])
    rows = rows[pd.factorize(rows["user"])[0] % every == 0]
    by_user = rows.groupby("user", sort=False)
    validates = by_user.cumcount(ascending=False) < np.minimum(held_out, (by_user["poi"].transform("size") + 3) // 5)
    return rows.assign(split=np.where(validates, "validation", "train"))


def tune(file: Path, models: list[str]) -> list[dict[str, Any]]:
    checkins, rows = without_tests(file, every=4), []
    for model, trial in itertools.product(models, TRIALS):
        with tempfile.TemporaryDirectory() as folder:
            start, options = time.monotonic(), {"protocol": "given", "batch_checkins": 1024, "max_epochs": 30}
            scores = [
                own["mrr"]
                for own in fastpoi.train(checkins, folder, model=model, verbose=False, **options, **trial).history
            ]
        rows.append({"model": model, **trial, "mrr": round(max(scores), 4), "epoch": int(np.argmax(scores)) + 1})
        print(rows[-1], f"{time.monotonic() - start:.0f} s", flush=True)
    return rows


def table(file: Path, categories: Path | None, folder: Path) -> str:
    flags = [[name] for name in ("msan-plus", "msan", "bilstm", *PUBLISHED)]
    flags += [[name, "--set", "head=next-poi"] for name in PUBLISHED]
    runs = [folder / "-".join(own[::2]) for own in flags]
    for own, run in zip(flags, runs, strict=True):
        if not run.exists():
            commands.fastpoi(
                "train", file, *(["--categories", categories] if categories else []), "--out", run, "--model", *own
            )
    return commands.fastpoi("compare", *runs, "--cutoffs", "1,10", "--format", "markdown").output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["tune", "table"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--categories", type=Path)
    parser.add_argument("--models", nargs="+", default=PUBLISHED, help="to tune")
    parser.add_argument("--runs", type=Path, default=Path("build/baselines"), help="runs that are there are reused")
    given = parser.parse_args()
    if given.task == "tune":
        machine.store(machine.RESULTS / "tuning.json", tune(given.file, given.models), data=given.file.name)
    else:
        lines = table(given.file, given.categories, given.runs).splitlines()
        machine.store(machine.RESULTS / "baselines.json", lines, data=given.file.name)


if __name__ == "__main__":
    main()
