"""A model's metrics beside those of the counting baselines."""

from typing import Any

import numpy as np

from fastpoi.data.corpus import Corpus
from fastpoi.evaluation.baselines import baseline_ranks, is_return
from fastpoi.evaluation.metrics import rank_metrics, standard_errors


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
