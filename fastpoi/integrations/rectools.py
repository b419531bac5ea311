"""RecTools' SASRec with time and distance curves, and NextPOIHead or the weighted sampler. For RecTools 0.19.

Places travel as two extra columns of the interactions. So they follow RecTools' remapping of item ids, and the
model's config holds only the columns' names, which serialise where arrays would not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.transformers.data_preparator import BatchElement
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from rectools.models.nn.transformers.negative_sampler import TransformerNegativeSamplerBase
from rectools.models.nn.transformers.sasrec import SASRecDataPreparator, SASRecTransformerLayers
from rectools.models.nn.transformers.similarity import DistanceSimilarityModule
from torch import Tensor
from torch.nn import functional

from fastpoi.data.pairs import ragged
from fastpoi.integrations import CURVE_SETTINGS
from fastpoi.nn import NegativeSampler, NextPOIHead, RelationAttention, RelationBias
from fastpoi.nn.functional import row_scores
from fastpoi.ops.trajectory import Trajectory

_SECONDS = "fastpoi_seconds"
# As in msan-plus, the encoder seldom sees which POI a check-in is at, or it learns its users by heart.
POI_DROPOUT = 0.9


def next_poi_sasrec(coord_columns: tuple[str, str] | None = ("latitude", "longitude"), **settings: Any) -> SASRecModel:
    """`trajectory_sasrec` with NextPOIHead for its loss and its scores. `lightning_module_kwargs` go to the head."""
    return trajectory_sasrec(coord_columns, "next-poi", lightning_module_type=HeadLightningModule, **settings)


def trajectory_sasrec(
    coord_columns: tuple[str, str] | None = ("latitude", "longitude"), loss: str = "sampled_softmax", **settings: Any
) -> SASRecModel:
    """A `SASRecModel` with this module's parts in its hooks. `settings` are that class's arguments.

    Args:
        coord_columns: the interactions' columns of latitude and longitude, or None for time alone.
        loss: only "sampled_softmax" can be corrected for weighted negatives, so the others keep RecTools' sampler.

    `transformer_layers_kwargs` go to RelationBias, and `negative_sampler_kwargs` to NegativeSampler.
    """
    parts: dict[str, Any] = {
        "data_preparator_type": TrajectoryPreparator,
        "transformer_layers_type": TrajectoryLayers,
        "similarity_module_type": FusedSimilarity,
        "lightning_module_type": CorrectedLightningModule,
    }
    if loss == "sampled_softmax":
        parts["negative_sampler_type"] = WeightedSampler
    preparing = {"coord_columns": list(coord_columns or ())} | (settings.pop("data_preparator_kwargs", None) or {})
    return SASRecModel(loss=loss, data_preparator_kwargs=preparing, **parts | settings)


class WeightedSampler(TransformerNegativeSamplerBase):
    """NegativeSampler around each position's input item. The preparator fits it, once the ids are final."""

    def __init__(self, n_negatives: int, **settings: Any) -> None:
        super().__init__(n_negatives)
        self.settings = settings

    def fit(self, interactions: pd.DataFrame, coord_columns: list[str], first_id: int) -> None:
        items = interactions.groupby(Columns.Item)
        coords = items[coord_columns].first().to_numpy() if coord_columns else None
        defaults: dict[str, Any] = {} if coord_columns else {"popularity_weight": 1.0}
        self.sampler = NegativeSampler(coords, items.size().to_numpy(), **defaults | self.settings)
        self.first_id = first_id

    def _own(self, ids: Tensor) -> Tensor:
        """Padding stands in as the first POI; the loss ignores those positions."""
        return (ids - self.first_id).clamp(min=0)

    def get_negatives(self, batch_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Also adds "log_weight" to the batch, for the positive and then the negatives."""
        targets = self._own(batch_dict["y"])
        anchors = self._own(batch_dict["x"][:, -targets.shape[1] :])
        ids, log_weight = self.sampler(anchors, self.n_negatives)
        batch_dict["log_weight"] = torch.cat([self.sampler.log_weight(anchors, targets[..., None]), log_weight], -1)
        return ids + self.first_id


class TrajectoryPreparator(SASRecDataPreparator):
    """Adds "times" [B, n] and "coords" [B, n, 2] to every batch, slot for slot with its items.

    RecTools' `add_unix_ts` is no use here: with it, `recommend` drops each user's newest check-in.
    """

    def __init__(self, *args: Any, coord_columns: Sequence[str] = (), **kwargs: Any) -> None:
        if kwargs.get("add_unix_ts"):
            raise ValueError("add_unix_ts makes recommend drop each user's newest check-in; leave it out")
        self.coord_columns = list(coord_columns)
        extra_cols = list(dict.fromkeys([*(kwargs.pop("extra_cols", None) or ()), *coord_columns]))
        super().__init__(*args, extra_cols=extra_cols, **kwargs)

    def process_dataset_train(self, dataset: Dataset) -> None:
        self._require_columns(dataset)
        super().process_dataset_train(dataset)
        self._complete(self.train_dataset.interactions.df)
        if self.val_interactions is not None:
            self._complete(self.val_interactions)
        if isinstance(self.negative_sampler, WeightedSampler):
            self.negative_sampler.fit(self.train_dataset.interactions.df, self.coord_columns, self.n_item_extra_tokens)

    def transform_dataset_u2i(self, dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
        self._require_columns(dataset)
        transformed = super().transform_dataset_u2i(dataset, *args, **kwargs)
        self._complete(transformed.interactions.df)
        return transformed

    def _complete(self, interactions: pd.DataFrame) -> None:
        """Add Unix seconds. A check-in with no coordinates borrows its user's last ones, or else the median."""
        interactions[_SECONDS] = interactions[Columns.Datetime].to_numpy("datetime64[s]").astype(np.int64)
        coords = interactions[self.coord_columns]
        if coords.isna().any(axis=None):
            order = np.argsort(interactions[_SECONDS].to_numpy(), kind="stable")
            earlier = coords.iloc[order].groupby(interactions[Columns.User].to_numpy()[order]).ffill()
            interactions[self.coord_columns] = earlier.fillna(coords.median()).fillna(0).to_numpy()[np.argsort(order)]

    def _require_columns(self, dataset: Dataset) -> None:
        if missing := [name for name in self.coord_columns if name not in dataset.interactions.df]:
            raise ValueError(
                f"the interactions have no column {missing[0]!r}; use Dataset.construct(..., keep_extra_cols=True), "
                "or pass coord_columns=None for time alone"
            )

    def _collate_fn_train(self, batch: list[BatchElement]) -> dict[str, Tensor]:
        return super()._collate_fn_train(batch) | self._visits(batch, [slice(-1)] * len(batch))

    def _collate_fn_val(self, batch: list[BatchElement]) -> dict[str, Tensor]:
        # RecTools marks a validation session's history with zero weights.
        return super()._collate_fn_val(batch) | self._visits(batch, [np.equal(weights, 0) for _, weights, _ in batch])

    def _collate_fn_recommend(self, batch: list[BatchElement]) -> dict[str, Tensor]:
        return super()._collate_fn_recommend(batch) | self._visits(batch, [slice(None)] * len(batch))

    def _visits(self, batch: list[BatchElement], histories: list[Any]) -> dict[str, Tensor]:
        """Each of `histories` picks a session's inputs, which are padded on the left."""
        names, n = [_SECONDS, *self.coord_columns], self.session_max_len
        table = np.zeros((len(batch), n, len(names)))
        for row, (_, _, extras), history in zip(table, batch, histories, strict=True):
            recent = np.array([extras[name] for name in names]).T[history][-n:]
            row[n - len(recent) :] = recent
        visits = torch.from_numpy(table)
        return {"times": visits[..., 0].long()} | ({"coords": visits[..., 1:]} if self.coord_columns else {})


def _trajectory(batch: dict[str, Tensor]) -> Trajectory:
    return Trajectory(batch["times"], batch.get("coords"), batch["x"] != 0)


class TrajectoryLayers(SASRecTransformerLayers):
    """RecTools' blocks with RelationAttention in them. Padding is always masked."""

    def __init__(self, n_blocks: int, n_factors: int, n_heads: int, dropout_rate: float, **curves: Any) -> None:
        super().__init__(n_blocks, n_factors, n_heads, dropout_rate)
        for block in self.transformer_blocks:
            relation = RelationBias(n_heads, **CURVE_SETTINGS | curves)
            block.multi_head_attn = RelationAttention.from_torch(block.multi_head_attn, relation=relation)

    def forward(
        self, seqs: Tensor, timeline_mask: Tensor, attn_mask: Tensor | None, *unused: Any, batch: dict[str, Tensor]
    ) -> Tensor:
        if attn_mask is None:
            raise ValueError("use_causal_attn is False, but these layers are causal; leave it True")
        trajectory = _trajectory(batch)
        for block in self.transformer_blocks:
            query = block.q_layer_norm(seqs)
            seqs = block.ff_layer_norm(query + block.multi_head_attn(seqs, trajectory, query=query))
            seqs = seqs + block.dropout(block.feed_forward(seqs))
        return self.last_layernorm(seqs * timeline_mask)


class FusedSimilarity(DistanceSimilarityModule):
    """Scores the sampled items without gathering a [B, n, k, d] tensor."""

    def _get_pos_neg_logits(self, session_embs: Tensor, item_embs: Tensor, candidate_item_ids: Tensor) -> Tensor:
        # Validation has candidates for the last position only.
        return row_scores(session_embs[:, -candidate_item_ids.shape[1] :], item_embs, candidate_item_ids)


class CorrectedLightningModule(TransformerLightningModule):
    """Corrects sampled softmax for the sampler's weights, and keeps RecTools' initialisation off our weights."""

    def get_batch_logits(self, batch: dict[str, Tensor]) -> Tensor:
        # RecTools leaves accidental hits among the negatives, which gives SampledSoftmaxLoss's gradient.
        logits = super().get_batch_logits(batch)
        return logits - batch.get("log_weight", 0) if self.loss == "sampled_softmax" else logits

    def _xavier_normal_init(self) -> None:
        ours = [module for module in self.modules() if isinstance(module, RelationBias | NextPOIHead)]
        kept = [(values, values.detach().clone()) for module in ours for values in module.parameters()]
        super()._xavier_normal_init()
        for values, initial in kept:
            values.detach().copy_(initial)


class HeadLightningModule(CorrectedLightningModule):
    """Trains and recommends through NextPOIHead. A checkpoint carries the POIs, since loading has no dataset."""

    def __init__(self, torch_model: Any, data_preparator: TrajectoryPreparator, **kwargs: Any) -> None:
        super().__init__(torch_model=torch_model, data_preparator=data_preparator, **kwargs)
        self.first_id = data_preparator.n_item_extra_tokens
        self.pois: dict[str, Any] = {}
        if (dataset := getattr(data_preparator, "train_dataset", None)) is not None:
            items, columns = dataset.interactions.df.groupby(Columns.Item), data_preparator.coord_columns
            ids = np.arange(self.first_id, data_preparator.item_id_map.size)
            counts = items[Columns.User].nunique().reindex(ids, fill_value=0).to_numpy()
            coords = torch.tensor(items[columns].median().reindex(ids).ffill().bfill().to_numpy()) if columns else None
            self._add_head({"coords": coords, "counts": torch.tensor(counts)})

    def _add_head(self, pois: dict[str, Any]) -> None:
        self.pois, options = pois, self.model_config["lightning_module_kwargs"] or {}
        self.torch_model.head = NextPOIHead(self.model_config["n_factors"], **pois | options)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["fastpoi_pois"] = self.pois

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.pois:
            self._add_head(checkpoint["fastpoi_pois"])

    def _inputs(self, batch: dict[str, Tensor], item_embs: Tensor) -> tuple[Tensor, Tensor, Trajectory]:
        return self.torch_model.encode_sessions(batch, item_embs), batch["x"] - self.first_id, _trajectory(batch)

    def _calc_custom_loss(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        # Validation has a target for the last slot only.
        targets, weights = (
            functional.pad(batch[name], (batch["x"].shape[1] - batch[name].shape[1], 0)) for name in ("y", "yw")
        )
        item_embs = self.torch_model.item_model.get_all_embeddings()
        if self.torch_model.training:
            item_embs = item_embs * (torch.rand_like(item_embs[:, :1]) >= POI_DROPOUT)
        inputs = self._inputs(batch, item_embs)
        return self.torch_model.head(*inputs, targets - self.first_id, weights=weights)

    def _calc_custom_loss_outputs(self, batch: dict[str, Tensor], batch_idx: int) -> dict[str, Tensor]:
        return {"loss": self._calc_custom_loss(batch, batch_idx)}

    @torch.no_grad()
    def _recommend_u2i(
        self,
        user_ids: np.ndarray,
        recommend_dataloader: Any,
        sorted_item_ids_to_recommend: np.ndarray,
        k: int,
        dataset: Dataset,
        filter_viewed: bool,
        torch_device: str | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The loader's rows are the dataset's users in order."""
        self._prepare_for_inference(torch_device)
        head, item_embs = self.torch_model.head, self.torch_model.item_model.get_all_embeddings()
        catalogue = head.catalogue()
        offered = np.isin(self.first_id + np.arange(head.embedding.pois), sorted_item_ids_to_recommend)
        viewed, found, done = dataset.get_user_item_matrix(include_weights=False, include_warm_items=True), [], 0
        for batch in recommend_dataloader:
            rows, exclude = len(batch["x"]), None
            if filter_viewed:
                user, item = viewed[done : done + rows].nonzero()
                exclude = torch.from_numpy(ragged(user, item - self.first_id, rows, -1))
            inputs = self._inputs({name: x.to(item_embs.device) for name, x in batch.items()}, item_embs)
            found.append(
                head.topk(*inputs, min(k, head.embedding.pois), exclude=exclude, offered=offered, catalogue=catalogue)
            )
            done += rows
        scores, ids = (torch.cat(parts).cpu().numpy()[user_ids] for parts in zip(*found, strict=True))
        return user_ids[np.nonzero(ids >= 0)[0]], ids[ids >= 0] + self.first_id, scores[ids >= 0]
