"""Weighted negatives in plain PyTorch."""

import torch
from torch import Tensor

from bench.peers import curves


class DenseSampler:
    """A row of weights for each distinct anchor, in chunks that stay in the cache; then a search of its running sum."""

    def __init__(
        self, coords: Tensor, counts: Tensor, weights: tuple[float, float, float], exclude_anchor: bool, compiled: bool
    ) -> None:
        self.points = curves.prepare(torch.zeros(1), coords)[1]
        self.share, power, self.decay_km = weights
        self.popularity = (self.share * (counts / counts.max()) ** power).float()
        self.exclude_anchor, self.chunk = exclude_anchor, 4096 if coords.is_cuda else 64
        self.rows = torch.compile(self._rows, dynamic=True) if compiled else self._rows

    def _rows(self, own: Tensor) -> Tensor:
        far = curves.km(own[:, :, None], self.points[:, None])
        return self.popularity + (1 - self.share) * (far * (-1 / self.decay_km)).exp()

    def __call__(self, anchors: Tensor, count: int, share_rows: bool = True) -> Tensor:
        each = anchors, torch.arange(len(anchors), device=anchors.device)
        distinct, inverse = anchors.unique(return_inverse=True) if share_rows else each
        order = inverse.argsort()
        ends = torch.searchsorted(
            inverse[order], torch.arange(0, len(distinct) + self.chunk, self.chunk, device=anchors.device)
        ).tolist()
        out = anchors.new_empty(len(anchors), count)
        for number, chunk in enumerate(distinct.split(self.chunk)):
            weights = self.rows(self.points[:, chunk])
            if self.exclude_anchor:
                weights.scatter_(1, chunk[:, None], 0)
            totals, asking = weights.cumsum(1), order[ends[number] : ends[number + 1]]
            row = inverse[asking, None] - number * self.chunk
            point = torch.rand(len(asking), count, device=anchors.device) * totals[:, -1][row]
            low = torch.zeros_like(point, dtype=torch.int64)
            for bit in reversed(range(totals.shape[1].bit_length())):
                probe = (low + (1 << bit)).clamp(max=totals.shape[1] - 1)
                low = probe.where(totals[row, probe - 1] <= point, low)
            out[asking] = low
        return out


def by_popularity(totals: Tensor, shape: tuple[int, int]) -> Tensor:
    """`totals` is the weights' running sum, made once."""
    return torch.searchsorted(totals, torch.rand(shape, device=totals.device) * totals[-1], right=True)
