"""Bi-LSTM-Attention (DOI 10.1155/2021/9120864). docs/models.md says which forms are our reconstruction.

A backward LSTM sees the future, so no state is shared between the predictions of one session: each prefix of the
current session is read backwards on its own. The forward direction, and the earlier sessions, are read once.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.batches import Sequences
from fastpoi.data.corpus import Corpus
from fastpoi.models.base import Batch, Prediction, Recommender
from fastpoi.ops.attention import relation_attention
from fastpoi.ops.dense import dense
from fastpoi.ops.rows import row_sums

# Runs of about one length share a dense LSTM call. A packed sequence would do, but its backward pass on the CPU
# takes time quadratic in the length.
_GROUP_LIMITS = np.unique(np.ceil(1.7 ** np.arange(1, 20)).astype(np.int64))


class Group(NamedTuple):
    """Runs of check-ins that are read together, padded on the right."""

    checkins: Tensor  # [G, n] the one at each step
    real: Tensor  # bool [G, n]


def _group(origins: np.ndarray, lengths: np.ndarray, step: int) -> tuple[list[Group], np.ndarray, np.ndarray]:
    """Groups of the runs that start at `origins` and move by `step`.

    Also each run's place in the groups' rows laid end to end, and the place of its first step in their slots.
    """
    number = np.searchsorted(_GROUP_LIMITS, lengths)
    groups, row, slot = [], np.empty_like(origins), np.empty_like(origins)
    rows = slots = 0
    for members in (np.flatnonzero(number == n) for n in np.unique(number)):
        steps, own = np.arange(lengths[members].max()), lengths[members, None]
        index = origins[members, None] + step * np.minimum(steps, own - 1)
        groups.append(Group(torch.from_numpy(index), torch.from_numpy(steps < own)))
        row[members], slot[members] = rows + np.arange(len(members)), slots + len(steps) * np.arange(len(members))
        rows, slots = rows + len(members), slots + index.size
    return groups, row, slot


def _pick(parts: list[Tensor], index: Tensor) -> Tensor:
    return row_sums(torch.cat([part.flatten(0, -2) for part in parts]), index[:, None])


class BiLSTMAttention(Recommender):
    """Figure 2: long- and short-term preferences from one Bi-LSTM encoder, joined by attention."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        super().__init__(config, corpus, composed=False, extra_rows=corpus.users)
        dim = config.dim
        self.times = nn.Parameter(torch.randn(self.time_slots, dim) * 0.1)
        self.onwards, self.backwards = (nn.LSTM(dim, dim, batch_first=True) for _ in range(2))
        self.preference = nn.Linear(2 * dim, dim)
        self.output = nn.Linear(2 * dim, dim)
        self.dropout = nn.Dropout(config.dropout)
        # Start as a model that passes its inputs on, and so already scores the history's own POIs highly.
        with torch.no_grad():
            for lstm in (self.onwards, self.backwards):
                lstm.get_parameter("weight_ih_l0")[2 * dim : 3 * dim] = 3 * torch.eye(dim)  # the cell's input
                lstm.get_parameter("bias_ih_l0")[dim : 2 * dim] += 1  # the forget gate
            self.output.weight.copy_(torch.eye(dim).repeat(1, 2))
            self.times.mul_(0.1)

    def describe(self, sequences: Sequences, generator: torch.Generator | None, fixed_sizes: bool) -> Batch:
        total = len(sequences.poi)
        gaps = np.diff(sequences.time, prepend=sequences.time[:1])
        opens = (sequences.position == 0) | (gaps > 3600 * self.config.session_gap_hours)
        starts, session = np.flatnonzero(opens), np.cumsum(opens) - 1
        ends = np.append(starts[1:], total) - 1
        depth = np.arange(total) - starts[session]
        # A session's last prefix is the whole session, so prediction needs no others.
        prefixes = ends if generator is None else np.arange(total)
        sessions, _, session_slot = _group(starts, ends - starts + 1, 1)
        groups, prefix_row, prefix_slot = _group(prefixes, depth[prefixes] + 1, -1)
        whole_slot = prefix_slot if generator is None else prefix_slot[ends]
        trained = (self.corpus.train_stop[sequences.user] - self.corpus.user_offsets[sequences.user] > 1) & (
            sequences.user >= 0
        )
        batch: Batch = {
            "trajectory": self.trajectory(sequences, sequences.time),
            "times": self.time_ids(sequences),
            "poi_rows": self.poi_rows(sequences, generator)[0],
            "user_rows": np.where(trained, self.places.rows + sequences.user, 0)[sequences.sequence, None],
            "sessions": sessions,
            "prefixes": groups,
            "onwards_slot": session_slot[session] + depth,
            "whole_slot": whole_slot[session] + ends[session] - np.arange(total),
            # One past the last check-in of the earlier sessions, or 0 if there are none.
            "earlier": np.where(sequences.position > depth, starts[session], 0),
        }
        if generator is None:
            return batch | {"asking_row": prefix_row[session[sequences.offsets[1:] - 1]]}
        batch |= self.candidates(sequences, sequences.target >= 0, generator, fixed_sizes)
        return batch | {"asking_row": prefix_row[batch["asking"]]}

    def _encode(self, batch: Batch, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The query [N, d] of each asking check-in, and each group's attention over its prefixes."""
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
        wishes = dense(joined, self.preference.weight, self.preference.bias).split([len(last) for last in lasts])
        weights, attended = [], []
        for group, state, wish in zip(batch["prefixes"], states, wishes, strict=True):
            weights.append((state * wish[:, None]).sum(-1).where(group.real, -torch.inf).softmax(-1))
            attended.append((state * weights[-1][..., None]).sum(1))
        # With the summary added, or a session's first check-in, which has only itself to attend to, would lose it.
        joined = row_sums(
            torch.cat([torch.cat(attended) + long_term, torch.cat(lasts)], 1), batch["asking_row"][:, None]
        )
        return dense(self.dropout(joined), self.output.weight, self.output.bias).tanh(), weights

    def losses(self, batch: Batch, rows: Tensor) -> dict[str, Tensor]:
        poi = self.catalogue_loss(batch, rows, self._encode(batch, rows)[0])
        return {"total": poi, "poi": poi}

    def predict(self, batch: Batch, table: Tensor, explain: bool = False) -> Prediction:
        query, weights = self._encode(batch, table)
        if not explain:
            return Prediction(query)
        longest = int(batch["trajectory"].spans[:, 1].max())
        padded = [nn.functional.pad(part.flip(1), (longest - part.shape[1], 0)) for part in weights]
        return Prediction(query, torch.cat(padded)[batch["asking_row"]])
