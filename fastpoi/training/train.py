"""From a user's check-ins to a trained run."""

import os
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from fastpoi.config import Config, parse_settings
from fastpoi.data.corpus import Corpus
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.data.report import Report
from fastpoi.data.sources import Source
from fastpoi.errors import InputError
from fastpoi.training.display import Display
from fastpoi.training.folder import CHECKPOINT, DATA, RunFolder, checksum
from fastpoi.training.loop import fit
from fastpoi.training.run import Run
from fastpoi.training.team import Team, find_device, join_team

# What a resumed run may change: none of them alters a step.
_ADJUSTABLE = ("epochs", "max_epochs", "patience", "checkpoint_seconds")


def train(
    checkins: Source,
    out: str | os.PathLike[str],
    *,
    pois: Source | None = None,
    categories: Source | None = None,
    device: str | torch.device | None = None,
    resume: bool = False,
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Train a model and store it in the new folder `out`.

    Args:
        checkins, pois, categories: files or DataFrames; see docs/data.md.
        device: by default a GPU where there is one.
        resume: go on from the last checkpoint in `out`, with its settings.
        verbose: show notices and progress on standard error.
        settings: fields of `fastpoi.Config`, such as model="msan" or epochs=5.

    Returns:
        The run, which loads at its first use. Under torchrun only rank 0 writes it.
    """
    folder, chosen = RunFolder(out), find_device(device)
    given = parse_settings(settings)
    with join_team(chosen) as team, folder.claim(resume) if team.leads else nullcontext():
        display = Display(verbose and team.leads)
        stored = team.share(folder.read_settings() if team.leads and folder.has() else None)
        config = Config.create(**given) if stored is None else _resumed(stored[0], given, folder, team)
        corpus = _prepare(
            config, (checkins, pois, categories), folder, None if stored is None else stored[1], team, display
        )
        with torch.random.fork_rng([chosen] if chosen.type == "cuda" else []), torch.enable_grad():
            fit(config, corpus, folder, chosen, team, display)
        team.add(torch.zeros(1))  # no rank returns before the last file is written
    return Run(out, chosen)


def _resumed(stored: Config, given: dict[str, Any], folder: RunFolder, team: Team) -> Config:
    for name, value in given.items():
        if name not in _ADJUSTABLE and value != asdict(stored)[name]:
            raise InputError(
                f"{name} is {value!r}, but the run was started with {asdict(stored)[name]!r}; leave it out"
            )
    config = replace(stored, **given)
    if config.epochs != stored.epochs and team.leads and folder.has(CHECKPOINT):
        progress = folder.facts(CHECKPOINT)
        if config.refit and not (config.epochs and progress["refit_epochs"]):
            raise InputError("this run chooses its refit's epochs another way; leave --epochs out")
        if 0 < config.epochs < progress["epoch"] + bool(progress["step"]):
            raise InputError(
                f"epochs is {config.epochs}, but the run is already past that; ask for more, or leave it out"
            )
    return config


def _prepare(
    config: Config,
    sources: tuple[Source, Source | None, Source | None],
    folder: RunFolder,
    stored: dict[str, Any] | None,
    team: Team,
    display: Display,
) -> Corpus:
    """Read and split the data, check it against the stored run if there is one, and start the folder."""
    checkins, report = read_checkins(sources[0], config, pois=sources[1], categories=sources[2])
    for line in report.lines(short=True):
        display.say(line)
    filters = {name: value for name, value in asdict(config).items() if name.startswith("min_")}
    checkins, split = split_checkins(checkins, config.protocol, **filters)
    for note, count in split.notes.items():
        display.say(f"{note}: {count:,}")
    corpus = Corpus.build(checkins, split)
    learned_from = corpus.all_training() if config.refit and config.epochs else corpus
    if not (learned_from.train_stop - corpus.user_offsets[:-1] > 1).any():
        raise InputError("no user has two training check-ins, so there is nothing to learn; the last two are held out")
    if not config.epochs and not len(corpus.validation):
        raise InputError("there are no validation check-ins to stop on; pass --epochs N")

    arrays = corpus.to_arrays()
    fingerprint = checksum(arrays)
    if stored is not None and stored["checksum"] != fingerprint:
        raise InputError(
            f"the data differs from what {folder.path} was started on; pass the same files, or a new --out"
        )
    if team.share(fingerprint) != fingerprint:
        raise InputError(f"rank {team.rank} read other data than rank 0; give every machine the same files")
    if team.leads:
        folder.write_settings(config, _record(report, split.notes, fingerprint))
        if report.skipped.counts:
            folder.write("skipped.csv", report.write_skipped)
        folder.save(DATA, arrays, {})
    return corpus


def _record(report: Report, notes: dict[str, int], fingerprint: int) -> dict[str, Any]:
    time, offsets = report.checkins.time, report.checkins.utc_offset_minutes
    values, counts = np.unique(offsets[time >= time.max() - 7 * 86_400], return_counts=True)
    usual = int(values[counts.argmax()])
    return {"checksum": fingerprint, "split_notes": notes, "usual_utc_offset_minutes": usual, **report.summary()}
