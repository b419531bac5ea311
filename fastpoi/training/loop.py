"""The one training loop: epochs, validation, early stopping and checkpoints."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.errors import InputError
from fastpoi.models import build_model
from fastpoi.models.ranking import Ranker
from fastpoi.training.display import Display
from fastpoi.training.evaluation import rank_targets, validation_sample
from fastpoi.training.feed import Feed
from fastpoi.training.folder import CHECKPOINT, MODEL, RunFolder
from fastpoi.training.metrics import rank_metrics
from fastpoi.training.step import TASKS, Learner
from fastpoi.training.team import Team

_STEPS_BETWEEN_LOOKS = 50  # a look at the loss waits for the device


@dataclass
class Progress:
    """How far a run has come. It is stored with the weights."""

    processes: int
    refit_epochs: int = 0  # set once the run trains on all rows
    epoch: int = 0  # finished ones
    step: int = 0  # finished within the next
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)  # an entry for each finished epoch
    search_history: list[dict[str, float]] = field(default_factory=list)  # that of the search before a refit


def fit(config: Config, corpus: Corpus, folder: RunFolder, device: torch.device, team: Team, display: Display) -> None:
    """Train from the folder's checkpoint, or afresh if it has none."""
    saved = team.share(folder.load(CHECKPOINT) if team.leads and folder.has(CHECKPOINT) else None)
    state, progress = (None, Progress(team.size)) if saved is None else (saved[0], Progress(**saved[1]))
    del saved
    if progress.step and progress.processes != team.size:
        raise InputError(f"the checkpoint is inside an epoch of {progress.processes} processes; resume with as many")
    progress.processes = team.size
    if state is not None:
        display.say(f"resuming at epoch {progress.epoch + 1}, step {progress.step + 1}")
    if config.refit and config.epochs:
        progress.refit_epochs = config.epochs

    if not progress.refit_epochs:
        Trainer(config, corpus, folder, device, team, display, progress, state).run()
        if not config.refit:
            return
        state, progress = None, Progress(team.size, progress.best_epoch, search_history=progress.history)
    display.say(f"refit: {progress.refit_epochs} epochs on all check-ins")
    Trainer(config, corpus.all_training(), folder, device, team, display, progress, state).run()


class Trainer:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        folder: RunFolder,
        device: torch.device,
        team: Team,
        display: Display,
        progress: Progress,
        state: dict[str, np.ndarray] | None,
    ) -> None:
        self.config, self.folder, self.team, self.display, self.progress = config, folder, team, display, progress
        torch.default_generator.manual_seed(config.seed)
        model = build_model(config, corpus)
        model.reset_table()
        for note in model.notes:
            display.say(note)
        self.learner = Learner(model.to(device), team)
        if state is not None:
            self.learner.restore({name: torch.from_numpy(state.pop(name)) for name in list(state)})
        self.validation = validation_sample(corpus, config.validation_users)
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
            best = max((past.get(metric, -1.0) for past in progress.history), default=-1.0)
            progress.history.append(entry)
            if entry.get(metric, math.inf) > best:
                progress.best_epoch = progress.epoch
            self._save(with_model=progress.best_epoch == progress.epoch)
            figures = "  ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in entry.items())
            self.display.say(f"epoch {progress.epoch}  {figures}  {time.monotonic() - started:.1f} s")
        if len(self.validation):
            score = progress.history[progress.best_epoch - 1][metric]
            self.display.say(f"kept epoch {progress.best_epoch}, with the best validation {metric}, {score:.4f}")

    def _finished(self) -> bool:
        config, progress = self.config, self.progress
        if exactly := progress.refit_epochs or config.epochs:
            return progress.epoch >= exactly
        return progress.epoch >= min(config.max_epochs, progress.best_epoch + config.patience)

    def _train_epoch(self) -> dict[str, float]:
        learner, progress = self.learner, self.progress
        feed = Feed(learner.model, progress.epoch, self.team, fixed_sizes=learner.compiled)
        with self.display.bar(f"epoch {progress.epoch + 1}", len(feed), progress.step) as advance:
            for work in feed.steps(progress.step, ahead=learner.on_gpu):
                self.generator.manual_seed(work.dropout_seed)
                learner.step(work.batch, work.targets)
                progress.step += 1
                advance(1)
                if progress.step % _STEPS_BETWEEN_LOOKS == 0:
                    self._stop_unless_finite(learner.loss_sums)
                if self._checkpoint_is_due():
                    self._save(with_model=not progress.best_epoch)
        self._stop_unless_finite(self.team.add(learner.loss_sums))
        means = (learner.loss_sums / feed.targets).tolist()
        learner.loss_sums.zero_()
        return {f"{task}_loss": mean for task, mean in zip(TASKS, means, strict=True) if mean or task == "poi"}

    def _checkpoint_is_due(self) -> bool:
        due = self.team.leads and time.monotonic() - self.saved_at >= self.config.checkpoint_seconds
        return bool(self.team.add(torch.tensor(int(due))))

    def _validate(self) -> dict[str, float]:
        if not len(self.validation):
            return {}
        with self.learner.averaged() as model, self.display.bar("validation", len(self.validation)) as advance:
            metrics = rank_metrics(rank_targets(Ranker(model), self.validation, self.team, advance))
        return {name: metrics[name] for name in ("acc@10", "mrr", self.config.stop_on)}

    def _stop_unless_finite(self, *tensors: Tensor) -> None:
        if not torch.stack([tensor.sum().double() for tensor in tensors]).isfinite().all():
            raise InputError(
                f"the loss or a weight became NaN or infinite in epoch {self.progress.epoch + 1}; the last good "
                "checkpoint, if one was reached, is kept. Train again with a lower learning_rate"
            )

    def _save(self, with_model: bool) -> None:
        """The model goes first: a kill between the two files then only repeats work, which writes it again."""
        learner = self.learner
        loss_sums = self.team.add(learner.loss_sums.clone())
        self._stop_unless_finite(loss_sums, learner.model.table, *learner.parameters)
        if self.team.leads:
            if with_model:
                with learner.averaged() as model:
                    self.folder.save(MODEL, _arrays(model.state_dict()), asdict(self.progress))
            self.folder.save(CHECKPOINT, _arrays(learner.state() | {"loss_sums": loss_sums}), asdict(self.progress))
        self.saved_at = time.monotonic()


def _arrays(tensors: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}
