"""The one training loop: epochs, validation, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.devices import Placement
from fastpoi.display import Display
from fastpoi.errors import InputError
from fastpoi.evaluation.metrics import rank_metrics
from fastpoi.evaluation.ranking import Ranker, rank_targets, validation_sample
from fastpoi.models import build_model
from fastpoi.models.base import Recommender
from fastpoi.ops.backend import triton_obstacle
from fastpoi.runs.folder import CHECKPOINT, INITIAL, MODEL, RunFolder, Stored
from fastpoi.runs.migrations import migrate_checkpoint
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import TASKS, Optimiser
from fastpoi.training.processes import ProcessGroup

_STEPS_BETWEEN_LOOKS = 50  # a look at the loss waits for the device
# Compiling takes about half a minute, and may save a few milliseconds a step.
_STEPS_WORTH_COMPILING, _USUAL_EPOCHS = 10_000, 12


@dataclass
class Progress:
    """How far a run has come. It is stored with the weights."""

    processes: int
    refit_epochs: int = 0  # set once the run trains on all rows
    epoch: int = 0  # finished ones
    step: int = 0  # finished within the next
    best_epoch: int = 0
    seconds: float | None = None  # spent on finished epochs and their validation; unknown for older runs
    history: list[dict[str, float]] = field(default_factory=list)  # an entry for each finished epoch
    search_history: list[dict[str, float]] = field(default_factory=list)  # that of the search before a refit


@dataclass
class Job:
    """What stays the same through a search and its refit."""

    config: Config
    encoder: nn.Module | None
    folder: RunFolder
    placement: Placement
    group: ProcessGroup
    display: Display
    callback: Callable[[dict[str, Any]], object] | None = None


def fit(job: Job, corpus: Corpus) -> None:
    """Train from the folder's checkpoint, or afresh if it has none."""
    config, group, folder = job.config, job.group, job.folder
    saved = group.share(folder.load(CHECKPOINT) if group.leads and folder.has(CHECKPOINT) else None)
    progress = Progress(group.size, seconds=0.0) if saved is None else Progress(**saved.facts)
    if progress.step and progress.processes != group.size:
        raise InputError(f"the checkpoint is inside an epoch of {progress.processes} processes; resume with as many")
    progress.processes = group.size
    if saved is not None:
        job.display.say(f"resuming at epoch {progress.epoch + 1}, step {progress.step + 1}")
    if config.refit and config.epochs:
        progress.refit_epochs = config.epochs

    if not progress.refit_epochs:
        Trainer(job, corpus, progress, saved).run()
        if not config.refit:
            return
        saved, progress = (
            None,
            Progress(group.size, progress.best_epoch, seconds=progress.seconds, search_history=progress.history),
        )
    job.display.say(f"refit: {progress.refit_epochs} epochs on all check-ins")
    Trainer(job, corpus.all_training(), progress, saved).run()


def repays_compiling(model: Recommender, placement: Placement, processes: int, progress: Progress) -> bool:
    """Whether enough steps are likely to be left, on a GPU that the compiler's Triton kernels can use."""
    config, (device, backend) = model.config, placement
    if not model.compilable or device.type != "cuda" or backend == "reference" or triton_obstacle(device.index):
        return False
    epochs = (progress.refit_epochs or config.epochs or min(config.max_epochs, _USUAL_EPOCHS)) - progress.epoch
    return epochs * len(Loader(model, 0, ProcessGroup())) / processes >= _STEPS_WORTH_COMPILING


