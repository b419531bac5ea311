"""Ranking metrics for one right answer a query. Rank 1 is best."""

import numpy as np

CUTOFFS = (1, 5, 10, 20)


def _per_target(ranks: np.ndarray) -> dict[str, np.ndarray]:
    ranks = np.asarray(ranks, np.float64)
    if ranks.ndim != 1 or not len(ranks) or not (ranks >= 1).all():
        raise ValueError("ranks must be a list of at least one rank, each 1 or more")
    gain = 1 / np.log2(ranks + 1)
    hits = {k: (ranks <= k).astype(np.float64) for k in CUTOFFS}
    return {
        **{f"acc@{k}": hit for k, hit in hits.items()},
        **{f"ndcg@{k}": hit * gain for k, hit in hits.items()},
        **{f"precision@{k}": hit / k for k, hit in hits.items()},
        **{f"recall@{k}": hit for k, hit in hits.items()},
        **{f"f1@{k}": hit * 2 / (k + 1) for k, hit in hits.items()},
        "mrr": 1 / ranks,
    }


def rank_metrics(ranks: np.ndarray) -> dict[str, float]:
    """Acc, NDCG, precision, recall and F1 at each cutoff, under keys such as `acc@10`, and `mrr`."""
    return {name: float(values.mean()) for name, values in _per_target(ranks).items()}


def standard_errors(ranks: np.ndarray) -> dict[str, float]:
    """The standard error of each mean, taking targets as independent; 0 for one target, which shows no spread."""
    return {
        name: float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0
        for name, values in _per_target(ranks).items()
    }
