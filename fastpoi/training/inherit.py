"""Starting from an earlier run: its weights, matched by ids, and the check-ins that it has learned."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.options import SplitSettings
from fastpoi.data.read.cells import id_text
from fastpoi.data.sequences import owners
from fastpoi.errors import InputError
from fastpoi.models import build_model
from fastpoi.models.base import Recommender

_NOT_INHERITED = {*SplitSettings.names(), "seed", "epochs", "refit"}
_FIXED = ("model", "head", "dim", "geography")  # they decide what a row of the table means


def inherited_config(earlier: Config, given: dict[str, Any]) -> Config:
    """The earlier run's settings for reading, the model and the optimiser, under the `given` ones."""
    for name in _FIXED:
        if name in given and hasattr(earlier, name) and str(given[name]).strip().lower() != str(getattr(earlier, name)):
            raise InputError(
                f"{name} is {given[name]!r}, but the run to start from has {getattr(earlier, name)!r}; leave it out"
            )
    return Config(**{name: value for name, value in asdict(earlier).items() if name not in _NOT_INHERITED} | given)


def _among(ids: pa.Array, earlier: pa.Array) -> np.ndarray:
    """Each id's number among the `earlier` ones, which format 1 may spell otherwise, or -1."""
    if not pa.types.is_integer(ids.type):
        ids, earlier = (pc.if_else(own.is_valid(), id_text(own), None) for own in (ids, earlier))
    return pc.index_in(ids, earlier, skip_nulls=True).fill_null(-1).to_numpy()


def learned_rows(corpus: Corpus, earlier: Corpus) -> np.ndarray:
    """Bool [N]: the check-ins that the earlier run, or one that it started from, was trained on."""
    learned = (earlier.part == 0) | (earlier.inherited if len(earlier.inherited) else False)
    users, pois = _among(corpus.user_ids, earlier.user_ids), _among(corpus.poi_ids, earlier.poi_ids)
    if (pois < 0).all():
        raise InputError("the data and the run to start from have no POI in common; the two must spell the ids alike")

    def hashes(user: np.ndarray, poi: np.ndarray, time: np.ndarray) -> np.ndarray:
        return pd.util.hash_array(pd.util.hash_array(user.astype(np.int64) << 32 ^ poi) ^ time.view(np.uint64))

    known = np.sort(hashes(owners(earlier.user_offsets), earlier.poi, earlier.time)[learned])
    return pd.Index(hashes(users[owners(corpus.user_offsets)], pois[corpus.poi], corpus.time)).isin(known)


def without_learned_targets(corpus: Corpus, learned: np.ndarray, notes: dict[str, int]) -> Corpus:
    """What is left out is counted in `notes`."""
    targets = {part: getattr(corpus, part) for part in ("validation", "test")}
    for part, rows in targets.items():
        if count := int(learned[rows].sum()):
            notes[f"{part} targets left out as training rows of the earlier run"] = count
    return replace(corpus, inherited=learned, **{part: rows[~learned[rows]] for part, rows in targets.items()})


@torch.no_grad()
def initial_weights(
    config: Config, corpus: Corpus, encoder: nn.Module | None, earlier: Recommender
) -> dict[str, np.ndarray]:
    """A new model's weights, with the earlier one's wherever it has them. Rows are matched by their ids."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        model = build_model(config, corpus, encoder)
    weights, known, their_rows = model.state_dict(), earlier.state_dict(), earlier.row_ids()
    for name, blocks in model.row_ids().items():
        theirs = known.pop(name, None)
        for kind in blocks.keys() & their_rows.get(name, {}).keys():
            (rows, ids), (sources, their_ids) = blocks[kind], their_rows[name][kind]
            found = _among(ids, their_ids)
            weights[name].numpy()[rows[found >= 0]] = np.asarray(theirs)[sources[found[found >= 0]]]
    for name in weights.keys() & known.keys():
        if weights[name].shape != known[name].shape:
            raise InputError(
                f"the settings make {name} {list(weights[name].shape)}, but the run to start from has "
                f"{list(known[name].shape)}; leave out those that change the model's size"
            )
        weights[name] = known[name]
    return {name: own.contiguous().numpy() for name, own in weights.items()}
