"""A head that predicts returns to the user's own POIs."""

import torch
from torch import Tensor, nn

from fastpoi.nn.bias import RelationBias
from fastpoi.nn.functional import fusable_norm, linear
from fastpoi.ops.curves import MAX_KNOTS
from fastpoi.ops.returns import ReturnInputs, pair_scores, recent_scores, return_log_share
from fastpoi.ops.trajectory import Trajectory


class ReturnHead(nn.Module):
    """Attention over a packed history whose weights, summed for each POI, are the chance of going back there.

    Each head scores a past check-in by a small content term, by curves over time gap, distance, time-of-day gap and
    steps back, and by `num_matches` flags whose weights the query sets. A flag is raised where the query's code
    equals the key's: for "followed the current POI", pass each check-in's POI and each one's predecessor.
    A gate shares the probability between the heads and "somewhere new". `gain` is RelationBias's.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_matches: int,
        head_dim: int = 16,
        dropout: float = 0.0,
        *,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.num_heads, self.gain, self.dropout = num_heads, gain, nn.Dropout(dropout)
        self.norm = nn.LayerNorm(embed_dim)
        self.content = nn.Linear(embed_dim, 2 * num_heads * head_dim)
        self.control = nn.Linear(embed_dim, num_heads * num_matches + num_heads + 1)
        self.relation = RelationBias(num_heads, daily=True, gain=gain, cumulative=True)
        # The heads start with different memories, or they would stay alike.
        self.steps = nn.Parameter(-torch.linspace(0, 0.7, num_heads)[:, None] * torch.arange(MAX_KNOTS) / gain)
        self.match_bias = nn.Parameter(torch.zeros(num_heads, num_matches))
        with torch.no_grad():
            self.content.weight.mul_(0.3)
            self.control.weight.mul_(0.1)

    def forward(
        self,
        x: Tensor,
        trajectory: Trajectory,
        codes: Tensor,
        pois: Tensor,
        targets: Tensor,
        query_trajectory: Trajectory | None = None,
    ) -> Tensor:
        """[T] log-probabilities of returning to `targets`, or of going somewhere new where a target is -1.

        `x` is [T, d], `codes` int64 [2, num_matches, T] (the queries', then the keys') and `pois` [T].
        """
        inputs, gate = self._inputs(x, trajectory, codes, query_trajectory)
        returning = (gate[:, 1:] + return_log_share(inputs, pois, targets)).logsumexp(1)
        return returning.where(targets >= 0, gate[:, 0])

    def predict(
        self,
        x: Tensor,
        trajectory: Trajectory,
        codes: Tensor,
        keys: Tensor | None,
        query_trajectory: Trajectory | None = None,
        *,
        queries: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """For the check-ins numbered `keys` [B, n], of which the last asks: the chance [B, n] of going back to each,
        and the log-probability [B] of going somewhere new. Keys before the sequence's start get zero.

        With `queries` [B, q] those check-ins ask, and the results are [B, q, n] and [B, q]. `keys` of None is
        then, for one distinct query in each row, the `max_length` check-ins up to it.
        """
        inputs, gate = self._inputs(x, trajectory, codes, query_trajectory)
        asking = keys[:, -1:] if queries is None and keys is not None else queries
        if asking is None or (keys is None and asking.shape[1:] != (1,)):
            raise ValueError("keys is None, so queries must be [B, 1]")
        scores = recent_scores(inputs, asking[:, 0])[:, :, None] if keys is None else pair_scores(inputs, asking, keys)
        gate, weights = gate[asking], scores.softmax(-1)
        chances = (weights * gate[..., 1:].exp().mT[..., None]).sum(1)
        return (chances[:, 0], gate[:, 0, 0]) if queries is None else (chances, gate[..., 0])

    def _inputs(
        self, x: Tensor, trajectory: Trajectory, codes: Tensor, query_trajectory: Trajectory | None
    ) -> tuple[ReturnInputs, Tensor]:
        heads, (x, norm) = self.num_heads, fusable_norm(x, self.norm)
        q, k = linear(x, self.content, norm=norm, dropout=self.dropout).unflatten(1, (2, heads, -1)).unbind(1)
        weights, gate = linear(x, self.control, norm=norm).split([self.match_bias.numel(), heads + 1], 1)
        weights = weights.unflatten(1, (heads, -1)) + self._scaled(self.match_bias).to(weights.dtype)
        queries = trajectory if query_trajectory is None else query_trajectory
        curves, steps = self.relation(trajectory, dense=False), self._scaled(self.steps)
        inputs = ReturnInputs(q, k, weights, codes[0], codes[1], trajectory, queries, curves, steps)
        return inputs, gate.to(torch.promote_types(gate.dtype, torch.float32)).log_softmax(1)

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.gain == 1 else self.gain * values
