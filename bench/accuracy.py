"""The accuracy table: python -m bench.accuracy NYC CATEGORIES GOWALLA

Each row is `fastpoi train` with its flags, then `fastpoi evaluate --json`, for each seed.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from bench import commands, machine

FILTERS = "--set min_poi_users=5 --set min_user_pois=5"
# Data, flags, seeds. Rows that share their targets stand together.
ROWS = [
    ("NYC", "", 3),
    ("NYC", "--model msan", 3),
    ("NYC", "--model msan --set category_levels=1", 1),
    ("NYC", "--model msan --set intention=false", 1),
    ("NYC", "--model msan --set geography=none", 1),
    ("NYC", "--model msan --set poi_loss_weight=0.3", 1),
    ("NYC", "--model msan --set poi_loss_weight=0.9", 1),
    ("NYC", "--protocol trajectory", 3),
    ("NYC", "--protocol trajectory --target-time", 3),
    ("NYC", "--protocol trajectory --set history=training", 1),
    ("NYC", "--protocol trajectory --set history=trajectory", 1),
    ("NYC", f"--model bilstm {FILTERS}", 1),
    ("NYC", f"--model bilstm {FILTERS} --set popularity_weight=1 --set power=0", 1),
    ("NYC", f"--model bilstm {FILTERS} --set decay_km=1", 1),
    ("Gowalla", "", 3),
]
METRICS = ("acc@1", "acc@10", "acc@20", "ndcg@10", "mrr")


def measure(data: list[str], flags: str, seeds: int) -> dict[str, Any]:
    results, seconds = [], []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as run:
            seconds.append(commands.fastpoi("train", *data, "--out", run, "--seed", seed, *flags.split()).seconds)
            results.append(json.loads(commands.fastpoi("evaluate", run, "--json").output))

    def chosen(metrics: dict[str, float]) -> dict[str, float]:
        return {name: round(metrics[name], 4) for name in METRICS}

    return {
        "targets": results[0]["targets"],
        "model": chosen({name: statistics.mean(result["model"][name] for result in results) for name in METRICS}),
        "standard_errors": chosen(results[0]["standard_errors"]["model"]),
        "baselines": {name: chosen(metrics) for name, metrics in results[0]["baselines"].items()},
        "seeds": [chosen(result["model"]) | {"epoch": result["epoch"]} for result in results],
        "train_s": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("nyc", "categories", "gowalla"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="+", help="measure only their rows, and keep the others")
    paths, stored = parser.parse_args(), machine.RESULTS / "accuracy.json"
    earlier = json.loads(stored.read_text())["rows"]
    data = {"NYC": [paths.nyc, "--categories", paths.categories], "Gowalla": [paths.gowalla]}
    rows = []
    for number, (name, flags, seeds) in enumerate(ROWS):
        if paths.models and (flags.split()[1] if flags.startswith("--model") else "msan-plus") not in paths.models:
            rows.append(earlier[number])
            continue
        rows.append({"data": name, "flags": flags} | measure(data[name], flags, seeds))
        print(name, flags, rows[-1]["model"], rows[-1]["train_s"], flush=True)
    machine.store(stored, rows)


if __name__ == "__main__":
    main()
