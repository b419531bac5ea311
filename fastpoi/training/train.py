"""From a user's check-ins to a trained run."""

import copy
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fastpoi.config import Config, given_settings
from fastpoi.data.batches import training_spans
from fastpoi.data.corpus import Corpus
from fastpoi.data.read.report import Report
from fastpoi.data.read.sources import Source
from fastpoi.devices import explaining_memory, find_placement
from fastpoi.display import Display
from fastpoi.errors import InputError
from fastpoi.evaluation.split import read_split, with_protocol
from fastpoi.models import check_encoder
from fastpoi.models.base import Recommender
from fastpoi.models.custom import require_causal
from fastpoi.ops.backend import use_backend
from fastpoi.runs.folder import CHECKPOINT, DATA, INITIAL, SKIPPED, RunFolder, checksum
from fastpoi.runs.migrations import has_same_checkins, migrate_data
from fastpoi.runs.run import Run, load
from fastpoi.training.inherit import inherited_config, initial_weights, learned_rows, without_learned_targets
from fastpoi.training.loop import Job, fit
from fastpoi.training.processes import ProcessGroup, join_group
from fastpoi.training.self_check import working_placement

# What a resumed run may change: none of them alters a step.
_ADJUSTABLE = ("epochs", "max_epochs", "patience", "min_steps", "tolerance", "checkpoint_seconds")


