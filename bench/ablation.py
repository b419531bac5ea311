"""What each default of msan-plus is worth, on validation rows: python -m bench.ablation FILE...

The test check-ins are removed first. Up to five of each user's others are held out, since one is too noisy.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import fastpoi
from bench import machine
from bench.baselines import without_tests

CHANGES = [
    "",
    "crowd=false",
    "balance=0",
    "poi_rows=true",
    "history_features=false",
    "knots=0",
    "timed_share=0.4",
    "target_time=true",
]


def mrr_at_20(ranks: Any) -> float:
    return round(float(((ranks["rank"] <= 20) / ranks["rank"]).mean()), 4)


def measure(file: Path, change: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    settings = {"balance": fastpoi.Config().balance} | dict(pair.split("=") for pair in change.split())
    with tempfile.TemporaryDirectory() as folder:
        run = fastpoi.train(
            without_tests(file), folder, protocol="given", validation_users=2000, verbose=False, **settings
        )
        row = {"data": file.name, "change": change, "epochs": len(run.history)}
        if not run.config.target_time:
            row |= {
                "all": mrr_at_20(run.ranks("validation")),
                "first": mrr_at_20(run.ranks("validation", new_only=True)),
            }
        if run.config.takes_time:
            row["told"] = mrr_at_20(run.ranks("validation", target_time=True))
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    files = parser.parse_args().files
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(measure, files * len(CHANGES), [change for change in CHANGES for _ in files]))
    machine.store(machine.RESULTS / "ablation.json", rows)


if __name__ == "__main__":
    main()
