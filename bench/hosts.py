"""Each host's stock SASRec against the drop-in, at equal settings: python -m bench.hosts FILE [RUN ...]

Each user's last check-in is the test, and all the POIs that the host knows are ranked. It needs the environment of
requirements/hosts.txt. A run replaces its own entry in the results and leaves the others.
"""

import argparse
import json
import statistics
import time
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from bench import machine
from examples.checkins import load_checkins

RESULTS = machine.RESULTS / "hosts.json"
RUNS = ["rectools/stock", "rectools/curves", "rectools/head", "recbole/stock", "recbole/curves", "recbole/head"]
EPOCHS = {"rectools": 20, "recbole": 3}
SEED = 0


def timed(owner: type, method: str, seconds: list[float]) -> Any:
    """A context in which each call of the method, which trains for one epoch, is timed."""
    original = getattr(owner, method)

    def measure(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = original(*args, **kwargs)
        seconds.append(round(time.perf_counter() - start, 3))
        return result

    return patch.object(owner, method, measure)


def run_rectools(checkins: pd.DataFrame, variant: str, epochs: int, seconds: list[float]) -> dict[str, Any]:
    from pytorch_lightning.loops import _FitLoop
    from rectools.models import SASRecModel

    from examples.rectools_sasrec import SETTINGS, hold_out, ranks
    from fastpoi.integrations.rectools import next_poi_sasrec, trajectory_sasrec

    settings = (
        SETTINGS | {"epochs": epochs} | ({} if variant == "head" else {"loss": "sampled_softmax", "n_negatives": 32})
    )
    dataset, targets = hold_out(checkins)
    model = {"stock": SASRecModel, "curves": trajectory_sasrec, "head": next_poi_sasrec}[variant](**settings)
    torch.manual_seed(SEED)
    with timed(_FitLoop, "advance", seconds):
        model.fit(dataset)
    sizes = {"targets": len(targets), "pois": len(model.data_preparator.get_known_item_ids())}
    return {"settings": settings, **sizes, "ranks": ranks(model, dataset, targets).fillna(np.inf).to_numpy()}


def run_recbole(checkins: pd.DataFrame, variant: str, epochs: int, seconds: list[float]) -> dict[str, Any]:
    """All variants use ExactDataset, so they have the same split. The epoch that is best on validation is tested."""
    from recbole.model.sequential_recommender import SASRec
    from recbole.trainer import Trainer

    from examples.recbole_sasrec import SETTINGS, fit, prepare
    from fastpoi.integrations.recbole import NextPOISASRec, TrajectorySASRec

    # RecBole encodes a whole history and scores every POI for each target, which is slow on a CPU without a filter.
    settings = SETTINGS | {"item_inter_num_interval": "[10,inf)", "epochs": epochs, "seed": SEED}
    with TemporaryDirectory() as folder:
        config, (train, validation, test) = prepare(checkins, Path(folder), use_gpu=False, **settings)
        model = {"stock": SASRec, "curves": TrajectorySASRec, "head": NextPOISASRec}[variant](config, train.dataset)
        with timed(Trainer, "_train_epoch", seconds):
            fit(config, model, train, validation)
        sizes = {"targets": len(test.dataset), "pois": train.dataset.item_num - 1}
        with torch.no_grad():
            rows = test.dataset.inter_feat
            scores = model.eval().full_sort_predict(rows)[:, 1:]
        ranks = (scores >= scores.gather(1, rows["item_id"][:, None] - 1)).sum(1)
        return {"settings": settings, **sizes, "ranks": ranks.numpy()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("runs", nargs="*", default=RUNS, help=f"any of {', '.join(RUNS)}; by default all")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--tune", action="store_true", help="drop the test check-ins first, and write nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.runs) - set(RUNS):
        parser.error(f"there is no run called {unknown.pop()}")
    checkins, facts = load_checkins(arguments.file), machine.describe()
    if arguments.tune:
        checkins = checkins[checkins.duplicated("user_id", keep="last")]
    stock = {}
    for run in arguments.runs:
        host, variant = run.split("/")
        seconds: list[float] = []
        train = run_rectools if host == "rectools" else run_recbole
        result = train(checkins, variant, arguments.epochs or EPOCHS[host], seconds) | {
            "median_epoch_seconds": round(statistics.median(seconds), 3),
            "epoch_seconds": seconds,
            "data": Path(arguments.file).name,
            "hardware": {name: facts[name] for name in ("cpu", "threads")},
            "versions": {name: facts[name] for name in ("python", "torch", "numpy")} | {host: version(host)},
        }
        ranks = result.pop("ranks")
        reciprocal = np.where(ranks <= 20, 1 / ranks, 0)
        result |= {f"acc@{k}": round(float(np.mean(ranks <= k)), 4) for k in (1, 5, 10)}
        result["mrr@20"] = round(float(reciprocal.mean()), 4)
        if variant == "stock":
            stock[host] = reciprocal
        elif host in stock:
            result["paired_standard_error"] = round(
                float((reciprocal - stock[host]).std(ddof=1) / len(ranks) ** 0.5), 4
            )
        print(run, json.dumps(result))
        if not arguments.tune:
            earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            RESULTS.write_text(json.dumps(earlier | {run: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
