"""Multi-head attention that knows when and where each check-in happened."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fastpoi.nn.bias import RelationBias, has_coords
from fastpoi.nn.functional import PLAIN_LINEAR, fusable_norm, is_plain, linear
from fastpoi.nn.tables import Tables
from fastpoi.ops.attention import attention_weights, relation_attention
from fastpoi.ops.curves import Curves
from fastpoi.ops.dense import dense
from fastpoi.ops.layer import Dropouts, Weights, encoder_layer, fits_kernel
from fastpoi.ops.trajectory import Trajectory


def check_rows(name: str, x: Tensor, trajectory: Trajectory, size: int | None) -> None:
    has_coords(trajectory)
    size = size or x.shape[-1]
    if x.shape != (*trajectory.shape, size) or x.device != trajectory.device:
        raise ValueError(
            f"{name} is {list(x.shape)} on {x.device}; its trajectory and the module call for "
            f"{[*trajectory.shape, size]} on {trajectory.device}, batch first"
        )


def clear_padding(name: str, x: Tensor, trajectory: Trajectory, size: int | None) -> Tensor:
    """`x` with zeros at padding. A product with the mask would let a NaN there reach the weights' gradients."""
    check_rows(name, x, trajectory, size)
    return x.where(trajectory.mask[..., None], 0) if trajectory.has_mask else x


