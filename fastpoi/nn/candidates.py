"""What a head's loss compares: each target and its negatives."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from fastpoi.data.pairs import split_keys
from fastpoi.nn.sampler import NearestSampler, NegativeSampler


class CandidateSampler:
    """A NegativeSampler over the items that training has seen, built at its first use.

    Items with a zero count are never drawn, so that what is held out changes no weight.

    Args:
        coords, counts: NumPy arrays [P, 2] or None, and [P].
        visits: gives the pairs of user and item that are never drawn.
        nearest: if not 0, draw among so many of the target's neighbours; by their counts unless `power` is 0.
        settings: NegativeSampler's.
    """

    def __init__(
        self,
        coords: np.ndarray | None,
        counts: np.ndarray,
        num_negatives: int = 16,
        visits: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None,
        exclude_anchor: bool = False,
        nearest: int = 0,
        **settings: float,
    ) -> None:
        if num_negatives < 1:
            raise ValueError(f"num_negatives is {num_negatives}; pass 1 or more")
        self.coords, self.counts, self.num_negatives, self.visits = coords, counts, num_negatives, visits
        self.exclude_anchor, self.nearest, self.settings = exclude_anchor or nearest > 0, nearest, settings

    @cached_property
    def _numbering(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampler's items, and each item's number among them."""
        return np.flatnonzero(self.counts), np.maximum(np.cumsum(self.counts > 0) - 1, 0)

    @cached_property
    def sampler(self) -> NegativeSampler:
        (items, number), visits = self._numbering, self.visits() if self.visits else None
        visited = None if visits is None else (visits[0], number[visits[1]])
        coords = None if self.coords is None else self.coords[items]
        if self.nearest:
            return NearestSampler(
                coords, self.counts[items] if self.settings.get("power") else None, self.nearest, visited
            )
        return NegativeSampler(
            coords, self.counts[items], exclude_anchor=self.exclude_anchor, visited=visited, **self.settings
        )

    @cached_property
    def _been_everywhere(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(split_keys(self.sampler.visited.numpy())[0]) == len(self.sampler.counts))

    def draw(
        self, anchors: np.ndarray, targets: np.ndarray, users: np.ndarray, generator: torch.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each target before its negatives [N, 1 + num_negatives], their log-weights, and which rows have negatives.

        A user who has visited every item has none, and the row repeats the target.
        """
        (items, number), count = self._numbering, self.num_negatives
        possible = ~np.isin(users, self._been_everywhere) & (len(items) > self.exclude_anchor)
        rows = slice(None) if possible.all() else possible
        ids = np.repeat(targets[:, None], 1 + count, 1)
        log_weights = np.zeros(ids.shape, np.float32)
        own = torch.from_numpy(number[(targets if self.nearest else anchors)[rows]])
        drawn, weights = self.sampler(own, count, torch.from_numpy(users[rows]) if self.visits else None, generator)
        ids[rows, 1:], log_weights[rows, 1:] = items[drawn.numpy()], weights.numpy()
        log_weights[rows, 0] = self.sampler.log_weight(own, torch.from_numpy(number[targets[rows]])).numpy()
        return ids, log_weights, possible
