"""What a model made of CheckinEncoder, AttentionEncoder and an optional IntentionTask needs besides its figure."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fastpoi.data.sequences import Sequences
from fastpoi.models.base import Recommender, RowIds
from fastpoi.models.parts.attention import AttentionEncoder
from fastpoi.models.parts.inputs import CheckinEncoder
from fastpoi.models.parts.intention import IntentionTask
from fastpoi.nn.batch import Batch

_SMALL_AT_FIRST = "out_proj.weight", "linear2.weight", "intention.output.weight", "grams", "positions", "times"


class AttentionModel(Recommender):
    compilable = True
    inputs: CheckinEncoder
    encoder: AttentionEncoder
    intention: IntentionTask | None

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        batch = self.inputs.describe(sequences, self.corpus, self.embedding)
        batch["poi_rows"] = self.poi_rows(sequences, generator)
        return batch if self.intention is None else batch | self.intention.describe(sequences, generator)

    def bounds(self, checkins: int) -> dict[str, int]:
        return super().bounds(checkins) | {"tiles": min(checkins, self.embedding.pois)}

    def row_ids(self) -> dict[str, dict[str, RowIds]]:
        """A parent category goes by the ids of its children."""
        ids, found = self.corpus.category_ids, super().row_ids()
        for name, rows in (("categories", np.arange(len(ids))), ("parents", self.corpus.category_parent)):
            if (key := f"intention.semantic_encoder.{name}") in self.state_dict():
                found[key] = {"known": (1 + rows, ids), "none": (np.zeros(1, int), pa.array([0]))}
        return found

    def attention(self, batch: Batch, table: Tensor) -> Tensor:
        return self.encoder.last_attention(self.inputs(batch, table), batch["trajectory"])

    def learned_curves(self) -> dict[str, Any]:
        shared = self.encoder.shared_curves()
        return super().learned_curves() | ({} if shared is None else {"all layers": shared})

    @torch.no_grad()
    def initialise_as_copy(self) -> None:
        """Pass a POI's vector on to the query, so that the history's own POIs score highly from the first step.

        Without a return head that is the only way to predict a return, and random weights learn it very slowly.
        """
        identity = torch.eye(self.config.dim)
        self.inputs.poi_map.weight.copy_(4 * identity)
        self.get_parameter("head.output.weight").copy_(identity)
        for name, weight in self.named_parameters():
            if name.endswith(_SMALL_AT_FIRST):
                weight.mul_(0.1)
            elif name.endswith(("linear2.bias", "poi_map.bias")):
                weight.zero_()
        for layer in self.encoder.layers:  # each adds the mean of the history
            queries_and_keys, values = layer.get_parameter("self_attn.in_proj_weight").split(2 * len(identity))
            queries_and_keys.mul_(0.1)
            values.copy_(identity)
            layer.get_parameter("self_attn.out_proj.weight").copy_(identity)
