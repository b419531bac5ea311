"""Ranking metrics for one right answer a query. Rank 1 is best."""

from collections.abc import Sequence

import numpy as np

CUTOFFS = (1, 5, 10, 20)


def per_target(ranks: np.ndarray, cutoffs: Sequence[int] = CUTOFFS) -> dict[str, np.ndarray]:
    ranks = np.asarray(ranks, np.float64)
    if ranks.ndim != 1 or not len(ranks) or not (ranks >= 1).all():
        raise ValueError("ranks must be a list of at least one rank, each 1 or more")
    gain = 1 / np.log2(ranks + 1)
    hits = {k: (ranks <= k).astype(np.float64) for k in cutoffs}
    return {
        **{f"acc@{k}": hit for k, hit in hits.items()},
        **{f"ndcg@{k}": hit * gain for k, hit in hits.items()},
        **{f"precision@{k}": hit / k for k, hit in hits.items()},
        **{f"recall@{k}": hit for k, hit in hits.items()},
        **{f"f1@{k}": hit * 2 / (k + 1) for k, hit in hits.items()},
        "mrr": 1 / ranks,
    }


def rank_metrics(ranks: np.ndarray, cutoffs: Sequence[int] = CUTOFFS) -> dict[str, float]:
    """Acc, NDCG, precision, recall and F1 at each cutoff, under keys such as `acc@10`, and `mrr`."""
    return {name: float(values.mean()) for name, values in per_target(ranks, cutoffs).items()}


def headline(cutoffs: Sequence[int]) -> list[str]:
    """The metrics that a table shows."""
    return [*(f"acc@{k}" for k in cutoffs), f"ndcg@{10 if 10 in cutoffs else max(cutoffs)}", "mrr"]


def standard_error(values: np.ndarray, users: np.ndarray) -> float:
    """Of the mean, clustered by user, since one user's targets are alike. It is 0 for one user, who shows no spread."""
    clusters = np.count_nonzero(np.bincount(users))
    spread = np.square(np.bincount(users, values - values.mean())).sum()
    return float(np.sqrt(spread * clusters / (clusters - 1)) / len(values)) if clusters > 1 else 0.0
