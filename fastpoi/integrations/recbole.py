"""RecBole's SASRec with time and distance curves in its attention, and perhaps NextPOIHead. For RecBole 1.2.1.

Make the config for `model="SASRec"`, so that it gets that model's defaults. It may have more keys: `COORD_FIELDS`,
the item file's fields of latitude and longitude (without it the model uses time alone); `curves`, arguments of
RelationBias; and `head`, arguments of NextPOIHead.
"""

from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from recbole.config import Config
from recbole.data.dataset import SequentialDataset
from recbole.data.interaction import Interaction
from recbole.model.sequential_recommender import SASRec
from torch import Tensor, nn
from torch.nn import functional

from fastpoi.data.pairs import distinct_keys, split_keys
from fastpoi.data.pois import borrow_coords
from fastpoi.integrations import CURVE_SETTINGS
from fastpoi.nn import IntervalEncoderLayer, NextPOIHead, RelationBias
from fastpoi.ops.trajectory import Trajectory


class ExactDataset(SequentialDataset):
    """Keeps times and coordinates in float64, and a missing coordinate missing.

    RecBole rounds them to float32 before it sorts and splits. Unix times then move in steps of 128 s, which merges
    and reorders check-ins. Stock models can use this dataset too.
    """

    def __init__(self, config: Config) -> None:
        self.exact_fields = [config["TIME_FIELD"], *(config["COORD_FIELDS"] or ())]
        rescaled = [*(config["normalize_field"] or ()), *(config["numerical_features"] or ())]
        for field in self.exact_fields:
            if config["normalize_all"] or field in rescaled:
                raise ValueError(
                    f"normalize_all, normalize_field or numerical_features rescales {field!r}; leave it out"
                )
        super().__init__(config)

    def _fill_nan(self) -> None:
        """RecBole would put an item that has no coordinates at the mean of the others."""
        fields = [] if self.item_feat is None else self.item_feat.columns.intersection(self.exact_fields[1:])
        given = {field: self.item_feat[field].copy() for field in fields}
        super()._fill_nan()
        for field, values in given.items():
            self.item_feat[field] = values

    def _dataframe_to_interaction(self, data: pd.DataFrame) -> Interaction:
        converted = super()._dataframe_to_interaction(data)
        for field in data.columns.intersection(self.exact_fields):
            converted[field] = torch.tensor(data[field].to_numpy("float64"))
        return converted


