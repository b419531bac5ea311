"""Bi-LSTM-Attention (DOI 10.1155/2021/9120864). docs/models.md says which forms are our reconstruction.

A backward LSTM sees the future, so no state is shared between the predictions of one session: each prefix of the
current session is read backwards on its own. The forward direction, and the earlier sessions, are read once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi import relation_attention
from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences, length_groups
from fastpoi.data.signals import time_ids
from fastpoi.models.base import Encoding, Recommender
from fastpoi.models.parts.head import make_head
from fastpoi.models.parts.inputs import time_table
from fastpoi.nn.batch import Batch
from fastpoi.nn.functional import linear, row_sums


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
    stop_on: str = "acc@20"
    learning_rate: float = 0.003
    weight_decay: float = 0.0
    embedding_learning_rate: float = 0.01
    average_decay: float = 0.0


class Group(NamedTuple):
    """Runs of check-ins that share a dense LSTM call, padded on the right.

    A packed sequence would do, but its backward pass on the CPU takes time quadratic in the length.
    """

    checkins: Tensor  # [G, n] the one at each step
    real: Tensor  # bool [G, n]


def _group(origins: np.ndarray, lengths: np.ndarray, step: int) -> tuple[list[Group], np.ndarray, np.ndarray]:
    groups, row, slot = length_groups(origins, lengths, step)
    return [Group(*map(torch.from_numpy, group)) for group in groups], row, slot


def _pick(parts: list[Tensor], index: Tensor) -> Tensor:
    return row_sums(torch.cat([part.flatten(0, -2) for part in parts]), index[:, None])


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
        total = len(sequences.poi)
        gaps = np.diff(sequences.time, prepend=sequences.time[:1])
        opens = (sequences.position == 0) | (gaps > 3600 * self.config.session_gap_hours)
        starts, session = np.flatnonzero(opens), np.cumsum(opens) - 1
        ends = np.append(starts[1:], total) - 1
        depth = np.arange(total) - starts[session]
        # A session's last prefix is the whole session, so prediction needs only those and the ones that ask.
        prefixes = np.union1d(ends, sequences.asking) if generator is None else np.arange(total)
        sessions, _, session_slot = _group(starts, ends - starts + 1, 1)
        groups, prefix_row, prefix_slot = _group(prefixes, depth[prefixes] + 1, -1)
        prefix_of = np.searchsorted(prefixes, np.arange(total))
        whole_slot = prefix_slot[prefix_of[ends]]
        return {
            "times": time_ids(sequences),
            "poi_rows": self.poi_rows(sequences, generator),
            "user_rows": self.user_rows(sequences),
            "sessions": sessions,
            "prefixes": groups,
            "onwards_slot": session_slot[session] + depth,
            "whole_slot": whole_slot[session] + ends[session] - np.arange(total),
            # One past the last check-in of the earlier sessions, or 0 if there are none.
            "earlier": np.where(sequences.position > depth, starts[session], 0),
            "prefix_of": prefix_row[prefix_of],
        }

    def _encode(self, batch: Batch, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The query [T, d] of each check-in, and each group's attention over its prefixes."""
        x = row_sums(rows, batch["poi_rows"]) + row_sums(self.times, batch["times"])
        onwards = [self.onwards(row_sums(x, group.checkins[..., None]))[0] for group in batch["sessions"]]
        both = torch.cat([x, _pick(onwards, batch["onwards_slot"]).to(x.dtype)], 1)
        states = []  # for each group [G, n, d]: a prefix's check-ins from its last to its first
        for group in batch["prefixes"]:
            inputs, forward_states = row_sums(both, group.checkins[..., None]).chunk(2, -1)
            states.append((self.backwards(inputs)[0] + forward_states) / 2)

        # User-location cross-attention (figure 1), over the earlier sessions.
        encoded, user = _pick(states, batch["whole_slot"])[:, None], row_sums(rows, batch["user_rows"])[:, None]
        summaries = relation_attention(user, encoded, encoded, batch["trajectory"], scale=1.0)[:, 0]
        long_term = row_sums(nn.functional.pad(summaries, (0, 0, 1, 0)), batch["earlier"][:, None])

        lasts = [state[:, 0] for state in states]
        current = torch.cat([group.checkins[:, 0] for group in batch["prefixes"]])
        long_term = row_sums(long_term, current[:, None])
        joined = torch.cat([long_term, torch.cat(lasts)], 1)
        wishes = linear(joined, self.preference).split([len(last) for last in lasts])
        weights, attended = [], []
        for group, state, wish in zip(batch["prefixes"], states, wishes, strict=True):
            weights.append((state * wish[:, None]).sum(-1).where(group.real, -torch.inf).softmax(-1))
            attended.append((state * weights[-1][..., None]).sum(1))
        # With the summary added, or a session's first check-in, which has only itself to attend to, would lose it.
        joined = torch.cat([torch.cat(attended) + long_term, torch.cat(lasts)], 1)
        return row_sums(linear(self.dropout(joined), self.output).tanh(), batch["prefix_of"][:, None]), weights

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        return Encoding(self._encode(batch, table)[0])

    def attention(self, batch: Batch, table: Tensor) -> Tensor:
        n = len(batch["prefix_of"])
        padded = [nn.functional.pad(part.flip(1), (n - part.shape[1], 0)) for part in self._encode(batch, table)[1]]
        return torch.cat(padded)[batch["prefix_of"][-1:]]