def train(
    checkins: Source,
    out: str | os.PathLike[str],
    *,
    model: str | nn.Module | None = None,
    validation: Source | None = None,
    test: Source | None = None,
    pois: Source | None = None,
    categories: Source | None = None,
    init: str | os.PathLike[str] | Run | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    resume: bool = False,
    verbose: bool = True,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> Run:
    """Train a model and store it in the new folder `out`.

    Args:
        checkins, pois, categories: files or DataFrames; see docs/data.md.
        validation, test: files of held-out check-ins, which make the protocol `given`.
        model: a model's name, or your own causal encoder, of which a copy is trained; see docs/drop-in.md.
        init: an earlier run, whose settings and weights to start from. It is only read.
        device: by default a GPU where there is one, and where it agrees with the CPU.
        backend: "triton", "cpp" or "reference", for every op that has it. By default the fastest that works.
        resume: go on from the last checkpoint in `out`, with its settings.
        verbose: show notices and progress on standard error.
        callback: gets each epoch's number, losses and validation scores, once its checkpoint is written.
        settings: fields of `fastpoi.Config`, such as dim=32 or epochs=5.

    Returns:
        The run, which loads at its first use. Under torchrun only rank 0 writes it.
    """
    folder, placement = RunFolder(out), find_placement(device, backend)
    encoder = None if isinstance(model, str | None) else model
    given = given_settings(settings | {"model": model if encoder is None else "custom"})
    given, sources = with_protocol(given, validation, test), (checkins, validation, test, pois, categories)
    with join_group(placement.device) as group, folder.claim(resume) if group.leads else nullcontext():
        display = Display(verbose and group.leads)
        stored = group.share(folder.read_settings() if group.leads and folder.has() else None)
        started = stored is not None and group.share(group.leads and folder.has(DATA))
        if stored is not None and (init is not None) > (inherits := stored[1].get("inherits", False)):
            raise InputError(f"{folder.path} was not started from another run; leave --init out, or give a new --out")
        if stored is not None and inherits and init is None and not started:
            raise InputError(f"{folder.path} stopped before it had its first weights; pass --init again")
        earlier = _open_earlier(init, encoder) if init is not None and not started and group.leads else None
        if stored is not None:
            config = _resumed(stored[0], given, folder, group)
        else:
            config = (
                Config(**given) if init is None else inherited_config(group.share(earlier and earlier.config), given)
            )
        check_encoder(config, encoder)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(placement.device.type, enabled=False):
            encoder = None if encoder is None else _checked_copy(encoder, config, group)
            with explaining_memory(torch.device("cpu"), "train on fewer check-ins, such as a shorter period"):
                corpus = _prepare(config, sources, folder, stored and stored[1], group, display, earlier, encoder)
            del earlier
            placement = working_placement(placement, device is not None, config, encoder, group, display)
            sizes = ", ".join(
                f"{name} ({getattr(config, name) or '4096 at most'})" for name in ("batch_checkins", "context", "dim")
            )
            with (
                explaining_memory(placement.device, f"lower {sizes} or negatives ({config.negatives}) with --set"),
                torch.random.fork_rng([placement.device] if placement.device.type == "cuda" else []),
                use_backend(placement.backend),
            ):
                fit(Job(config, encoder, folder, placement, group, display, callback), corpus)
        group.add(torch.zeros(1))  # no rank returns before the last file is written
    return Run(out, placement, encoder)


def _open_earlier(init: str | os.PathLike[str] | Run, encoder: nn.Module | None) -> Recommender:
    return load(init.folder.path if isinstance(init, Run) else init, "cpu", model=encoder).model


def _checked_copy(encoder: nn.Module, config: Config, group: ProcessGroup) -> nn.Module:
    """With the leader's weights, since each process has made an encoder of its own."""
    own = copy.deepcopy(encoder).cpu().float()
    require_causal(own, config.dim, config.context)
    if group.size > 1:
        own.load_state_dict(group.share(own.state_dict()))
    return own


def _resumed(stored: Config, given: dict[str, Any], folder: RunFolder, group: ProcessGroup) -> Config:
    if str(given.get("model", stored.model)).strip().lower() != stored.model:
        raise InputError(f"model is {given['model']!r}, but the run was started with {stored.model!r}; leave it out")
    stored.check_names(given)
    config = replace(stored, **given)
    for name in given.keys() - _ADJUSTABLE:
        if (value := getattr(config, name)) != getattr(stored, name):
            raise InputError(
                f"{name} is {value!r}, but the run was started with {getattr(stored, name)!r}; leave it out"
            )
    if config.epochs != stored.epochs and group.leads and folder.has(CHECKPOINT):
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
    sources: tuple[Any, ...],
    folder: RunFolder,
    stored: dict[str, Any] | None,
    group: ProcessGroup,
    display: Display,
    earlier: Recommender | None,
    encoder: nn.Module | None,
) -> Corpus:
    """Read and split the data, check it against the stored run if there is one, and start the folder."""
    differs = InputError(
        f"the data differs from what {folder.path} was started on; pass the same files, or a new --out"
    )
    if stored is not None and "clock" not in stored and group.share(group.leads and folder.has(DATA)):
        # A run of format 1 goes on with the rows and the clocks that it stored.
        corpus = Corpus.from_arrays(
            group.share(migrate_data(folder.load(DATA), config.protocol) if group.leads else None)
        )
        if not has_same_checkins(corpus, stored, config, sources[0]):
            raise differs
        if group.leads:
            folder.write_settings(config, stored)
        return corpus
    split, report = read_split(config, display, *sources)
    corpus, learned = split.corpus, None
    if earlier is not None:
        learned = learned_rows(corpus, earlier.corpus)
    elif stored is not None and stored.get("inherits") and group.leads and folder.has(DATA):
        learned = folder.load(DATA).arrays["inherited"]
    if (learned := group.share(learned)) is not None:
        if len(learned) != len(corpus.poi):
            raise differs
        corpus = without_learned_targets(corpus, learned, left_out := dict[str, int]())
        split.notes |= left_out
        for note, count in left_out.items():
            display.say(f"{note}: {count:,}")
    if not len(training_spans(corpus.all_training() if config.refit and config.epochs else corpus, config.history)[0]):
        raise InputError("no user has two training check-ins in one history, so there is nothing to learn")
    if not config.epochs and not len(corpus.validation):
        raise InputError("there are no validation check-ins to stop on; pass --epochs N")

    arrays = corpus.to_arrays()
    fingerprint = checksum(arrays)
    if stored is not None and "clock" in stored and stored["checksum"] != fingerprint:
        raise differs
    if group.share(fingerprint) != fingerprint:
        raise InputError(f"rank {group.rank} read other data than rank 0; give every machine the same files")
    if group.leads:
        initial = None if earlier is None else initial_weights(config, corpus, encoder, earlier)
        folder.write_settings(config, _record(report, split.notes, fingerprint) | {"inherits": learned is not None})
        if initial is not None:
            folder.save(INITIAL, initial, {})
        for part, skipped in {"": report.skipped, **report.held_out_skipped}.items():
            if skipped.counts:
                folder.write(f"{part}-{SKIPPED}".lstrip("-"), skipped.write)
        folder.save(DATA, arrays, {})
    return corpus


def _record(report: Report, notes: dict[str, int], fingerprint: int) -> dict[str, Any]:
    time, offsets = report.checkins.time, report.checkins.utc_offset_minutes
    values, counts = np.unique(offsets[time >= time.max() - 7 * 86_400], return_counts=True)
    usual = int(values[counts.argmax()])
    return {
        "checksum": fingerprint,
        "split_notes": notes,
        "usual_utc_offset_minutes": usual,
        "parent_names": report.checkins.categories.parent_names,
        **report.summary(),
    }
