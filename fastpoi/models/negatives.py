"""A model's negatives: the sampler over the items that training has seen."""

import numpy as np
import torch

from fastpoi.nn import NegativeSampler


class Negatives:
    """Items with a zero count are never drawn, so that what is held out changes no weight.

    `exclude` is "none", "anchor" or "visited"; the last needs `visits`, the pairs of user and item.
    """

    def __init__(
        self,
        counts: np.ndarray,
        coords: np.ndarray | None,
        weights: tuple[float, float, float],
        exclude: str,
        visits: tuple[np.ndarray, np.ndarray] | None,
        users: int,
    ) -> None:
        self.items = np.flatnonzero(counts)
        self.number = np.maximum(np.cumsum(counts > 0) - 1, 0)
        self.knows_visits = visits is not None
        visited = None if visits is None else (visits[0], self.number[visits[1]])
        places = None if coords is None else coords[self.items]
        only_anchor = exclude == "anchor" and len(self.items) == 1
        self.sampler = NegativeSampler(places, counts[self.items], *weights, exclude == "anchor", visited)
        self.has_negatives = np.bincount(self.sampler.visited.numpy() >> 32, minlength=users) < len(self.items)
        self.has_negatives &= not only_anchor

    def draw(
        self, anchors: np.ndarray, targets: np.ndarray, users: np.ndarray, count: int, generator: torch.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each target before its negatives [N, 1 + count], their log-weights, and which rows have negatives.

        A user who has visited every item has none, and the row repeats the target.
        """
        possible = self.has_negatives[users]
        rows = slice(None) if possible.all() else possible
        ids = np.repeat(targets[:, None], 1 + count, 1)
        log_weights = np.zeros(ids.shape, np.float32)
        own = torch.from_numpy(self.number[anchors[rows]])
        drawn, weights = self.sampler(
            own, count, torch.from_numpy(users[rows]) if self.knows_visits else None, generator
        )
        ids[rows, 1:], log_weights[rows, 1:] = self.items[drawn.numpy()], weights.numpy()
        log_weights[rows, 0] = self.sampler.log_weight(own, torch.from_numpy(self.number[targets[rows]])).numpy()
        return ids, log_weights, possible
