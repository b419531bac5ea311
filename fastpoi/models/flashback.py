"""Flashback (Yang and others, IJCAI 2020). docs/baselines.md lists where it differs from its authors' code."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpoi import Curve, Trajectory, relation_attention
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences, length_groups
from fastpoi.models.base import Encoding
from fastpoi.models.parts.published import PublishedConfig, PublishedModel
from fastpoi.nn.batch import Batch
from fastpoi.nn.functional import linear, row_sums
from fastpoi.settings import setting

_DAY = 86_400
_REACH = 30.0  # a decay levels off after so many of its lengths, at 1e-13


@dataclass(frozen=True, kw_only=True)
class FlashbackConfig(PublishedConfig):
    model: str = "flashback"
    dim: int = setting(32, 3, 256)  # the average's half, then the user's, and one for the output's bias
    flashback_days: float = setting(10.0, 1e-3, 1e6)  # the gap, and the distance, at which a weight falls to 1/e
    flashback_km: float = setting(0.111, 1e-6, 1e6)
    dropout: float = 0.2
    loss: str = "full-softmax"
    batch_checkins: int = 0
    learning_rate: float = 0.003
    embedding_learning_rate: float = 0.003


class Flashback(PublishedModel):
    """An RNN's states, averaged over similar times and places, and joined to the user's embedding.

    The POIs' own rows are the output layer. With that head, the inputs have rows of their own, after the users'.
    """

    config_type = FlashbackConfig

    def __init__(self, config: FlashbackConfig, corpus: Corpus) -> None:
        extra_rows = corpus.users + corpus.pois * (config.head == "own")
        super().__init__(config, corpus, extra_rows=extra_rows, width=config.dim)
        self.rnn, self.dropout = nn.RNN(config.dim, config.dim // 2, batch_first=True), nn.Dropout(config.dropout)

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        batch = super().describe(sequences, generator) | {"user_rows": self.user_rows(sequences)}
        if self.own_head:
            trained = (batch["poi_rows"] > 0) & self.embedding.trained.take(batch["poi_rows"] - 1, mode="clip")
            batch["poi_rows"] = np.where(
                trained, batch["poi_rows"] - 1 + self.embedding.first_extra_row + self.corpus.users, 0
            )
        groups, _, first_slot = length_groups(sequences.offsets[:-1], np.diff(sequences.offsets))
        slots = first_slot[sequences.sequence] + sequences.position
        return batch | {"groups": [torch.from_numpy(index) for index, _ in groups], "slots": slots[:, None]}

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        x = row_sums(table, batch["poi_rows"])
        states = torch.cat([self.rnn(row_sums(x, index[..., None]))[0].flatten(0, 1) for index in batch["groups"]])
        average = self.average(row_sums(states, batch["slots"]).to(x.dtype), batch["trajectory"])
        user = row_sums(table, batch["user_rows"])[:, average.shape[1] + 1 :]
        joined = functional.pad(linear(torch.cat([average, user], 1), dropout=self.dropout), (0, 1), value=1.0)
        return Encoding(self.with_target_time(joined, batch))

    def average(self, states: Tensor, trajectory: Trajectory) -> Tensor:
        """With the weights (1 + cos(2 pi gap / day)) * exp(-gap / days) * exp(-km / flashback_km), over j <= i.

        The decays are attention with no content. The cosine of a difference is a sum of products, so three heads
        average the states times 1, cos and sin, and each query combines them. A column of ones finds the weights' sum.
        """
        angle = (trajectory.times % _DAY).to(states.dtype) * (2 * math.pi / _DAY)
        phases = torch.stack([torch.ones_like(angle), angle.cos(), angle.sin()], 1)[..., None]
        values = phases * functional.pad(states, (0, 1), value=1.0)[:, None]
        line = states.new_tensor([[0, -_REACH]])
        decays = Curve(line, _REACH * _DAY * self.config.flashback_days), Curve(line, _REACH * self.config.flashback_km)
        unread = torch.zeros_like(values)
        sums = (phases * relation_attention(unread, unread, values, trajectory, *decays, scale=0.0)).sum(1)
        return sums[:, :-1] / sums[:, -1:]