class TrajectorySASRec(SASRec):
    """SASRec on IntervalEncoderLayer. It starts as the stock model would, and has its losses and its trainer."""

    coords: Tensor | None

    def __init__(self, config: Config, dataset: ExactDataset) -> None:
        if not isinstance(dataset, ExactDataset):
            raise TypeError(f"dataset is a {type(dataset).__name__}, which rounds times to 128 s; use ExactDataset")
        super().__init__(config, dataset)
        self.TIME_SEQ = config["TIME_FIELD"] + config["LIST_SUFFIX"]
        fields, items = config["COORD_FIELDS"], dataset.get_item_feature()
        if fields and (len(fields) != 2 or any(field not in items for field in fields)):
            raise ValueError(f"COORD_FIELDS is {fields}; name latitude and longitude, and list them in load_col's item")
        self.register_buffer("coords", None)
        if fields:
            coords, rows = torch.stack([items[field] for field in fields], 1).numpy(), dataset.inter_feat
            coords[np.isnan(coords).any(1) | (coords == 0).all(1)] = np.nan
            user, item, time = (rows[field].numpy() for field in (self.USER_ID, self.ITEM_ID, config["TIME_FIELD"]))
            order = np.lexsort((time, user))
            self.coords = torch.from_numpy(borrow_coords(coords, user[order], item[order]))
        curves = CURVE_SETTINGS | (config["curves"] or {})
        self.layers = nn.ModuleList(self._convert(layer, curves) for layer in self.trm_encoder.layer)
        del self.trm_encoder

    def _convert(self, stock: Any, curves: dict[str, Any]) -> IntervalEncoderLayer:
        activation = getattr(functional, "silu" if self.hidden_act == "swish" else self.hidden_act)
        sizes, relation = (self.hidden_size, self.n_heads, self.inner_size), RelationBias(self.n_heads, **curves)
        layer = IntervalEncoderLayer(*sizes, self.hidden_dropout_prob, activation, relation=relation)
        attention, feed, own = stock.multi_head_attention, stock.feed_forward, layer.self_attn
        projections = attention.query, attention.key, attention.value
        own.in_proj_weight = nn.Parameter(torch.cat([linear.weight for linear in projections]))
        own.in_proj_bias = nn.Parameter(torch.cat([linear.bias for linear in projections]))
        own.out_proj, own.dropout, layer.norm1 = attention.dense, self.attn_dropout_prob, attention.LayerNorm
        layer.linear1, layer.linear2, layer.norm2 = feed.dense_1, feed.dense_2, feed.LayerNorm
        layer.dropout.p = 0.0  # RecBole has none inside the feed-forward network
        return layer

    def forward(self, visits: Tensor, item_seq_len: Tensor) -> Tensor:
        """`visits` is int64 [B, n, 2]: items and Unix seconds, padded on the right. Gives [B, d] at the last item."""
        return self.gather_indexes(self.encode(visits)[0], item_seq_len - 1)

    def encode(self, visits: Tensor) -> tuple[Tensor, Trajectory]:
        items, times = visits.unbind(-1)
        trajectory = Trajectory(times, None if self.coords is None else self.coords[items], items > 0)
        x = self.dropout(self.LayerNorm(self.item_embedding(items) + self.position_embedding.weight[: items.shape[1]]))
        for layer in self.layers:
            x = layer(x, trajectory)
        return x, trajectory

    def _with_times(self, interaction: Interaction) -> Interaction:
        """SASRec hands `forward` only the item list, so the times ride in it."""
        times = interaction[self.TIME_SEQ]
        if times.dtype not in (torch.float64, torch.int64):
            raise TypeError(f"{self.TIME_SEQ} is {times.dtype}, which cannot hold Unix seconds; pass int64 or float64")
        visits = torch.stack([interaction[self.ITEM_SEQ], times.round().long()], -1)
        return Interaction(interaction.interaction | {self.ITEM_SEQ: visits})

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        return super().calculate_loss(self._with_times(interaction))

    def predict(self, interaction: Interaction) -> Tensor:
        return super().predict(self._with_times(interaction))

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        return super().full_sort_predict(self._with_times(interaction))


class NextPOISASRec(TrajectorySASRec):
    """TrajectorySASRec with NextPOIHead for its loss and its scores, which are log-probabilities."""

    def __init__(self, config: Config, dataset: ExactDataset) -> None:
        super().__init__(config, dataset)
        user, item, earlier = (
            dataset.inter_feat[field].numpy() for field in (self.USER_ID, self.ITEM_ID, self.ITEM_SEQ)
        )
        visited = split_keys(distinct_keys(np.tile(user, 2), np.append(item, earlier[:, 0])))[1]
        coords = None if self.coords is None else self.coords[1:]  # item 0 is padding
        counts = np.bincount(visited, minlength=self.n_items)[1:]
        # RecBole encodes a whole history for each target, so every return head costs as many times more.
        options: dict[str, Any] = {"return_heads": 2} | (config["head"] or {})
        self.head = NextPOIHead(self.hidden_size, coords, counts, **options)

    def _inputs(self, interaction: Interaction) -> tuple[Tensor, Tensor, Trajectory]:
        hidden, trajectory = self.encode(self._with_times(interaction)[self.ITEM_SEQ])
        return hidden, interaction[self.ITEM_SEQ] - 1, trajectory

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        last, target = interaction[self.ITEM_SEQ_LEN][:, None] - 1, interaction[self.POS_ITEM_ID][:, None] - 1
        return self.head(
            *self._inputs(interaction), torch.full_like(interaction[self.ITEM_SEQ], -1).scatter(1, last, target)
        )

    def predict(self, interaction: Interaction) -> Tensor:
        return self.head.log_prob(*self._inputs(interaction), interaction[self.ITEM_ID][:, None] - 1)[:, 0]

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        return functional.pad(self.head.log_prob(*self._inputs(interaction)), (1, 0), value=-torch.inf)


def load_weights(model: SASRec, checkpoint: str | PathLike[str]) -> None:
    """Load a file that RecBole's trainer saved, such as its best one, `trainer.saved_model_file`.

    The trainer's own loading fails on torch 2.6 and later, which refuse the pickled config in the file. This
    unpickles it, which can run code: load only your own files.
    """
    state = torch.load(checkpoint, map_location="cpu", weights_only=False)
    model.load_state_dict(state["state_dict"])
    model.load_other_parameter(state.get("other_parameter"))