class RelationAttention(nn.Module):
    """`nn.MultiheadAttention` with learned curves of time and distance in its scores. The weights have its names.

    Args:
        causal: a query sees only its own and earlier slots.
        relation: the curves; by default 16 knots of time and of distance for each head.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        causal: bool = True,
        relation: RelationBias | None = None,
    ) -> None:
        super().__init__()
        if not batch_first:
            raise ValueError("batch_first is False, but inputs are always [B, n, d] or packed; transpose them")
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim is {embed_dim}; it must be a positive multiple of num_heads, {num_heads}")
        self.embed_dim, self.num_heads, self.dropout, self.causal = embed_dim, num_heads, dropout, causal
        weight = torch.empty(3 * embed_dim, embed_dim, device=device, dtype=dtype)
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(weight))
        self.in_proj_bias = nn.Parameter(weight.new_zeros(3 * embed_dim)) if bias else None
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)
        if bias:
            nn.init.zeros_(self.out_proj.bias)
        self.relation = RelationBias(num_heads, device=device, dtype=dtype) if relation is None else relation

    @classmethod
    def from_torch(
        cls, module: nn.MultiheadAttention, *, causal: bool = True, relation: RelationBias | None = None
    ) -> RelationAttention:
        """A copy of `module`'s weights and settings. It takes batch-first input, whatever `module` took."""
        if not isinstance(module, nn.MultiheadAttention):
            raise TypeError(f"module is a {type(module).__name__}; pass an nn.MultiheadAttention")
        if module.in_proj_weight is None or module.bias_k is not None or module.add_zero_attn:
            raise ValueError("module uses kdim, vdim, add_bias_kv or add_zero_attn, which RelationAttention lacks")
        weight, bias = module.in_proj_weight, module.in_proj_bias is not None
        settings = module.embed_dim, module.num_heads, module.dropout, bias
        made = cls(*settings, device=weight.device, dtype=weight.dtype, causal=causal, relation=relation)
        made.load_state_dict(module.state_dict(), strict=False)
        for name, parameter in module.named_parameters():
            made.get_parameter(name).requires_grad_(parameter.requires_grad)
        return made.train(module.training)

    def forward(
        self,
        x: Tensor,
        trajectory: Trajectory,
        *,
        query: Tensor | None = None,
        query_trajectory: Trajectory | None = None,
        curves: Curves | None = None,
        attn_mask: Tensor | None = None,
        tables: Tables | None = None,
        need_weights: bool = False,
        average_attn_weights: bool = True,
    ) -> Any:
        """`x` is [B, n, d] or packed [total, d], and gives the keys and values. Padded rows come out zero.

        Args:
            query, query_trajectory: `x` and `trajectory` by default.
            curves: replace the module's own.
            attn_mask: added to the scores, or bool and true where a pair is hidden. It is [n_q, n], [B, n_q, n],
                [B * H, n_q, n], or broadcasts to [B, H, n_q, n].
            tables: from IntervalTables.
            need_weights: also return the weights before dropout: their mean over the heads [B, n_q, n], or without
                `average_attn_weights` all of them. Packed sequences come out padded on the right.
        """
        plain = query is None and query_trajectory is None and attn_mask is None and tables is None and not need_weights
        if plain and is_plain(output := self.out_proj, *PLAIN_LINEAR):
            check_rows("x", x, trajectory, self.embed_dim)
            parts = Weights(self.in_proj_weight, self.in_proj_bias, output.weight, output.bias)
            if fits_kernel(x, parts, self.num_heads, rate := Dropouts(self.dropout * self.training)):
                curves = self.relation(trajectory, dense=False) if curves is None else curves
                return encoder_layer(x, trajectory, curves, parts, rate, self.num_heads, self.causal)
        own = trajectory if query_trajectory is None else query_trajectory
        x = clear_padding("x", x, trajectory, self.embed_dim)
        if query is not None or query_trajectory is not None:
            query = clear_padding("query", x if query is None else query, own, self.embed_dim)
        q, k, v = self.project(x, query)
        mixed, weights = self.mix(q, k, v, trajectory, query_trajectory, curves, attn_mask, tables, need_weights)
        out = clear_padding("the output", linear(mixed, self.out_proj), own, self.embed_dim)
        return out if weights is None else (out, weights.mean(1) if average_attn_weights else weights)

    def project(self, x: Tensor, query: Tensor | None = None, norm: nn.Module | None = None) -> tuple[Tensor, ...]:
        """Queries, keys and values [..., H, d / H], of `x` and `query`, or of `norm(x)` alone."""
        weight, bias, size = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        heads = (self.num_heads, size // self.num_heads)
        if query is None:
            x, own_norm = fusable_norm(x, norm)
            return dense(x, weight, bias, norm=own_norm).unflatten(-1, (3, *heads)).unbind(-3)
        q = dense(query, weight[:size], None if bias is None else bias[:size])
        kv = dense(x, weight[size:], None if bias is None else bias[size:])
        return q.unflatten(-1, heads), *kv.unflatten(-1, (2, *heads)).unbind(-3)

    def mix(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        trajectory: Trajectory,
        query_trajectory: Trajectory | None = None,
        curves: Curves | None = None,
        attn_mask: Tensor | None = None,
        tables: Tables | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The heads' outputs [..., d] before the output projection, and if needed their weights."""
        time, distance, daily = self.relation(trajectory, dense=False) if curves is None else curves
        if tables is not None and not isinstance(tables, Tables):
            raise TypeError(f"tables is a {type(tables).__name__}; pass what IntervalTables returns for the trajectory")
        if tables is not None and tables.keys is not None and tables.values is not None:
            k, v = k + tables.keys.view(k.shape).to(k.dtype), v + tables.values.view(v.shape).to(v.dtype)
        if not trajectory.is_packed:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        pairs = trajectory, time, distance, daily, query_trajectory, self.causal
        mask, gaps = self._additive(attn_mask, trajectory.spans.shape[0]), None if tables is None else tables.gaps
        out = relation_attention(q, k, v, *pairs, self.dropout if self.training else 0.0, attn_mask=mask, tables=gaps)
        weights = attention_weights(q, k, *pairs, attn_mask=mask, tables=gaps) if need_weights else None
        return (out if trajectory.is_packed else out.transpose(1, 2)).flatten(-2), weights

    def _additive(self, mask: Tensor | None, batch: int) -> Tensor | None:
        if not isinstance(mask, Tensor):
            return mask
        mask = torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask
        if mask.dim() != 3:
            return mask
        return mask.unflatten(0, (batch, self.num_heads)) if mask.shape[0] == batch * self.num_heads else mask[:, None]
