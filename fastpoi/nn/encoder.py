"""A transformer encoder layer over check-ins."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpoi.nn.attention import RelationAttention, check_rows, clear_padding
from fastpoi.nn.bias import RelationBias
from fastpoi.nn.functional import PLAIN_LINEAR, are_plain, is_plain, linear
from fastpoi.nn.tables import Tables
from fastpoi.ops.curves import Curves
from fastpoi.ops.layer import Dropouts, Weights, encoder_layer, fits_kernel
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

    @property
    def embed_dim(self) -> int | None:
        """None where `self_attn` was replaced by a module that does not say."""
        return getattr(self.self_attn, "embed_dim", None)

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

    def forward(
        self,
        x: Tensor,
        trajectory: Trajectory,
        *,
        curves: Curves | None = None,
        attn_mask: Tensor | None = None,
        tables: Tables | None = None,
        need_weights: bool = False,
        average_attn_weights: bool = True,
    ) -> Any:
        """`x` is [B, n, d] or packed [total, d]; padded rows come out zero. The options are RelationAttention's."""
        plain = attn_mask is None and tables is None and not need_weights
        if plain and (out := self._fused(x, trajectory, curves)) is not None:
            return out
        options: dict[str, Any] = {"curves": curves, "attn_mask": attn_mask, "tables": tables}
        options = {name: given for name, given in options.items() if given is not None}
        x = clear_padding("x", x, trajectory, self.embed_dim)
        x, weights = self._attend(x, trajectory, need_weights, **options)
        x = linear(self._expand(x), self.linear2, dropout=self.dropout2, residual=x)
        out = clear_padding(
            "the output", x if self.norm_first else linear(x, norm=self.norm2), trajectory, self.embed_dim
        )
        return out if weights is None else (out, weights.mean(1) if average_attn_weights else weights)

    def _fused(self, x: Tensor, trajectory: Trajectory, curves: Curves | None) -> Tensor | None:
        """The layer as one op, if all its parts are plain and the op has a kernel for them."""
        parts: dict[str, Any] = self._modules  # ten times as fast as attributes
        attention, first, second = parts["self_attn"], parts["linear1"], parts["linear2"]
        norms, dropouts = (parts["norm1"], parts["norm2"]), (parts["dropout1"], parts["dropout"], parts["dropout2"])
        if not (
            x.is_cpu
            and self._is_relu()
            and is_plain(attention, RelationAttention)
            and are_plain(linears := (attention.out_proj, first, second), *PLAIN_LINEAR)
            and are_plain(norms, nn.LayerNorm)
            and are_plain(dropouts, nn.Dropout)
        ):
            return None
        check_rows("x", x, trajectory, attention.embed_dim)
        others = [own for part in linears + norms for own in (part.weight, part.bias)]
        weights = Weights(attention.in_proj_weight, attention.in_proj_bias, *others)
        rates = Dropouts(attention.dropout * attention.training, *(own.p * own.training for own in dropouts))
        if not fits_kernel(x, weights, attention.num_heads, rates):
            return None
        curves = attention.relation(trajectory, dense=False) if curves is None else curves
        settings = attention.num_heads, attention.causal, (norms[0].eps, norms[1].eps), self.norm_first
        return encoder_layer(x, trajectory, curves, weights, rates, *settings)

    def _is_relu(self) -> bool:
        return self.activation is functional.relu or is_plain(self.activation, nn.ReLU)

    def _attend(
        self, x: Tensor, trajectory: Trajectory, need_weights: bool, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The attention block, with its residual and its norm, and if needed each head's weights."""
        attention, norm, weights = self.self_attn, self.norm1 if self.norm_first else None, None
        if is_plain(attention, RelationAttention):
            q, k, v = attention.project(x, norm=norm)
            mixed, weights = attention.mix(q, k, v, trajectory, need_weights=need_weights, **options)
            x = linear(mixed, attention.out_proj, dropout=self.dropout1, residual=x)
        else:
            options |= {"need_weights": True, "average_attn_weights": False} if need_weights else {}
            mixed = attention(x if norm is None else norm(x), trajectory, **options)
            mixed, weights = mixed if need_weights else (mixed, None)
            x = x + self.dropout1(mixed)
        return x if self.norm_first else linear(x, norm=self.norm1), weights

    def _expand(self, x: Tensor) -> Tensor:
        """The feed-forward network's hidden layer."""
        norm = self.norm2 if self.norm_first else None
        if self._is_relu():
            return linear(x, self.linear1, norm=norm, relu=True, dropout=self.dropout)
        return linear(self.activation(linear(x, self.linear1, norm=norm)), dropout=self.dropout)
