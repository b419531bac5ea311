"""A trained run: evaluation and recommendations."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.read import read_history
from fastpoi.data.sources import Source
from fastpoi.data.times import parse_moment
from fastpoi.errors import InputError
from fastpoi.models import build_model
from fastpoi.models.ranking import Ranker
from fastpoi.training.display import Display
from fastpoi.training.evaluation import chunks, rank_targets, report
from fastpoi.training.folder import CHECKPOINT, DATA, MODEL, RunFolder, checksum
from fastpoi.training.recommendations import recommend
from fastpoi.training.requests import Directory, Histories
from fastpoi.training.team import Team, find_device

MAX_K = 10_000
Moment = str | int | datetime


class _Loaded(NamedTuple):
    config: Config
    data: dict[str, Any]
    progress: dict[str, Any]
    ranker: Ranker
    directory: Directory


def load(path: str | os.PathLike[str], device: str | torch.device | None = None) -> Run:
    """Open a run folder. `device` is by default a GPU where there is one."""
    run = Run(path, find_device(device))
    run.loaded()
    return run


class Run:
    """Made by `fastpoi.train` and `fastpoi.load`. Threads may share one."""

    def __init__(self, path: str | os.PathLike[str], device: torch.device) -> None:
        self.folder, self.device = RunFolder(os.path.abspath(path)), device
        self._loaded: _Loaded | None = None
        self._lock = threading.Lock()

    def loaded(self) -> _Loaded:
        with self._lock:
            if self._loaded is None:
                self._loaded = self._load()
            return self._loaded

    def _load(self) -> _Loaded:
        folder = self.folder
        config, data = folder.read_settings()
        if not folder.has(MODEL) and not folder.has(CHECKPOINT):
            raise InputError(f"{folder.path} has no weights yet; finish its training with --resume")
        arrays, _ = folder.load(DATA)
        if checksum(arrays) != data["checksum"]:
            raise folder.damaged(DATA, "it belongs to another run")
        weights, progress = folder.load(MODEL)
        corpus = Corpus.from_arrays(arrays)
        with torch.random.fork_rng([]):  # the weights that are drawn here are replaced at once
            model = build_model(config, corpus.all_training() if progress["refit_epochs"] else corpus)
        try:
            model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, assign=True)
        except RuntimeError as error:
            raise folder.damaged(MODEL, "its weights do not fit the settings and the data") from error
        ranker = Ranker(model.to(self.device).eval().requires_grad_(False))
        return _Loaded(config, data, progress, ranker, Directory(model.corpus))

    @property
    def config(self) -> Config:
        return self.loaded().config

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """The losses and validation scores of each epoch; for a refit, those of the search before it, if any."""
        progress = self.folder.facts(CHECKPOINT) if self.folder.has(CHECKPOINT) else self.loaded().progress
        return progress["search_history"] or progress["history"]

    def evaluate(self, split: str = "test", verbose: bool = False) -> dict[str, Any]:
        """Rank every held-out check-in of `split` among all POIs, with the model and the counting baselines."""
        config, data, progress, ranker, _ = self.loaded()
        if split not in ("test", "validation"):
            raise InputError(f"split is {split!r}; choose test or validation")
        if config.refit:
            raise InputError("this run was trained with --refit, so nothing is held out; evaluate a run without it")
        corpus = ranker.model.corpus
        targets = corpus.test if split == "test" else corpus.validation
        if not len(targets):
            raise InputError(f"the run has no {split} check-ins; a user needs at least three")
        with Display(verbose).bar("ranking", len(targets)) as advance:
            ranks = rank_targets(ranker, targets, Team(), advance)
        return {
            "model_name": config.model,
            "protocol": config.protocol,
            "split": split,
            "target_time": config.target_time,
            "epoch": progress["best_epoch"],
            "pois": corpus.pois,
            "notes": data["split_notes"],
        } | report(corpus, targets, ranks)

    def recommend(
        self,
        users: Any = None,
        *,
        history: Source | None = None,
        k: int = 10,
        at: Moment | None = None,
        new_only: bool = False,
    ) -> pd.DataFrame:
        """The top `k` POIs for one user id, a list of them, or the users of `history`. With neither, for all users.

        Args:
            history: fresh check-ins, as a DataFrame or a file. They are added to what the run knows of their users.
            at: the time of the next check-in. A target_time run needs it, and others refuse it.
            new_only: leave out the POIs that a user has visited.

        Returns:
            The columns user, rank, poi, score, category, latitude, longitude, distance_km (from the last check-in),
            is_return and source, which is "popular" for an empty history and otherwise "model".
        """
        frames = list(self.recommend_batches(users, history=history, k=k, at=at, new_only=new_only))
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def recommend_batches(
        self,
        users: Any = None,
        *,
        history: Source | None = None,
        k: int = 10,
        at: Moment | None = None,
        new_only: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """`recommend`, a batch of users at a time."""
        if not isinstance(k, Integral) or not 1 <= k <= MAX_K:
            raise InputError(f"k is {k!r}; it must be a whole number from 1 to {MAX_K:,}")
        moment = self.moment(at)
        for histories in self.histories(users, history):
            yield recommend(self.loaded().ranker, histories, int(k), moment, new_only)

    def moment(self, at: Moment | None) -> tuple[int, int | None] | None:
        """`at` as Unix seconds, and its UTC offset if it or the run's zone names one."""
        config, data = self.loaded()[:2]
        if config.target_time and at is None:
            raise InputError("this run was trained with --target-time; give the time of the next check-in with --at")
        if at is None:
            return None
        if not config.target_time:
            raise InputError("this run was trained without --target-time, so it cannot use --at; leave that out")
        date_order = config.date_order or data["date_order"]
        seconds, offset = parse_moment(at, self._zone(), date_order)
        return seconds, offset if config.timezone else parse_moment(at, None, date_order)[1]

    def histories(self, users: Any, history: Source | None) -> Iterator[Histories]:
        config, _, _, _, directory = self.loaded()
        if history is None:
            many = isinstance(users, Sequence | np.ndarray | pd.Series | pd.Index | set) and not isinstance(users, str)
            numbers = (
                np.arange(directory.corpus.users)
                if users is None
                else directory.find_users(list(users) if many else [users])
            )
            return (directory.stored(numbers[chunk]) for chunk in chunks(max(len(numbers), 1), config.context))
        if users is not None:
            raise InputError("users and history are both given; pass one, and name users in the history's user column")
        return self._fresh(history)

    def _zone(self) -> str:
        """The run's zone; without one, the offset that its newest check-ins had."""
        config, data = self.loaded()[:2]
        offset = data["usual_utc_offset_minutes"]
        return config.timezone or f"UTC{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}"

    def _fresh(self, history: Source) -> Iterator[Histories]:
        config, data, _, _, directory = self.loaded()
        options = replace(config, timezone=self._zone(), date_order=config.date_order or data["date_order"])
        checkins, read = read_history(history, options)
        for cause, count in read.skipped.counts.items():
            lines = ", ".join(map(str, read.skipped.lines[cause][:5]))
            warnings.warn(f"skipped {count:,} of the history's rows: {cause} (at {lines})", stacklevel=4)
        if not len(checkins.user_ids):
            yield directory.nobody()
        for chunk in chunks(len(checkins.user_ids), config.context):
            yield directory.fresh(checkins, chunk)
