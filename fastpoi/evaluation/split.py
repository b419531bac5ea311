"""A split of check-ins, and the one evaluation of any model on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from fastpoi.config import given_settings
from fastpoi.data.batches import Epoch
from fastpoi.data.checkins import PARTS
from fastpoi.data.corpus import Corpus
from fastpoi.data.options import DataSettings
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.data.read.report import Report
from fastpoi.data.read.sources import Source
from fastpoi.data.sequences import spread
from fastpoi.display import Display
from fastpoi.errors import InputError
from fastpoi.evaluation.baselines import baseline_ranks
from fastpoi.evaluation.metrics import CUTOFFS
from fastpoi.evaluation.outside import PaddedBatch, padded_batch, rank_lists, rank_scores, scoring_batches
from fastpoi.evaluation.ranking import Ranked, Ranker, rank_targets
from fastpoi.evaluation.reports import report
from fastpoi.evaluation.visits import Visits
from fastpoi.settings import unknown_setting

MAX_CUTOFF, _SCORES_AT_ONCE = 1000, 1 << 24
Judged = Callable[[PaddedBatch], Any] | pd.DataFrame | Ranker


def split(
    checkins: Source,
    *,
    validation: Source | None = None,
    test: Source | None = None,
    pois: Source | None = None,
    categories: Source | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Split:
    """Read and split check-ins as `fastpoi.train` would, for a model with its own loop.

    Args:
        validation, test: files of held-out check-ins, which make the protocol `given`.
        settings: any reading or split setting, such as protocol="time".
    """
    given = with_protocol(given_settings(settings), validation, test)
    for name in given.keys() - DataSettings.names():
        raise unknown_setting(name, DataSettings.names())
    return read_split(DataSettings(**given), Display(verbose), checkins, validation, test, pois, categories)[0]


def with_protocol(settings: dict[str, Any], validation: Source | None, test: Source | None) -> dict[str, Any]:
    return settings if validation is None and test is None else {"protocol": "given"} | settings


def read_split(
    settings: DataSettings,
    display: Display,
    checkins: Source,
    validation: Source | None,
    test: Source | None,
    pois: Source | None,
    categories: Source | None,
) -> tuple[Split, Report]:
    files = {part: own for part, own in (("validation", validation), ("test", test)) if own is not None}
    if files and settings.protocol != "given":
        raise InputError(f"protocol {settings.protocol} makes its own split; leave it out, or the held-out files")
    held_out = files if settings.protocol == "given" else None
    rows, read = read_checkins(checkins, settings, pois=pois, categories=categories, held_out=held_out)
    for line in read.lines(short=True):
        display.say(line)
    rows, partition = split_checkins(rows, settings)
    if partition.part.all():
        raise InputError("there are no training check-ins")
    made = Split(Corpus.build(rows, partition), settings, partition.notes)
    for note, count in made.notes.items():
        display.say(f"{note}: {count:,}")
    for part, sizes in made.sizes.items():
        display.say(f"{part}: {describe_sizes(sizes)}")
    return made, read


def describe_sizes(sizes: dict[str, int]) -> str:
    words = {"pois": "POIs", "checkins": "check-ins"}
    return ", ".join(f"{count:,} {words.get(name, name)}" for name, count in sizes.items())


class Split:
    """Made by `fastpoi.split`, or a run's `split`. Users and POIs are numbered from 0, in the order of their ids.

    Attributes:
        user_ids, poi_ids: arrays of text.
        coords: [P, 2] degrees, or None. Where `placed` is false they are borrowed.
        counts, visitors: [P] check-ins and distinct users, in training rows.
        categories: [P] numbers, and -1 for none.
        checkins: the users, POIs and Unix times of the training rows, for NextPOIHead.
    """

    def __init__(self, corpus: Corpus, settings: DataSettings, notes: dict[str, int]) -> None:
        self.corpus, self.settings, self.notes = corpus, settings, notes

    user_ids = cached_property(lambda self: self.corpus.user_ids.to_numpy(zero_copy_only=False))
    poi_ids = cached_property(lambda self: self.corpus.poi_ids.to_numpy(zero_copy_only=False))
    placed = cached_property(lambda self: torch.tensor(self.corpus.poi_placed))
    coords = cached_property(lambda self: torch.tensor(self.corpus.poi_coords) if self.placed.any() else None)
    counts = cached_property(lambda self: torch.tensor(self.corpus.poi_counts))
    visitors = cached_property(lambda self: torch.tensor(self.corpus.poi_users))
    categories = cached_property(lambda self: torch.tensor(self.corpus.poi_category, dtype=torch.int64))
    checkins = cached_property(lambda self: tuple(torch.tensor(own).long() for own in self.corpus.training_checkins()))
    sizes = cached_property(lambda self: self.corpus.sizes())
    _visits = cached_property(lambda self: Visits(self.corpus))

    def batches(
        self, part: str = "train", context: int = 100, batch_size: int = 64, seed: int = 0
    ) -> Iterator[PaddedBatch]:
        """For "train", every target once, in windows that `seed` cuts and shuffles. Else a history for each target."""
        for name, value, least in (("context", context, 1), ("batch_size", batch_size, 1), ("seed", seed, 0)):
            if not isinstance(value, Integral) or value < least:
                raise InputError(f"{name} is {value!r}; it must be a whole number from {least} up")
        if part != "train":
            histories = self.corpus.histories(self._targets(part), self.settings.history)
            return scoring_batches(self.corpus, histories.recent(context), batch_size)
        plan = Epoch(self.corpus, context, 1, False, np.random.default_rng(seed), self.settings.history)
        chosen = (slice(first, first + batch_size) for first in range(0, len(plan.starts), batch_size))
        return (padded_batch(plan.corpus, *spread(plan.starts[own], plan.stops[own])) for own in chosen)

    def targets(self, part: str = "test") -> pd.DataFrame:
        """The user and time of each target, which is all that tells them apart."""
        return self._identify(self._targets(part)).drop(columns="poi")

    def to_frame(self) -> pd.DataFrame:
        """Every row, with its part in `split` and whether it is `scored`. Protocol `given` reads it back."""
        corpus, rows = self.corpus, np.arange(len(self.corpus.poi))
        coords, category = (
            np.where(corpus.poi_placed[:, None], corpus.poi_coords, np.nan)[corpus.poi],
            corpus.poi_category[corpus.poi],
        )
        return self._identify(rows).assign(
            utc_offset_minutes=corpus.utc_offset_minutes,
            latitude=coords[:, 0],
            longitude=coords[:, 1],
            category=corpus.category_names.take(pa.array(category, mask=category < 0)).to_pandas(),
            trajectory=np.cumsum(corpus.opens) - 1,
            split=np.array(PARTS, object)[corpus.part],
            scored=np.isin(rows, np.append(corpus.validation, corpus.test)),
        )

    def ranks(self, score: Judged, part: str = "test", **options: Any) -> pd.DataFrame:
        """A row for each target: user, poi, time, rank, is_return and each baseline's rank. See `evaluate`."""
        return self.judge(score, part, **options)[0]

    def evaluate(self, score: Judged, part: str = "test", **options: Any) -> dict[str, Any]:
        """Rank every target of `part` among all POIs, beside the baselines. Ties and NaN count against the model.

        Args:
            score: a function from a batch to scores [B, P], or a table of top-k lists.
            options: `cutoffs`; `new_only`, to rank first visits among the POIs that their user has not visited; and
                for a function, `context` and `batch_size`.
        """
        return self.judge(score, part, **options)[1]

    def judge(
        self,
        score: Judged,
        part: str = "test",
        *,
        cutoffs: Sequence[int] = CUTOFFS,
        new_only: bool = False,
        context: int = 100,
        batch_size: int = 256,
        target_time: bool = False,
        verbose: bool = False,
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        """`ranks` and `evaluate` from one pass. `target_time` is for a run's own model."""
        if target_time and not isinstance(score, Ranker):
            raise InputError("target_time is for a run's own model; a batch for scoring holds nothing of its targets")
        corpus, targets, cutoffs = self.corpus, self._targets(part), _checked(cutoffs)
        if new_only and not len(targets := targets[self._visits.is_first[targets]]):
            raise InputError(f"no {part} target is a first visit, so there is nothing new to rank")
        k, visits = min(cutoffs[-1], corpus.pois), self._visits if new_only else None
        if isinstance(score, Ranker):
            with Display(verbose).bar("ranking", len(targets)) as advance:
                ranked = rank_targets(score, targets, advance, k=k, visits=visits, target_time=target_time)
        elif callable(score):
            everything, most = self._targets(part), max(1, _SCORES_AT_ONCE // corpus.pois)
            ranked = rank_scores(
                score, self.batches(part, context, min(batch_size, most)), corpus, everything, k, visits
            )
            ranked = Ranked(*(column[np.searchsorted(everything, targets)] for column in ranked))
        elif isinstance(score, pd.DataFrame) or hasattr(score, "__arrow_c_stream__"):
            ranked = rank_lists(
                score if isinstance(score, pd.DataFrame) else pa.table(score).to_pandas(), corpus, targets, k, visits
            )
        else:
            raise InputError(
                f"score is a {type(score).__name__}; pass a function of a batch, or a table of top-k lists"
            )
        counted = baseline_ranks(self._visits, corpus.histories(targets, self.settings.history), new_only)
        ranks = self._identify(targets).assign(rank=ranked.ranks, is_return=~self._visits.is_first[targets], **counted)
        shown = {cutoff: ranked.best[:, :cutoff] for cutoff in cutoffs}
        return ranks, {
            "model_name": "model",
            "protocol": self.settings.protocol,
            "target_rule": self.settings.targets,
            "history": self.settings.history,
            "split": part,
            "new_only": new_only,
            "target_time": target_time,
            "cutoffs": cutoffs,
            "pois": corpus.pois,
            "notes": self.notes,
            "sizes": self.sizes,
            "coverage": {
                f"coverage@{n}": np.count_nonzero(np.bincount(ids[ids >= 0])) / corpus.pois for n, ids in shown.items()
            },
        } | report(ranks, cutoffs)

    def _targets(self, part: str) -> np.ndarray:
        if part not in PARTS[1:]:
            raise InputError(f"split is {part!r}; choose test or validation")
        if not len(targets := getattr(self.corpus, part)):
            hint = "a user needs at least three" if self.settings.protocol == "last" else "a target needs a history"
            raise InputError(f"there are no {part} check-ins to score; {hint}")
        return targets

    def _identify(self, rows: np.ndarray) -> pd.DataFrame:
        corpus, time = self.corpus, pd.to_datetime(self.corpus.time[rows], unit="s", utc=True)
        return pd.DataFrame(
            {"user": self.user_ids[corpus.user_of(rows)], "poi": self.poi_ids[corpus.poi[rows]], "time": time}
        )


def _checked(cutoffs: Any) -> list[int]:
    listed = [cutoffs] if isinstance(cutoffs, Integral) else list(cutoffs)
    if not 1 <= len(listed) <= 20 or not all(isinstance(k, Integral) and 1 <= int(k) <= MAX_CUTOFF for k in listed):
        raise InputError(f"cutoffs is {cutoffs!r}; give up to 20 whole numbers from 1 to {MAX_CUTOFF:,}")
    return sorted(set(map(int, listed)))
