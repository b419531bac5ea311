"""One table for several runs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd
import torch

from fastpoi.config import Config
from fastpoi.errors import InputError
from fastpoi.evaluation.comparisons import compare_ranks
from fastpoi.evaluation.metrics import CUTOFFS
from fastpoi.runs.run import Run, load


def compare(
    *runs: Any,
    split: str = "test",
    metric: str = "mrr",
    cutoffs: Sequence[int] = CUTOFFS,
    new_only: bool = False,
    device: str | torch.device | None = None,
    backend: str | None = None,
) -> pd.DataFrame:
    """A row for each model and baseline, on the same targets. Runs that differ only in seed are one row.

    Args:
        runs: folders or Runs, or lists of them. For other models, a dict from a name to a result of `Split.ranks`,
            or to a list of those, one for each seed.

    Returns:
        The columns name, baseline, seeds; each metric's mean and "std" over the seeds; and for `metric`, the paired
        difference from the best row, with the low and high ends of its 95% interval, clustered by user. Last
        comes the runs' mean of training_seconds.
    """
    outside: dict[str, list[pd.DataFrame]] = {}
    groups: dict[tuple[Any, ...], dict[Any, tuple[pd.DataFrame, float | None]]] = {}
    for given in _flat(runs):
        if isinstance(given, Mapping):
            outside |= {name: [own] if isinstance(own, pd.DataFrame) else list(own) for name, own in given.items()}
            continue
        run = given if isinstance(given, Run) else load(given, device, backend=backend)
        settings = asdict(run.config) | {
            "seed": None,
            "checkpoint_seconds": None,
            "data": run.loaded().data["checksum"],
        }
        if run.config.model == "custom":
            settings["encoder"] = repr(run.model.encoder)
        seeds = groups.setdefault(tuple(settings.items()), {})
        seeds[os.path.realpath(run.folder.path)] = (
            run.judge(split, new_only=new_only, cutoffs=cutoffs)[0],
            run.training_seconds,
        )
    named = dict(
        zip(_names([dict(key) for key in groups]), (list(seeds.values()) for seeds in groups.values()), strict=True)
    )
    if not named and not outside:
        raise InputError("there is nothing to compare; give at least one run")
    if clash := named.keys() & outside.keys():
        raise InputError(f"two rows are named {clash.pop()}; rename yours")
    ranks = {name: [own for own, _ in seeds] for name, seeds in named.items()}
    seconds = {name: pd.Series([own for _, own in seeds], dtype=float).mean() for name, seeds in named.items()}
    table = compare_ranks(ranks | outside, metric.lower(), sorted(set(cutoffs)))
    return table.assign(training_seconds=table["name"].map(seconds).where(~table["baseline"]))


def _flat(runs: Iterable[Any]) -> list[Any]:
    single = str | os.PathLike | Run | Mapping
    if any(not isinstance(own, single | Iterable) or isinstance(own, pd.DataFrame | bytes) for own in runs):
        raise InputError("compare takes run folders, Runs, and dicts from a name to a table of ranks")
    return [run for own in runs for run in ([own] if isinstance(own, single) else _flat(list(own)))]


def _names(rows: list[dict[str, Any]]) -> list[str]:
    """Each model's name, with the settings that are neither its defaults nor those of all rows."""
    names: list[str] = []
    for row in rows:
        chosen = {name: row[name] for name in ("model", "protocol", "head") if name in row}
        usual = asdict(Config(**chosen)) | ({"head": "own"} if "head" in row else {})
        changed = [
            key
            for key in usual
            if row[key] != usual[key] and (key == "head" or any(other.get(key) != row[key] for other in rows))
        ]
        model = row["encoder"].partition("(")[0] if "encoder" in row else row["model"]
        name = " ".join([model, *(f"{key}={row[key]}" for key in changed)])
        names.append(name if name not in names else f"{name} ({len(names) + 1})")
    return names
