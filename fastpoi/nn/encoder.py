"""A transformer encoder layer over check-ins."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpoi.nn.attention import RelationAttention, clear_padding
from fastpoi.nn.bias import RelationBias
from fastpoi.ops.curves import Curves
from fastpoi.ops.dense import dense
from fastpoi.ops.trajectory import Trajectory

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": functional.relu, "gelu": functional.gelu}


class IntervalEncoderLayer(nn.Module):
    """`nn.TransformerEncoderLayer` on RelationAttention: MSAN's interval-aware encoder (equations 4 to 7).

    The arguments and the weights' names are that layer's; `causal` and `relation` are RelationAttention's.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = functional.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        causal: bool = True,
        relation: RelationBias | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; pass 'relu', 'gelu' or a function")
        self.self_attn = RelationAttention(
            d_model,
            nhead,
            dropout,
            bias,
            batch_first=batch_first,
            device=device,
            dtype=dtype,
            causal=causal,
            relation=relation,
        )
        self.linear1 = nn.Linear(d_model, dim_feedforward, bias, device, dtype)
        self.linear2 = nn.Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1 = nn.LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
        self.norm2 = nn.LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
        self.dropout, self.dropout1, self.dropout2 = (nn.Dropout(dropout) for _ in range(3))
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
        self.norm_first = norm_first

    @classmethod
    def from_torch(
        cls, module: nn.TransformerEncoderLayer, *, causal: bool = True, relation: RelationBias | None = None
    ) -> IntervalEncoderLayer:
        """A copy of `module`'s weights and settings. It takes batch-first input, whatever `module` took."""
        if not isinstance(module, nn.TransformerEncoderLayer):
            raise TypeError(f"module is a {type(module).__name__}; pass an nn.TransformerEncoderLayer")
        made = cls(1, 1, 1, activation=copy.deepcopy(module.activation), norm_first=module.norm_first)
        made.self_attn = RelationAttention.from_torch(module.self_attn, causal=causal, relation=relation)
        for name in ("linear1", "linear2", "norm1", "norm2", "dropout", "dropout1", "dropout2"):
            setattr(made, name, copy.deepcopy(getattr(module, name)))
        return made.train(module.training)

    def forward(self, x: Tensor, trajectory: Trajectory, *, curves: Curves | None = None) -> Tensor:
        """`x` is [B, n, d] or packed [total, d]; padded rows come out zero. `curves` replace the layer's own."""
        attention = self.self_attn
        x = clear_padding("x", x, trajectory, attention.embed_dim)
        q, k, v = attention.project(x, norm=self.norm1 if self.norm_first else None)
        x = self._add(x, attention.mix(q, k, v, trajectory, curves=curves), attention.out_proj, self.dropout1)
        if not self.norm_first:
            x = self.norm1(x)
        x = self._add(x, self.expand(x), self.linear2, self.dropout2)
        if not self.norm_first:
            x = self.norm2(x)
        return clear_padding("the output", x, trajectory, attention.embed_dim)

    def expand(self, x: Tensor) -> Tensor:
        """The feed-forward network's hidden layer."""
        norm, linear = self.norm2 if self.norm_first else None, self.linear1
        if self.activation is functional.relu or isinstance(self.activation, nn.ReLU):
            return dense(x, linear.weight, linear.bias, norm=norm, relu=True, dropout_p=_rate(self.dropout))
        return self.dropout(self.activation(dense(x, linear.weight, linear.bias, norm=norm)))

    @staticmethod
    def _add(x: Tensor, hidden: Tensor, linear: nn.Linear, dropout: nn.Dropout) -> Tensor:
        return dense(hidden, linear.weight, linear.bias, dropout_p=_rate(dropout), residual=x)


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
