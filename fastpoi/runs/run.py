"""A trained run: evaluation and recommendations."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.read import read_history
from fastpoi.data.read.sources import Source
from fastpoi.data.read.times import parse_moment
from fastpoi.data.text import quoted
from fastpoi.devices import Placement, explaining_memory, find_placement
from fastpoi.errors import InputError
from fastpoi.evaluation.metrics import CUTOFFS
from fastpoi.evaluation.ranking import Ranker, chunks
from fastpoi.evaluation.split import Split
from fastpoi.models import build_model, check_encoder
from fastpoi.models.base import Recommender
from fastpoi.runs.clocks import Clocks
from fastpoi.runs.filters import Filters, checked_radius
from fastpoi.runs.folder import CHECKPOINT, DATA, MODEL, RunFolder, checksum
from fastpoi.runs.migrations import migrate_data, migrate_facts, migrate_weights
from fastpoi.runs.recommendations import Asked, Server, When, ask
from fastpoi.runs.requests import Directory, Histories

MAX_K = 10_000
_ROWS_AT_ONCE = 100_000  # of the result
_MASK_BYTES = 1 << 26  # with a radius, each user has a byte for each POI
_SMALLER_MODEL = "train with a lower dim or context"
Moment = str | int | datetime


class _Loaded(NamedTuple):
    config: Config
    data: dict[str, Any]
    progress: dict[str, Any]
    ranker: Ranker
    directory: Directory
    server: Server


def load(
    path: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    backend: str | None = None,
    model: nn.Module | None = None,
) -> Run:
    """Open a run folder.

    Args:
        device, backend: as in `train`.
        model: for a run around your own encoder, an encoder like it. A copy of it gets the stored weights.
    """
    run = Run(path, find_placement(device, backend), model)
    run.loaded()
    return run


class Run:
    """Made by `fastpoi.train` and `fastpoi.load`. Threads may share one."""

    def __init__(self, path: str | os.PathLike[str], placement: Placement, encoder: nn.Module | None = None) -> None:
        self.folder, (self.device, self.backend) = RunFolder(os.path.abspath(os.path.expanduser(path))), placement
        self._encoder, self._lock = encoder, threading.Lock()
        self._loaded: _Loaded | None = None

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
        check_encoder(config, self._encoder)
        rows, data = folder.load(DATA), migrate_facts(data)
        if checksum(rows.arrays) != data["checksum"]:
            raise folder.damaged(DATA, "it belongs to another run")
        stored, corpus = folder.load(MODEL), Corpus.from_arrays(migrate_data(rows, config.protocol))
        weights, progress = migrate_weights(stored, config), stored.facts
        corpus = corpus.all_training() if progress["refit_epochs"] else corpus
        try:
            with torch.random.fork_rng([]), explaining_memory(self.device, _SMALLER_MODEL):
                tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
                model = build_model(config, corpus, self._encoder, tensors).to(self.device)
        except RuntimeError as error:
            raise folder.misfit(MODEL, self._encoder is not None, error) from error
        ranker = Ranker(model.eval().requires_grad_(False), self.backend)
        return _Loaded(
            config,
            data,
            progress,
            ranker,
            Directory(corpus, Clocks(config, data, corpus), data.get("parent_names", [])),
            Server(ranker),
        )

    @property
    def config(self) -> Config:
        return self.loaded().config

    @property
    def model(self) -> Recommender:
        """The trained module. Your own encoder is its `encoder`."""
        return self.loaded().ranker.model

    @property
    def history(self) -> list[dict[str, float]]:
        """The losses and validation scores of each epoch; for a refit, those of the search before it, if any."""
        return self._progress["search_history"] or self._progress["history"]

    @property
    def training_seconds(self) -> float | None:
        """The time of all epochs, with their validation. A run of format 1 does not know it."""
        return self._progress.get("seconds")

    @cached_property
    def _progress(self) -> dict[str, Any]:
        return self.folder.facts(CHECKPOINT) if self.folder.has(CHECKPOINT) else self.loaded().progress

    @cached_property
    def split(self) -> Split:
        """The run's rows and targets, to judge another model on."""
        if self.config.refit:
            raise InputError("this run was trained with --refit, so nothing is held out; evaluate a run without it")
        return Split(self.model.corpus, self.config, self.loaded().data["split_notes"])

    def evaluate(self, split: str = "test", verbose: bool = False, **options: Any) -> dict[str, Any]:
        """Rank every target of `split` among all POIs, beside the baselines.

        Options are `cutoffs`, `new_only`, and `target_time`, which tells the model each target's time.
        """
        return self.judge(split, verbose=verbose, **options)[1]

    def ranks(self, split: str = "test", new_only: bool = False, target_time: bool = False) -> pd.DataFrame:
        """A row for each target: user, poi, time, rank, is_return, and each baseline's rank."""
        return self.judge(split, new_only=new_only, target_time=target_time)[0]

    def judge(
        self,
        split: str = "test",
        *,
        cutoffs: Sequence[int] = CUTOFFS,
        new_only: bool = False,
        target_time: bool = False,
        verbose: bool = False,
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        """`ranks` and `evaluate` from one pass."""
        config, _, progress, ranker, *_ = self.loaded()
        if target_time:
            self._require_timed("--target-time")
        told, options = (
            target_time or config.target_time,
            {"cutoffs": cutoffs, "new_only": new_only, "verbose": verbose},
        )
        with explaining_memory(self.device, _SMALLER_MODEL):
            ranks, result = self.split.judge(ranker, split, target_time=told, **options)  # type: ignore[arg-type]
        return ranks, result | {
            "model_name": config.model,
            "epoch": progress["best_epoch"],
        }

    def recommend(self, users: Any = None, **options: Any) -> pd.DataFrame:
        """The rows of `recommend_batches`, which has the options, as one table."""
        frames = list(self.recommend_batches(users, **options))
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def recommend_batches(
        self,
        users: Any = None,
        *,
        history: Source | None = None,
        k: int = 10,
        at: Moment | None = None,
        near: Any = None,
        within_km: float | None = None,
        categories: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        new_only: bool = False,
        min_visitors: int = 2,
    ) -> Iterator[pd.DataFrame]:
        """The top `k` POIs, a batch of users at a time. Filters apply before the top is taken, and change no score.

        Args:
            users: one id or a collection. By default those of `history`; else, with `near`, one new user; else all.
            history: fresh check-ins, as a DataFrame or a file. They are added to what the run knows of their users.
            at: the time of the next check-in. A target_time run needs it.
            near: (latitude, longitude) of where the user is now, in place of their last check-in's.
            within_km: of there.
            categories: names or ids of categories, or names of their parents.
            candidates, exclude: the only POI ids that may be chosen, and some that may not.
            new_only: leave out the POIs that a user has visited.
            min_visitors: a POI that is new to the user, and is not among `candidates`, needs so many visitors, or it
                may be somebody's home.

        Yields:
            The columns user, rank, poi, score, category, latitude, longitude, distance_km (from where the user is),
            is_return, source, and name if the run has names. With no history, `source` is "popular" or "nearby".
        """
        if not isinstance(k, Integral) or not 1 <= k <= MAX_K:
            raise InputError(f"k is {k!r}; it must be a whole number from 1 to {MAX_K:,}")
        if not isinstance(min_visitors, Integral) or min_visitors < 0:
            raise InputError(
                f"min_visitors is {min_visitors!r}; it must be a whole number, and 1 offers every visited POI"
            )
        *_, directory, server = self.loaded()
        place, radius = None if near is None else server.offers.position(near), checked_radius(within_km)
        filters = Filters(
            int(min_visitors), new_only, radius, None if categories is None else directory.find_categories(categories)
        )
        lists = {name: own for name, own in (("candidates", candidates), ("exclude", exclude)) if own is not None}
        most_users = min(
            _ROWS_AT_ONCE // int(k), _ROWS_AT_ONCE if radius is None else _MASK_BYTES // directory.corpus.pois
        )
        for asked in self.requests(users, history, at, most_users, anonymous=place is not None):
            while lists:  # once the history's own POIs are known
                name, own = lists.popitem()
                filters = filters._replace(**{name: directory.find_pois(name, own, asked.histories.fresh)})  # type: ignore[arg-type]
            with explaining_memory(self.device, f"lower k ({k}), or {_SMALLER_MODEL}"):
                frame = server.recommend(asked, int(k), filters, place)
            yield frame

    def requests(
        self, users: Any, history: Source | None, at: Moment | None, most_users: int, anonymous: bool = False
    ) -> Iterator[Asked]:
        """What the model is asked, a batch of users at a time. With neither users nor a history, for all users or for
        one who is `anonymous`."""
        config, _, _, _, directory, _ = self.loaded()
        when = self._moment(at)
        batches: Iterable[Histories]
        if history is not None and users is not None:
            raise InputError("users and history are both given; pass one, and name users in the history's user column")
        if history is not None:
            batches = self._fresh(history, most_users)
        elif users is None and anonymous:
            batches = [directory.nobody()]
        else:
            numbers = np.arange(directory.corpus.users) if users is None else directory.find_users(users)
            batches = (
                directory.stored(numbers[own]) for own in chunks(max(len(numbers), 1), config.context, most_users)
            )
        return (ask(histories, config, when, directory.clocks) for histories in batches)

    def _require_timed(self, flag: str) -> None:
        if not self.config.takes_time:
            raise InputError(
                f"this run has not learned from its targets' times, so it cannot use {flag}; leave that out, or "
                "train with --set timed_share=0.4 to answer with or without it"
            )

    def _moment(self, at: Moment | None) -> When:
        config, data = self.loaded()[:2]
        if config.target_time and at is None:
            raise InputError("this run was trained with --target-time; give the time of the next check-in with --at")
        if at is None:
            return None
        self._require_timed("--at")
        return parse_moment(
            at, config.time_unit if config.time_unit == "min" else None, config.date_order or data["date_order"]
        )

    def _fresh(self, history: Source, most_users: int) -> Generator[Histories, None, None]:
        config, data, _, _, directory, _ = self.loaded()
        options = replace(config, date_order=config.date_order or data["date_order"])
        checkins, read = read_history(history, options, data["clock"] or "local", directory.settle)
        for cause, count in read.skipped.counts.items():
            lines = ", ".join(map(str, read.skipped.lines[cause][:5]))
            warnings.warn(f"skipped {count:,} of the history's rows: {cause} (at {lines})", stacklevel=5)
        if not len(checkins.user_ids):
            yield directory.nobody()
            return
        numbers = directory.number(checkins)
        if (numbers[0] >= directory.corpus.pois).all():
            example = quoted(directory.corpus.poi_ids[0].as_py())
            warnings.warn(f"the run knows none of the history's POIs; its ids look like {example}", stacklevel=5)
        for chunk in chunks(len(checkins.user_ids), config.context, most_users):
            yield directory.fresh(checkins, numbers, chunk)
