"""Bi-LSTM-Attention (DOI 10.1155/2021/9120864). docs/models.md says which forms are our reconstruction.

A backward LSTM sees the future, so no state is shared between the predictions of one session: each prefix of the
current session is read backwards on its own. The forward direction, and the earlier sessions, are read once.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi import relation_attention
from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences
from fastpoi.data.signals import time_ids
from fastpoi.models.base import Encoding, Recommender
from fastpoi.models.parts.head import make_head
from fastpoi.models.parts.inputs import time_table
from fastpoi.nn.batch import Batch
from fastpoi.nn.functional import linear, lstm_runs, row_sums


@dataclass(frozen=True, kw_only=True)
class BiLSTMConfig(Config):
    model: str = "bilstm"
    session_gap_hours: float = 24.0
    context: int = 80
    dropout: float = 0.5
    poi_dropout: float = 0.0
    distance_term: bool = False
    loss: str = "bpr-max"
    negatives: int = 32
    exclude: str = "anchor"
    decay_km: float = 20.0
    patience: int = 6
    tolerance: float = 0.0
    batch_checkins: int = 4096
    balance: float = 0.0
    stop_on: str = "acc@20"
    learning_rate: float = 0.003
    weight_decay: float = 0.0
    embedding_learning_rate: float = 0.01
    average_decay: float = 0.0


class BiLSTMAttention(Recommender):
    """Figure 2: long- and short-term preferences from one Bi-LSTM encoder, joined by attention."""

    config_type = BiLSTMConfig

    def __init__(self, config: BiLSTMConfig, corpus: Corpus) -> None:
        super().__init__(config, corpus)
        self.head = make_head(config, corpus, composed=False, project=False, extra_rows=corpus.users)
        dim = config.dim
        self.times = time_table(config)
        self.onwards, self.backwards = (nn.LSTM(dim, dim, batch_first=True) for _ in range(2))
        self.preference = nn.Linear(2 * dim, dim)
        self.output = nn.Linear(2 * dim, dim)
        self.dropout = nn.Dropout(config.dropout)
        # At first it passes its inputs on, and so already scores the history's own POIs highly.
        with torch.no_grad():
            for lstm in (self.onwards, self.backwards):
                lstm.get_parameter("weight_ih_l0")[2 * dim : 3 * dim] = 3 * torch.eye(dim)  # the cell's input
                lstm.get_parameter("bias_ih_l0")[dim : 2 * dim] += 1  # the forget gate
            self.output.weight.copy_(torch.eye(dim).repeat(1, 2))
            self.times.mul_(0.1)

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        gaps, total = np.diff(sequences.time, prepend=sequences.time[:1]), len(sequences.poi)
        opens = (sequences.position == 0) | (gaps > 3600 * self.config.session_gap_hours)
        starts, asking = np.flatnonzero(opens), sequences.asking if generator is None else np.arange(total)
        own_start = starts[np.cumsum(opens)[asking] - 1]
        return {
            "times": time_ids(sequences),
            "poi_rows": self.poi_rows(sequences, generator),
            "user_rows": self.user_rows(sequences),
            # In tuples, they stay on the CPU.
            "sessions": (starts, np.append(starts[1:], total)),
            "prefixes": (own_start, asking + 1),
            # One past the last check-in of the earlier sessions, or 0 if there are none.
            "earlier": np.where(sequences.position[own_start] > 0, own_start, 0)[:, None],
            "prefix_of": np.searchsorted(asking, np.arange(total)).clip(max=len(asking) - 1)[:, None],
        }

    def _wishes(self, batch: Batch, table: Tensor) -> tuple[Tensor, ...]:
        """The inputs and forward states [T, d]; and for each prefix its summary, its last state and its query."""
        x = row_sums(table, batch["poi_rows"]) + row_sums(self.times, batch["times"])
        onwards, stops = lstm_runs(self.onwards, x, *batch["sessions"]).to(x.dtype), batch["prefixes"][1]
        # User-location cross-attention (figure 1), over the earlier sessions.
        encoded = lstm_runs(self.backwards, x, *batch["sessions"], reverse=True, others=onwards)[:, None] / 2
        user = row_sums(table, batch["user_rows"])[:, None]
        summaries = relation_attention(user, encoded, encoded, batch["trajectory"], scale=1.0)[:, 0]
        long_term = row_sums(nn.functional.pad(summaries, (0, 0, 1, 0)), batch["earlier"])
        last = lstm_runs(self.backwards, x, stops - 1, stops, others=onwards) / 2
        return x, onwards, long_term, last, linear(torch.cat([long_term, last], 1), self.preference)

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        x, onwards, long_term, last, wish = self._wishes(batch, table)
        attended = lstm_runs(self.backwards, x, *batch["prefixes"], reverse=True, others=onwards, query=wish / 2) / 2
        # With the summary added, or a session's first check-in, which has only itself to attend to, would lose it.
        hidden = linear(linear(torch.cat([attended + long_term, last], 1), dropout=self.dropout), self.output).tanh()
        return Encoding(hidden if len(hidden) == len(x) else row_sums(hidden, batch["prefix_of"]))

    def attention(self, batch: Batch, table: Tensor) -> Tensor:
        x, onwards, _, _, wish = self._wishes(batch, table)
        states = lstm_runs(self.backwards, x, *batch["prefixes"], reverse=True, others=onwards) / 2
        return nn.functional.pad((wish @ states.T).softmax(1), (len(x) - len(states), 0))
