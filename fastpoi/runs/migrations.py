"""The arrays of earlier formats, as this version names them. Opening a run never changes its files."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.read import read_history
from fastpoi.data.read.cells import id_text
from fastpoi.data.read.sources import Source
from fastpoi.data.sequences import owners
from fastpoi.errors import InputError
from fastpoi.runs.folder import Stored

Arrays = dict[str, np.ndarray]

# Format 1's first names of weights, in the order in which its optimiser numbered them.
_FORMAT_1 = {
    "attention": {
        "table": "head.embedding.weight",
        "times": "inputs.times",
        "scorer": "head.scorer",
        "intervals": "encoder.intervals",
        "sequence_encoder": "inputs",
        "layers": "encoder.layers",
        "norm": "head.norm",
        "output": "head.output",
        "semantic_encoder": "intention.semantic_encoder",
        "intention_module": "intention",
        "intention_output": "intention.output",
        "return_head": "head.returns",
    },
    "bilstm": {"table": "head.embedding.weight", "times": "times", "scorer": "head.scorer"}
    | {name: name for name in ("onwards", "backwards", "preference", "output")},
}


def _first_names(config: Config) -> dict[str, str]:
    return _FORMAT_1["bilstm" if config.model == "bilstm" else "attention"]


def _renamed(name: str, config: Config) -> str:
    first, dot, rest = name.partition(".")
    return _first_names(config).get(first, first) + dot + rest


def migrate_data(stored: Stored, protocol: str) -> Arrays:
    """Format 1 kept only POIs that have coordinates, nothing of what a filter dropped, and where training ends."""
    if stored.format > 1:
        return stored.arrays
    offsets, time = stored.arrays["user_offsets"], stored.arrays["time"]
    part = (np.arange(len(time)) >= np.repeat(stored.arrays["train_stop"], np.diff(offsets))).astype(np.int8)
    opens = np.append(True, np.diff(time) > 86_400)
    part[stored.arrays["test"]], opens[offsets[:-1]] = 2, True
    if protocol == "trajectory" and len(stored.arrays["test"]):
        part[time >= time[stored.arrays["test"]].min()] = 2
    added: Arrays = {"part": part, "opens": opens}
    added |= {f"dropped_{name}": np.zeros(0, np.int64) for name in ("user", "poi", "time")}
    added |= {"dropped_user_ids": np.zeros(0, np.uint8), "dropped_user_ids.offsets": np.zeros(1, np.int64)}
    return stored.arrays | added | {"poi_placed": np.ones(len(stored.arrays["poi_coords"]), bool)}


def migrate_facts(data: dict[str, Any]) -> dict[str, Any]:
    """Format 1 said how it read times only in words, and never took a clock from a place."""
    if "clock" in data:
        return data
    words = data.get("local_time", "")
    return data | {"clock": "utc" if "read as UTC" in words else None, "utc_clocks": words.startswith("UTC, since")}


def has_same_checkins(corpus: Corpus, data: dict[str, Any], config: Config, source: Source) -> bool:
    """Whether a run of format 1 was made from `source`, which today's reader would give other rows and clocks.

    The file must have as many rows as then, and among them every stored one.
    """
    for time_unit in dict.fromkeys([config.time_unit, config.time_unit or "s"]):
        try:
            given, report = read_history(
                source, replace(config, timezone=config.timezone or "UTC", time_unit=time_unit)
            )
        except InputError:
            if time_unit == config.time_unit:
                raise
            return False
        rows = len(given.poi) + report.duplicates + report.skipped.counts.total()
        if rows != data["checkins"] + sum(data["skipped"].values()):
            return False
        user, poi = (
            pc.index_in(id_text(old), new).fill_null(-1).to_numpy()
            for old, new in ((corpus.user_ids, given.user_ids), (corpus.poi_ids, given.poi_ids))
        )
        stored = np.repeat(user, np.diff(corpus.user_offsets)), poi[corpus.poi], corpus.time
        found = owners(given.user_offsets), given.poi, given.time
        if (pd.MultiIndex.from_arrays(found).get_indexer(pd.MultiIndex.from_arrays(stored)) >= 0).all():
            return True
    return False


def migrate_weights(stored: Stored, config: Config) -> Arrays:
    if stored.format > 1:
        return stored.arrays
    return {_renamed(name, config): array for name, array in stored.arrays.items()}


def migrate_checkpoint(stored: Stored, config: Config, is_curve: dict[str, bool]) -> Arrays:
    """`is_curve` has the model's dense parameters in its order. Format 1 numbered them, with the curves last."""
    if stored.format > 1:
        return stored.arrays
    arrays, order = dict(stored.arrays), list(_first_names(config))
    old_names = {_renamed(name[6:], config): name[6:] for name in arrays if name.startswith("model.")}
    numbered = sorted(is_curve, key=lambda name: (is_curve[name], order.index(old_names[name].partition(".")[0])))
    state = {f"model.{name}": arrays.pop(f"model.{old}") for name, old in old_names.items()}
    for number, name in enumerate(numbered):
        moved = {
            "mean": f"adam.{number}.exp_avg",
            "square": f"adam.{number}.exp_avg_sq",
            "average": f"average.{number}",
        }
        state |= {f"{kind}.{name}": arrays[old] for kind, old in moved.items() if old in arrays}
    return state | {name: arrays[name] for name in ("moments", "steps", "loss_sums")}
