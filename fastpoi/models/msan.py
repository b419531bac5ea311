"""MSAN, and msan-plus, which is a preset of it.

From "Next Point-of-Interest Recommendation Based on Joint Mining of Spatial-Temporal and Semantic Sequential
Patterns". docs/models.md lists where the paper needed a reading.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.batches import Sequences, pad_to_bucket
from fastpoi.data.corpus import Corpus
from fastpoi.models import signals
from fastpoi.models.base import Batch, Prediction, Recommender
from fastpoi.models.msan_parts import IntentionModule, IntervalEncoder, SemanticEncoder, SequenceEncoder, encoder_layer
from fastpoi.models.negatives import Negatives
from fastpoi.models.places import CELL_LEVELS, cell
from fastpoi.nn import BinaryCrossEntropyLoss, IntervalEncoderLayer, ReturnHead
from fastpoi.ops.bias import relation_bias
from fastpoi.ops.curves import Curves
from fastpoi.ops.dense import dense
from fastpoi.ops.rows import row_scores, row_sums


class MSAN(Recommender):
    """Figure 3: an intention task over categories, and a POI task that also reads the intention."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        super().__init__(config, corpus, composed=config.geography == "grid")
        dim = config.dim
        self.has_intention = config.intention and bool((corpus.poi_category[self.places.trained] >= 0).any())
        levels = config.category_levels if (corpus.category_parent >= 0).any() else 1
        if config.intention and not self.has_intention:
            self.notes.append("the data has no categories, so there is no intention task (MSAN-Intention)")
        elif config.intention and levels < config.category_levels:
            self.notes.append("the data has no parent categories, so there is one category level (MSAN-HIAM)")

        self.times = nn.Parameter(torch.randn(self.time_slots, dim) * 0.1)
        self.intervals = IntervalEncoder(dim, corpus, config.context) if config.knots == 2 else None
        self.sequence_encoder = SequenceEncoder(config)
        self.layers = nn.ModuleList(encoder_layer(config, with_distance=True) for _ in range(config.layers))  # STAM
        self.norm = nn.LayerNorm(dim)
        self.output = nn.Linear(dim, dim)
        if self.has_intention:
            self.semantic_encoder = SemanticEncoder(dim, corpus.category_parent, levels)
            self.intention_module = IntentionModule(config, levels)
            self.intention_output = nn.Linear(dim, dim, bias=False)
            self.intention_criterion = BinaryCrossEntropyLoss("sum")
        if config.return_heads:
            self.return_head = ReturnHead(dim, config.return_heads, signals.MATCHES, dropout=config.dropout)
        else:
            self._start_by_copying()

    @torch.no_grad()
    def _start_by_copying(self) -> None:
        """Start with a POI's vector passed on to the query, so that the history's own POIs already score highly.

        Without a return head that is the only way to predict a return, and random weights learn it very slowly.
        """
        identity = torch.eye(self.config.dim)
        self.sequence_encoder.poi_map.weight.copy_(4 * identity)
        self.output.weight.copy_(identity)
        for name, weight in self.named_parameters():
            if name.endswith(
                ("out_proj.weight", "linear2.weight", "intention_output.weight", "grams", "positions", "times")
            ):
                weight.mul_(0.1)
            elif name.endswith(("linear2.bias", "poi_map.bias")):
                weight.zero_()
        for layer in self.layers:  # each starts by adding the mean of the history
            attention = layer.get_submodule("self_attn")
            queries_and_keys, values = attention.get_parameter("in_proj_weight").split(2 * len(identity))
            queries_and_keys.mul_(0.1)
            values.copy_(identity)
            attention.get_parameter("out_proj.weight").copy_(identity)

    @cached_property
    def category_negatives(self) -> Negatives:
        users, pois = self.corpus.visits()
        categories = self.corpus.poi_category[pois]
        visits = users[categories >= 0], categories[categories >= 0]
        counts = np.bincount(visits[1], minlength=len(self.corpus.category_parent))
        return Negatives(counts, None, (1.0, 0.0, 1.0), "visited", visits, self.corpus.users)

    def describe(self, sequences: Sequences, generator: torch.Generator | None, fixed_sizes: bool) -> Batch:
        config = self.config
        parts, tiles = self.poi_rows(sequences, generator)
        batch: Batch = {
            "trajectory": self.trajectory(sequences, sequences.time),
            "times": self.time_ids(sequences),
            "poi_rows": parts,
        }
        wanted = sequences.target >= 0
        if config.geography == "quadkey":
            distinct, inverse = np.unique(tiles, return_inverse=True)
            batch |= {"tiles": pad_to_bucket(distinct) if fixed_sizes else distinct, "tile_of": inverse[:, None]}
        if config.history_features or config.return_heads:
            previous, count = signals.previous_visits(sequences)
        if config.history_features:
            visitors = self.corpus.poi_users.take(sequences.poi, mode="clip") * (sequences.poi < self.corpus.pois)
            features = signals.history_features(sequences, previous, count, visitors)
            batch["features"] = features + signals.FEATURE_BUCKETS * np.arange(signals.FEATURES)
        if config.return_heads:
            clock = sequences.next_clock if config.target_time else sequences.clock
            batch["codes"] = signals.match_codes(sequences, cell(tiles, CELL_LEVELS[0]), clock)
            if config.target_time:
                batch["query_trajectory"] = self.trajectory(sequences, sequences.next_time)
            if generator is not None:
                returns = signals.returning(sequences, previous)
                batch |= {"pois": sequences.poi, "returns": np.where(returns, sequences.target, -1), "real": wanted}
                wanted = wanted & ~returns
        if self.has_intention:
            batch["categories"] = sequences.category.astype(np.int64)[:, None] + 1
        if generator is None:
            ends = sequences.offsets[1:]
            return batch | {"recent": ends[:, None] + np.arange(-np.diff(sequences.offsets).max(), 0)}
        if self.has_intention:
            batch |= self._category_candidates(sequences, generator)
        return batch | self.candidates(sequences, wanted, generator, fixed_sizes)

    def _category_candidates(self, sequences: Sequences, generator: torch.Generator) -> Batch:
        """Each target's category before its negatives, numbered from 1."""
        count, category = self.config.category_negatives, self.corpus.poi_category[sequences.target]
        rows = np.flatnonzero((sequences.target >= 0) & (category >= 0))
        ids, counted = np.zeros((len(category), 1 + count), np.int64), np.zeros(len(category), bool)
        known, users = category[rows].astype(np.int64), sequences.user[sequences.sequence[rows]]
        ids[rows], _, counted[rows] = self.category_negatives.draw(known, known, users, count, generator)
        return {"category_candidates": ids + 1, "category_counted": counted}

    def _curves(self, with_distance: bool) -> Curves | None:
        return None if self.intervals is None else self.intervals(with_distance)

    def _encode(self, batch: Batch, rows: Tensor) -> tuple[list[Tensor], tuple[Tensor, Tensor] | None]:
        """The input of each STAM layer and the last output; and the intention with the categories' vectors."""
        trajectory, curves = batch["trajectory"], self._curves(with_distance=True)
        states = [self.sequence_encoder(batch, rows, self.times)]
        for layer in self.layers:
            states.append(layer(states[-1], trajectory, curves=curves))
        if not self.has_intention:
            return states, None
        inputs, categories = self.semantic_encoder(batch, self.times)
        return states, (self.intention_module(inputs, trajectory, self._curves(with_distance=False)), categories)

    def _query(self, state: Tensor, intention: Tensor | None) -> Tensor:
        """The sequence and intention features, concatenated and projected, as the sum of two products."""
        residual = None if intention is None else dense(intention, self.intention_output.weight)
        return dense(state, self.output.weight, self.output.bias, norm=self.norm, residual=residual)

    def losses(self, batch: Batch, rows: Tensor) -> dict[str, Tensor]:
        states, semantics = self._encode(batch, rows)
        asking = batch["asking"][:, None]
        query = self._query(row_sums(states[-1], asking), None if semantics is None else row_sums(semantics[0], asking))
        poi = self.catalogue_loss(batch, rows, query)
        if self.config.return_heads:
            inputs = batch["trajectory"], batch["codes"], batch["pois"], batch["returns"], batch.get("query_trajectory")
            poi = poi - self.return_head(states[-1], *inputs).where(batch["real"], 0).sum()
        if semantics is None:
            return {"total": poi, "poi": poi}
        scores = row_scores(*semantics, batch["category_candidates"])  # equation 9
        intention = self.intention_criterion(scores[:, 0], scores[:, 1:], batch["category_counted"])
        weight = self.config.poi_loss_weight
        return {"total": weight * poi + (1 - weight) * intention, "poi": poi, "intention": intention}  # equation 14

    def predict(self, batch: Batch, table: Tensor, explain: bool = False) -> Prediction:
        states, semantics = self._encode(batch, table)
        recent = batch["recent"]
        intention = None if semantics is None else semantics[0][recent[:, -1]]
        made = Prediction(self._query(states[-1][recent[:, -1]], intention))
        if self.config.return_heads:
            inputs = batch["trajectory"], batch["codes"], recent, batch.get("query_trajectory")
            attention, log_new = self.return_head.predict(states[-1], *inputs)
            made = made._replace(attention=attention, log_new=log_new)
        elif explain:
            made = made._replace(attention=self._last_attention(batch, states[-2]))
        if explain and semantics is not None:
            made = made._replace(intention=semantics[0][recent[:, -1]] @ semantics[1][1:].T)
        return made

    def _last_attention(self, batch: Batch, x: Tensor) -> Tensor:
        """The last layer's weights for each sequence's last check-in, averaged over the heads."""
        layer, recent, trajectory = self.layers[-1], batch["recent"], batch["trajectory"]
        assert isinstance(layer, IntervalEncoderLayer)
        q, k, _ = layer.self_attn.project(x, norm=layer.norm1)
        curves = self._curves(with_distance=True) or layer.self_attn.relation.curves()
        keys = recent.clamp(min=0)
        bias = relation_bias(trajectory.take(keys), *curves, trajectory.take(keys[:, -1:]))[:, :, 0]
        scores = torch.einsum("bhd,bnhd->bhn", q[keys[:, -1]], k[keys]) * q.shape[-1] ** -0.5 + bias
        return scores.where(recent[:, None] >= trajectory.spans[:, :1, None], -torch.inf).softmax(-1).mean(1)

    def learned_curves(self) -> dict[str, Curves]:
        layers = [layer for layer in self.layers if isinstance(layer, IntervalEncoderLayer)]
        found = {f"layer {i + 1}": layer.self_attn.relation.curves() for i, layer in enumerate(layers)}
        if self.intervals is not None:
            found = {"all layers": self.intervals(True)}
        if self.config.return_heads:
            found["return head"] = self.return_head.relation.curves()
        return super().learned_curves() | found
