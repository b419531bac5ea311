"""From a model to the best POIs, or to a target's rank among all POIs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fastpoi.data.batches import before
from fastpoi.data.corpus import Corpus
from fastpoi.data.histories import HistoryRows
from fastpoi.data.sequences import Sequences, spread
from fastpoi.evaluation.visits import Visits
from fastpoi.models.base import Recommender
from fastpoi.nn.batch import Batch, to_device
from fastpoi.nn.scores import NO_KEYS, Catalogue, Scores
from fastpoi.ops.backend import use_backend

_ROWS, _SLOTS, _PAIRS = 256, 1 << 15, 1 << 18


class Ranked(NamedTuple):
    ranks: np.ndarray  # [Q] from 1; infinite for a target that is not in its list
    best: np.ndarray  # [Q, k] POIs, padded with -1


class Ranker:
    """A model in evaluation mode, with its catalogue for its current weights. Threads may share it."""

    def __init__(self, model: Recommender, backend: str = "auto") -> None:
        self.model, self.backend = model, backend

    @contextmanager
    def _running(self) -> Iterator[None]:
        device = self.model.embedding.weight.device.type
        with torch.inference_mode(), use_backend(self.backend), torch.autocast(device, enabled=False):
            yield

    @cached_property
    def catalogue(self) -> Catalogue:
        return self.model.catalogue()

    def _batch(self, sequences: Sequences) -> Batch:
        return to_device(self.model.prepare(sequences), self.model.embedding.weight.device)

    def _scores(self, sequences: Sequences) -> Scores:
        return self.model.predict(sequences, self._batch(sequences), self.catalogue)

    def top(
        self,
        sequences: Sequences,
        k: int,
        exclude: np.ndarray = NO_KEYS,
        include: np.ndarray = NO_KEYS,
        offered: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores.top."""
        with self._running():
            return self._scores(sequences).top(k, exclude, include, offered)

    def ranks(
        self, sequences: Sequences, targets: np.ndarray, k: int = 0, visited: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores.rank."""
        with self._running():
            return self._scores(sequences).rank(targets, k, visited)

    def explain(self, sequence: Sequences) -> tuple[np.ndarray | None, np.ndarray | None]:
        """For one sequence: the weight of each check-in, and the chance of each next category, if known.

        With a return head, a weight is the chance of going back.
        """
        with self._running():
            batch, table = self._batch(sequence), self.catalogue.table
            attention, intention = (
                self.model.predict(sequence, batch, self.catalogue).attention,
                self.model.encode(batch, table)[1],
            )
            attention = self.model.attention(batch, table) if attention is None else attention
            shares = None if intention is None else (intention.categories[1:] @ intention.features[-1]).softmax(0)
        return None if attention is None else attention[
            0
        ].cpu().numpy(), None if shares is None else shares.cpu().numpy()


def chunks(count: int, context: int, most: int = _ROWS) -> Iterator[slice]:
    """Batches for prediction, of bounded memory."""
    step = max(1, min(_ROWS, most, _SLOTS // context))
    return (slice(start, start + step) for start in range(0, count, step))


def rank_targets(
    ranker: Ranker,
    targets: np.ndarray,
    advance: Callable[[int], None] | None = None,
    share: tuple[int, int] = (0, 1),
    k: int = 0,
    visits: Visits | None = None,
    target_time: bool = False,
) -> Ranked:
    """The model's rank of each target row, and its best `k` POIs; with `visits`, among those not yet visited.

    With a `share` of (i, n), process i of n leaves the others' ranks zero.
    """
    corpus, config = ranker.model.corpus, ranker.model.config
    ranked = Ranked(np.zeros(len(targets), np.int64), np.full((len(targets), k), -1, np.int32))
    # A history past the context loses a quarter of that at a time, so that many targets share one encoding.
    stride = max(1, config.context // 4) if config.targets == "all" and config.protocol != "last" else 1
    histories = corpus.histories(targets, config.history).recent(config.context, stride)
    for number, index in enumerate(_batches(histories)):
        if number % share[1] == share[0]:
            rows, sequences = targets[index], before(corpus, histories.select(index), target_time or config.target_time)
            visited = None if visits is None else visits.before(rows)
            ranked.ranks[index], ranked.best[index] = ranker.ranks(
                sequences, corpus.poi[rows].astype(np.int64), k, visited
            )
        if advance is not None:
            advance(len(index))
    return ranked


def _batches(histories: HistoryRows) -> Iterator[np.ndarray]:
    """Indices of targets, in batches of bounded memory. Those of about one length go together, for less padding."""
    firsts = np.flatnonzero(histories.starts_anew()[: len(histories.target)])
    stops = np.append(firsts[1:], len(histories.target))[: len(firsts)]
    lengths = histories.lengths[stops - 1]
    order = np.argsort(lengths, kind="stable")
    cost = np.maximum(
        np.maximum((stops - firsts) / (4 * _ROWS), lengths / _SLOTS), lengths * (stops - firsts) / _PAIRS
    )[order]
    for own in np.split(order, np.flatnonzero(np.diff(np.cumsum(cost) // 1)) + 1) if len(order) else ():
        yield spread(firsts[own], stops[own])[1]


def validation_sample(corpus: Corpus, users: int) -> np.ndarray:
    """The validation targets of a fixed sample of users: the same for every seed and epoch."""
    owner = corpus.user_of(corpus.validation)
    chosen = np.random.default_rng(0).permutation(np.unique(owner))[:users]
    return corpus.validation[np.isin(owner, chosen)]
