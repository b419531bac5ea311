"""Ranks of held-out check-ins among all POIs, reported beside the counting baselines."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fastpoi.data.batches import before
from fastpoi.data.corpus import Corpus
from fastpoi.models.counting import baseline_ranks, is_return
from fastpoi.models.ranking import Ranker
from fastpoi.training.metrics import rank_metrics, standard_errors
from fastpoi.training.team import Team

_ROWS, _SLOTS = 256, 1 << 15


def chunks(count: int, context: int) -> Iterator[slice]:
    """Batches for prediction, of bounded memory."""
    step = max(1, min(_ROWS, _SLOTS // context))
    return (slice(start, start + step) for start in range(0, count, step))


def rank_targets(
    ranker: Ranker, targets: np.ndarray, team: Team, advance: Callable[[int], None] | None = None
) -> np.ndarray:
    """The model's rank of each target row. The ranks of a team share the work."""
    corpus, context = ranker.model.corpus, ranker.model.config.context
    ranks = np.zeros(len(targets), np.int64)
    # Histories of about one length go together, as a batch pads its return head to the longest.
    order = np.argsort(targets - corpus.user_offsets[corpus.user_of(targets)], kind="stable")
    for number, chunk in enumerate(chunks(len(targets), context)):
        rows = targets[order[chunk]]
        if number % team.size == team.rank:
            ranks[order[chunk]] = ranker.ranks(before(corpus, rows, context), corpus.poi[rows].astype(np.int64))
        if advance is not None:
            advance(len(rows))
    return team.add(torch.from_numpy(ranks)).numpy()


def validation_sample(corpus: Corpus, users: int) -> np.ndarray:
    """The validation targets of a fixed sample of users: the same for every seed and epoch."""
    owner = corpus.user_of(corpus.validation)
    chosen = np.random.default_rng(0).permutation(np.unique(owner))[:users]
    return corpus.validation[np.isin(owner, chosen)]


def report(corpus: Corpus, targets: np.ndarray, ranks: np.ndarray) -> dict[str, Any]:
    """Metrics over all targets, and under "returns" and "first_visits" the same for each kind."""
    counted = baseline_ranks(corpus.user_offsets, corpus.poi, corpus.time, corpus.poi_counts, targets)

    def part(chosen: np.ndarray) -> dict[str, Any]:
        if not chosen.any():
            return {"targets": 0}
        return {
            "targets": int(chosen.sum()),
            "model": rank_metrics(ranks[chosen]),
            "baselines": {name: rank_metrics(own[chosen]) for name, own in counted.items()},
            "standard_errors": {
                name: standard_errors(own[chosen]) for name, own in {"model": ranks, **counted}.items()
            },
        }

    returns = is_return(corpus.user_offsets, corpus.poi, targets)
    return part(np.ones(len(targets), bool)) | {"returns": part(returns), "first_visits": part(~returns)}