class Trainer:
    def __init__(self, job: Job, corpus: Corpus, progress: Progress, saved: Stored | None) -> None:
        self.config, self.folder, self.group, self.display = job.config, job.folder, job.group, job.display
        self.callback = job.callback if job.group.leads else None
        self.progress, (device, self.backend) = progress, job.placement
        torch.default_generator.manual_seed(self.config.seed)
        inherits = saved is None and len(corpus.inherited) > 0
        initial = self.group.share(self.folder.load(INITIAL).arrays if self.group.leads else None) if inherits else None
        model = build_model(
            self.config, corpus, job.encoder, initial and {name: torch.from_numpy(x) for name, x in initial.items()}
        )
        for note in model.notes:
            self.display.say(note)
        compiled = repays_compiling(model, job.placement, self.group.size, progress)
        self.optimiser = Optimiser(model.to(device).train(), self.group, compiled)
        if saved is not None:
            curves = dict(zip(self.optimiser.names, self.optimiser.is_curve, strict=True))
            state = migrate_checkpoint(saved, self.config, curves)
            try:
                self.optimiser.restore({name: torch.from_numpy(array) for name, array in state.items()})
            except (RuntimeError, KeyError) as error:
                raise self.folder.misfit(CHECKPOINT, job.encoder is not None, error) from error
            saved.arrays.clear()
        self.validation = validation_sample(corpus, self.config.validation_users)
        self.generator = (
            torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        )
        self.saved_at = time.monotonic()

    def run(self) -> None:
        progress, metric = self.progress, self.config.stop_on
        while not self._finished():
            started = time.monotonic()
            entry = self._train_epoch() | self._validate()
            progress.epoch, progress.step = progress.epoch + 1, 0
            if progress.seconds is not None:
                progress.seconds += time.monotonic() - started
            best = max((past.get(metric, -1.0) for past in progress.history), default=-1.0)
            progress.history.append(entry)
            if entry.get(metric, math.inf) > best:
                progress.best_epoch = progress.epoch
            self._save(with_model=progress.best_epoch == progress.epoch)
            figures = "  ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in entry.items())
            self.display.say(f"epoch {progress.epoch}  {figures}  {time.monotonic() - started:.1f} s")
            if self.callback is not None:
                self.callback({"epoch": progress.epoch, **entry})
        if len(self.validation):
            score = progress.history[progress.best_epoch - 1][metric]
            self.display.say(f"kept epoch {progress.best_epoch}, with the best validation {metric}, {score:.4f}")

    def _finished(self) -> bool:
        config, progress = self.config, self.progress
        if exactly := progress.refit_epochs or config.epochs:
            return progress.epoch >= exactly
        needed, improved = -math.inf, 0
        for epoch, entry in enumerate(progress.history, 1):
            if entry[config.stop_on] > needed:
                needed, improved = entry[config.stop_on] * (1 + config.tolerance), epoch
        steps = self.optimiser.steps - progress.step  # of whole epochs, so that a resume ends the one that it is in
        stalled = progress.epoch >= improved + config.patience and steps >= config.min_steps
        return stalled or progress.epoch >= config.max_epochs

    def _train_epoch(self) -> dict[str, float]:
        optimiser, progress = self.optimiser, self.progress
        loader = Loader(optimiser.model, progress.epoch, self.group, padded=optimiser.compiled)
        with self.display.bar(f"epoch {progress.epoch + 1}", len(loader), progress.step) as advance:
            for work in loader.steps(progress.step, ahead=optimiser.on_gpu):
                self.generator.manual_seed(work.dropout_seed)
                optimiser.step(work.batch, work.targets)
                progress.step += 1
                advance(1)
                if progress.step % _STEPS_BETWEEN_LOOKS == 0:
                    self._stop_unless_finite(optimiser.loss_sums)
                if self._checkpoint_is_due():
                    self._save(with_model=not progress.best_epoch)
        self._stop_unless_finite(self.group.add(optimiser.loss_sums))
        means = (optimiser.loss_sums / loader.targets).tolist()
        optimiser.loss_sums.zero_()
        return {f"{task}_loss": mean for task, mean in zip(TASKS, means, strict=True) if mean or task == "poi"}

    def _checkpoint_is_due(self) -> bool:
        due = self.group.leads and time.monotonic() - self.saved_at >= self.config.checkpoint_seconds
        return bool(self.group.add(torch.tensor(int(due))))

    def _validate(self) -> dict[str, float]:
        if not len(self.validation):
            return {}
        # A run that answers with or without the time is judged on both.
        told = (False, True) if self.config.takes_time and not self.config.target_time else (False,)
        bar, share = (
            self.display.bar("validation", len(told) * len(self.validation)),
            (self.group.rank, self.group.size),
        )
        with self.optimiser.averaged() as model, bar as advance:
            ranker = Ranker(model, self.backend)
            ranks = [rank_targets(ranker, self.validation, advance, share, target_time=own).ranks for own in told]
        metrics = rank_metrics(self.group.add(torch.from_numpy(np.concatenate(ranks))).numpy())
        return {name: metrics[name] for name in ("acc@10", "mrr", self.config.stop_on)}

    def _stop_unless_finite(self, *tensors: Tensor) -> None:
        if not torch.stack([tensor.sum().double() for tensor in tensors]).isfinite().all():
            raise InputError(
                f"the loss or a weight became NaN or infinite in epoch {self.progress.epoch + 1}; the last good "
                "checkpoint, if one was reached, is kept. Train again with a lower learning_rate"
            )

    def _save(self, with_model: bool) -> None:
        """The model goes first: a kill between the two files then only repeats work, which writes it again."""
        optimiser = self.optimiser
        loss_sums = self.group.add(optimiser.loss_sums.clone())
        self._stop_unless_finite(loss_sums, optimiser.table, *optimiser.parameters)
        if self.group.leads:
            if with_model:
                with optimiser.averaged() as model:
                    self.folder.save(MODEL, _arrays(model.state_dict()), asdict(self.progress))
            self.folder.save(CHECKPOINT, _arrays(optimiser.state() | {"loss_sums": loss_sums}), asdict(self.progress))
        self.saved_at = time.monotonic()


def _arrays(tensors: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}
